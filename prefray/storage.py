"""Folders on a disk or in an object store, for writers and readers that know only disks."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import cast

from upath import UPath

from prefray.errors import PrefrayError, needs_extra

type Folder = Path | UPath
PARTIAL = ".prefray.partial"


def folder_at(name: str) -> Folder:
    if "://" not in name or name.startswith("file://"):
        return Path(name.removeprefix("file://")).expanduser().absolute()
    try:
        # Other processes write there too, so a remembered listing would be wrong.
        folder = UPath(name, use_listings_cache=False, skip_instance_cache=True)
        folder.fs  # noqa: B018 (this imports the store's library)
    except (ImportError, ValueError) as error:
        if name.startswith("s3://"):
            raise needs_extra("s3", name) from error
        raise PrefrayError(f"cannot use {name}: {error}") from error
    return folder


@contextmanager
def staged(folder: Folder) -> Iterator[Path]:
    """A local folder to write in. After the block its files are safely in `folder`."""
    if isinstance(folder, Path):
        folder.mkdir(parents=True, exist_ok=True)
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        yield Path(name)
        upload(Path(name), folder)


def upload(local: Path, folder: UPath) -> None:
    for path in local.rglob("*"):
        if path.is_file():
            folder.fs.put_file(str(path), folder.joinpath(*path.relative_to(local).parts).path)


@contextmanager
def fetched(folder: Folder, *patterns: str) -> Iterator[Path]:
    """A local folder that has at least the files of `folder` that match."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory() as name:
        for path in {path for pattern in patterns for path in folder.glob(pattern)}:
            if path.is_file():
                copy = Path(name, path.path.removeprefix(folder.path).lstrip("/"))
                copy.parent.mkdir(parents=True, exist_ok=True)
                folder.fs.get_file(path.path, str(copy))
        yield Path(name)


def files_in(folder: Folder) -> list[str]:
    """The paths within a folder of all its files. Links to other folders are not followed."""
    if isinstance(folder, Path):
        paths = (root / name for root, _, names in folder.walk() for name in names)
        return sorted(path.relative_to(folder).as_posix() for path in paths)
    inside = f"{folder.path.rstrip('/')}/"
    found = (path for path in folder.fs.find(folder.path) if not path.endswith("/"))
    return sorted(path.removeprefix(inside) for path in found if path.startswith(inside))


def partial_of[F: Folder](path: F) -> F:
    """Where `path` is until it is complete. No user's file has such a name."""
    return cast(F, path.with_name(f".{path.name}{PARTIAL}"))


def write_whole(path: Folder, content: bytes) -> None:
    """A reader finds the old file or the new one, also after a power cut."""
    if isinstance(path, Path):
        partial = partial_of(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            flush(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        flush(path.parent)
    else:
        path.write_bytes(content)


def flush(*paths: Path) -> None:
    for path in paths:
        handle = os.open(path, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)


def remove(folder: Folder) -> None:
    if isinstance(folder, Path):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        with suppress(FileNotFoundError):
            folder.fs.rm(folder.path, recursive=True)


def remove_if_empty(folder: Folder) -> None:
    """Also the empty folders in it. An object store has none."""
    if isinstance(folder, Path):
        for inner, _, _ in folder.walk(top_down=False):
            with suppress(OSError):
                inner.rmdir()


def move(source: Folder, target: Folder) -> None:
    """Move a file or a folder, within one disk or store, to a path that is free."""
    if isinstance(source, Path) and isinstance(target, Path):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)
    else:
        assert isinstance(source, UPath) and isinstance(target, UPath)
        for inner in [""] if source.is_file() else [f"/{name}" for name in files_in(source)]:
            source.fs.mv(source.path + inner, target.path + inner)
