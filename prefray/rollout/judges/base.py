"""What every kind of judge does."""

from collections.abc import Sequence
from typing import Any, Protocol

from prefray.data.prompts import Prompt


class JudgeBackend(Protocol):
    """One kind of judge: a function, a classifier or a model behind a URL."""

    pairwise: bool

    def __call__(self, prompts: list[Prompt], *replies: list[str]) -> Sequence[Any]:
        """Pointwise, it gets one list of replies and scores each. Pairwise, it gets two, and gives
        the chance that the first is the better. None, NaN or an exception marks a failure."""
