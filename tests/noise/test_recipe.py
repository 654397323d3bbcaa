import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefray.config import LossConfig, with_own_loss
from prefray.data.pairs import batch_of
from prefray.losses import LOSSES
from prefray.model.objective import Doubt, Guidance, PairObjective, Targets
from prefray.noise.estimate import binned, fit
from tests.helpers import make_pair
from tests.noise.helpers import COUNT, feed, noise_model, observed, pairset, settings, simulated


def pulls(guidance, margins, label=1.0):
    """Each pair's -dLoss/dMargin, with beta at 1."""
    logps = torch.tensor([[margin, 0.0] for margin in margins], requires_grad=True)
    pairs = [make_pair([4], [5], [6], label=label)] * len(margins)
    targets = Targets.of(batch_of(pairs), np.zeros(logps.shape, np.float32), guidance)
    PairObjective(LossConfig(beta=1)).terms(logps, targets).sum().backward()
    return -logps.grad[:, 0].numpy()


def sigmoid(x):
    return 1 / (1 + np.exp(-np.asarray(x, float)))


@given(st.floats(-8, 8), st.floats(-3, 3), st.floats(0, 1))
def test_a_doubted_label_loses_weight_and_its_opposite_gains_some(margin, cut, reverse):
    lost = sigmoid(cut - 2 * margin)
    expected = ((1 - lost) * sigmoid(-margin) - reverse * lost * sigmoid(margin)) / 0.8
    guidance = Guidance(doubt=Doubt(2, np.array([cut]), reverse, 0.8))
    assert pulls(guidance, [margin]) == pytest.approx(expected, abs=1e-5)


def test_offsets_and_trust_act_inside_the_loss():
    guidance = Guidance(offsets=np.array([1.0, 0.0]), trust=np.array([0.5, -0.25]))
    assert pulls(guidance, [1, 1]) == pytest.approx([0.5 * sigmoid(-2), -0.25 * sigmoid(1)])


def test_a_custom_loss_is_never_doubted():
    noise = observed(simulated(0.3)[0])
    assert noise.guide(np.arange(32), []).doubt
    noise.loss = with_own_loss(settings(), lambda c: -c.margin).loss
    assert noise.guide(np.arange(32), []) == Guidance()


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "auto"])
def test_named_losses_get_no_guidance_but_epsilon(name):
    guidance = observed(simulated(0.3)[0], f"loss.type={name}").guide(np.arange(32), [])
    assert guidance == Guidance(guidance.epsilon)


@pytest.mark.parametrize("rate", [0, 0.5], ids=["clean labels", "nothing learned"])
def test_auto_is_dpo_without_evidence_of_noise(rate):
    margins, _ = simulated(rate)
    noise = noise_model(pairset())
    lines = feed(noise, margins) + feed(noise, np.abs(margins))
    assert noise.guide(np.arange(32), []) == Guidance()
    assert not any(line["noise/set_aside"] for line in lines)


@pytest.mark.parametrize("skill", [0.1, 0.3, 0.5, 1])
def test_a_weak_model_seldom_makes_clean_labels_look_noisy(skill):
    samples = (simulated(0, seed, 2000, skill)[0] for seed in range(100))
    assert sum(fit(binned(m / m.std())).shows_noise for m in samples) <= 10


@pytest.mark.parametrize(("skill", "doubts"), [(2, False), (30, True)])
def test_the_first_epoch_doubts_only_once_most_disagreements_are_flips(skill, doubts):
    noise = noise_model(pairset())
    feed(noise, simulated(0.1, skill=skill)[0][:-32])
    doubt = noise.guide(np.arange(32), []).doubt
    assert noise.findings.estimate.shows_noise
    assert (doubt and doubt.reverse) == (0 if doubts else None)


def test_a_model_that_is_still_learning_has_no_label_reversed():
    margins, _ = simulated(0.1, skill=2)
    noise = observed(margins)
    assert (pulls(noise.guide(np.arange(COUNT), []), margins) >= 0).all()


def test_flips_are_reversed_even_once_the_model_has_memorised_them():
    margins, flipped = simulated(0.2, skill=30)
    noise, memorised = observed(margins), margins / 30 + 3
    for _ in range(2):
        feed(noise, memorised)
    backward = pulls(noise.guide(np.arange(COUNT), []), memorised) < 0
    assert backward[flipped].mean() > 0.9
    assert noise.aside[flipped].mean() > 0.85 > 0.05 > noise.aside[~flipped].mean()
    assert noise.summary()["set_aside"] == pytest.approx(flipped.sum(), rel=0.1)


def test_soft_labels_and_disputed_votes_train_as_they_are():
    margins, ids = simulated(0.2, skill=30)[0], np.arange(COUNT)
    columns = {"prompt_key": ids.copy(), "chosen_key": 2 * ids, "rejected_key": 2 * ids + 1}
    for name, value in zip(columns, (0, 1, 0), strict=True):  # The second reverses the first.
        columns[name][1] = value
    noise = observed(margins, label=np.where(ids == 2, 0.75, 1), **columns)
    found = pulls(noise.guide(ids[:4], []), [-40] * 4)
    assert found[:3] == pytest.approx([1, 1, 1])
    assert found[3] < 0.1
