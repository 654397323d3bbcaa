"""Print the results of noise.py as tables, from which docs/noise.md takes its figures."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

Runs = list[dict[str, Any]]
OTHERS = ("cdpo", "rdpo", "ipo", "drdpo")
MOMENTS: dict[str, Callable[[list[float]], float]] = {
    "first": lambda accuracy: accuracy[0],
    "last": lambda accuracy: accuracy[-1],
    "best": max,
}
STUDENT_T = {2: 12.71, 3: 4.30}
"""For a 95% interval, by the number of seeds."""


def select(runs: Runs, loss: str, noise: float | str) -> Runs:
    return [run for run in runs if (run["loss"], run["noise"]) == (loss, noise)]


def with_interval(gaps: np.ndarray) -> str:
    if len(gaps) == 1:
        return f"{gaps[0]:+.1f}"
    return f"{gaps.mean():+.1f} ± {STUDENT_T[len(gaps)] * gaps.std(ddof=1) / len(gaps) ** 0.5:.1f}"


def comparison(runs: Runs, ours: str, other: str, noise: float | str) -> list[str]:
    """The other loss's accuracy at the last epoch, and our lead over it at each moment."""

    def at(loss: str, moment: str) -> np.ndarray:
        return np.array([MOMENTS[moment](run["accuracy"]) for run in select(runs, loss, noise)])

    leads = [with_interval(at(ours, moment) - at(other, moment)) for moment in MOMENTS]
    return [f"{at(loss, 'last').mean():.1f}" for loss in (other, ours)] + leads


def table(header: str, rows: Iterable[list[Any]]) -> None:
    names = header.split(", ")
    if not (rows := list(rows)):
        return
    print()
    for cells in [names, ["---"] * len(names), *rows]:
        print(f"| {' | '.join(map(str, cells))} |")


def estimates(runs: Runs) -> list[str]:
    found = [(run["estimate"], run["noise"]) for run in runs]
    return [
        f"{np.mean([abs(e['epsilon'] - truth) for e, truth in found]):.3f}",
        f"{sum(e['low'] <= truth <= e['high'] for e, truth in found)} of {len(found)}",
        f"{sum(e['determined'] for e, _ in found)} of {len(found)}",
    ]


def print_tables(results: dict[str, Runs]) -> None:
    cells = [("dpo", noise) for noise in (0.0, 0.1, 0.2, 0.3)] + [(loss, 0.3) for loss in OTHERS]
    leads = "Lead after one epoch, At the last, Each at its best"
    table(
        f"Task, Flipped, Against, Its accuracy, `auto`'s, {leads}",
        (
            [task, f"{noise:.0%}", f"`{loss}`", *comparison(runs, "auto", loss, noise)]
            for task, runs in results.items()
            for loss, noise in cells
            if select(runs, loss, noise)
        ),
    )
    table(
        f"Task, Corrected, DPO's accuracy, Its own, {leads}",
        (
            [task, f"`{loss}`", *comparison(runs, f"{loss}+length", "dpo", "length")]
            for task, runs in results.items()
            for loss in ("dpo", "auto")
            if select(runs, "dpo", "length")
        ),
    )
    autos = {task: [r for r in runs if r["loss"] == "auto"] for task, runs in results.items()}
    autos["all"] = [run for runs in autos.values() for run in runs]
    table(
        "Task, Mean error, Interval covers the truth, Determined",
        ([task, *estimates(runs)] for task, runs in autos.items()),
    )
    finders = ("dpo", "auto", "audit")
    table(
        "Task, `dpo`, `auto`, Audit",
        (
            [task, *(f"{np.mean([r['auroc'] for r in select(runs, f, 0.2)]):.3f}" for f in finders)]
            for task, runs in results.items()
            if select(runs, "audit", 0.2)
        ),
    )
