"""Tokenised pairs: the records that pass between the driver and the roles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

type Ids = NDArray[np.int32]
type Floats = NDArray[np.float64]
type Logps = NDArray[np.float32]
"""Summed log-probabilities, a row for each pair: the chosen reply's, then the rejected one's."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply's tokens, and which of them are scored."""

    ids: Ids
    scored: NDArray[np.bool_]
    """False where a user or a tool speaks inside a reply of several turns."""


@dataclass(frozen=True, slots=True)
class Pair:
    """A prompt and two replies, as tokens."""

    row: int
    """Position in the input, from 0."""
    prompt: Ids
    chosen: Reply
    rejected: Reply
    label: float = 1.0
    """The chance that the chosen reply is the better one."""
    weight: float = 1.0

    @property
    def replies(self) -> tuple[Reply, Reply]:
        return self.chosen, self.rejected

    @property
    def lengths(self) -> tuple[int, int]:
        """Scored tokens in each reply."""
        return int(self.chosen.scored.sum()), int(self.rejected.scored.sum())


@dataclass(frozen=True, slots=True)
class Family:
    """The pairs of one row and prompt. Each reply is there once, however many pairs use it."""

    prompt: Ids
    replies: list[Reply]
    members: dict[int, list[int]]
    """For each pair's index in its batch, the places of its two replies in `replies`."""


def families(pairs: Sequence[Pair]) -> list[Family]:
    found: dict[tuple[int, bytes], tuple[Family, dict[bytes, int]]] = {}
    for index, pair in enumerate(pairs):
        new: tuple[Family, dict[bytes, int]] = Family(pair.prompt, [], {}), {}
        family, places = found.setdefault((pair.row, pair.prompt.tobytes()), new)
        for reply in pair.replies:
            place = places.setdefault(reply.ids.tobytes() + reply.scored.tobytes(), len(places))
            if place == len(family.replies):
                family.replies.append(reply)
            family.members.setdefault(index, []).append(place)
    return [family for family, _ in found.values()]


def shared_length(first: Ids, second: Ids) -> int:
    """How many tokens two sequences begin with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
