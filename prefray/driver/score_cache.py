"""Reference scores on disk, keyed by the weights, the arithmetic and the token ids."""

import math
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

from prefray.console import say
from prefray.data.groups import Group, Scores

MAX_SCORES = 10_000_000  # About 75 bytes each.
SCHEMA = "CREATE TABLE IF NOT EXISTS scores (key BLOB UNIQUE NOT NULL, logp BLOB NOT NULL)"
QUERY = "SELECT logp FROM scores WHERE key = ?"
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
            self.database.text_factory = bytes  # Damage can turn a blob into invalid text.
            self.database.execute(SCHEMA)

    def keys(self, groups: Sequence[Group]) -> Iterator[bytes]:
        """One for each reply, so that it is found in whatever pair or group it comes again."""
        for group in groups:
            for reply in group.replies:
                sizes = np.array([len(group.prompt), len(reply.ids)]).tobytes()
                content = (group.prompt.tobytes(), reply.ids.tobytes(), reply.scored.tobytes())
                yield xxhash.xxh3_128_digest(b"".join((self.scorer, sizes, *content)))

    def get(self, groups: Sequence[Group]) -> Scores:
        """Each reply's score, or NaN where the cache has none."""
        scores = np.full(sum(len(group.replies) for group in groups), np.nan, np.float32)
        with self.optional():
            for index, key in enumerate(self.keys(groups)):
                if self.database and (row := self.database.execute(QUERY, [key]).fetchone()):
                    scores[index] = unpacked(key, row[0])
        return scores

    def put(self, groups: Sequence[Group], logps: Scores) -> None:
        if not self.database:
            return
        scores = zip(self.keys(groups), logps.tolist(), strict=True)
        rows = [(key, packed(key, logp)) for key, logp in scores if math.isfinite(logp)]
        with self.optional(), self.database as transaction:
            for key, value in rows:
                stored = transaction.execute(QUERY, [key]).fetchone()
                if not stored or math.isnan(unpacked(key, stored[0])):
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


def unpacked(key: bytes, stored: object) -> float:
    """NaN if it fails its checksum."""
    if not (isinstance(stored, bytes) and len(stored) == 16):
        return math.nan
    logp: float = struct.unpack_from("<d", stored)[0]
    return logp if stored == packed(key, logp) else math.nan
