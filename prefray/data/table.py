"""Tokenise a part into an Arrow file, with a line for each pair, usable or not."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from prefray.data.containers import BadFile
from prefray.data.fields import BadRow, checked_size, is_blank
from prefray.data.messages import Message
from prefray.data.parallel import parallel_map
from prefray.data.preference import Preference, Unusable
from prefray.data.recognise import Recogniser
from prefray.data.sources import Part
from prefray.data.text import written
from prefray.data.tokenise import Tokenised, Tokeniser
from prefray.errors import PrefrayError

BATCH_ITEMS, BATCH_CHARS = 256, 1 << 20
SCHEMA = pa.schema(
    {
        "row": pa.int64(),
        "form": pa.string(),
        "skipped": pa.string(),  # The reason. If there is one, the other columns are null.
        "ids": pa.list_(pa.int32()),  # The prompt, then the chosen reply, then the rejected one.
        "unscored": pa.list_(pa.int32()),  # Places in the two replies, taken together.
        "prompt_length": pa.int32(),
        "chosen_length": pa.int32(),
        "rejected_length": pa.int32(),
        "largest_id": pa.int32(),
        "label": pa.float64(),
        "weight": pa.float64(),
        "annotator": pa.string(),
        "text": pa.large_string(),  # As data/text.py writes it, before any cut.
        "prompt_cut": pa.bool_(),
        "reply_cut": pa.bool_(),
        "remarks": pa.string(),  # What else the pair is counted under, a line for each.
        "strings_as_chat": pa.bool_(),  # Null unless the row gave plain strings.
        # Hashes of the text before any cut, by which repeats are found.
        "prompt_key": pa.uint64(),
        "chosen_key": pa.uint64(),
        "rejected_key": pa.uint64(),
    }
)


class Raw(NamedTuple):
    """A row as it was read, with its place."""

    row: int
    place: str
    value: Mapping[str, Any]


class Entry(NamedTuple):
    """One of a row's preferences, or why it is unusable."""

    row: int
    form: str
    preference: Preference | Unusable


def write_table(part: Part, recogniser: Recogniser, tokeniser: Tokeniser, path: Path) -> None:
    convert = partial(converted, part.name, recogniser, tokeniser)
    with pa.ipc.new_file(path, SCHEMA) as writer:
        for table in parallel_map(convert, batched(raw_rows(part, recogniser))):
            writer.write_table(table)


def converted(name: str, recogniser: Recogniser, tokeniser: Tokeniser, rows: list[Raw]) -> pa.Table:
    def entries() -> Iterator[tuple[Entry, int]]:
        for row, place, value in rows:
            try:
                form, preferences = recogniser.read(value)
            except BadRow as error:
                raise located(error, name, place, row) from None
            yield from ((Entry(row, form, found), characters(found)) for found in preferences)

    def tokenised(batch: list[Entry]) -> pa.RecordBatch:
        pairs = tokeniser([entry.preference for entry in batch])
        return pa.RecordBatch.from_pylist(list(map(line, batch, pairs)), SCHEMA)

    return pa.Table.from_batches(map(tokenised, batched(entries())), SCHEMA)


def raw_rows(part: Part, recogniser: Recogniser) -> Iterator[tuple[Raw, int]]:
    row, place = 0, ""
    try:
        for place, value in part.rows(recogniser.is_header):
            size = checked_size(value)
            if not all(map(is_blank, value.values())):
                yield Raw(row, place, value), size
                row += 1
    except (BadRow, BadFile) as error:
        place = error.place if isinstance(error, BadFile) else place
        raise located(error, part.name, place, row) from None


def located(error: Exception, name: str, place: str, row: int) -> PrefrayError:
    if place.startswith("line"):
        place += f" (row {row})"
    return PrefrayError(f"{', '.join(filter(None, [name, place]))}: {error}")


def characters(found: Preference | Unusable) -> int:
    turns = [] if isinstance(found, Unusable) else found.prompt + found.chosen + found.rejected
    return sum(len(turn["content"]) for turn in turns)


def batched[T](items: Iterator[tuple[T, int]]) -> Iterator[list[T]]:
    """Batches of bounded text, since a tokenizer needs some hundred bytes for each token."""
    batch, total = [], 0
    for item, size in items:
        batch.append(item)
        total += size
        if len(batch) == BATCH_ITEMS or total > BATCH_CHARS:
            yield batch
            batch, total = [], 0
    if batch:
        yield batch


def line(entry: Entry, pair: Tokenised | Unusable) -> dict[str, Any]:
    preference = entry.preference
    if isinstance(pair, Unusable) or isinstance(preference, Unusable):
        return {"row": entry.row, "form": entry.form, "skipped": str(pair)}
    ids = np.concatenate([pair.prompt, pair.chosen.ids, pair.rejected.ids])
    scored = np.concatenate([pair.chosen.scored, pair.rejected.scored])
    return {
        "row": entry.row,
        "form": f"{entry.form}, as {'a chat' if preference.chat else 'raw text'}",
        "ids": ids,
        "unscored": (~scored).nonzero()[0].astype(np.int32),
        "prompt_length": len(pair.prompt),
        "chosen_length": len(pair.chosen.ids),
        "rejected_length": len(pair.rejected.ids),
        "largest_id": int(ids.max()),
        "label": preference.label,
        "weight": preference.weight,
        "annotator": preference.annotator,
        "text": written(preference),
        "prompt_cut": pair.prompt_cut,
        "reply_cut": pair.reply_cut,
        "remarks": "\n".join(preference.remarks + pair.remarks) or None,
        "strings_as_chat": preference.chat if preference.from_strings else None,
        "prompt_key": key(preference.prompt),
        "chosen_key": key(preference.chosen),
        "rejected_key": key(preference.rejected),
    }


def key(turns: Sequence[Message]) -> int:
    parts = (turn["content"].strip() + str(turn.get("tool_calls", "")) for turn in turns)
    return xxhash.xxh3_64_intdigest("\0".join(parts).encode())
