"""Groups and batches of tokens: the records that pass between the driver and the workers."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

type Ids = NDArray[np.int32]
type Indices = NDArray[np.int64]
type Floats = NDArray[np.float64]
type Scores = NDArray[np.float32]
"""What a model gives for replies: each one's summed log-probability, or a head's reward."""
type States = NDArray[np.float16]
"""A model's pooled hidden state for each reply."""


@dataclass(frozen=True, slots=True)
class Reply:
    """A reply's tokens, and which of them are scored."""

    ids: Ids
    scored: NDArray[np.bool_]
    """False where a user or a tool speaks inside a reply of several turns."""

    @property
    def length(self) -> int:
        """The number of scored tokens."""
        return int(np.count_nonzero(self.scored))


@dataclass(frozen=True, slots=True)
class Group:
    """A prompt with one or more replies: the unit that is stored, scored and cached."""

    row: int
    """Position in the input, from 0."""
    prompt: Ids
    replies: Sequence[Reply]


@dataclass(frozen=True)
class Batch:
    """Groups, and the examples that an objective makes of their replies.

    An example is one term of the loss: a single reply, a pair, or a ranking. Many examples may
    use one reply, which is still scored once.
    """

    groups: Sequence[Group]
    reply_numbers: Indices
    """A row for each example, with the numbers of its replies. Replies are numbered through the
    groups in order. A ranking that is shorter than the others is padded with -1."""
    labels: Floats
    """For a pair, the chance that its first reply is the better one."""
    weights: Floats

    def __len__(self) -> int:
        return len(self.reply_numbers)

    @cached_property
    def replies(self) -> list[tuple[Group, Reply]]:
        return [(group, reply) for group in self.groups for reply in group.replies]

    @property
    def lengths(self) -> Indices:
        """The scored tokens of each example's replies, and 0 for padding."""
        return np.array([*(reply.length for _, reply in self.replies), 0])[self.reply_numbers]

    @property
    def rows(self) -> list[int]:
        return [self.replies[number][0].row for number in self.reply_numbers[:, 0]]

    def take(self, examples: Sequence[int]) -> Self:
        """These examples, with only the replies that they use."""
        numbers = self.reply_numbers[examples]
        used = np.unique(numbers[numbers >= 0])
        renumbered = np.where(numbers < 0, -1, np.searchsorted(used, numbers))
        groups = select(self.groups, used)
        return type(self)(groups, renumbered, self.labels[examples], self.weights[examples])

    def __add__(self, other: Self) -> Self:
        shifted = np.where(other.reply_numbers < 0, -1, other.reply_numbers + len(self.replies))
        return type(self)(
            [*self.groups, *other.groups],
            np.concatenate([self.reply_numbers, shifted]),
            np.concatenate([self.labels, other.labels]),
            np.concatenate([self.weights, other.weights]),
        )


def select(groups: Sequence[Group], numbers: Iterable[int]) -> list[Group]:
    """The replies with these numbers, in this order, each still with its prompt."""
    return next(select_each(groups, [numbers]))


def select_each(groups: Sequence[Group], lists: Iterable[Iterable[int]]) -> Iterator[list[Group]]:
    owners = [(index, reply) for index, group in enumerate(groups) for reply in group.replies]
    for numbers in lists:
        runs = itertools.groupby((owners[number] for number in numbers), lambda owner: owner[0])
        yield [replace(groups[index], replies=[reply for _, reply in run]) for index, run in runs]


def by_group(scores: Scores, groups: Sequence[Group]) -> list[Scores]:
    """Split the scores of all replies into those of each group."""
    return np.split(scores, np.cumsum([len(group.replies) for group in groups], dtype=int))[:-1]


def shared_length(first: Ids, second: Ids) -> int:
    """How many tokens two sequences begin with in common."""
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
