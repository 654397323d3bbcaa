from math import nan

import numpy as np
import pytest

from prefray.rollout.verdict import Verdict
from prefray.rollout.winrate import wilson, win_rate


def test_a_tie_is_half_a_win_and_a_failure_is_left_out():
    scores = [[2, 1], [5, 0], [1, 1], [0, 3], [nan, 0]]
    result = win_rate([Verdict(np.array(row, float), 2) for row in scores])
    assert (result["win_rate"], result["prompts"]) == (0.625, 4)
    assert (result["score"], result["start_score"]) == (2, 1)


def test_a_pairwise_judge_gives_wins_and_no_score():
    result = win_rate([Verdict(np.array([[0.5, 0.9], [0.7, 0.5]]), 2)])
    assert (result["win_rate"], result["score"]) == (1, None)


def test_with_nothing_judged_there_is_no_rate():
    assert win_rate([Verdict(np.array([nan, 1]), 2)])["win_rate_low"] is None


@pytest.mark.parametrize(("wins", "count"), [(81, 263), (15, 148), (1, 29)])
def test_the_interval_ends_where_a_score_test_would_reject(wins, count):
    for edge in wilson(wins / count, count):
        z = abs(wins - count * edge) / np.sqrt(count * edge * (1 - edge))
        assert z == pytest.approx(1.96, abs=1e-3)


def test_the_interval_has_width_at_a_clean_sweep():
    assert wilson(1, 20) == pytest.approx((20 / (20 + 1.96**2), 1), abs=1e-4)
