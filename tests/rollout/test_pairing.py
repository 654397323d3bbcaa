from math import nan

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prefray.config.online import OnlineConfig
from prefray.rollout.pairing import choose
from prefray.rollout.verdict import Verdict


def chosen(answers, replies=None, ended=None, **settings):
    replies = replies or [f"reply {index}" for index in range(len(answers))]
    verdict = Verdict(np.array(answers, float), asked=len(answers))
    return choose(verdict, replies, ended or [True] * len(replies), OnlineConfig(**settings))


def test_only_unequal_finite_scores_make_a_preference():
    assert chosen([1, 1]) == ([], {"ties": 1})
    assert chosen([nan, -2]) == ([], {})
    assert chosen([0, 3]) == ([(1, 0, 1)], {})


def test_identical_and_empty_replies_make_none_even_with_a_noisy_judge():
    assert chosen([0, 3], ["same", "same"]) == ([], {"identical": 1})
    assert chosen([0, 3, 9, 1], ["same", "same", " ", "other"])[0] == [(1, 3, 1)]


@given(st.lists(st.sampled_from([nan, -1, 0, 0.5, 2]), min_size=2, max_size=6))
def test_pairs_are_the_extremes_or_every_two_that_differ(scores):
    better = {(a, b, 1) for a, x in enumerate(scores) for b, y in enumerate(scores) if x > y}
    every, lost = chosen(scores, pairs="all")
    judged = int(np.isfinite(scores).sum())
    assert set(every) == better and len(every) + lost.total() == judged * (judged - 1) // 2
    extremes = [(scores[a], scores[b]) for a, b, _ in chosen(scores)[0]]
    assert extremes == ([(np.nanmax(scores), np.nanmin(scores))] if better else [])


def test_the_penalty_falls_on_a_reply_that_never_ends():
    assert chosen([1, 0.8], ended=[False, True])[0] == [(0, 1, 1)]
    assert chosen([1, 0.8], ended=[False, True], unfinished_penalty=0.5)[0] == [(1, 0, 1)]
    pairwise = [[0.5, 0.5], [0.5, 0.5]]
    assert chosen(pairwise, ended=[False, True], unfinished_penalty=0.25)[0] == [(1, 0, 0.75)]


@pytest.mark.parametrize(
    ("forward", "backward", "expected"),
    [
        (1, 0, [(0, 1, 1)]),
        (0.5, 1, [(1, 0, 0.75)]),
        (0.875, 0.625, [(0, 1, 0.625)]),
        (1, 1, [(0, 1, 0.5)]),
        (0.5, 0.5, []),
        (1, nan, []),
    ],
)
def test_the_two_orders_of_a_pairwise_judge_make_a_soft_label(forward, backward, expected):
    assert chosen([[0.5, forward], [backward, 0.5]])[0] == expected


def test_a_pairwise_judge_ranks_by_wins():
    quality = np.array([1, 3, 0, 2])
    assert chosen(quality[:, None] > quality)[0] == [(1, 2, 1)]
