"""Reference scores and states on disk, keyed by the weights, the arithmetic and the token ids."""

import math
import sqlite3
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import xxhash

from prefray.console import say
from prefray.data.groups import Group, Scores, States

MAX_SCORES = 10_000_000  # About 75 bytes each.
MAX_STATES = 2_000_000  # Up to 4 kB each.
TABLES = ("scores", "states")
SCHEMA = "CREATE TABLE IF NOT EXISTS {} (key BLOB UNIQUE NOT NULL, logp BLOB NOT NULL)"
QUERY = "SELECT logp FROM {} WHERE key = ?"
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
            for table in TABLES:
                self.database.execute(SCHEMA.format(table))

    def keys(self, groups: Sequence[Group]) -> Iterator[bytes]:
        """One for each reply, so that it is found in whatever pair or group it comes again."""
        for group in groups:
            for reply in group.replies:
                sizes = np.array([len(group.prompt), len(reply.ids)]).tobytes()
                content = (group.prompt.tobytes(), reply.ids.tobytes(), reply.scored.tobytes())
                yield xxhash.xxh3_128_digest(b"".join((self.scorer, sizes, *content)))

    def get(self, groups: Sequence[Group]) -> Scores:
        """Each reply's score, or NaN where the cache has none."""
        values = self.values("scores", groups)
        return np.array([struct.unpack("<d", v)[0] if v else math.nan for v in values], np.float32)

    def get_states(self, groups: Sequence[Group]) -> list[States]:
        """Each reply's pooled state, which is empty where the cache has none."""
        return [np.frombuffer(value, np.float16) for value in self.values("states", groups)]

    def put(self, groups: Sequence[Group], logps: Scores) -> None:
        values = [struct.pack("<d", x) if math.isfinite(x) else b"" for x in logps.tolist()]
        self.store("scores", groups, values, MAX_SCORES)

    def put_states(self, groups: Sequence[Group], states: States) -> None:
        self.store("states", groups, [state.tobytes() for state in states], MAX_STATES)

    def values(self, table: str, groups: Sequence[Group]) -> list[bytes]:
        values = [b""] * sum(len(group.replies) for group in groups)
        with self.optional():
            for index, key in enumerate(self.keys(groups) if self.database else []):
                values[index] = self.value(table, key)
        return values

    def value(self, table: str, key: bytes) -> bytes:
        """Empty if there is none, or if it fails its checksum."""
        assert self.database
        (stored,) = self.database.execute(QUERY.format(table), [key]).fetchone() or [None]
        is_sound = isinstance(stored, bytes) and stored == checked(key, stored[:-8])
        return stored[:-8] if is_sound else b""

    def store(self, table: str, groups: Sequence[Group], values: list[bytes], most: int) -> None:
        if not self.database:
            return
        with self.optional(), self.database as transaction:
            for key, value in zip(self.keys(groups), values, strict=True):
                if value and not self.value(table, key):
                    row = key, checked(key, value)
                    transaction.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", row)
            oldest = f"DELETE FROM {table} WHERE rowid <= (SELECT max(rowid) FROM {table}) - ?"
            transaction.execute(oldest, [most])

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


def checked(key: bytes, value: bytes) -> bytes:
    """A value, and a checksum that also ties it to its key."""
    return value + xxhash.xxh3_64_digest(key + value)
