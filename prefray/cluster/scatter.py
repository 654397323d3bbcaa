"""Share a list of work among a team's actors, and time it."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prefray.cluster.actor import gather
from prefray.cluster.worker_group import WorkerGroup


class ScatteredCall[T]:
    """The calls are made at once, so they keep their place among the team's other calls."""

    seconds = 0.0
    """How long the slowest actor worked, once the result is in."""

    def __init__[R, Item](
        self,
        workers: WorkerGroup[R],
        work: Callable[[R, list[Item]], Iterable[T]],
        items: Sequence[Item],
    ) -> None:
        actors = workers.actors[: len(items)]
        self.count = len(items)
        self.calls = [
            actor.call(timed, work, list(items[index :: len(actors)]))
            for index, actor in enumerate(actors)
        ]

    def result(self) -> list[T]:
        """One for each item, in their order."""
        results: list[Any] = [None] * self.count
        for index, (part, seconds) in enumerate(gather(self.calls)):
            results[index :: len(self.calls)] = part
            self.seconds = max(self.seconds, seconds)
        return results


def timed[R, Item, T](role: R, work: Callable[[R, Item], T], items: Item) -> tuple[T, float]:
    started = time.perf_counter()
    return work(role, items), time.perf_counter() - started
