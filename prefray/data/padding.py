"""Undo the nulls with which Arrow gives every object in a column the keys of all the others."""

from collections.abc import Iterator
from typing import Any


class Padded(dict[str, Any]):
    """A row from Arrow, in which a null may be given or may be padding."""


def without_nulls(value: Any, kept: tuple[str, ...] = ()) -> Any:
    if isinstance(value, dict):
        given = ((key, item) for key, item in value.items() if item is not None or key in kept)
        return {key: without_nulls(item, kept) for key, item in given}
    return [without_nulls(item, kept) for item in value] if isinstance(value, list) else value


def unpadded(row: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The row without padding in its tools and their calls, and whether a call lost a null.

    A null argument stays where the tool's schema requires it or allows a null.
    """
    meant = {(tool.get("name"), name) for tool in objects(row) for name in null_parameters(tool)}
    dropped = False

    def cleaned(value: Any) -> Any:
        nonlocal dropped
        if isinstance(value, list):
            return list(map(cleaned, value))
        if not isinstance(value, dict):
            return value
        if isinstance(given := value.get("arguments"), dict):
            kept = tuple(name for tool, name in meant if tool == value.get("name"))
            arguments = without_nulls(given, kept)
            dropped |= arguments != given
            return value | {"arguments": arguments}
        return {k: without_nulls(v) if k == "tools" else cleaned(v) for k, v in value.items()}

    return cleaned(row), dropped


def objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from objects(item)


def null_parameters(tool: dict[str, Any]) -> Iterator[str]:
    match tool:
        case {"name": str(), "parameters": {"properties": dict(properties)} as schema}:
            required = schema.get("required") or []
            for name, own in properties.items():
                if name in required or "null" in str(without_nulls(own)):
                    yield name
