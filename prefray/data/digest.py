"""Hashes of content: the keys of the caches, and how repeats and damage are found."""

from typing import IO

import xxhash


def file_digest(file: IO[bytes]) -> str:
    digest = xxhash.xxh3_128()
    while block := file.read(1 << 22):
        digest.update(block)
    return digest.hexdigest()


def bytes_digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def text_digest(*parts: object) -> str:
    return bytes_digest(repr(parts).encode())


def name_of(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__qualname__)
