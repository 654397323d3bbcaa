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
from tests.noise.helpers import (
    COUNT,
    advised,
    feed,
    linear,
    noise_model,
    settings,
    simulated,
    through_a_checkpoint,
)

ALL = np.arange(COUNT)


def pulls(guidance, margins):
    """Each pair's -dLoss/dMargin, with beta at 1."""
    logps = torch.tensor([[margin, 0.0] for margin in margins], requires_grad=True)
    pairs = [make_pair([4], [5], [6])] * len(margins)
    targets = Targets.of(batch_of(pairs), np.zeros(logps.shape, np.float32), guidance)
    PairObjective(LossConfig(beta=1)).terms(logps, targets).sum().backward()
    return -logps.grad[:, 0].numpy()


def sigmoid(x):
    return 1 / (1 + np.exp(-np.asarray(x, float)))


@given(st.floats(-8, 8), st.floats(-3, 3))
def test_a_label_is_weighed_by_its_worth_and_reversed_if_it_is_likelier_wrong(margin, log_odds):
    right = sigmoid(log_odds)
    expected = (2 * right - 1) * sigmoid(-margin if right >= 0.5 else margin) / 0.8
    assert pulls(Guidance(doubt=Doubt(np.array([log_odds]), 0, 0.8)), [margin]) == pytest.approx(
        expected, abs=1e-5
    )


@given(st.floats(-8, 8))
def test_the_policys_present_margin_never_reverses_a_label(margin):
    expected = sigmoid(1 + 2 * margin) * sigmoid(-margin) / 0.8
    assert pulls(Guidance(doubt=Doubt(np.ones(1), 2, 0.8)), [margin]) == pytest.approx(
        expected, abs=1e-5
    )


def test_offsets_act_inside_the_loss():
    assert pulls(Guidance(offsets=np.array([1.0, 0.0])), [1, 1]) == pytest.approx(sigmoid([-2, -1]))


def test_flips_are_reversed_from_the_first_update_and_also_once_they_are_memorised():
    margins, flipped = simulated(0.2, skill=30)
    noise = advised(margins)
    first = pulls(noise.guide(ALL, []), np.zeros(COUNT))
    assert (first[flipped] < 0).mean() > 0.9 and (first[~flipped] < 0).mean() < 0.03
    assert np.abs(first).mean() == pytest.approx(0.5, rel=0.02)
    feed(noise, margins / 30)
    feed(noise, np.abs(margins))
    assert pulls(noise.guide(ALL, []), np.zeros(COUNT)) == pytest.approx(first)
    assert noise.summary()["set_aside"] == np.sum(first < 0)


def test_a_custom_loss_is_never_doubted():
    noise = advised(simulated(0.3)[0])
    assert noise.guide(np.arange(32), []).doubt
    noise.loss = with_own_loss(settings(), lambda c: -c.margin).loss
    assert noise.guide(np.arange(32), []) == Guidance()


@pytest.mark.parametrize("name", [name for name in LOSSES if name != "auto"])
def test_named_losses_get_no_guidance_but_epsilon(name):
    guidance = advised(simulated(0.3)[0], f"loss.type={name}").guide(np.arange(32), [])
    assert guidance == Guidance(guidance.epsilon)
    assert guidance.epsilon == pytest.approx(0.3 * (name in ("cdpo", "rdpo")), abs=0.03)


@pytest.mark.parametrize("rate", [0, 0.5], ids=["clean labels", "a blind probe"])
def test_auto_is_dpo_without_evidence_of_noise(rate):
    margins, _ = simulated(rate)
    noise = advised(margins)
    lines = feed(noise, margins) + feed(noise, np.abs(margins))
    assert noise.guide(np.arange(32), []) == Guidance()
    assert not any(line["noise/set_aside"] for line in lines)


@pytest.mark.parametrize("skill", [0.1, 0.3, 0.5, 1])
def test_a_weak_probe_seldom_makes_clean_labels_look_noisy(skill):
    samples = (simulated(0, seed, 2000, skill)[0] for seed in range(100))
    assert sum(fit(binned(m / m.std())).shows_noise for m in samples) <= 10


def test_a_policy_that_learns_what_the_probe_cannot_see_ends_the_doubt():
    noise = advised(simulated(0.2)[0])
    assert noise.guide(ALL[:32], []).doubt
    lines = feed(noise, simulated(0, seed=1)[0])
    assert noise.summary()["evidence"] == "policy" and noise.guide(ALL[:32], []) == Guidance()
    assert not any(line["noise/set_aside"] for line in lines[8:])


def test_where_the_probe_is_blind_the_policys_held_out_margins_judge_later_epochs():
    noise, (margins, flipped) = advised(simulated(0.5, seed=1)[0]), simulated(0.2, skill=30)
    feed(noise, margins)
    reversed_ = pulls(noise.guide(ALL, []), np.zeros(COUNT)) < 0
    assert reversed_[flipped & (ALL > COUNT / 2)].mean() > 0.9 > 0.03 > reversed_[~flipped].mean()


def test_soft_labels_and_disputed_votes_train_as_they_are():
    margins = simulated(0.2, skill=30)[0]
    margins[:4] = -40
    columns = {"prompt_key": ALL.copy(), "chosen_key": 2 * ALL, "rejected_key": 2 * ALL + 1}
    for name, value in zip(columns, (0, 1, 0), strict=True):  # The second reverses the first.
        columns[name][1] = value
    noise = advised(margins, label=np.where(ALL == 2, 0.75, 1), **columns)
    found = pulls(noise.guide(ALL[:4], []), [0.0] * 4)
    assert found[:3] == pytest.approx([0.5] * 3) and found[3] < 0


def test_online_it_judges_the_judge_from_the_pairs_so_far_and_resumes():
    (features, flipped), noise, reversed_ = linear(0.2, 2048), noise_model(None), []
    rng = np.random.default_rng(0)
    for at in range(0, 2048, 64):
        batch = batch_of([make_pair([4], [at + n], [5]) for n in range(64)])
        unknown, own = np.full(64, -1), features[at : at + 64]
        reversed_ += list(pulls(noise.guide(unknown, batch, own), np.zeros(64)) < 0)
        noise.observe(unknown, batch, rng.normal(size=64).astype("f"), own)
        state, noise = through_a_checkpoint(noise.state_dict()), noise_model(None)
        noise.load_state_dict(state)
    assert not any(reversed_[:256])
    assert np.mean((reversed_ == flipped)[-512:]) > 0.9
    assert noise.summary()["epsilon"] == pytest.approx(0.2, abs=0.04)
