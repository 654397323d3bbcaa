"""Read what a run recorded, keeping a bounded sample of files of any length."""

import json
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from prefray.config import Config
from prefray.errors.redact import redact
from prefray.report.learned import verdict
from prefray.rundir.record import read_record
from prefray.storage import Folder, fetched

type Line = dict[str, Any]
MOST_LINES = 4096
SHOWN_SUSPECTS, SHOWN_SAMPLES = 20, 6
LARGEST = 1e100
"""Beyond this a value is no measurement, and would overflow an axis."""


class Thinned(NamedTuple):
    """Evenly spaced lines of a file that is too long to show whole."""

    rows: list[Line]
    stride: int
    """Each row stands for this many lines."""


@dataclass(frozen=True)
class Run:
    """What the report has read from an output folder."""

    name: str
    config: Config
    is_audit: bool
    summary: Line
    """Empty until the run finishes."""
    updates: Thinned
    evaluations: list[Line]
    suspects: Thinned
    top_suspects: list[Line]
    samples: list[Line]

    @property
    def learned(self) -> Line:
        """Format 1 has no verdict, and nor has an unfinished run."""
        if self.is_audit or not (self.last or self.evaluation):
            return {}
        pairs = self.summary.get("data", {}).get("train_pairs", 0)
        epoch_steps = pairs / self.config.train.batch_size
        found = self.summary.get("learned")
        return found or verdict(self.config, {}, self.evaluation, self.updates.rows, epoch_steps)

    @property
    def kind(self) -> str:
        if self.is_audit:
            return "label audit"
        if self.config.is_reward:
            return "reward model"
        return "online run" if self.config.online else "training run"

    @property
    def noun(self) -> str:
        """For one of its examples."""
        return self.config.loss.unit.removesuffix("s")

    @property
    def last(self) -> Line:
        return self.updates.rows[-1] if self.updates.rows else {}

    @property
    def evaluation(self) -> Line:
        logged = section(self.evaluations[-1], "eval/") if self.evaluations else {}
        return self.summary.get("eval") or logged

    @property
    def noise(self) -> Line:
        return self.summary.get("noise") or section(self.last, "noise/")

    def series(self, name: str) -> list[tuple[float, float]]:
        rows = self.evaluations if name.startswith("eval/") else self.updates.rows
        return points(rows, "step", name)

    def ends(self, name: str) -> tuple[float, float] | None:
        """A metric's means over the first and the last tenth of the run."""
        values = [value for _, value in self.series(name)]
        tenth = max(1, len(values) // 10)
        return (fmean(values[:tenth]), fmean(values[-tenth:])) if values else None

    def change(self, name: str) -> tuple[float, float] | None:
        """A measure of generated replies, before and after; on held-out prompts if possible."""
        before, after = self.evaluation.get(f"start_{name}"), self.evaluation.get(name)
        return self.ends(f"online/{name}") if before is None or after is None else (before, after)


def read_run(folder: Folder) -> Run:
    names = ("run.json", "summary.json", "metrics.jsonl", "suspects.jsonl", "samples.jsonl")
    with fetched(folder, *names) as local:
        record, summary, metrics, suspects, samples = (local / name for name in names)
        if not record.is_file():
            raise FileNotFoundError("it holds no run or audit, since there is no run.json")
        recorded = read_record(local)
        return Run(
            name=redact(folder.name),
            config=recorded.config,
            is_audit=recorded.contents.get("command") == "audit",
            summary=json.loads(summary.read_bytes()) if summary.exists() else {},
            updates=sampled(lines(metrics)),
            evaluations=sampled(line for line in lines(metrics) if b'"eval/' in line).rows,
            suspects=sampled(lines(suspects)),
            top_suspects=list(islice(parsed(lines(suspects)), SHOWN_SUSPECTS)),
            samples=latest_samples(samples),
        )


def lines(path: Path) -> Iterator[bytes]:
    """A line with no end is one that a killed run was writing."""
    with suppress(FileNotFoundError), path.open("rb", buffering=1 << 20) as file:
        yield from (line for line in file if line.endswith(b"\n"))


def parsed(found: Iterable[bytes]) -> Iterator[Line]:
    for line in found:
        with suppress(ValueError):  # A power cut can leave rubbish in a journal.
            if isinstance(row := json.loads(line), dict):
                yield row


def sampled(found: Iterable[bytes]) -> Thinned:
    """Parsing costs far more than reading, so only the lines that are kept are parsed."""
    kept, stride = thinned(found, MOST_LINES)
    return Thinned(list(parsed(kept)), stride)


def thinned[Item](items: Iterable[Item], most: int) -> tuple[list[Item], int]:
    """In one pass: up to `most` evenly spaced items and then the last one, and their spacing."""
    kept: list[Item] = []
    stride, index = 1, 0
    for index, item in enumerate(items):
        if index % stride == 0:
            kept.append(item)
            if len(kept) > most:
                kept, stride = kept[::2], stride * 2
    return [*kept, item] if index % stride else kept, stride


def latest_samples(path: Path) -> list[Line]:
    """The start of the last evaluation, or else the last prompts that were trained on."""
    evaluated = deque((line for line in lines(path) if b'"kind": "eval"' in line), maxlen=256)
    if rows := list(parsed(evaluated)):
        return [row for row in rows if row["step"] == rows[-1]["step"]][:SHOWN_SAMPLES]
    return list(parsed(deque(lines(path), maxlen=SHOWN_SAMPLES)))


def section(row: Line, prefix: str) -> Line:
    return {key.removeprefix(prefix): row[key] for key in row if key.startswith(prefix)}


def points(rows: Iterable[Line], x: str, y: str) -> list[tuple[float, float]]:
    return [(row[x], row[y]) for row in rows if measured(row.get(y)) and measured(row.get(x))]


def measured(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) < LARGEST
