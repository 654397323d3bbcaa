import numpy as np
import pytest

from prefray.noise.findings import Findings
from prefray.noise.labels import Labels
from prefray.noise.suspects import suspects
from tests.noise.helpers import COUNT, pairset, simulated


def judged(pairs, margins):
    scaled = margins / np.sqrt(np.mean(np.square(margins, dtype=float)))
    findings = Findings.of(Labels.of(pairs), scaled, [])
    ranked = suspects(pairs, findings.estimate.slope * scaled, findings)
    assert [s.score for s in ranked] == sorted((s.score for s in ranked), reverse=True)
    return sorted(ranked, key=lambda suspect: suspect.index)


def scores_of(pairs, margins):
    return np.array([suspect.score for suspect in judged(pairs, margins)])


def test_scores_are_calibrated_chances_of_a_flip():
    margins, flipped = simulated(0.2)
    scores = scores_of(pairset(), margins)
    for low, high in [(0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1)]:
        chosen = (low < scores) & (scores <= high)
        assert flipped[chosen].mean() == pytest.approx(scores[chosen].mean(), abs=0.06)


@pytest.mark.parametrize(("rate", "skill"), [(0, 0.1), (0, 0.5), (0.3, 0.2), (0.5, 5)])
def test_weak_evidence_accuses_nobody_and_changes_no_label(rate, skill):
    found = judged(pairset(800), simulated(rate, count=800, skill=skill)[0])
    assert max(suspect.score for suspect in found) <= 0.5
    assert {suspect.softened()["soft_label"] for suspect in found} == {1}


def test_other_votes_count_and_a_tie_is_never_suspect():
    margins, ids = simulated(0.2)[0], np.arange(COUNT)
    margins[:5] = 0
    keys = {"prompt_key": ids.copy(), "chosen_key": 2 * ids, "rejected_key": 2 * ids + 1}
    for name, values in zip(keys, ([0] * 4, [0, 0, 0, 1], [1, 1, 1, 0]), strict=True):
        keys[name][:4] = values
    pairs = pairset(label=np.where(ids == 4, 0.5, 1), **keys)
    majority_wrong = 0.2**2 / (0.2**2 + 0.8**2)
    expected = [majority_wrong] * 3 + [1 - majority_wrong, 0]
    assert scores_of(pairs, margins)[:5] == pytest.approx(expected)


def test_the_soft_copy_counts_a_graded_label_once():
    margins, labels = simulated(0.1)[0].astype(float), np.ones(COUNT)
    margins[:3], labels[:3] = [0, 9, -30], [0.75, 0.5, 1]
    first = judged(pairset(label=labels), margins)[:3]
    softened = [suspect.softened()["soft_label"] for suspect in first]
    assert softened == pytest.approx([0.7, 0.5, 0], abs=0.02)
