"""Convert the rows of a file into lines of the token table, in batches and on all cores."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from prefray.data.containers import BadFile
from prefray.data.conversation import LEFT_OUT, REWRITTEN
from prefray.data.fields import BadRow, checked_size, is_blank
from prefray.data.messages import Message
from prefray.data.parallel import parallel_map
from prefray.data.pieces import Piece, Tokenised
from prefray.data.preference import Preference, Unusable
from prefray.data.recognise import Recogniser
from prefray.data.sources import RowReader
from prefray.data.table import SCHEMA
from prefray.data.text import written
from prefray.data.tokenise import Tokeniser
from prefray.errors import PrefrayError

BATCH_ITEMS, BATCH_CHARS = 256, 1 << 20


class Raw(NamedTuple):
    """A row as it was read, with its place."""

    row: int
    place: str
    value: Mapping[str, Any]


class Entry(NamedTuple):
    """A row's form, and each of its preferences or why that is unusable."""

    row: int
    form: str
    preferences: Sequence[Preference | Unusable]


def write_table(part: RowReader, recogniser: Recogniser, tokeniser: Tokeniser, path: Path) -> None:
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
            yield Entry(row, form, preferences), sum(map(characters, preferences))

    def tokenised(batch: list[Entry]) -> pa.RecordBatch:
        pairs = tokeniser([entry.preferences for entry in batch])
        for index, (entry, (first, *_)) in enumerate(zip(batch, pairs, strict=True)):
            found, failed = entry.preferences[0], isinstance(first, Unusable) and first.args[0]
            if (
                isinstance(found, Preference)
                and failed in (LEFT_OUT, REWRITTEN)
                and (others := recogniser.instead(found))
            ):
                batch[index], pairs[index] = (
                    entry._replace(preferences=others),
                    tokeniser([others])[0],
                )
        return pa.RecordBatch.from_pylist(list(map(line, batch, pairs)), SCHEMA)

    return pa.Table.from_batches(map(tokenised, batched(entries())), SCHEMA)


def raw_rows(part: RowReader, recogniser: Recogniser) -> Iterator[tuple[Raw, int]]:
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


def line(entry: Entry, tokenised: Sequence[Tokenised | Unusable]) -> dict[str, Any]:
    """The tokeniser hands the pairs of a row the same objects for the parts that they share."""
    line: dict[str, Any] = {"row": entry.row, "form": entry.form, "parts": [], "pairs": []}
    numbers: dict[Piece, int] = {}
    for preference, pair in zip(entry.preferences, tokenised, strict=True):
        if isinstance(pair, Unusable) or isinstance(preference, Unusable):
            line["pairs"].append({"skipped": str(pair)})
            continue
        pieces = {"prompt": pair.prompt, "chosen": pair.chosen, "rejected": pair.rejected}
        for side, piece in pieces.items():
            if piece not in numbers:
                numbers[piece] = len(numbers)
                line["parts"].append(part_of(preference, side, piece))
        line["pairs"].append(
            {side: numbers[piece] for side, piece in pieces.items()}
            | {
                "label": preference.label,
                "remarks": "\n".join(preference.remarks + pair.remarks) or None,
                "strings_as_chat": preference.chat if preference.from_strings else None,
            }
        )
        line["form"] = f"{entry.form}, as {'a chat' if preference.chat else 'raw text'}"
        line["weight"], line["annotator"] = preference.weight, preference.annotator
        line["id"] = preference.id
    return line


def part_of(preference: Preference, side: str, piece: Piece) -> dict[str, Any]:
    turns = getattr(preference, side)
    if side == "prompt" and preference.is_single:  # Many conversations open with the same words.
        turns = turns + preference.chosen[:-1]
    return {
        "ids": piece.ids,
        "unscored": (~piece.scored).nonzero()[0].astype(np.int32),
        "length": len(piece.ids),
        "cut": piece.cut,
        "text": written(preference, side),
        "key": key(turns),
    }


def key(turns: Sequence[Message]) -> int:
    parts = (turn["content"].strip() + str(turn.get("tool_calls", "")) for turn in turns)
    return xxhash.xxh3_64_intdigest("\0".join(parts).encode())
