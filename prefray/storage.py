"""Folders on a disk or in an object store, for writers and readers that know only disks."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from upath import UPath

from prefray.errors import PrefrayError, needs_extra

type Folder = Path | UPath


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


def write_whole(path: Folder, content: bytes) -> None:
    """A reader finds the old file or the new one, also after a power cut."""
    if isinstance(path, Path):
        partial = path.with_name(f"{path.name}.partial")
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


def move(folder: Folder, name: str) -> None:
    """Give a folder another name beside it. A store goes file by file, with any config last."""
    if isinstance(folder, Path):
        folder.rename(folder.with_name(name))
    else:
        for path in sorted(folder.fs.find(folder.path), key=lambda path: "config.json" in path):
            folder.fs.mv(path, folder.with_name(name).path + path.removeprefix(folder.path))
