"""Checkpoints: the trainer's shards, and the driver's state as JSON and safetensors.

`state.json` is written last and removed first, so a checkpoint is complete if it has that file.
"""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from prefray.driver.output import FORMAT, Output, refuse_newer_format
from prefray.driver.state import State
from prefray.driver.trainers import Trainers
from prefray.errors import Lost, PrefrayError, explained
from prefray.roles.trainer import Trainer
from prefray.storage import Folder, flush, remove, write_whole

ARRAY = "array named"
NEARLY_FULL = 64 << 20


class Checkpoints:
    def __init__(self, output: Output, keep: int) -> None:
        self.output, self.keep = output, keep
        self.folder = output.folder / "checkpoints"
        self.failed = False

    def at(self, step: int) -> Folder:
        return self.folder / f"step-{step}"

    def steps(self) -> list[int]:
        """Of the complete ones, oldest first."""
        names = (path.parent.name for path in self.folder.glob("step-*/state.json"))
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d+", name))

    def save(self, state: State, trainers: Trainers) -> None:
        if state.step in (steps := self.steps()):
            return
        folder = self.at(state.step)
        arrays: dict[str, Any] = {}
        try:
            with self.output.writing():
                remove(folder)
                trainers.store(Trainer.save, folder / "trainer")
                driver = without_arrays(state.state_dict(), arrays)
                write_whole(folder / "arrays.safetensors", safetensors.numpy.save(arrays))
                record = {"format": FORMAT, "journals": self.output.sync(), "driver": driver}
                write_whole(folder / "state.json", json.dumps(record).encode())
                if isinstance(self.folder, Path):
                    flush(self.folder)
        except Lost:
            raise
        except PrefrayError as error:
            full = (
                isinstance(folder, Path) and shutil.disk_usage(self.output.local).free < NEARLY_FULL
            )
            self.failed = True
            remove(folder)
            last = (
                f"The checkpoint of update {steps[-1]} is intact" if steps else "There is no other"
            )
            raise PrefrayError(
                f"{error}. {'The disk is full. ' * full}{last}; the same command goes on from there"
            ) from error
        with self.output.writing():
            self.prune()

    def prune(self) -> None:
        """Remove all but the newest complete ones."""
        kept = {self.at(step).name for step in self.steps()[-self.keep :]}
        for folder in self.folder.glob("step-*"):
            if folder.name not in kept and re.fullmatch(r"step-\d+", folder.name):
                (folder / "state.json").unlink(missing_ok=True)
                remove(folder)

    def restore(self, state: State) -> None:
        """Bring a new `state` and the output's journals to the newest checkpoint, or the start."""
        journals = {}
        for step in self.steps()[-1:]:
            folder = self.at(step)
            damage = (OSError, ValueError, KeyError, safetensors.SafetensorError)
            with explained(f"the checkpoint {folder} is damaged; remove it to go on", *damage):
                arrays = safetensors.numpy.load((folder / "arrays.safetensors").read_bytes())
                record = json.loads(
                    (folder / "state.json").read_bytes(),
                    object_hook=lambda item: arrays[item[ARRAY]].copy() if ARRAY in item else item,  # noqa: B023
                )
                refuse_newer_format(record, folder)
                state.load_state_dict(record["driver"])
                journals = record["journals"]
        self.output.rewind(journals)


def without_arrays(value: Any, arrays: dict[str, Any], name: str = "driver") -> Any:
    """Move the arrays in nested dicts to `arrays`, and leave their names."""
    if isinstance(value, dict):
        return {key: without_arrays(item, arrays, f"{name}/{key}") for key, item in value.items()}
    if isinstance(value, np.ndarray):
        arrays[name] = value.copy()
        return {ARRAY: name}
    return value.item() if isinstance(value, np.generic) else value
