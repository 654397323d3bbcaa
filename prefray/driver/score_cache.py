"""Reference scores on disk, keyed by the weights, the arithmetic and the token ids."""

import math
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import numpy as np
import xxhash

from prefray.console import say
from prefray.data.pairs import Logps, Pair

MAX_SCORES = 10_000_000  # Two a pair, and about 75 bytes each.
SCHEMA = "CREATE TABLE IF NOT EXISTS scores (key BLOB UNIQUE NOT NULL, logp BLOB NOT NULL)"
DAMAGED = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


class ScoreCache:
    """Keeps reference scores in SQLite, which lets the runs of a sweep share the file.

    Each score has a checksum, and one that fails it is computed again. A file that SQLite finds
    damaged is rebuilt. A cache only saves time, so after any other fault the run goes on without.
    """

    def __init__(self, folder: Path | None, scorer: str) -> None:
        self.scorer = f"checked {scorer}".encode()  # Earlier releases cannot read these rows.
        self.database: sqlite3.Connection | None = None
        self.rebuilt = False
        if folder:
            self.path = folder / "reference-scores.sqlite"
            self.open()

    def open(self, anew: bool = False) -> None:
        with self.optional():
            if anew:
                self.path.unlink(missing_ok=True)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.database = sqlite3.connect(self.path, timeout=60)
            self.database.text_factory = (
                bytes  # Damage can turn a blob into text that is not UTF-8.
            )
            self.database.execute(SCHEMA)

    def keys(self, pair: Pair) -> Iterator[bytes]:
        """One for each reply, so that a pair with its label flipped is found too."""
        for reply in pair.replies:
            sizes = np.array([len(pair.prompt), len(reply.ids)]).tobytes()
            content = (pair.prompt.tobytes(), reply.ids.tobytes(), reply.scored.tobytes())
            yield xxhash.xxh3_128_digest(b"".join((self.scorer, sizes, *content)))

    def get(self, pair: Pair) -> list[float] | None:
        with self.optional():
            if self.database:
                query, keys = "SELECT logp FROM scores WHERE key = ?", list(self.keys(pair))
                rows = [self.database.execute(query, [key]).fetchone() for key in keys]
                found = [row and unpacked(key, row[0]) for key, row in zip(keys, rows, strict=True)]
                return None if None in found else cast(list[float], found)
        return None

    def put(self, pairs: Sequence[Pair], logps: Logps) -> None:
        if not self.database:
            return
        keys = (key for pair in pairs for key in self.keys(pair))
        scores = zip(keys, logps.ravel().tolist(), strict=True)
        rows = [(key, packed(key, logp)) for key, logp in scores if math.isfinite(logp)]
        with self.optional(), self.database as transaction:
            query = "SELECT logp FROM scores WHERE key = ?"
            for key, value in rows:
                stored = transaction.execute(query, [key]).fetchone()
                if not stored or unpacked(key, stored[0]) is None:
                    transaction.execute("INSERT OR REPLACE INTO scores VALUES (?, ?)", (key, value))
            oldest = "DELETE FROM scores WHERE rowid <= (SELECT max(rowid) FROM scores) - ?"
            transaction.execute(oldest, [MAX_SCORES])

    @contextmanager
    def optional(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError) as error:
            self.close()
            if getattr(error, "sqlite_errorcode", 0) & 0xFF in DAMAGED and not self.rebuilt:
                say(f"The cache {self.path} is damaged ({error}), and is built again")
                self.rebuilt = True
                self.open(anew=True)
            else:
                say(f"Going on without the cache {self.path} ({error}). It is safe to delete.")

    def close(self) -> None:
        if self.database:
            self.database.close()
        self.database = None


def packed(key: bytes, logp: float) -> bytes:
    """A score, and a checksum that also ties it to its key."""
    value = struct.pack("<d", logp)
    return value + xxhash.xxh3_64_digest(key + value)


def unpacked(key: bytes, stored: object) -> float | None:
    if not (isinstance(stored, bytes) and len(stored) == 16):
        return None
    logp: float = struct.unpack_from("<d", stored)[0]
    return logp if stored == packed(key, logp) else None
