"""Checkpoints: the trainer's shards, and the driver's state as JSON and safetensors.

`state.json` is written last and removed first, so a checkpoint is complete if it has that file.
It is sound if its files have the digests in `files.json`.
"""

import json
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import safetensors
import safetensors.numpy

from prefray.console import say
from prefray.data.digest import bytes_digest
from prefray.errors import ActorLost, PrefrayError, explained
from prefray.rundir.output import Output
from prefray.rundir.ownership import Hasher, digest_files, digests_of
from prefray.rundir.record import FORMAT, refuse_newer_format
from prefray.storage import PARTIAL, Folder, files_in, flush, remove_if_empty, write_whole

STATE, ARRAYS, DIGESTS = "state.json", "arrays.safetensors", "files.json"
OWN_NAMES = (
    *(STATE, ARRAYS, DIGESTS, f"*{PARTIAL}", "trainer/.metadata*", "trainer/__*.distcp"),
    *("trainer/zero/*_states.pt", "trainer/zero_to_fp32.py", "trainer/universal/*"),
    "trainer/latest_universal",
)
"""What a save writes. Format 1 and a save that was cut short have no digests to go by."""
ARRAY = "array named"
NEARLY_FULL = 64 << 20


class DriverState(Protocol):
    """The driver's part of a checkpoint: JSON values and arrays, in nested dicts."""

    step: int

    @property
    def best_step(self) -> int | None: ...

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class ShardWriter(Protocol):
    """Writes the trainer's part of a checkpoint, and reads files for their digests."""

    def begin_save(self, folder: Folder) -> Callable[[], object]:
        """Returns once training may go on, with a function that waits until the files are there."""

    def digest_files(self, paths: Sequence[Folder], /) -> list[str]: ...


class Checkpoints:
    """Saves, checks, restores and prunes the checkpoints of one output."""

    def __init__(self, output: Output, keep: int) -> None:
        self.output, self.keep = output, keep
        self.folder = output.folder / "checkpoints"
        self.failed = False
        self.thread = ThreadPoolExecutor(1, "checkpoint")
        self.saving: Future[None] | None = None

    def at(self, step: int) -> Folder:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Of the complete ones, oldest first."""
        return steps_in([path.parent for path in self.folder.glob(f"step-*/{STATE}")])

    def best_step(self) -> int | None:
        """As of the newest one."""
        newest = json.loads((self.at(self.steps()[-1]) / STATE).read_bytes())
        return newest["driver"].get("best", {}).get("step")

    def save(self, state: DriverState, trainers: ShardWriter) -> None:
        self.begin(state, trainers)
        self.finish()

    def begin(self, state: DriverState, trainers: ShardWriter) -> None:
        """Copy the state, and have it written while training goes on."""
        self.finish()
        if (step := state.step) in self.steps():
            return
        folder, arrays = self.at(step), dict[str, Any]()
        driver = without_arrays(state.state_dict(), arrays)
        record = {"format": FORMAT, "journals": self.output.sizes(), "driver": driver}
        content, best = json.dumps(record).encode(), state.best_step
        with self.failing(step):
            self.remove(step)
            others = set(files_in(folder))
            written = trainers.begin_save(folder / "trainer")

        def complete() -> None:
            with self.failing(step):
                written()
                write_whole(folder / ARRAYS, safetensors.numpy.save(arrays))
                self.output.sync()
                names = sorted(set(files_in(folder)) - others)
                digests = digests_of(folder, names, trainers.digest_files)
                listing = json.dumps(digests | {STATE: bytes_digest(content)}).encode()
                with self.output.writing():  # Another run may have taken over meanwhile.
                    write_whole(folder / DIGESTS, listing)
                    write_whole(folder / STATE, content)
                if isinstance(self.folder, Path):
                    flush(self.folder)
            self.prune(self.keep, trainers.digest_files, best)

        self.saving = self.thread.submit(complete)

    def finish(self, wait: bool = True) -> None:
        """Raise whatever the last save has raised."""
        if (saving := self.saving) and (wait or saving.done()):
            saving.exception()
            self.saving = None
            saving.result()

    @contextmanager
    def failing(self, step: int) -> Iterator[None]:
        """A save that fails in the block leaves no files, and says what there is to go on from."""
        try:
            with self.output.writing():
                yield
        except ActorLost:
            raise
        except PrefrayError as error:
            full = (
                isinstance(self.folder, Path)
                and shutil.disk_usage(self.output.local).free < NEARLY_FULL
            )
            self.failed = True
            with suppress(PrefrayError), self.output.writing():
                self.remove(step)
            steps = self.steps()
            last = (
                f"The checkpoint of update {steps[-1]} is intact" if steps else "There is no other"
            )
            raise PrefrayError(
                f"{error}. {'The disk is full. ' * full}{last}; the same command goes on from there"
            ) from error

    def prune(self, keep: int, hasher: Hasher = digest_files, best: int | None = None) -> None:
        """Remove all but the newest `keep` complete ones and the `best`."""
        with self.output.writing():
            kept = [*self.steps()[::-1][:keep], best]
            for step in set(steps_in(list(self.folder.glob("step-*")))) - set(kept):
                self.remove(step, hasher)
            remove_if_empty(self.folder)

    def remove(self, step: int, hasher: Hasher = digest_files) -> None:
        """A file that somebody has added stays, and one that has changed is backed up."""
        folder, digests = self.at(step), {}
        with suppress(FileNotFoundError, ValueError):
            digests = json.loads((folder / DIGESTS).read_bytes())
        inside = f"{self.folder.name}/{folder.name}"
        listed = {f"{inside}/{name}": digests[name] for name in sorted(digests, key=STATE.__ne__)}
        self.output.written.clear(list(listed), hasher, listed)
        for name in sorted(files_in(folder), key=STATE.__ne__):
            if any(fnmatch(name, pattern) for pattern in OWN_NAMES):
                (folder / name).unlink()
        remove_if_empty(folder)

    def restore(self, state: DriverState, journals: Sequence[str]) -> None:
        """Bring a new `state` and the journals to the newest sound checkpoint, or the start."""
        sizes: dict[str, int] = {}
        damaged: dict[int, str] = {}
        for step in reversed(self.steps()):
            try:
                with explained(f"cannot read the checkpoint {self.at(step)}", OSError):
                    sizes = self.load(step, state)
                break
            except (ValueError, KeyError, TypeError, safetensors.SafetensorError) as error:
                damaged[step] = f"checkpoint {self.at(step)} is damaged ({error})"
        else:
            if damaged:
                raise PrefrayError(
                    f"the {' and the '.join(damaged.values())}, and there is no other;"
                    f" to start again from the first update, remove {self.folder}"
                )
        for step, damage in damaged.items():
            with self.output.writing():
                place = self.output.written.back_up(f"{self.folder.name}/{self.at(step).name}")
            say(f"The {damage}, so the run goes back to update {state.step}. It is now {place}")
        for journal in journals:
            self.output.rewind(journal, sizes.get(journal, 0))

    def load(self, step: int, state: DriverState) -> dict[str, int]:
        """Returns the sizes of the journals."""
        folder, content = self.at(step), self.verified(step)
        arrays = safetensors.numpy.load((folder / ARRAYS).read_bytes())
        record = json.loads(
            content, object_hook=lambda item: arrays[item[ARRAY]].copy() if ARRAY in item else item
        )
        state.load_state_dict(record["driver"])
        return record["journals"]

    def verified(self, step: int) -> bytes:
        """What state.json holds. Raises `ValueError` if any file is not as it was written."""
        folder = self.at(step)
        content, present = (folder / STATE).read_bytes(), files_in(folder)
        refuse_newer_format(record := json.loads(content), folder)
        has_digests = record["format"] > 1 or DIGESTS in present
        digests = json.loads((folder / DIGESTS).read_bytes()) if DIGESTS in present else {}
        if missing := {ARRAYS, *digests, *[DIGESTS] * has_digests} - set(present):
            raise ValueError(f"{min(missing)} is missing")
        for name, digest in digests_of(folder, digests, digest_files).items():
            if digest != digests[name]:
                raise ValueError(f"{name} is not as it was written")
        return content


def steps_in(folders: list[Folder]) -> list[int]:
    names = (re.fullmatch(r"step-(0|[1-9]\d*)", folder.name) for folder in folders)
    return sorted(int(name[1]) for name in names if name)


def without_arrays(value: Any, arrays: dict[str, Any], name: str = "driver") -> Any:
    """Move the arrays in nested dicts to `arrays`, and leave their names."""
    if isinstance(value, dict):
        return {key: without_arrays(item, arrays, f"{name}/{key}") for key, item in value.items()}
    if isinstance(value, np.ndarray):
        arrays[name] = value.copy()
        return {ARRAY: name}
    return value.item() if isinstance(value, np.generic) else value
