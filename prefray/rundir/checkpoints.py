"""Checkpoints: the trainer's shards, and the driver's state as JSON and safetensors.

`state.json` is written last and removed first, so a checkpoint is complete if it has that file.
It is sound if its files have the digests in `files.json`.
"""

import json
import re
import shutil
from collections.abc import Sequence
from contextlib import suppress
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

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, saved: dict[str, Any]) -> None: ...


class ShardWriter(Protocol):
    """Writes the trainer's part of a checkpoint, and reads files for their digests."""

    def save(self, folder: Folder) -> None: ...

    def digest_files(self, paths: Sequence[Folder], /) -> list[str]: ...


class Checkpoints:
    """Saves, checks, restores and prunes the checkpoints of one output."""

    def __init__(self, output: Output, keep: int) -> None:
        self.output, self.keep = output, keep
        self.folder = output.folder / "checkpoints"
        self.failed = False

    def at(self, step: int) -> Folder:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Of the complete ones, oldest first."""
        return steps_in([path.parent for path in self.folder.glob(f"step-*/{STATE}")])

    def save(self, state: DriverState, trainers: ShardWriter) -> None:
        if state.step in (steps := self.steps()):
            return
        try:
            with self.output.writing():
                self.remove(state.step)
                self.write(state, trainers)
        except ActorLost:
            raise
        except PrefrayError as error:
            full = (
                isinstance(self.folder, Path)
                and shutil.disk_usage(self.output.local).free < NEARLY_FULL
            )
            self.failed = True
            with suppress(PrefrayError), self.output.writing():
                self.remove(state.step)
            last = (
                f"The checkpoint of update {steps[-1]} is intact" if steps else "There is no other"
            )
            raise PrefrayError(
                f"{error}. {'The disk is full. ' * full}{last}; the same command goes on from there"
            ) from error
        self.prune(self.keep, trainers.digest_files)

    def write(self, state: DriverState, trainers: ShardWriter) -> None:
        folder = self.at(state.step)
        others = set(files_in(folder))
        trainers.save(folder / "trainer")
        arrays: dict[str, Any] = {}
        driver = without_arrays(state.state_dict(), arrays)
        write_whole(folder / ARRAYS, safetensors.numpy.save(arrays))
        record = {"format": FORMAT, "journals": self.output.sync(), "driver": driver}
        content = json.dumps(record).encode()
        digests = digests_of(folder, sorted(set(files_in(folder)) - others), trainers.digest_files)
        write_whole(folder / DIGESTS, json.dumps(digests | {STATE: bytes_digest(content)}).encode())
        write_whole(folder / STATE, content)
        if isinstance(self.folder, Path):
            flush(self.folder)

    def prune(self, keep: int, hasher: Hasher = digest_files) -> None:
        """Remove all but the newest `keep` complete ones."""
        with self.output.writing():
            kept = self.steps()[::-1][:keep]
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
        """Returns the sizes of the journals. Raises `ValueError` if a file is not as written."""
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
        arrays = safetensors.numpy.load((folder / ARRAYS).read_bytes())
        record = json.loads(
            content, object_hook=lambda item: arrays[item[ARRAY]].copy() if ARRAY in item else item
        )
        state.load_state_dict(record["driver"])
        return record["journals"]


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
