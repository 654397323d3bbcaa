"""Hashes of content: the keys of the caches, and how repeats are found."""

from typing import BinaryIO

import xxhash


def file_digest(file: BinaryIO) -> str:
    digest = xxhash.xxh3_128()
    while block := file.read(1 << 22):
        digest.update(block)
    return digest.hexdigest()


def text_digest(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def name_of(function: object) -> str:
    """A user's code counts by its name, since it has no content to hash."""
    return getattr(function, "__qualname__", type(function).__qualname__)
