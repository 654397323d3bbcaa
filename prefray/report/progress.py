"""A progress bar with the time left; in a log, a line now and then."""

import time
from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any, Self

from rich import progress as bars

from prefray.console import console, say
from prefray.model.memory import MemoryPlan
from prefray.report.describe import eval_line, plan_words, update_words

SECONDS_BETWEEN_LINES = 10


class Progress:
    """Shows how far a run is, and what happens on the way."""

    def __init__(self, done: int, steps: int, unit: str) -> None:
        self.first, self.steps, self.unit = done, steps, unit
        self.plan: MemoryPlan | None = None
        self.bar = bars.Progress(
            bars.TextColumn("{task.description}"),
            bars.BarColumn(),
            bars.MofNCompleteColumn(),
            bars.TextColumn("{task.fields[news]}"),
            console=console,
            disable=not console.is_interactive,
            refresh_per_second=2,
        )
        self.task = self.bar.add_task("Training", total=steps, completed=done, news="")
        self.started = time.monotonic()
        self.last_line = -float("inf")

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.bar.stop()

    def update(self, metrics: dict[str, Any], plan: MemoryPlan | None) -> None:
        step, now = metrics["step"], time.monotonic()
        pace = (now - self.started) / max(1, step - self.first)
        news = (
            f"{update_words(metrics)}, {timedelta(seconds=round(pace * (self.steps - step)))} left"
        )
        self.bar.update(self.task, completed=step, news=news)
        due = now - self.last_line >= SECONDS_BETWEEN_LINES or step == self.steps
        if due and self.bar.disable:
            say(f"Update {step}/{self.steps}: {news}")
            self.last_line = now
        if plan and self.plan and plan != self.plan:
            say(f"Memory ran out, so update {step} was done again with {plan_words(plan)}")
        self.plan = plan
        if any(name.startswith("eval/") for name in metrics) and step < self.steps:
            say(f"After update {step}: {eval_line(metrics, 'eval/', self.unit)}")

    def track[T](self, title: str, items: Iterable[T], total: int) -> Iterator[T]:
        task = self.bar.add_task(title, total=total, news="")
        for item in items:
            yield item
            self.bar.advance(task)
        self.bar.remove_task(task)


def tracked[T](title: str, items: Iterable[T], total: int) -> Iterator[T]:
    """For long work outside the training loop."""
    if total and console.is_interactive:
        yield from bars.track(items, title, total, console=console)
        return
    started = last_line = time.monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if (now := time.monotonic()) - last_line >= SECONDS_BETWEEN_LINES or done == total:
            left = timedelta(seconds=round((now - started) / done * (total - done)))
            say(f"{title}: batch {done}/{total}, {left} left")
            last_line = now
