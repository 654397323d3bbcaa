import numpy as np
import pytest

from prefray.data.pairs import batch_of
from tests.helpers import make_pair
from tests.noise.helpers import COUNT, noise_model, observed, pairset, simulated


def biased(to_longer, to_shorter):
    """Margins, and the chosen replies' lengths against rejected ones of 2."""
    winner_is_longer = np.random.default_rng(1).random(COUNT) < 0.5
    margins, flipped = simulated(np.where(winner_is_longer, to_shorter, to_longer))
    lengths = np.where(winner_is_longer != flipped, 3, 1)
    return margins, {"chosen_length": lengths, "rejected_length": np.full(COUNT, 2)}


@pytest.mark.parametrize(
    ("to_longer", "to_shorter", "favours"),
    [(0.4, 0, "longer"), (0.05, 0.3, "shorter"), (0.2, 0.2, None), (0, 0, None)],
)
def test_flips_are_measured_in_each_direction(to_longer, to_shorter, favours):
    margins, columns = biased(to_longer, to_shorter)
    found = observed(margins, **columns).summary()["length"]
    assert (found["favours"], found["determined"]) == (favours, True)
    assert found["toward_longer"]["epsilon"] == pytest.approx(to_longer, abs=0.041)
    assert found["toward_shorter"]["epsilon"] == pytest.approx(to_shorter, abs=0.041)
    assert found["offset"] is None


@pytest.mark.parametrize("chosen_length", [1, 3])
def test_a_side_that_always_wins_is_not_reported_as_flipped(chosen_length):
    lengths = {"chosen_length": np.full(COUNT, chosen_length), "rejected_length": np.full(COUNT, 2)}
    found = observed(simulated(0)[0], **lengths).summary()["length"]
    assert (found["favours"], found["determined"]) == (None, False)


def test_replies_of_one_length_leave_it_undetermined():
    found = observed(simulated(0.2)[0]).summary()["length"]
    assert (found["favours"], found["determined"]) == (None, False)


@pytest.mark.parametrize(
    ("loss", "optimum"), [("dpo", np.log(0.75 / 0.25)), ("rdpo", np.log(3)), ("ipo", np.log(3) / 4)]
)
def test_the_offset_finds_the_log_odds_of_length_and_stays_after_one_epoch(loss, optimum):
    lengths = np.tile([3, 3, 3, 1], COUNT // 4)
    pairs = pairset(chosen_length=lengths, rejected_length=np.full(COUNT, 2))
    noise = noise_model(pairs, f"loss.type={loss}", "noise.correct_length_bias=true")
    batch = [make_pair([4], [5], [6])] * 32
    for margin in (0, 5):
        for indices in np.arange(COUNT).reshape(-1, 32):
            noise.observe(indices, batch_of(batch), np.full(32, margin, np.float32))
        offsets = noise.guide(np.arange(4), batch_of(batch[:4])).offsets
        assert offsets == pytest.approx(np.array([1, 1, 1, -1]) * optimum, abs=1e-3)
