"""Says which of a prompt's replies are better."""

import itertools
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from prefray.model.load import Precision
from prefray.online.judges.brief import Brief
from prefray.online.verdict import Case, Verdict


class Judged(NamedTuple):
    verdicts: list[Verdict]
    error: str | None
    """The last failure, if there was one."""
    seconds: float


class Judge:
    def __init__(self, brief: Brief, precision: Precision = "fp32") -> None:
        self.referee = brief(precision)
        self.error: str | None = None

    def judge(self, cases: Sequence[Case]) -> Judged:
        """A failure is never raised. It becomes NaN, and the driver decides when to give up."""
        started, self.error = time.perf_counter(), None
        verdicts = self.verdicts(cases)
        return Judged(verdicts, self.error, time.perf_counter() - started)

    def verdicts(self, cases: Sequence[Case]) -> list[Verdict]:
        questions = [self.questions(case) for case in cases]
        asked = [
            (case.prompt, *(case.replies[index] for index in question))
            for case, own in zip(cases, questions, strict=True)
            for question in own
        ]
        try:
            answers = iter(self.answers(asked))
        except Exception as error:
            self.error = f"{type(error).__name__}: {error}"
            if len(cases) > 1:  # One reply that the judge cannot take must not cost the others.
                return [self.verdicts([case])[0] for case in cases]
            answers = itertools.repeat(math.nan)
        verdicts = []
        for case, own in zip(cases, questions, strict=True):
            table = np.full([len(case.replies)] * (1 + self.referee.pairwise), 0.5)
            for question in own:
                table[question] = next(answers)
            verdicts.append(Verdict(table, len(own)))
        return verdicts

    def questions(self, case: Case) -> list[tuple[int, ...]]:
        """Each reply; or every two that differ, in both orders."""
        replies = case.replies
        if not self.referee.pairwise:
            return [(index,) for index in range(len(replies))]
        ordered = itertools.permutations(range(len(replies)), 2)
        return [(a, b) for a, b in ordered if replies[a] != replies[b]]

    def answers(self, asked: list[tuple[Any, ...]]) -> list[float]:
        if not asked:
            return []
        given = list(self.referee(*map(list, zip(*asked, strict=True))))
        if len(given) != len(asked):
            raise ValueError(f"it returned {len(given)} values for {len(asked)} prompts")
        return list(map(self.number, given))

    def number(self, answer: Any) -> float:
        if isinstance(answer, Exception):
            self.error = str(answer)
            return math.nan
        value = math.nan if answer is None else float(answer)
        if 0 <= value <= 1 if self.referee.pairwise else math.isfinite(value):
            return value
        wanted = "a chance from 0 to 1" if self.referee.pairwise else "a finite number"
        self.error = f"it returned {answer}, not {wanted}"
        return math.nan
