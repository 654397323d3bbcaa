"""Where a run's batches come from. Offline and online training differ in nothing else."""

import itertools
from collections.abc import Iterator
from typing import Any, Protocol

from prefray.driver.context import LoopContext
from prefray.driver.online.sampler import Sampler
from prefray.driver.reference_scores import ScoredBatch
from prefray.workers.trainer import Update


class BatchSource(Protocol):
    """Feeds the loop. After a lost actor it is built anew, from the run's state."""

    def batches(self) -> Iterator[ScoredBatch]:
        """Those after `state.step`. The next is asked for once the last has been trained on."""

    def trained(self, update: Update | None) -> dict[str, Any]:
        """More for the update's line. It must bring `state.source` up to date, and not wait."""

    def evaluate(self) -> dict[str, Any]:
        """Measures of the present weights, besides those on held-out pairs."""

    def summary(self) -> dict[str, Any]:
        """More for summary.json."""


class OfflineSource:
    """Gives the training set's pairs in their order. With a sampler, it also has a win rate."""

    def __init__(self, context: LoopContext, sampler: Sampler | None) -> None:
        self.context, self.sampler = context, sampler

    def batches(self) -> Iterator[ScoredBatch]:
        spec, state, actors = self.context.spec, self.context.state, self.context.actors
        remaining = itertools.islice(spec.order, state.step, None)
        for batch in actors.prefetcher.batches(state.train_reference, remaining):
            actors.release_idle(state)
            yield batch

    def trained(self, update: Update | None) -> dict[str, Any]:
        return {}

    def evaluate(self) -> dict[str, Any]:
        return self.sampler.win_rate() if self.sampler else {}

    def summary(self) -> dict[str, Any]:
        return {}
