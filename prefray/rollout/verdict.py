"""What a judge is asked about a prompt's replies, and what it finds."""

from dataclasses import dataclass

import numpy as np

from prefray.data.groups import Floats
from prefray.data.prompts import Prompt


@dataclass(frozen=True, slots=True)
class Case:
    """A prompt and its replies, as a judge reads them."""

    prompt: Prompt
    replies: list[str]


@dataclass(frozen=True, slots=True)
class Verdict:
    """A judge's answers on one case."""

    answers: Floats
    """From a pointwise judge, a score for each reply. From a pairwise one, at [i, j], the chance
    that i is the better when it is shown first. NaN where the judge failed."""
    asked: int
    error: str | None = None
    """One of the failures, if there are any."""

    @property
    def pairwise(self) -> bool:
        return self.answers.ndim == 2

    @property
    def failed(self) -> int:
        return int(np.isnan(self.answers).sum())

    def chances(self, penalties: Floats | float = 0) -> Floats:
        """At [i, j], the chance that reply i is better than reply j."""
        penalties = np.broadcast_to(penalties, len(self.answers))
        if not self.pairwise:
            return (1 + np.sign(gaps(self.answers - penalties))) / 2
        # Averaging the two orders cancels a leaning towards either place.
        return np.clip((1 + self.answers - self.answers.T) / 2 - gaps(penalties), 0, 1)

    def strengths(self, penalties: Floats | float = 0) -> Floats:
        """What ranks the replies: the score, or the mean chance against the others."""
        if not self.pairwise:
            return self.answers - penalties
        others = np.ma.masked_invalid(self.chances(penalties))
        others[np.diag_indices(len(others))] = np.ma.masked
        return others.mean(1).filled(np.nan)

    def disputed(self, first: int, second: int) -> bool:
        """Whether the judge named a winner, and changed its mind with the order."""
        return self.pairwise and bool(self.answers[first, second] != 0.5)


def gaps(values: Floats) -> Floats:
    return np.subtract.outer(values, values)
