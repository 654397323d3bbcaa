"""A run's output folder, on a disk or in an object store."""

import json
import math
import os
import secrets
import shutil
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from prefray.config import Config
from prefray.console import say
from prefray.errors import PrefrayError, explained
from prefray.errors.redact import redact_tree
from prefray.rundir import lock
from prefray.rundir.ownership import LISTS, OwnedFiles
from prefray.rundir.record import FORMAT, RECORD, SUMMARY, Record, read_record, read_stages
from prefray.storage import (
    fetched,
    flush,
    folder_at,
    partial_of,
    remove,
    remove_if_empty,
    staged,
    write_whole,
)

__all__ = ["RECORD", "SUMMARY", "Output", "finite", "journals_of"]

CONFIG = "config.yaml"
METRICS, PAIRS, SAMPLES = JOURNALS = ("metrics.jsonl", "pairs.jsonl", "samples.jsonl")
TRACKERS = ("tensorboard", "wandb")
UNREADABLE = (OSError, ValueError, KeyError, TypeError, AttributeError)


class Output:
    """Reads and writes a run's files, and spares those that are not its own."""

    local: Path
    """Has the journals: files that grow line by line. For an object store it is a working copy."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, folder_at(name)
        self.model = self.folder / "model"
        self.written = OwnedFiles(self.folder)
        self.ousted = threading.Event()

    def names(self) -> set[str]:
        with self.writing():
            return {path.name for path in self.folder.iterdir()} if self.folder.exists() else set()

    def refuse_if_unsafe(self, marker: str = RECORD) -> None:
        """The folder must be empty, or have the `marker` of this kind of work."""
        if isinstance(self.folder, Path) and "working_dir_files" in self.folder.resolve().parts:
            raise PrefrayError(
                f"the output {self.name} is inside a Ray job's temporary working directory, and"
                " would be lost with it; give an absolute path on shared storage, or an s3:// URL"
            )
        if marker in (names := self.names()):
            with explained(f"cannot read the run in {self.name}", *UNREADABLE):
                (read_record if marker == RECORD else read_stages)(self.folder)
        elif names - {lock.NAME, partial_of(self.folder / marker).name}:
            work = "run" if marker == RECORD else "stages"
            raise PrefrayError(
                f"the output {self.name} is not empty, and holds no {work}; choose another"
            )

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self.writing():
                if isinstance(self.folder, Path) and not self.folder.exists():
                    self.folder.mkdir(parents=True, exist_ok=True)
                    stack.callback(remove_if_empty, self.folder)
                self.ousted = stack.enter_context(lock.locked(self.folder))
                self.local = stack.enter_context(fetched(self.folder, *JOURNALS))
            before = self.names()
            try:
                yield
            finally:
                with suppress(PrefrayError):  # A checkpoint has all that a resumed run needs.
                    self.sync()
                    if RECORD in self.names() - before and not self.has_run():  # Leave no trace.
                        for name in set(TRACKERS) - before:
                            remove(self.folder / name)
                        self.remove_record(*set(self.sizes()) - before)

    def has_run(self) -> bool:
        """Whether there is any work here that a different run would overwrite."""
        names = self.names()
        others = names - {lock.NAME, RECORD, CONFIG, *JOURNALS, *TRACKERS}
        return RECORD in names and bool(others or any(self.sizes().values()))

    def recorded(self) -> Record:
        with explained(f"cannot read the run in {self.name}", *UNREADABLE):
            return read_record(self.folder)

    def record(self, config: Config, contents: dict[str, Any]) -> str:
        """Returns the run's id. Resume goes by run.json, so config.yaml is the user's to edit."""
        settings = redact_tree(config.model_dump(mode="json"))
        identity = (self.has_run() and self.recorded().id) or secrets.token_hex(8)
        edited = self.config_is_edited()
        self.write_record(format=FORMAT, id=identity, contents=contents, config=settings)
        if not edited:
            with self.writing():
                write_whole(self.folder / CONFIG, as_yaml(settings))
        return identity

    def write_record(self, **stored: Any) -> None:
        with self.writing():
            write_whole(self.folder / RECORD, as_json(stored))

    def amend_record(self, **changes: Any) -> None:
        self.write_record(**self.read(RECORD) | changes)

    def config_is_edited(self) -> bool:
        """In every format, config.yaml is written as a copy of the settings in run.json."""
        if CONFIG not in (names := self.names()):
            return False
        own = RECORD in names and as_yaml(self.read(RECORD)["config"])
        with self.writing():
            return (self.folder / CONFIG).read_bytes() != own

    def remove_record(self, *journals: str) -> None:
        """Remove run.json, these journals, and config.yaml unless it has been edited."""
        config = [] if self.config_is_edited() else [CONFIG]
        with self.writing():
            for name in (*config, *journals, RECORD):
                (self.folder / name).unlink(missing_ok=True)

    def start_over(self) -> None:
        """Move the run to `backup/`. Its models stay, since the next run may start from one."""
        work = {"checkpoints", *journals_of(self.recorded().config), SUMMARY, LISTS}
        with self.writing():
            place = self.written.backup_place(RECORD)
            write_whole(place, (self.folder / RECORD).read_bytes())
            for name in self.names():
                if name in work:
                    self.written.back_up(name)
                    if name in JOURNALS:
                        (self.local / name).unlink(missing_ok=True)
        self.amend_record(id=None)
        say(f"The run starts again with the changes. The one that stopped is in {place.parent}")

    def summary(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        return self.read(SUMMARY) if (self.folder / SUMMARY).exists() else {}

    def read(self, name: str) -> Any:
        with explained(f"cannot read {name} in {self.name}", OSError, ValueError):
            return json.loads((self.folder / name).read_bytes())

    def write(self, name: str, result: dict[str, Any]) -> None:
        with self.writing():
            self.written.write(name, as_json(redact_tree(result)))

    @contextmanager
    def new_file(self, name: str) -> Iterator[Path]:
        """A local path at which to write the result `name`."""
        with self.writing(), self.written.writing(name) as path:
            yield path

    def append(self, journal: str, rows: Iterable[dict[str, Any]]) -> None:
        """A resumed run cuts each journal back to where it stood at the checkpoint."""
        assert journal in JOURNALS
        with self.writing(), (self.local / journal).open("a") as file:
            file.writelines(json.dumps(finite(row)) + "\n" for row in rows)

    def sizes(self) -> dict[str, int]:
        paths = (self.local / name for name in JOURNALS)
        return {path.name: path.stat().st_size for path in paths if path.exists()}

    def sync(self) -> dict[str, int]:
        """Make the journals safe, and return their sizes."""
        with self.writing():
            for name in self.sizes():
                if isinstance(self.folder, Path):
                    flush(self.local / name)
                else:
                    self.folder.fs.put_file(str(self.local / name), (self.folder / name).path)
        return self.sizes()

    def rewind(self, journal: str, size: int) -> None:
        """Cut a journal at the end of the line that reaches `size`, and back up the rest."""
        if self.sizes().get(journal, 0) <= size:
            return
        with self.writing(), (self.local / journal).open("rb") as file:
            if size:
                file.seek(size - 1)
                file.readline()  # It is one byte, unless an earlier line has been edited.
            if (end := file.tell()) == self.sizes()[journal]:
                return
            place = self.written.backup_place(journal)
            with staged(place.parent) as backup, (backup / journal).open("wb") as rest:
                shutil.copyfileobj(file, rest)
            os.truncate(self.local / journal, end)
        say(f"The lines of {journal} that no checkpoint covers are now in {place}")

    def writing(self) -> AbstractContextManager[None]:
        if self.ousted.is_set():
            raise PrefrayError(f"another run has taken over the output {self.name}")
        # An object store's client has errors of its own, such as for missing credentials.
        kind = OSError if isinstance(self.folder, Path) else Exception
        return explained(f"cannot write to the output {self.name}", kind)


def journals_of(config: Config) -> list[str]:
    """Those that a run writes. A file with another journal's name is the user's."""
    pairs = config.online and config.online.save_pairs
    return [METRICS, *[PAIRS] * bool(pairs), *[SAMPLES] * bool(config.generation)]


def as_json(value: dict[str, Any]) -> bytes:
    return (json.dumps(finite(value), indent=2) + "\n").encode()


def as_yaml(settings: dict[str, Any]) -> bytes:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).encode()


def finite(value: Any) -> Any:
    """JSON has no NaN, which an evaluation can give, so it is written as null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
