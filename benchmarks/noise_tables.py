"""Print the results of noise.py as tables, from which docs/noise.md takes its figures."""

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

Runs = list[dict[str, Any]]
STUDENT_T = {2: 12.71, 3: 4.30}
"""For a 95% interval, by the number of seeds."""


def select(runs: Runs, loss: str, noise: float | str) -> Runs:
    return [run for run in runs if (run["loss"], run["noise"]) == (loss, noise)]


def with_interval(gaps: np.ndarray) -> str:
    if len(gaps) == 1:
        return f"{gaps[0]:+.1f}"
    return f"{gaps.mean():+.1f} ± {STUDENT_T[len(gaps)] * gaps.std(ddof=1) / len(gaps) ** 0.5:.1f}"


def table(header: str, rows: Iterable[list[Any]]) -> None:
    names = header.split(", ")
    print()
    for cells in chain([names, ["---"] * len(names)], rows):
        print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_tables(results: dict[str, Runs]) -> None:
    def row(task: str, runs: Runs, ours: str, noise: float | str) -> list[Any]:
        plain, own = (select(runs, loss, noise) for loss in ("dpo", ours))
        dpo, other = (np.array([run["accuracy"] for run in side]) for side in (plain, own))
        accused = [flipped for run in own for flipped in run["accused"]]
        return [
            *(task, noise, f"`{ours}`"),
            *(f"{dpo[:, e].mean():.1f}, {with_interval((other - dpo)[:, e])}" for e in (0, -1)),
            f"{np.mean([run['auroc'] for run in own]):.3f}" if noise else "",
            f"{sum(accused)} of {len(accused)}",
        ]

    table(
        "Task, Flipped, Loss, DPO and the lead after an epoch, After three, AUROC, Right over 0.9",
        (
            row(task, runs, ours, noise)
            for task, runs in results.items()
            for ours, noise in [("auto", 0.0), ("auto", 0.3), ("dpo+length", "length")]
            if select(runs, ours, noise)
        ),
    )
