"""A pair by itself, as the Python API gives it, and the way to a batch of groups and back."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prefray.data.groups import Batch, Group, Ids, Reply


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
        return self.chosen.length, self.rejected.length


def batch_of(pairs: Sequence[Pair]) -> Batch:
    """The pairs of one row and prompt become one group, which has each of their replies once."""
    found: dict[tuple[int, bytes], tuple[Pair, dict[bytes, Reply]]] = {}
    keys = []
    for pair in pairs:
        group = pair.row, pair.prompt.tobytes()
        replies = found.setdefault(group, (pair, {}))[1]
        for reply in pair.replies:
            keys.append((group, key := reply.ids.tobytes() + reply.scored.tobytes()))
            replies.setdefault(key, reply)
    distinct = ((group, key) for group, (_, replies) in found.items() for key in replies)
    numbers = {key: number for number, key in enumerate(distinct)}
    return Batch(
        [Group(first.row, first.prompt, list(own.values())) for first, own in found.values()],
        np.array([numbers[key] for key in keys], np.int64).reshape(-1, 2),
        np.array([pair.label for pair in pairs], np.float64),
        np.array([pair.weight for pair in pairs], np.float64),
    )


def pairs_in(batch: Batch) -> list[Pair]:
    pairs = []
    facts = (batch.reply_numbers.tolist(), batch.labels.tolist(), batch.weights.tolist())
    for (first, second), label, weight in zip(*facts, strict=True):
        (group, chosen), (_, rejected) = batch.replies[first], batch.replies[second]
        pairs.append(Pair(group.row, group.prompt, chosen, rejected, label, weight))
    return pairs
