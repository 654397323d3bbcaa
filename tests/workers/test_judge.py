import asyncio
import sys

import numpy as np
import pytest
import torch

from prefray.config.online import JudgeConfig
from prefray.errors import PrefrayError
from prefray.rollout.judges.factory import judge_factory
from prefray.rollout.verdict import Case
from prefray.workers.judge import JudgeWorker
from tests.rollout.helpers import make_prompt

CASES = [
    Case(make_prompt("one", answer="bb"), ["a", "bb"]),
    Case(make_prompt("two", answer="ccc"), ["ccc", "ccc", ""]),
]
REWARDS = """
from dataclasses import dataclass
from beside_the_judge import BONUS

def score(prompts, replies, scale=1):
    return [scale * len(reply) + BONUS for reply in replies]

@dataclass
class Scaled:
    scale: float

    def __call__(self, prompts, replies):
        return score(prompts, replies, self.scale)
"""


def judged(function=None, **settings):
    verdicts = JudgeWorker(judge_factory(JudgeConfig(**settings), function)).judge(CASES)
    return [np.nan_to_num(v.answers, nan=-1).tolist() for v in verdicts], verdicts[-1].error


@pytest.mark.parametrize("name", ["score", "Scaled"])
def test_a_function_or_class_in_a_file_takes_options(tmp_path, name):
    (tmp_path / "rewards.py").write_text(REWARDS)
    (tmp_path / "beside_the_judge.py").write_text("BONUS = 10")
    path = f"{tmp_path}/rewards.py:{name}"
    assert judged(path=path, options={"scale": "2"}) == ([[12, 14], [16, 16, 10]], None)


def test_a_function_may_ask_for_the_rows_and_be_asynchronous():
    async def exact(prompts, replies, rows):
        assert prompts == ["one", "one", "two", "two", "two"]
        return torch.tensor([row["answer"] == x for row, x in zip(rows, replies, strict=True)])

    assert judged(exact) == ([[0, 1], [1, 1, 0]], None)


def test_a_pairwise_function_gets_both_orders_of_replies_that_differ():
    def longer(prompts, first, second):
        return [len(a) > len(b) for a, b in zip(first, second, strict=True)]

    assert judged(longer)[0] == [[[0.5, 0], [1, 0.5]], [[0.5, 0.5, 1], [0.5, 0.5, 1], [0, 0, 0.5]]]
    assert "not a chance from 0 to 1" in judged(lambda p, first, second: [7] * len(p))[1]


def test_a_reply_that_breaks_the_judge_costs_only_its_own_prompt():
    answers, error = judged(lambda _, replies: [6 / len(reply) for reply in replies])
    assert answers == [[6, 3], [-1, -1, -1]] and "ZeroDivisionError" in error


def test_a_judge_that_calls_exit_has_only_failed():
    assert judged(lambda *_: sys.exit()) == ([[-1] * 2, [-1] * 3], "RuntimeError: it called exit")


def test_an_asynchronous_class_keeps_its_event_loop():
    class Loops:
        def __init__(self):
            self.seen = set()

        async def __call__(self, prompts, replies):
            self.seen.add(asyncio.get_running_loop())
            return [len(self.seen)] * len(replies)

    judge = JudgeWorker(judge_factory(JudgeConfig(), Loops))
    assert [judge.judge(CASES)[0].answers[0] for _ in range(2)] == [1, 1]


def test_what_is_not_a_finite_number_is_a_failure():
    odd = [None, 2, float("nan"), float("inf"), 3]
    assert judged(lambda *_: odd)[0] == [[-1, 2], [-1, -1, 3]]
    assert judged(lambda *_: [1]) == (
        [[-1] * 2, [-1] * 3],
        "ValueError: it returned 1 values for 3 prompts",
    )


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "cannot read the judge.*No such file"),
        ("def score(:", "cannot read the judge.*line 1"),
        ("import absent_module", "cannot load the judge.*absent_module"),
        ("other = 1", "cannot load the judge.*no attribute 'score'"),
        ("def score(prompts, completions, answer, **_): pass", "`rows` for the input's columns"),
        ("def score(replies): pass", r"this one takes \(replies\)"),
    ],
)
def test_a_judge_that_cannot_work_is_refused_at_the_start(tmp_path, source, message):
    if source:
        (tmp_path / "rewards.py").write_text(source)
    with pytest.raises(PrefrayError, match=message):
        judged(path=f"{tmp_path}/rewards.py:score")


def test_a_judge_must_be_named_once():
    with pytest.raises(PrefrayError, match="a judge is required"):
        judged()
    with pytest.raises(PrefrayError, match="no effect"):
        judged(len, type="classifier", name="some/model")
