import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from trl.experimental.orpo import ORPOTrainer

from prefray.config import LossConfig
from prefray.data.pairs import batch_of
from prefray.losses import LOSSES, Comparison
from prefray.model.objective import Guidance, PairObjective, Targets
from tests.helpers import gradient, make_model, make_pair, own_logps, random_pairs

betas, epsilons, gaps = st.floats(0.01, 1), st.floats(0, 0.49), st.floats(-30, 30)


def value(name, chosen, rejected=0.0, beta=0.1, epsilon=0.0, gamma=0.0):
    chosen, rejected = (torch.as_tensor(x, dtype=torch.float64) for x in (chosen, rejected))
    one = torch.ones_like(chosen)
    return LOSSES[name].function(Comparison(chosen, rejected, one, one, beta, epsilon, gamma))


def reduced(logps, lengths=(1, 1), labels=None, weights=None, **settings):
    config = LossConfig(**settings)
    pairs = [
        make_pair([5], [6] * lengths[0], [7] * lengths[1], label=label, weight=weight)
        for label, weight in zip(
            labels or [1] * len(logps), weights or [1] * len(logps), strict=True
        )
    ]
    objective = PairObjective(config)
    epsilon = config.epsilon if isinstance(config.epsilon, float) else 0.0
    targets = Targets.of(batch_of(pairs), np.zeros((len(logps), 2), np.float32), Guidance(epsilon))
    terms = objective.terms(torch.tensor(logps, dtype=torch.float32), targets)
    return objective.reduce(terms, targets)[0]


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("dpo", {}, 0.313262),
        ("cdpo", {"epsilon": 0.1}, 0.413262),
        ("ipo", {}, 25),
        ("ipo", {"epsilon": 0.1}, 0.9 * 25 + 0.1 * 225),
        ("rdpo", {"epsilon": 0.1}, (0.9 * 0.313262 - 0.1 * 1.313262) / 0.8),
        ("drdpo", {}, 0.313262),
        ("hinge", {"beta": 0.04}, 0.6),
        ("hinge", {"beta": 0.2}, 0),
        ("simpo", {"gamma": 1.0}, math.log(2)),
    ],
)
def test_each_loss_at_h_of_ten(name, settings, expected):
    assert reduced([[10, 0]], type=name, **settings) == pytest.approx(expected, rel=1e-5)


@given(gaps, betas, epsilons)
def test_equation_4_cdpo_mixes_dpo_in_both_orders(h, beta, epsilon):
    p = 1 / (1 + math.exp(-beta * h))
    not_p = 1 / (1 + math.exp(beta * h))
    cross_entropy = -(1 - epsilon) * math.log(p) - epsilon * math.log(not_p)
    mixed = (1 - epsilon) * value("dpo", h, 0, beta) + epsilon * value("dpo", 0, h, beta)
    assert value("cdpo", h, 0, beta, epsilon).item() == pytest.approx(cross_entropy)
    assert mixed.item() == pytest.approx(cross_entropy)


@pytest.mark.parametrize(
    ("name", "epsilon", "factor"),
    [
        # The note leaves out the constants beta and 2.
        pytest.param("cdpo", 0.2, lambda h: 0.3 * (torch.sigmoid(0.3 * h) - 0.8), id="6 and 8"),
        pytest.param("ipo", 0.0, lambda h: 2 * (h - 1 / 0.6), id="7"),
    ],
)
def test_equations_6_to_8_give_the_gradient_of_the_weights(name, epsilon, factor):
    policy, pairs = make_model(), random_pairs([(4, 5, 3)])
    reference = own_logps(make_model(seed=1), pairs).detach()[0]
    chosen, rejected = own_logps(policy, pairs)[0] - reference
    (chosen - rejected).backward(retain_graph=True)
    expected = factor((chosen - rejected).detach()) * gradient(policy)
    policy.zero_grad()
    value(name, chosen, rejected, 0.3, epsilon).backward()
    torch.testing.assert_close(gradient(policy), expected, rtol=1e-4, atol=1e-4)


@given(betas, st.floats(0.01, 0.49))
def test_cdpo_and_ipo_have_no_gradient_at_their_targets(beta, epsilon):
    targets = {
        "cdpo": math.log((1 - epsilon) / epsilon) / beta,
        "ipo": (1 - 2 * epsilon) / (2 * beta),
    }
    for name, target in targets.items():
        h = torch.tensor(target, dtype=torch.float64, requires_grad=True)
        value(name, h, 0, beta, epsilon).backward()
        assert abs(h.grad) < 1e-9


@pytest.mark.parametrize("name", LOSSES)
def test_huge_margins_give_finite_values_and_gradients(name):
    h = torch.tensor([-1e5, 0, 1e5], dtype=torch.float64, requires_grad=True)
    losses = value(name, h, epsilon=0.1)
    losses.sum().backward()
    assert losses.isfinite().all()
    assert h.grad.isfinite().all()
    assert h.grad[1] < 0


def test_ipo_sums_by_default_and_averages_when_asked():
    assert reduced([[2, -4]], (2, 4), type="ipo") == pytest.approx(1)
    assert reduced([[2, -4]], (2, 4), type="ipo", length_average=True) == pytest.approx(9)


def test_simpo_compares_means_a_token():
    expected = math.log1p(math.exp(-(2 * (-1 + 3) - 0.5)))
    assert reduced([[-2, -12]], (2, 4), type="simpo", beta=2) == pytest.approx(expected)


def test_the_sft_term_is_the_chosen_replys_mean_negative_log_probability():
    loss = reduced([[-6, -6]], (3, 2), type="dpo", sft_weight=0.5)
    assert loss == pytest.approx(math.log(2) + 0.5 * 2)


def test_drdpo_is_minus_the_log_of_the_mean_probability():
    expected = -math.log((1 / (1 + math.exp(-1)) + 1 / (1 + math.exp(2))) / 2)
    assert reduced([[10, 0], [0, 20]], type="drdpo") == pytest.approx(expected)


@given(st.sampled_from(sorted(set(LOSSES) - {"drdpo"})), gaps, st.floats(0, 1))
def test_a_soft_label_mixes_both_orders(name, h, label):
    forward, backward = reduced([[h, 0]], type=name), reduced([[0, h]], type=name)
    expected = label * forward + (1 - label) * backward
    assert reduced([[h, 0]], labels=[label], type=name) == pytest.approx(
        expected, rel=1e-4, abs=1e-4
    )


@given(st.sampled_from(sorted(LOSSES)), gaps, gaps)
def test_a_weight_of_two_is_the_row_twice(name, a, b):
    twice = reduced([[a, 0], [a, 0], [b, 0]], type=name)
    assert reduced([[a, 0], [b, 0]], weights=[2, 1], type=name) == pytest.approx(twice)


def test_ties_are_left_out_of_accuracy():
    pairs = [make_pair([5], [6], [7], label=label) for label in (1, 1, 0.75, 0.5)]
    logps = torch.tensor([[1.0, 0], [0, 1], [2, 0], [0, 1]])
    metrics = PairObjective(LossConfig()).metrics(
        logps, Targets.of(batch_of(pairs), np.zeros((4, 2)))
    )
    assert metrics["rewards/accuracies"] == pytest.approx(2 / 3)
    assert metrics["rewards/margins"] == pytest.approx(0.1 * 1 / 4)


@pytest.mark.parametrize("label", [1.0, 0.0])
def test_a_custom_loss_is_not_evaluated_on_an_order_of_weight_0(label):
    """The loss is undefined for a negative h, which only the order that does not count has."""
    pairs = [make_pair([5], [6], [7], label=label)]
    logps = torch.tensor([[4.0, 0.0] if label else [0.0, 4.0]], requires_grad=True)
    targets = Targets.of(batch_of(pairs), np.zeros((1, 2), np.float32))
    terms = PairObjective(LossConfig(type="dpo"), lambda c: -c.h.sqrt()).terms(logps, targets)
    terms.sum().backward()
    assert terms.tolist() == [-2]
    assert logps.grad.tolist() == [[-0.25, 0.25] if label else [0.25, -0.25]]


@given(st.lists(st.tuples(gaps, st.sampled_from([0, 0.3, 1])), min_size=1, max_size=5))
def test_a_custom_loss_mixes_with_its_mirror_image_by_the_label(rows):
    pairs = [make_pair([5], [6], [7], label=label) for _, label in rows]
    targets = Targets.of(batch_of(pairs), np.zeros((len(rows), 2), np.float32))
    logps = torch.tensor([[h, 0] for h, _ in rows])
    terms = PairObjective(LossConfig(type="dpo"), lambda c: (c.h - 1) ** 2).terms(logps, targets)
    expected = [label * (h - 1) ** 2 + (1 - label) * (h + 1) ** 2 for h, label in rows]
    assert terms.tolist() == pytest.approx(expected, rel=1e-4, abs=1e-4)


@given(st.floats(-9, -0.01), st.floats(-9, -0.01), betas)
def test_orpo_is_the_chosen_replys_loss_plus_trls_odds_ratio(chosen, rejected, beta):
    means = torch.tensor([chosen, rejected], requires_grad=True)
    odds = ORPOTrainer.odds_ratio_loss(
        SimpleNamespace(beta=beta, accelerator=SimpleNamespace(device="cpu")), *means
    )
    (expected,) = torch.autograd.grad(loss := -means[0] - odds[0], means)
    targets = Targets.of(batch_of([make_pair([5], [6] * 3, [7] * 5)]), np.zeros((1, 2)))
    objective = PairObjective(LossConfig(type="orpo", beta=beta))
    term = objective.terms((means * torch.tensor([3, 5]))[None], targets)
    assert term.item() == pytest.approx(loss.item(), rel=1e-4)
    torch.testing.assert_close(torch.autograd.grad(term, means)[0], expected, rtol=1e-3, atol=1e-5)
