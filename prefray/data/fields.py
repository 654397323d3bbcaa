"""Read a row's values, however its container typed them, within the limits on a row."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

MAX_ROW_CHARS = 1 << 23
MAX_DEPTH = 64
NO_NUMBER = ("NA", "N/A", "NAN")
TOO_LARGE = f"the row is over the limit of {MAX_ROW_CHARS:,} characters"
TOO_DEEP = f"the row is nested over the limit of {MAX_DEPTH} levels"
# NumPy prints an array of objects with no commas between them. Group 1 passes over strings.
NUMPY_GAP = re.compile(r"""("(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|\}\s+\{""")


class BadRow(Exception):
    """A row that is broken or ambiguous. Whoever knows the file and the place adds them."""


class WrittenNumber(float):
    """A number from JSON that remembers its digits: the reply 2.50 is not the reply 2.5."""

    def __init__(self, digits: str) -> None:
        self.digits = digits


@lru_cache(maxsize=4096)
def plain_name(name: object) -> str:
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def checked_size(row: Any) -> int:
    """About how many characters the row holds."""
    if not isinstance(row, Mapping):
        raise BadRow(f"a row should be an object with named fields, not {row!r:.40}")
    size, level = 0, list(row.values())
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for value in level:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, dict | list | tuple):
                size += len(value)
                below.extend(value.values() if isinstance(value, dict) else value)
            if size > MAX_ROW_CHARS:
                raise BadRow(TOO_LARGE)
        if not below:
            return size
        level = below
    raise BadRow(TOO_DEEP)


def is_missing(value: Any) -> bool:
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_missing(value)


def text(value: Any, name: str) -> str:
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeError:
            raise BadRow(f"{name} holds half of a Unicode surrogate pair") from None
        return value
    if is_missing(value):
        return ""
    if isinstance(value, WrittenNumber):
        return value.digits
    if isinstance(value, int | float):
        return json.dumps(value)
    raise BadRow(f"{name} should be text, not {type(value).__name__}")


def number(value: Any, name: str) -> float | None:
    """None where there is none. A decimal comma is read unless it could mark thousands."""
    if is_blank(value) or (isinstance(value, str) and value.strip().upper() in NO_NUMBER):
        return None
    written = value
    if isinstance(value, str) and not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", value.strip()):
        written = value.replace(",", ".")
    try:
        result = float(written)
    except (TypeError, ValueError, OverflowError):
        result = math.nan
    if not math.isfinite(result):
        raise BadRow(f"{name} should be a number, not {value!r:.40}")
    return result


def structure(value: Any, name: str) -> Any:
    """A list or an object that was written out as JSON, or as Python prints it."""
    if not isinstance(value, str):
        return None if is_missing(value) else value
    if not value.strip():
        return None
    try:
        return json.loads(value)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(NUMPY_GAP.sub(lambda m: m[1] or "}, {", value.strip()))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise BadRow(f"{name} should hold valid JSON, not {value!r:.60}") from None


def items(value: Any, name: str) -> list[Any]:
    found = structure(value, name)
    if not isinstance(found, list | tuple | None):
        raise BadRow(f"{name} should be a list, not {type(found).__name__}")
    return list(found or [])


def record(value: Any, name: str) -> dict[str, Any]:
    found = structure(value, name)
    if not isinstance(found, dict):
        raise BadRow(f"{name} should be an object, not {type(found).__name__}")
    return {plain_name(key): item for key, item in found.items()}
