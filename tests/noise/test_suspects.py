import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray import PrefrayError
from prefray.noise.folds import assign_folds, cross_fitted
from prefray.noise.suspects import suspects
from tests.noise.helpers import COUNT, pairset, simulated


def scores_of(pairs, margins, held_out=True, findings=None):
    findings = findings or cross_fitted(pairs, margins / margins.std())
    ranked = suspects(pairs, margins.astype(float), findings, held_out)
    assert [s.score for s in ranked] == sorted((s.score for s in ranked), reverse=True)
    return np.array([s.score for s in sorted(ranked, key=lambda s: s.index)])


def test_scores_are_calibrated_chances_of_a_flip():
    margins, flipped = simulated(0.2)
    scores = scores_of(pairset(), margins)
    for low, high in [(0, 0.1), (0.1, 0.5), (0.5, 0.9), (0.9, 1)]:
        chosen = (low < scores) & (scores <= high)
        assert flipped[chosen].mean() == pytest.approx(scores[chosen].mean(), abs=0.05)


def test_memorised_margins_still_put_the_estimated_share_in_doubt():
    margins, _ = simulated(0.2)
    findings = cross_fitted(pairset(), margins / margins.std())
    margins = np.where(np.arange(COUNT) == 0, np.nan, margins + 20)
    scores = scores_of(pairset(), margins, held_out=False, findings=findings)
    assert scores.mean() == pytest.approx(0.2, abs=0.02)
    assert scores[0] == pytest.approx(findings.estimate.epsilon)


def test_other_votes_count_and_a_tie_is_never_suspect():
    margins, ids = simulated(0.2)[0], np.arange(COUNT)
    margins[:5] = 0
    keys = {"prompt_key": ids.copy(), "chosen_key": 2 * ids, "rejected_key": 2 * ids + 1}
    for name, values in zip(keys, ([0] * 4, [0, 0, 0, 1], [1, 1, 1, 0]), strict=True):
        keys[name][:4] = values
    pairs = pairset(label=np.where(ids == 4, 0.5, 1), **keys)
    rate = cross_fitted(pairs, margins / margins.std()).estimate.epsilon
    majority_wrong = rate**2 / (rate**2 + (1 - rate) ** 2)
    expected = [majority_wrong] * 3 + [1 - majority_wrong, 0]
    assert scores_of(pairs, margins)[:5] == pytest.approx(expected)


def test_the_soft_copy_counts_a_graded_label_once_and_keeps_labels_when_uninformed():
    margins, labels = simulated(0)[0].astype(float), np.ones(COUNT)
    margins[:3], labels[:3] = [0, 9, -30], [0.75, 0.5, 1]
    pairs = pairset(label=labels)
    ranked = suspects(pairs, margins, cross_fitted(pairs, margins / margins.std()), True)
    first = sorted(ranked, key=lambda suspect: suspect.index)[:3]
    softened = [suspect.softened(True)["soft_label"] for suspect in first]
    assert softened == pytest.approx([0.75, 0.5, 0], abs=0.05)
    assert [suspect.softened(False)["soft_label"] for suspect in first] == [0.75, 0.5, 1]


@given(st.lists(st.integers(0, 11), min_size=1, max_size=60), st.integers(2, 5), st.integers(0, 9))
def test_folds_keep_prompts_whole_and_none_is_empty(prompts, count, seed):
    prompts = np.array([*prompts[:16], *range(5)])
    folds = assign_folds(pairset(len(prompts), prompt_key=prompts), count, seed)
    assert set(folds) == set(range(count))
    assert len(set(zip(prompts, folds, strict=True))) == len(set(prompts))


def test_one_prompt_for_all_is_split_by_pair_with_repeats_together():
    ids = np.tile(np.arange(60), 2)
    pairs = pairset(120, prompt_key=0 * ids, chosen_key=2 * ids, rejected_key=2 * ids + 1)
    folds = assign_folds(pairs, 3, 0)
    assert np.bincount(folds).tolist() == [40] * 3
    assert (folds[:60] == folds[60:]).all()


def test_too_few_prompts_are_refused():
    with pytest.raises(PrefrayError, match=r"needs 3 different prompts or more.* has 2"):
        assign_folds(pairset(4, prompt_key=[0, 0, 1, 1]), 3, 0)
