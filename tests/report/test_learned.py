import numpy as np
import pytest

from prefray.report.intervals import difference, mean_of
from prefray.report.learned import verdict
from tests.noise.helpers import settings
from tests.report.folders import updates


def held_out(results, start=None, measure="accuracy", size=1):
    count = len(results)
    units = [index // size for index in range(count)]
    found = {"results": list(results), "weights": [1] * count, "units": units, "start": start}
    return found | {"measure": measure, "unit": "pairs"}


@pytest.mark.parametrize("size", [1, 8])
def test_intervals_cover_the_truth_also_where_a_prompts_pairs_go_together(size):
    rng, covered = np.random.default_rng(0), []
    for _ in range(300):
        ours, theirs = (np.repeat(rng.random(60) < p, size).astype(float) for p in (0.7, 0.6))
        found = held_out(ours, size=size)
        own, gap = mean_of(found, found["results"], True), difference(found, theirs)
        covered.append((own.low < 0.7 < own.high, gap.low < 0.1 < gap.high))
    assert np.mean(covered, axis=0) == pytest.approx([0.95, 0.95], abs=0.035)


@pytest.mark.parametrize(
    ("overrides", "results", "margin", "expected"),
    [
        ([], held_out([1] * 40 + [0] * 10), 0.5, "yes"),
        ([], held_out([1] * 40 + [0] * 10), 1e-5, "nothing"),
        ([], held_out([1] * 27 + [0] * 23), 0.5, "unclear"),
        ([], held_out([1] * 10 + [0] * 40), -0.5, "worse"),
        (["loss.type=simpo"], held_out([1] * 40 + [0] * 10, [1] * 40 + [0] * 10), 0.5, "unclear"),
        (["loss.type=sft"], held_out([1, 2, 3], [2, 3.1, 4], "loss"), None, "yes"),
        (["loss.type=sft"], held_out([1, 2, 3], [1.001, 2.001, 3.001], "loss"), None, "nothing"),
        (["loss.type=sft"], {}, None, "unknown"),
        ([], {}, 0.5, "yes"),
        ([], {}, 1e-5, "nothing"),
    ],
)
def test_the_verdict(overrides, results, margin, expected):
    lines = updates(rewards__margins=margin, pairs=32)
    assert verdict(settings(*overrides), results, {}, lines, 20)["verdict"] == expected
