"""Says which of a prompt's replies are better."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from prefray.model.load import Precision
from prefray.rollout.judges.factory import JudgeFactory
from prefray.rollout.verdict import Case, Verdict

type Question = tuple[int, ...]
"""The place of one reply, or of two in the order in which they are shown."""


class JudgeWorker:
    """Puts each case's questions to the judge, and collects the answers in verdicts."""

    def __init__(self, judge_factory: JudgeFactory, precision: Precision = "fp32") -> None:
        self.backend = judge_factory(precision)

    def judge(self, cases: Sequence[Case]) -> list[Verdict]:
        """A failure is never raised. It becomes NaN, and the driver decides when to give up."""
        asked = [
            (case.prompt, *(case.replies[index] for index in question))
            for case in cases
            for question in self.questions(case)
        ]
        try:
            answers = self.answers(asked) if asked else []
        except (Exception, SystemExit) as error:  # It may run the code in a reply.
            if len(cases) > 1:  # One reply that the judge cannot take must not cost the others.
                return [self.judge([case])[0] for case in cases]
            answers = [
                error if isinstance(error, Exception) else RuntimeError("it called exit")
            ] * len(asked)
        remaining = iter(answers)
        return [
            self.verdict(c, dict(zip(self.questions(c), remaining, strict=False))) for c in cases
        ]

    def questions(self, case: Case) -> list[Question]:
        """Each reply; or every two that differ, in both orders."""
        replies = case.replies
        if not self.backend.pairwise:
            return [(index,) for index in range(len(replies))]
        ordered = itertools.permutations(range(len(replies)), 2)
        return [(a, b) for a, b in ordered if replies[a] != replies[b]]

    def answers(self, asked: list[tuple[Any, ...]]) -> list[Any]:
        answers = list(self.backend(*map(list, zip(*asked, strict=True))))
        if len(answers) != len(asked):
            raise ValueError(f"it returned {len(answers)} values for {len(asked)} prompts")
        return answers

    def verdict(self, case: Case, answers: dict[Question, Any]) -> Verdict:
        table, failure = np.full([len(case.replies)] * (1 + self.backend.pairwise), 0.5), None
        for question, answer in answers.items():
            try:
                table[question] = self.number(answer)
            except Exception as error:
                table[question], failure = math.nan, f"{type(error).__name__}: {error}"
        return Verdict(table, len(answers), failure)

    def number(self, answer: Any) -> float:
        if isinstance(answer, Exception):
            raise answer
        value = math.nan if answer is None else float(answer)
        if self.backend.pairwise and not 0 <= value <= 1:
            raise ValueError(f"it returned {answer}, not a chance from 0 to 1")
        if not math.isfinite(value):
            raise ValueError(f"it returned {answer}, not a finite number")
        return value
