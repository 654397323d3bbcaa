"""The token table: a line for each row of the input, with each of its texts once.

A line's `parts` are its prompt and its replies. Its `pairs` name their parts by index, so a row of
K replies holds K replies' tokens, and a few bytes for each comparison. Where pairs are cut to
length in different ways, a row has several prompts, and each of them has its own replies.
"""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from prefray.data.groups import Ids, Indices, Reply

SIDES = ("prompt", "chosen", "rejected")
PART = pa.struct(
    {
        "ids": pa.list_(pa.int32()),
        "unscored": pa.list_(pa.int32()),  # Places in `ids`.
        "length": pa.int32(),
        "cut": pa.bool_(),
        "text": pa.large_string(),  # As data/text.py writes it, before any cut.
        "key": pa.uint64(),  # A hash of the text before any cut, by which repeats are found.
    }
)
PAIR = pa.struct(
    {
        "skipped": pa.string(),  # The reason. If there is one, the other fields are null.
        **dict.fromkeys(SIDES, pa.int16()),
        "label": pa.float64(),
        "remarks": pa.string(),  # What else the pair is counted under, a line for each.
        "strings_as_chat": pa.bool_(),  # Null unless the row gave plain strings.
    }
)
PAIR_FIELDS = set(PAIR.names)
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "form": pa.string(),
        "weight": pa.float64(),
        "annotator": pa.string(),
        "id": pa.string(),
        "record": pa.string(),  # Only where the row is read for its prompt; see data/prompts.py.
        "parts": pa.list_(PART),
        "pairs": pa.list_(PAIR),
    }
)


class TokenTable:
    """Reads a table by pair or by part. Both are numbered through all lines, in order."""

    def __init__(self, lines: pa.Table) -> None:
        self.lines = lines
        self.parts, self.pairs = (flattened(lines, name) for name in ("parts", "pairs"))
        parts, pairs = (pc.list_value_length(lines[name]).to_numpy() for name in ("parts", "pairs"))
        self.line_of_pair = np.repeat(np.arange(len(lines), dtype=np.int32), pairs)
        self.first_part_of_line = np.cumsum(parts) - parts

    def __len__(self) -> int:
        """The number of pairs, skipped ones too."""
        return len(self.pairs)

    def usable(self) -> Indices:
        return np.flatnonzero(self.pairs["skipped"].is_null())

    def part_numbers(self, pairs: Indices) -> Indices:
        """A row for each usable pair: its prompt, its chosen reply and its rejected one."""
        sides = [self.pairs[side].take(pairs).to_numpy() for side in SIDES]
        return np.stack(sides, axis=1) + self.first_part_of_line[self.line_of_pair[pairs], None]

    def column(self, name: str, pairs: Indices) -> pa.ChunkedArray:
        """For each pair: a field of its own, of its line, or of a part, as in `chosen_length`."""
        if name in PAIR_FIELDS:
            return self.pairs[name].take(pairs)
        if name in self.lines.column_names:
            return self.lines[name].take(self.line_of_pair[pairs])
        side, _, field = name.partition("_")
        return self.parts[field].take(self.part_numbers(pairs)[:, SIDES.index(side)])

    def cell(self, name: str, pair: int) -> Any:
        """A field of one pair, or of its line."""
        if name in PAIR_FIELDS:
            return self.pairs[name][pair].as_py()
        return self.lines[name][int(self.line_of_pair[pair])].as_py()

    def with_pairs(self, **fields: pa.Array) -> "TokenTable":
        """A table in which these fields of all pairs are replaced."""
        columns = [fields.get(name, self.pairs[name].combine_chunks()) for name in PAIR.names]
        ends = np.cumsum(pc.list_value_length(self.lines["pairs"]).to_numpy())
        pairs = pa.StructArray.from_arrays(columns, fields=list(PAIR))
        lists = pa.ListArray.from_arrays(np.append(0, ends).astype(np.int32), pairs)
        return TokenTable(
            self.lines.set_column(self.lines.column_names.index("pairs"), "pairs", lists)
        )

    def largest_id(self) -> int:
        return pc.max(pc.list_flatten(self.parts["ids"])).as_py()

    def ids(self, part: int) -> Ids:
        return self.parts["ids"][part].values.to_numpy()

    def reply(self, part: int) -> Reply:
        scored = np.ones(len(ids := self.ids(part)), bool)
        scored[self.parts["unscored"][part].values.to_numpy()] = False
        return Reply(ids, scored)


def flattened(lines: pa.Table, name: str) -> pa.Table:
    """The entries of a column of lists as a table, which still points into the mapped file."""
    entries = pc.list_flatten(lines[name])
    return pa.table(entries.flatten(), names=[field.name for field in entries.type])
