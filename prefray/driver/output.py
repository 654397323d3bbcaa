"""A run's output folder, on a disk or in an object store."""

import json
import math
import os
import secrets
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import yaml

from prefray.config import Config, load_config
from prefray.driver import lock
from prefray.errors import PrefrayError, explained
from prefray.storage import Folder, fetched, flush, folder_at, remove, write_whole

FORMAT = 1
"""Of run.json, and of each checkpoint's state.json."""
RECORD, SUMMARY = "run.json", "summary.json"
JOURNALS = ("metrics.jsonl", "pairs.jsonl", "samples.jsonl")
TRACKERS = ("tensorboard", "wandb")


class Output:
    local: Path
    """Has the journals: files that grow line by line. For an object store it is a working copy."""

    def __init__(self, name: str) -> None:
        self.name, self.folder = name, folder_at(name)
        self.model = self.folder / "model"
        self.ousted = threading.Event()

    def refuse_if_unsafe(self) -> None:
        if isinstance(self.folder, Path) and "working_dir_files" in self.folder.resolve().parts:
            raise PrefrayError(
                f"the output {self.name} is inside a Ray job's temporary working directory, and"
                " would be lost with it; give an absolute path on shared storage, or an s3:// URL"
            )
        with self.writing():
            names = {path.name for path in self.folder.iterdir()} if self.folder.exists() else set()
        if RECORD not in names and names - {lock.NAME, f"{RECORD}.partial"}:
            raise PrefrayError(
                f"the output {self.name} is not empty, and holds no run; choose another"
            )

    @contextmanager
    def opened(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self.writing():
                if isinstance(self.folder, Path):
                    self.folder.mkdir(parents=True, exist_ok=True)
                    stack.callback(remove_if_empty, self.folder)
                self.ousted = stack.enter_context(lock.locked(self.folder))
                self.local = stack.enter_context(fetched(self.folder, *JOURNALS))
            try:
                yield
            finally:
                with suppress(PrefrayError):  # A checkpoint has all that a resumed run needs.
                    self.sync()
                    if not self.has_run():  # Nothing to keep, so leave no trace.
                        for name in TRACKERS:
                            remove(self.folder / name)
                        for name in ("config.yaml", *JOURNALS, RECORD):
                            (self.folder / name).unlink(missing_ok=True)

    def has_run(self) -> bool:
        """Whether there is any work here that a different run would overwrite."""
        own = {lock.NAME, RECORD, "config.yaml", *JOURNALS, *TRACKERS}
        with self.writing():
            others = any(path.name not in own for path in self.folder.iterdir())
        return others or any(self.sizes().values())

    def recorded(self) -> tuple[Config, dict[str, Any]]:
        with explained(f"cannot read the run in {self.name}", OSError, ValueError, KeyError):
            record = self.read(RECORD)
            refuse_newer_format(record, self.folder)
            return load_config(record["config"]), record["contents"]

    def record(self, config: Config, contents: dict[str, Any]) -> str:
        """Returns the run's id. Resume goes by run.json, so config.yaml is the user's to edit."""
        settings = config.model_dump(mode="json")
        identity: str = self.read(RECORD)["id"] if self.has_run() else secrets.token_hex(8)
        record = {"format": FORMAT, "id": identity, "contents": contents, "config": settings}
        self.write(RECORD, record)
        self.write("config.yaml", yaml.safe_dump(settings, sort_keys=False, allow_unicode=True))
        return identity

    def summary(self) -> dict[str, Any]:
        """Empty until the run has finished."""
        return self.read(SUMMARY) if (self.folder / SUMMARY).exists() else {}

    def read(self, name: str) -> Any:
        return json.loads((self.folder / name).read_bytes())

    def write(self, name: str, content: str | dict[str, Any]) -> None:
        text = content if isinstance(content, str) else json.dumps(finite(content), indent=2) + "\n"
        with self.writing():
            write_whole(self.folder / name, text.encode())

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

    def rewind(self, sizes: dict[str, int]) -> None:
        with self.writing():
            for name, size in self.sizes().items():
                os.truncate(self.local / name, min(size, sizes.get(name, 0)))

    def writing(self) -> AbstractContextManager[None]:
        if self.ousted.is_set():
            raise PrefrayError(f"another run has taken over the output {self.name}")
        # An object store's client has errors of its own, such as for missing credentials.
        kind = OSError if isinstance(self.folder, Path) else Exception
        return explained(f"cannot write to the output {self.name}", kind)


def refuse_newer_format(record: dict[str, Any], folder: Folder) -> None:
    if record["format"] > FORMAT:
        raise PrefrayError(
            f"{folder} has format {record['format']}, and this prefray reads up to {FORMAT};"
            " upgrade prefray"
        )


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def finite(value: Any) -> Any:
    """JSON has no NaN, which an evaluation can give, so it is written as null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
