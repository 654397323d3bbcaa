"""Compare `auto` with the other losses on labels that are flipped on purpose.

    python -m benchmarks.noise DATA WORK [TASK ...]

DATA holds rt-polarity.pos and rt-polarity.neg. Each run's result is kept in WORK, so the command
goes on where it stopped. The tasks are those of noise_tasks.py, for tiny random models.
"""

import argparse
import json
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import prefray
from benchmarks.noise_tables import print_tables
from benchmarks.noise_tasks import TASKS, Rows, save_tiny_model
from prefray.cluster.connect import connected
from prefray.cluster.placement import Placement
from prefray.cluster.worker_group import WorkerGroup

EPOCHS, SEEDS, LENGTH_FLIPS = 3, (10, 11, 12), 0.4
"""The recipe was developed on other seeds."""


@contextmanager
def warm_actors() -> Iterator[None]:
    """Let all runs share their processes, whose imports take longer than a tiny run does."""
    roles: dict[str, WorkerGroup[Any]] = {}
    start, release = Placement.start, WorkerGroup.release

    def start_once(placement: Placement, role: str) -> WorkerGroup[Any]:
        if role not in roles:
            roles[role] = start(placement, role)
            stack.callback(release, roles[role])
        return roles[role]

    with (
        ExitStack() as stack,
        patch.object(Placement, "start", start_once),
        patch.object(WorkerGroup, "release"),
    ):
        yield


class Bench:
    def __init__(self, name: str, data: Path, work: Path) -> None:
        self.name, self.task, self.work = name, TASKS[name], work
        self.pairs = cache(lambda seed: self.task.make(np.random.default_rng(seed), data))

    def model(self, seed: int) -> dict[str, str]:
        folder = self.work / "models" / f"{self.name}-{seed}"
        if not folder.exists():
            texts = (text for rows in self.pairs(seed) for row in rows for text in row.values())
            save_tiny_model(folder, texts, self.task.width, self.task.spread, seed)
        return {"name": str(folder), "precision": "fp32"}

    def run(self, loss: str, noise: float | str, seed: int, rate: float) -> dict[str, Any]:
        """`loss` may end in `+length` for the correction."""
        path = self.work / f"{self.name}-{loss}-{noise}-{seed}-{rate}.json"
        if not path.exists():
            path.write_text(json.dumps(self.measure(loss, noise, seed, rate)))
        return json.loads(path.read_text()) | {"loss": loss, "noise": noise, "seed": seed}

    def measure(self, loss: str, noise: float | str, seed: int, rate: float) -> dict[str, Any]:
        clean, test = self.pairs(seed)
        rows, flipped = with_flips(clean, noise, seed)
        output, kind = self.work / "run", loss.removesuffix("+length")
        shutil.rmtree(output, ignore_errors=True)
        config = {
            "output": output,
            "cache_dir": self.work / "cache",
            "seed": seed,
            "model": self.model(seed),
            "loss": {"type": kind},
            "noise": {"correct_length_bias": loss.endswith("+length")},
            "train": {"epochs": EPOCHS, "learning_rate": rate},
            "eval": {"every": -(-len(rows) // 32)},
            "checkpoint": {"every": None},
        }
        lines: list[dict[str, Any]] = []
        given = {"train_data": rows, "eval_data": test, "callbacks": [lines.append]}
        summary = prefray.train(config, **given).summary
        suspects = [json.loads(line) for line in (output / "suspects.jsonl").open()]
        found = flipped[[suspect["row"] for suspect in suspects]]
        return {
            "accuracy": [100 * line["eval/accuracy"] for line in lines if "eval/accuracy" in line],
            "estimate": summary["noise"],
            "flipped": flipped.mean(),
            "auroc": auroc(found),
            "accused": found[[suspect["score"] > 0.9 for suspect in suspects]].tolist(),
        }

    def grid(self) -> list[dict[str, Any]]:
        cells = [(loss, noise) for noise in (0.0, 0.3) for loss in ("dpo", "auto")]
        if self.name == "sentiment":
            cells += [(loss, "length") for loss in ("dpo", "dpo+length")]
        rate = self.task.learning_rate
        return [self.run(loss, noise, seed, rate) for seed in SEEDS for loss, noise in cells]


def with_flips(rows: Rows, noise: float | str, seed: int) -> tuple[Rows, np.ndarray]:
    chances = noise
    if noise == "length":
        shorter = [len(row["chosen"].split()) < len(row["rejected"].split()) for row in rows]
        chances = LENGTH_FLIPS * np.array(shorter)
    flipped = np.random.default_rng([seed, 1]).random(len(rows)) < chances
    swapped = (row | {"chosen": row["rejected"], "rejected": row["chosen"]} for row in rows)
    return [b if flip else a for a, b, flip in zip(rows, swapped, flipped, strict=True)], flipped


def auroc(flipped: np.ndarray) -> float | None:
    """The chance that a flipped pair is listed before a sound one."""
    return flipped.cumsum()[~flipped].mean() / flipped.sum() if flipped.any() else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    asked = parser.parse_args()
    work = asked.work.absolute()
    work.mkdir(parents=True, exist_ok=True)
    with connected(), warm_actors():
        results = {name: Bench(name, asked.data, work).grid() for name in asked.tasks}
    print_tables(results)


if __name__ == "__main__":
    main()
