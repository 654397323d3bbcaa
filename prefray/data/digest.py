"""Hashes of content: the keys of the caches, and how repeats are found."""

import inspect
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any, BinaryIO

import xxhash


def file_digest(file: BinaryIO) -> str:
    digest = xxhash.xxh3_128()
    while block := file.read(1 << 22):
        digest.update(block)
    return digest.hexdigest()


def text_digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)


def code_digest(function: object) -> str:
    """Changes with a function's code, and with the numbers and texts that it holds or names."""
    return text_digest(essence(function))


def essence(value: Any) -> Any:
    match value:
        case partial():
            return essence((value.func, value.args, value.keywords))
        case MethodType():
            return essence((value.__func__, getattr(value.__self__, "__dict__", None)))
        case FunctionType():
            found = inspect.getclosurevars(value)
            named = {**found.globals, **found.nonlocals}
            return essence((value.__code__, value.__defaults__, value.__kwdefaults__, named))
        case type():
            return [essence(item) for item in vars(value).values() if inspect.isfunction(item)]
        case _ if callable(value) and inspect.ismethod(value.__call__):
            return essence(value.__call__)
        case CodeType():
            return value.co_code, value.co_names, essence(value.co_consts)
        case dict():
            return sorted((str(key), item) for key, item in value.items() if is_plain(item))
        case tuple():
            return [essence(item) for item in value]
    return value if is_plain(value) else None


def is_plain(value: object) -> bool:
    return isinstance(value, int | float | str)
