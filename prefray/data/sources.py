"""Find what a source names: files here or in an object store, a hub data set, Python rows."""

import glob
import pickle
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, Protocol, cast

import fsspec
import numpy as np
import xxhash
from fsspec.implementations.local import LocalFileSystem

from prefray.config import DataSource
from prefray.data.containers import DAMAGE, SUFFIXES, IsHeader, PlacedRows, numbered, read_rows
from prefray.data.digest import file_digest
from prefray.data.padding import Padded
from prefray.data.splits import SPLITS, is_held_out, of_split
from prefray.errors import PrefrayError, explained

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zip": "zip"}
NOT_DATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json", "state.json"}


class RowReader(Protocol):
    """Gives the rows of one file or one list, which are cached together."""

    @property
    def name(self) -> str: ...

    @property
    def place(self) -> str:
        """The same for one file, however it was named."""

    def rows(self, is_header: IsHeader) -> PlacedRows: ...

    def digest(self) -> str: ...


@dataclass(frozen=True)
class File:
    """A data file, here or in an object store."""

    name: str
    filesystem: fsspec.AbstractFileSystem
    path: str

    @property
    def place(self) -> str:
        if isinstance(self.filesystem, LocalFileSystem):
            return str(Path(self.filesystem._strip_protocol(self.path)).resolve())
        return self.filesystem.unstrip_protocol(self.path)

    def rows(self, is_header: IsHeader) -> PlacedRows:
        compression = COMPRESSIONS.get(PurePosixPath(self.path).suffix.lower())
        with explained(f"cannot read {self.name}", *DAMAGE):
            file = self.filesystem.open(self.path, compression=compression)
        with file:
            yield from read_rows(file, suffix(self.path), is_header)

    def digest(self) -> str:
        with (
            explained(f"cannot read {self.name}", *DAMAGE),
            self.filesystem.open(self.path) as file,
        ):
            return suffix(self.path) + file_digest(file)


@dataclass(frozen=True)
class InMemory:
    """Rows from Python or from the hub."""

    name: str
    data: Iterable[Any]

    @property
    def place(self) -> str:
        return self.name

    @property
    def is_padded(self) -> bool:
        """A `Dataset` holds objects as Arrow does, unless it has the feature that keeps JSON."""
        return "Json(" not in str(getattr(self.data, "features", "Json("))

    def rows(self, is_header: IsHeader) -> PlacedRows:
        return numbered(map(Padded if self.is_padded else without_arrays, self.data))

    def digest(self) -> str:
        digest = xxhash.xxh3_128(seed=self.is_padded)
        with explained(f"cannot read {self.name}", pickle.PickleError, TypeError, RecursionError):
            for row in self.data:
                digest.update(pickle.dumps(row))
        return digest.hexdigest()


def without_arrays(row: Any) -> Any:
    """pandas hands out a row's lists as NumPy arrays, where it read them through Arrow."""
    if not isinstance(row, dict):
        return row
    if any(isinstance(value, np.ndarray) for value in row.values()):
        return Padded(plain(row))
    return {name: v.item() if isinstance(v, np.generic) else v for name, v in row.items()}


def plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


def from_python(data: Any, name: str) -> InMemory:
    if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
        raise PrefrayError(
            f"{name} should be a list of rows, a Dataset or a DataFrame, not {type(data).__name__}"
        )
    if hasattr(data, "iterrows"):
        return InMemory(name, cast(Any, data).to_dict("records"))
    # The rows are read twice, which a generator would not survive.
    return InMemory(name, data if hasattr(data, "__len__") else list(data))


def find(source: DataSource, purpose: str) -> list[RowReader]:
    """`purpose` is train or eval, and picks the split where the source names none."""
    if files := files_of(source, purpose):
        if source.subset or source.revision:
            raise PrefrayError(f"{source.path} is not on the hub, so it has no subset or revision")
        return files
    if not is_hub_id(source.path):
        raise PrefrayError(f"no data file matches {source.path}")
    return [from_hub(source, purpose)]


def is_hub_id(path: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path)) and suffix(path) not in SUFFIXES


def files_of(source: DataSource, purpose: str) -> list[RowReader]:
    with explained(f"cannot read {source.path}", Exception):
        return list(find_files(source, purpose))


def find_files(source: DataSource, purpose: str) -> list[File]:
    is_url = "://" in source.path
    protocol = source.path.partition("://")[0] if is_url else "file"
    # A shared instance would remember listings and sizes from an earlier run in this process.
    filesystem = fsspec.filesystem(protocol, skip_instance_cache=True)
    path = source.path if is_url else str(Path(source.path).expanduser())
    if filesystem.isfile(path):
        if suffix(path) not in SUFFIXES:
            raise PrefrayError(f"its name should end in one of {', '.join(SUFFIXES)}")
        if source.split:
            raise PrefrayError("a single file has no splits")
        return [File(source.path, filesystem, path)]
    if filesystem.isdir(path):
        root = filesystem._strip_protocol(path).rstrip("/")
        inside = [name.removeprefix(f"{root}/") for name in filesystem.find(root)]
        names = [n for n in inside if is_data(n) and not re.search(r"(^|/)[._]", n)]
        if not names:
            raise PrefrayError(f"the folder has no file that ends in {', '.join(SUFFIXES)}")
        names = of_split(names, source.split, purpose)
        return [File(f"{source.path.rstrip('/')}/{n}", filesystem, f"{root}/{n}") for n in names]
    if source.split and glob.has_magic(path):
        raise PrefrayError("a pattern has no splits")
    if not glob.has_magic(path):
        return []
    parts = filesystem._strip_protocol(path).split("/")
    fixed = next(index for index, part in enumerate(parts) if glob.has_magic(part))
    matches = {
        "/".join(name.split("/")[fixed:]): name for name in filesystem.glob(path) if is_data(name)
    }
    is_asked_for = is_held_out("/".join(parts[fixed:])) or not matches
    names = sorted(matches) if is_asked_for else of_split(list(matches), None, purpose)
    return [File(matches[name], filesystem, matches[name]) for name in names]


def from_hub(source: DataSource, purpose: str) -> RowReader:
    import datasets  # Slow to import, and files do not need it.

    with explained(
        f"{source.path} is not a file or folder, and the hub did not give it", Exception
    ):
        loaded = datasets.load_dataset(
            source.path, source.subset, split=source.split, revision=source.revision
        )
    if source.split:
        return InMemory(source.path, loaded)
    for split in SPLITS[purpose]:
        if split in loaded:
            return InMemory(source.path, loaded[split])
    raise PrefrayError(f"set data.{purpose}.split to one of {source.path}'s: {', '.join(loaded)}")


def suffix(path: str) -> str:
    name = PurePosixPath(path.lower())
    return PurePosixPath(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def is_data(path: str) -> bool:
    name = PurePosixPath(path).name
    return suffix(path) in SUFFIXES and name not in NOT_DATA and not name.startswith(".")
