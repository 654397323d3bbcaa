"""Read rows from a file, one at a time: JSON Lines, JSON, CSV, TSV, Parquet and Arrow."""

import csv
import io
import itertools
import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, TextIO

import pyarrow as pa
import pyarrow.parquet as pq
import zstandard

from prefray.data.fields import MAX_ROW_CHARS, TOO_DEEP, TOO_LARGE, BadRow, WrittenNumber
from prefray.data.padding import Padded

type PlacedRows = Iterator[tuple[str, Any]]
"""Each row with its place in the file, in words."""
type IsHeader = Callable[[list[str]], bool]

JSON, TABLES = (".jsonl", ".ndjson", ".json"), (".csv", ".tsv")
SUFFIXES = (*JSON, *TABLES, ".parquet", ".arrow", ".feather")
MAX_WRITTEN_CHARS = 6 * MAX_ROW_CHARS  # JSON can spend six characters on one.
READ_CHARS = 1 << 20
TITLE_LINES = 50
DAMAGE = (
    OSError,
    EOFError,
    zlib.error,
    lzma.LZMAError,
    zipfile.BadZipFile,
    zstandard.ZstdError,
    pa.ArrowException,
)


class BadFile(Exception):
    """A file that cannot be read on from this place."""

    def __init__(self, cause: str, place: str = "") -> None:
        super().__init__(cause)
        self.place = place


def read_rows(file: BinaryIO, suffix: str, is_header: IsHeader) -> PlacedRows:
    try:
        if suffix in JSON:
            yield from json_rows(io.TextIOWrapper(file, "utf-8-sig"))
        elif suffix in TABLES:
            yield from table_rows(io.TextIOWrapper(file, "utf-8-sig", newline=""), is_header)
        else:
            batches = parquet_batches(file) if suffix == ".parquet" else arrow_batches(file)
            yield from numbered(Padded(row) for batch in batches for row in batch.to_pylist())
    except UnicodeError as error:
        raise BadFile(f"it is not UTF-8 text; save it as UTF-8 ({error})") from error
    except DAMAGE as error:
        raise BadFile(f"it cannot be read: {error}") from error


def numbered(rows: Iterable[Any]) -> PlacedRows:
    return ((f"row {number}", row) for number, row in enumerate(rows))


def parquet_batches(file: BinaryIO) -> Iterator[pa.RecordBatch]:
    # Without a buffer size, a whole row group is read at once, and one group may be the file.
    return pq.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False).iter_batches(256)


def arrow_batches(file: BinaryIO) -> Iterator[pa.RecordBatch]:
    stream = io.BufferedReader(file)  # type: ignore[type-var]
    if stream.peek(6).startswith(b"ARROW1"):
        stream.read(8)  # Past that mark, the file format is the stream format.
    for batch in pa.ipc.open_stream(stream):
        yield from (batch.slice(start, 256) for start in range(0, len(batch), 256))


def without_repeats(items: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(items)
    if len(result) < len(items):
        for key, value in items:
            if value != result[key]:
                raise BadRow(f"the key {key} is there twice, with different values")
    return result


DECODER = json.JSONDecoder(object_pairs_hook=without_repeats, parse_float=WrittenNumber)
BETWEEN_ROWS = re.compile(r"[\s\ufeff,]*")


def json_rows(file: TextIO) -> PlacedRows:
    """Values one after another, bare or in an array, so either suffix may hold either layout."""
    text, at, line, in_array, ended = "", 0, 1, False, False
    while True:
        start = BETWEEN_ROWS.match(text, at).end()  # type: ignore[union-attr]
        line += text.count("\n", at, start)
        at = start
        if text.startswith("]" if in_array else "[", at):
            at, in_array = at + 1, not in_array
            continue
        if ended and at == len(text):
            if in_array:
                raise BadFile("the array is not closed, so the file is cut short", f"line {line}")
            return
        try:
            row, end = DECODER.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A row that is only incomplete fails in its last string, or in its last few letters.
            near_end = len(text) - error.pos < 16 or error.msg.startswith("Unterminated")
            if ended or not near_end:
                place = f"line {line + text.count(chr(10), at, error.pos)}"
                cause = error.msg.removesuffix(" at").removesuffix(" starting")
                raise BadFile(
                    f"the row that starts on line {line} is not valid JSON: {cause}", place
                ) from None
            if len(text) - at > MAX_WRITTEN_CHARS:
                raise BadFile(TOO_LARGE, f"line {line}") from None
            more = file.read(max(READ_CHARS, len(text) - at))
            text, at, ended = text[at:] + more, 0, not more
            continue
        except RecursionError:
            raise BadFile(TOO_DEEP, f"line {line}") from None
        except (BadRow, ValueError) as error:
            raise BadFile(str(error), f"line {line}") from None
        yield f"line {line}", row
        line += text.count("\n", at, end)
        at = end


def table_rows(file: TextIO, is_header: IsHeader) -> PlacedRows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    lines = iter(lambda: file.readline(MAX_WRITTEN_CHARS), "")
    header, delimiter, above = find_header(lines, is_header)
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    while True:
        place = f"line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise BadFile(TOO_LARGE, place) from None
            raise BadFile(f"a quote is out of place or never closed ({error})", place) from None
        if cells is None:
            return
        if not "".join(cells).strip() or cells == header:
            continue
        named = max(index + 1 for index, name in enumerate(header) if name.strip())
        if len(cells) < named or "".join(cells[named:]).strip():
            cause = f"it has {len(cells)} cells where the header has {named}"
            hint = f"text that holds {delimiter!r} or a line break needs quotes"
            raise BadFile(f"{cause}; {hint}", place)
        yield place, dict(zip(header, cells, strict=False))


def find_header(lines: Iterator[str], is_header: IsHeader) -> tuple[list[str], str, int]:
    """The first line that names the columns of a form: its cells, its delimiter and its number."""
    seen = list[str]()
    for line in itertools.islice(lines, TITLE_LINES):
        seen.append(line)
        for delimiter in ",;\t|":
            cells = next(csv.reader([line[:MAX_ROW_CHARS]], delimiter=delimiter), [])
            try:
                if is_header(cells):
                    return cells, delimiter, len(seen)
            except BadRow as error:
                raise BadFile(f"in its header, {error}") from None
    first = next((line.strip()[:200] for line in seen if line.strip()), "")
    raise BadFile(
        f"no header names the columns of a known form (the file starts {first!r});"
        " rename them, or map them with data.columns"
    )
