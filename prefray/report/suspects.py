"""The files that list suspects: for programs, and as a sheet for people."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

# JSON leaves these bare, and some readers end a line at them.
LINE_BREAKS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}
SHEET_COLUMNS = ("row", "id", "score", "annotator", "prompt", "a", "b", "verdict", "pair")
"""The last is never empty, since a spreadsheet may leave out the empty cells at a line's end."""
LONGEST_CELL = 32_000  # Excel holds 32,767 characters, and spills the rest into other cells.
# What a spreadsheet would take for a formula, a number, a date or a truth value.
NOT_TEXT = re.compile(r"\s*([-=+@＝＋－＠]|[\W\d_e]*\Z|(true|false)\s*\Z)|[\t\r']", re.I)  # noqa: RUF001


def write_lines(path: Path, rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in rows:
            file.write(json.dumps(row, ensure_ascii=False).translate(LINE_BREAKS) + "\n")


def write_sheet(path: Path, lines: Iterable[dict[str, Any]]) -> None:
    # Without a byte-order mark, Excel does not take the file for UTF-8.
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(SHEET_COLUMNS)
        writer.writerows([cell(line.get(name)) for name in SHEET_COLUMNS] for line in lines)


def cell(value: str | float | None) -> str | float:
    if not isinstance(value, str):
        return "" if value is None else round(value, 3)
    text = f"'{value}" if value and NOT_TEXT.match(value) else value
    return text if len(text) <= LONGEST_CELL else text[:LONGEST_CELL] + " [cut]"
