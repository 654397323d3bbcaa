"""A set of usable pairs, read from a memory-mapped token table as they are asked for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prefray.data.groups import Batch, Group, Indices
from prefray.data.pairs import Pair, pairs_in
from prefray.data.table import TokenTable


@dataclass(frozen=True, eq=False)
class PairSet:
    """Some of the usable pairs of a token table. A single reply is a pair with an empty second."""

    table: TokenTable
    """With rows numbered over all sources, and a `source` column."""
    numbers: Indices
    """The table's pairs that are in this set."""
    replies: int = 2
    """How many each example has."""

    def __len__(self) -> int:
        return len(self.numbers)

    def __iter__(self) -> Iterator[Pair]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Pair:
        return self.take([index])[0]

    @cached_property
    def parts(self) -> Indices:
        """For each pair, the table's numbers of its prompt, chosen reply and rejected reply."""
        return self.table.part_numbers(self.numbers)

    @cached_property
    def facts(self) -> list[NDArray[Any]]:
        return [self.column(name) for name in ("row", "label", "weight")]

    def batch(self, indices: Iterable[int], width: int | None = None) -> Batch:
        """These pairs as groups, in which each reply is read once."""
        indices = np.fromiter(indices, np.int64)
        width = width or self.replies
        parts = self.parts[indices, : 1 + width]
        rows, labels, weights = (fact[indices] for fact in self.facts)
        found: dict[tuple[int, int], dict[int, None]] = {}
        for row, (prompt, *replies) in zip(rows.tolist(), parts.tolist(), strict=True):
            found.setdefault((row, prompt), {}).update(dict.fromkeys(replies))
        numbers = {part: n for n, part in enumerate(p for own in found.values() for p in own)}
        groups = [
            Group(row, self.table.ids(prompt), list(map(self.table.reply, replies)))
            for (row, prompt), replies in found.items()
        ]
        places = np.array([numbers[part] for part in parts[:, 1:].ravel().tolist()], np.int64)
        return Batch(groups, places.reshape(-1, width), labels, weights)

    def take(self, indices: Iterable[int]) -> list[Pair]:
        return pairs_in(self.batch(indices, width=2))

    def arrow(self, name: str) -> pa.ChunkedArray:
        return self.table.column(name, self.numbers)

    def column(self, name: str) -> NDArray[Any]:
        return self.arrow(name).to_numpy()

    def cell(self, name: str, index: int) -> Any:
        return self.table.cell(name, int(self.numbers[index]))

    def where(self, mask: NDArray[np.bool_]) -> "PairSet":
        return replace(self, numbers=self.numbers[mask])

    def tokens(self) -> NDArray[np.int32]:
        """Each pair's size, with its prompt once."""
        replies = self.column("chosen_length") + self.column("rejected_length")
        return self.column("prompt_length") + replies

    def longest_sequence(self) -> int:
        """The most tokens of a prompt with one reply."""
        replies = np.maximum(self.column("chosen_length"), self.column("rejected_length"))
        return int(np.max(self.column("prompt_length") + replies))
