import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from prefray.data.pairs import batch_of
from prefray.noise.opinion import ONLINE_WINDOW
from tests.helpers import make_pair
from tests.noise.helpers import feed, noise_model, pairset, simulated, through_a_checkpoint


@settings(max_examples=6)
@given(st.integers(0, 63))
def test_a_restored_model_goes_on_exactly_as_the_original(stop):
    count, rng = 1024, np.random.default_rng(0)
    who = np.arange(count) % 3
    margins, _ = simulated(np.array([0.1, 0.1, 0.8])[who], count=count)
    pairs = pairset(count, annotator=who.astype(str), chosen_length=rng.integers(0, 3, count))
    first, second = (noise_model(pairs, "noise.correct_length_bias=true") for _ in range(2))

    def run(noise, steps):
        starts = (step % 32 * 32 for step in steps)
        return [feed(noise, margins[start : start + 32], start) for start in starts]

    run(first, range(stop))
    second.load_state_dict(through_a_checkpoint(first.state_dict()))
    assert run(first, range(stop, 64)) == run(second, range(stop, 64))
    assert first.summary() == second.summary()
    np.testing.assert_equal(first.state_dict(), second.state_dict())


def test_the_estimate_is_logged_as_it_settles():
    noise = noise_model(pairset())
    lines = feed(noise, simulated(0.2)[0])
    widths = [line["noise/high"] - line["noise/low"] for line in lines]
    assert widths[0] > widths[20] > widths[-1]
    assert (lines[0]["noise/determined"], lines[-1]["noise/determined"]) == (False, True)
    assert lines[-1]["noise/epsilon"] == noise.summary()["epsilon"]


def test_a_run_that_stops_between_fits_still_uses_its_margins():
    noise = noise_model(pairset())
    feed(noise, simulated(0.2)[0][:192])
    noise.settle()
    assert noise.summary()["pairs"] == 128


def generate(noise, margins, first):
    for start in range(0, len(margins), 64):
        pairs = [make_pair([4], [first + start + i], [5], label=0.99) for i in range(64)]
        noise.observe(np.full(64, -1), batch_of(pairs), margins[start : start + 64])


def test_online_the_estimate_follows_the_latest_pairs_and_ignores_repeats():
    noise = noise_model(None)
    generate(noise, simulated(0.3, count=ONLINE_WINDOW)[0], 10)
    generate(noise, np.ones(ONLINE_WINDOW, np.float32), 10)
    assert noise.summary()["epsilon"] == pytest.approx(0.3, abs=0.03)
    generate(noise, simulated(0.1, count=ONLINE_WINDOW)[0], 10**6)
    assert noise.summary()["epsilon"] == pytest.approx(0.1, abs=0.03)
    assert len(noise.evidence.sample.bins) < 1.1 * ONLINE_WINDOW
