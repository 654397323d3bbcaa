import numpy as np
import pytest

from tests.noise.helpers import COUNT, feed, observed, simulated

GROWTH = np.linspace(0.001, 0.1, COUNT, dtype=np.float32)


@pytest.mark.parametrize("rate", [0, 0.1, 0.2, 0.3])
def test_the_estimate_finds_the_flip_rate_while_margins_grow(rate):
    found = observed(simulated(rate)[0] * GROWTH).summary()
    assert found["determined"]
    assert found["low"] <= rate <= found["high"]
    assert found["epsilon"] == pytest.approx(rate, abs=0.03)
    assert np.dot(found["posterior"], np.arange(49) / 100) == pytest.approx(rate, abs=0.03)


def test_the_interval_covers_the_truth_in_nine_of_ten_runs():
    found = [observed(simulated(0.2, seed, 2048)[0]).summary() for seed in range(20)]
    assert sum(one["low"] <= 0.2 <= one["high"] for one in found) >= 18


def test_later_epochs_leave_the_estimate_alone():
    margins, _ = simulated(0.2)
    noise = observed(margins)
    expected = noise.findings.estimate
    feed(noise, np.abs(margins))
    assert noise.findings.estimate == expected


@pytest.mark.parametrize("repeat", ["prompt", "pair", "pair under one prompt", "reversed pair"])
def test_margins_of_repeats_that_the_model_has_memorised_are_ignored(repeat):
    margins, ids = simulated(0.2)[0], np.arange(COUNT)
    columns = {"prompt_key": np.tile(ids, 2) * (repeat != "pair under one prompt")}
    if repeat != "prompt":
        turn = repeat == "reversed pair"
        columns["chosen_key"] = np.concatenate([2 * ids, 2 * ids + turn])
        columns["rejected_key"] = np.concatenate([2 * ids + 1, 2 * ids + 1 - turn])
    twice = observed(np.concatenate([margins, np.abs(margins)]), **columns)
    assert twice.findings.estimate == observed(margins).findings.estimate


def test_a_prompt_that_all_pairs_share_hides_no_evidence():
    margins, _ = simulated(0.2)
    shared = observed(margins, prompt_key=np.zeros(COUNT))
    assert shared.findings.estimate == observed(margins).findings.estimate


@pytest.mark.parametrize(
    ("margins", "label"),
    [
        (simulated(0.2)[0][:64], 1.0),
        (simulated(0.5)[0], 1.0),
        (np.zeros(COUNT, np.float32), 1.0),
        (simulated(0.2)[0], 0.75),
    ],
    ids=["few pairs", "nothing learned", "no margins", "soft labels"],
)
def test_without_evidence_it_is_not_determined_and_auto_means_zero(margins, label):
    noise = observed(margins, "loss.type=cdpo", label=np.full(len(margins), label))
    assert (noise.summary()["determined"], noise.for_evaluation().epsilon) == (False, 0)


@pytest.mark.parametrize("loss", ["cdpo", "rdpo", "ipo"])
def test_epsilon_auto_is_the_estimate(loss):
    noise = observed(simulated(0.2)[0], f"loss.type={loss}", "loss.epsilon=auto")
    assert noise.guide(np.arange(2), []).epsilon == pytest.approx(0.2, abs=0.03)
