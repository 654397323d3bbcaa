import numpy as np
import pytest

from prefray.data.groups import select
from prefray.driver.reference_scores import Prefetcher, ReferenceScores
from prefray.driver.score_cache import ScoreCache
from tests.helpers import prepare


class Recorder:
    """Stands for a reference with one actor, whose score of a reply is the sum of its ids."""

    turns = (None,)

    def __init__(self):
        self.asked = []

    def score(self, groups):
        self.asked.append(sums(groups))
        return type("Answer", (), {"by_reply": lambda _: np.float32(sums(groups))})()


def sums(groups):
    return [int(reply.ids.sum()) for group in groups for reply in group.replies]


def ranking(count):
    replies = [" red" * (n + 1) for n in range(count)]
    return prepare([{"prompt": "7:", "responses": replies, "ranks": list(range(count))}])[0]


def run(scores, cache):
    order = scores.order
    scores.look_up(cache)
    for ready in Prefetcher(recorder := Recorder(), cache, False).batches(scores, order):
        expected = np.array(sums(ready.batch.groups))[ready.batch.reply_numbers]
        np.testing.assert_array_equal(ready.reference, expected)
    return recorder.asked


@pytest.mark.parametrize("count", [2, 8, 64])
def test_each_reply_is_scored_once_however_its_pairs_are_shuffled(count, tmp_path):
    pairs, cache = ranking(count), ScoreCache(tmp_path, "a")
    order = np.array_split(np.random.default_rng(0).permutation(len(pairs)), -(-len(pairs) // 5))
    scores = ReferenceScores(pairs, order * 2)
    assert sum(map(len, run(scores, cache))) == count
    assert scores.is_complete and not scores.missing
    assert run(ReferenceScores(pairs, order), cache) == []


def test_what_the_reference_is_asked_does_not_depend_on_a_partly_filled_cache(tmp_path):
    pairs, cache = ranking(4), ScoreCache(tmp_path, "a")
    order = [np.array([0]), np.array([5, 1])]
    cold = run(ReferenceScores(pairs, order), ScoreCache(None, ""))
    some = select(pairs.batch(range(6)).groups, [0, 1, 2])
    cache.put(some, np.float32(sums(some)))
    assert run(ReferenceScores(pairs, order), cache) == cold[1:]


def test_a_checkpoint_keeps_the_score_of_a_reply_whose_pairs_are_still_to_come():
    pairs, cache = ranking(4), ScoreCache(None, "")
    first, second = ReferenceScores(pairs, [np.array([0])]), ReferenceScores(pairs, [np.arange(6)])
    run(first, cache)
    second.load_state_dict(first.state_dict())
    assert sum(map(len, run(second, cache))) == 2
