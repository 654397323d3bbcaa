"""Share a list of work among actors, and time it."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from prefray.cluster.actor import Actor, gather


class ScatteredCall[T]:
    """Each actor gets a share of the items. The calls are made at once, ahead of any later ones."""

    seconds = 0.0
    """How long the slowest actor worked, once the result is in."""

    def __init__[R, Item](
        self,
        actors: Sequence[Actor[R]],
        work: Callable[[R, list[Item]], Iterable[T]],
        items: Sequence[Item],
    ) -> None:
        actors = actors[: len(items)]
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


def timed[R, Item, T](worker: R, work: Callable[[R, Item], T], items: Item) -> tuple[T, float]:
    started = time.perf_counter()
    return work(worker, items), time.perf_counter() - started
