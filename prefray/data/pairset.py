"""A set of usable pairs, read from memory-mapped tables as they are asked for."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from prefray.data.pairs import Pair, Reply

type Indices = NDArray[np.int64]


@dataclass(frozen=True, eq=False)
class PairSet:
    """Some of the usable pairs of a table."""

    table: pa.Table
    """As data/table.py writes it, with rows numbered over all sources, and a `source` column."""
    lines: Indices
    """The table's lines that are in this set."""

    def __len__(self) -> int:
        return len(self.lines)

    def __iter__(self) -> Iterator[Pair]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Pair:
        line = int(self.lines[index])

        def cell(name: str) -> Any:
            return self.table[name][line]

        ids = cell("ids").values.to_numpy()
        start, middle = cell("prompt_length").as_py(), cell("chosen_length").as_py()
        replies = ids[start:]
        scored = np.ones(len(replies), bool)
        scored[cell("unscored").values.to_numpy()] = False
        return Pair(
            row=cell("row").as_py(),
            prompt=ids[:start],
            chosen=Reply(replies[:middle], scored[:middle]),
            rejected=Reply(replies[middle:], scored[middle:]),
            label=cell("label").as_py(),
            weight=cell("weight").as_py(),
        )

    def take(self, indices: Iterable[int]) -> list[Pair]:
        return [self[index] for index in indices]

    def column(self, name: str) -> NDArray[Any]:
        return self.table[name].take(self.lines).to_numpy()

    def where(self, mask: NDArray[np.bool_]) -> "PairSet":
        return replace(self, lines=self.lines[mask])

    def tokens(self) -> NDArray[np.int32]:
        """Each pair's size, with its prompt once."""
        replies = self.column("chosen_length") + self.column("rejected_length")
        return self.column("prompt_length") + replies
