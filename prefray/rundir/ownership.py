"""Replace and delete only what prefray wrote and nobody has changed.

`.written/<name>.json` has the digests of a result's files. A file that is in the way and does not
match goes to `backup/`. Each result has its own list, since `prefray report` takes no lock.
"""

import itertools
import json
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path

from prefray.console import say
from prefray.data.digest import file_digest
from prefray.storage import (
    Folder,
    files_in,
    flush,
    move,
    partial_of,
    remove,
    remove_if_empty,
    staged,
    write_whole,
)

LISTS, BACKUP = ".written", "backup"
type Hasher = Callable[[Sequence[Folder]], list[str]]
"""Gives each file's digest. Large files are better read by the trainer's ranks."""


def digest_files(paths: Sequence[Folder]) -> list[str]:
    digests = []
    for path in paths:
        with path.open("rb") as file:
            digests.append(file_digest(file))
    return digests


def digests_of(folder: Folder, names: Collection[str], hasher: Hasher) -> dict[str, str]:
    return dict(zip(names, hasher([folder / name for name in names]), strict=True))


class OwnedFiles:
    """The results that prefray has written in one output folder."""

    def __init__(self, folder: Folder) -> None:
        self.folder = folder
        self.backup: Folder | None = None

    def listed(self, name: str) -> dict[str, str]:
        """The digests of a result's files, by their paths in the output."""
        with suppress(FileNotFoundError, ValueError):  # Without a list, every file is spared.
            return json.loads((self.folder / LISTS / f"{name}.json").read_bytes())
        return {}

    def has(self, name: str) -> bool:
        """Whether a result of one file is there, and unchanged as far as any list shows."""
        listed = self.listed(name)
        is_file = (self.folder / name).is_file()
        return is_file and digests_of(self.folder, listed, digest_files) == listed

    def write(self, name: str, content: bytes) -> None:
        with self.writing(name) as path:
            path.write_bytes(content)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """A local path to write to. After the block, that file is the result `name`."""
        partial = partial_of(self.folder / name)
        try:
            with staged(partial) as local:
                yield local / name
                flush(local / name)
            self.install(name, {name: partial / name})
        finally:
            remove(partial)

    def install(
        self,
        name: str,
        files: dict[str, Folder],
        hasher: Hasher = digest_files,
        displaces: Sequence[str] = (),
    ) -> None:
        """Move finished files to their paths in the output, as the result `name`.

        The result's earlier files go, and so do any that match a pattern in `displaces`.
        """
        new = dict(zip(files, hasher(list(files.values())), strict=True))
        old = self.listed(name)
        present = {f"{name}/{inner}" for inner in files_in(self.folder / name)} | {name}
        in_the_way = [
            path
            for path in sorted(present)
            if path in new or path in old or any(fnmatch(path, found) for found in displaces)
        ]
        self.clear(in_the_way, hasher, old, new)
        for path, source in files.items():
            move(source, self.folder / path)
        write_whole(self.folder / LISTS / f"{name}.json", json.dumps(new, indent=2).encode())

    def remove(self, name: str, hasher: Hasher = digest_files) -> None:
        listed = self.listed(name)
        self.clear(list(listed) or [name], hasher, listed)
        remove_if_empty(self.folder / name)
        (self.folder / LISTS / f"{name}.json").unlink(missing_ok=True)
        remove_if_empty(self.folder / LISTS)

    def clear(self, paths: Sequence[str], hasher: Hasher, *own: dict[str, str]) -> None:
        """Delete the files that have a digest in `own`, and back up the others."""
        files = [path for path in paths if (self.folder / path).is_file()]
        for path, digest in digests_of(self.folder, files, hasher).items():
            if any(digests.get(path) == digest for digests in own):
                (self.folder / path).unlink()
            else:
                say(f"{path} may hold your changes, so it is now {self.back_up(path)}")

    def back_up(self, path: str) -> Folder:
        """Move a file or a folder to `backup/`, and return its place there."""
        place = self.backup_place(path)
        move(self.folder / path, place)
        return place

    def backup_place(self, path: str) -> Folder:
        """One command's backups share a numbered folder, as far as their paths differ."""
        if self.backup is None or (self.backup / path).exists():
            numbered = (self.folder / BACKUP / str(number) for number in itertools.count(1))
            self.backup = next(folder for folder in numbered if not folder.exists())
        return self.backup / path
