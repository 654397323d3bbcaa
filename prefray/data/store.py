"""Keep tokenised tables on disk by content, and hand them out memory-mapped."""

import os
import re
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from prefray.data.digest import file_digest
from prefray.errors import explained
from prefray.storage import PARTIAL

MAX_BYTES = 20 << 30
ABANDONED_SECONDS = 24 * 3600
TABLE = re.compile(r"(\w+-)?[0-9a-f]{32}\.arrow")
"""A table's name is its key and the digest of its content. Earlier releases have only the key."""


def stored_table(
    cache: Path | None, key: Callable[[], str], write: Callable[[Path], None]
) -> pa.Table:
    """The table for `key`, made with `write` unless the cache has it whole."""
    folder = cache / "tokens" if cache else Path(tempfile.gettempdir())
    prefix = f"{key()}-" if cache else None
    for path in folder.glob(f"{prefix}*.arrow") if prefix else []:
        with suppress(OSError, pa.ArrowException):  # Gone or damaged: make it again.
            if path.name == f"{prefix}{digest_of(path)}.arrow":
                table = mapped(path)
                path.touch()
                return table
    with explained(f"cannot write tokens to {folder} (see cache_dir)", OSError):
        folder.mkdir(parents=True, exist_ok=True)
        handle, name = tempfile.mkstemp(PARTIAL, dir=folder)
        partial = Path(name)
        try:
            write(partial)
            table = mapped(partial)  # The mapping outlives the file's name.
            if prefix:
                os.fsync(handle)
                path = folder / f"{prefix}{digest_of(partial)}.arrow"
                partial.replace(path)
                prune(folder, keep=path)
            return table
        finally:
            os.close(handle)
            partial.unlink(missing_ok=True)


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return file_digest(file)


def mapped(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()


def prune(folder: Path, keep: Path) -> None:
    """Remove the tables used longest ago, beyond the size limit, and what killed runs left."""
    with suppress(FileNotFoundError):  # Another run is pruning too.
        for path in folder.glob(f"*{PARTIAL}"):
            if path.stat().st_mtime < time.time() - ABANDONED_SECONDS:
                path.unlink()
        total = 0
        tables = (path for path in folder.iterdir() if TABLE.fullmatch(path.name))
        for path in sorted(tables, key=lambda path: -path.stat().st_mtime):
            total += path.stat().st_size
            if total > MAX_BYTES and path != keep:
                path.unlink()
