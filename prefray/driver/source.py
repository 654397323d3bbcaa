"""Where a run's batches come from. Offline and online training differ in nothing else."""

import itertools
from collections.abc import Iterator
from typing import Any

from prefray.driver.context import LoopContext
from prefray.driver.reference_group import Batch
from prefray.workers.trainer import Update


class BatchSource:
    """Offline pairs. A source is built anew after any loss, from the session's state."""

    def __init__(self, context: LoopContext) -> None:
        self.context = context

    def batches(self) -> Iterator[Batch]:
        """Those after `state.step`. The next is asked for once the last has been trained on."""
        spec, state, actors = self.context.spec, self.context.state, self.context.actors
        remaining = itertools.islice(spec.order, state.step, None)
        for batch in actors.references.ahead(state.train, remaining):
            actors.release_idle(state)
            yield batch

    def trained(self, batch: Batch, update: Update | None) -> dict[str, Any]:
        """More for the update's line. Must bring `state.source` up to date and not wait."""
        return {}

    def evaluate(self) -> dict[str, Any]:
        """Measures of the present weights, besides those on held-out pairs."""
        return {}

    def summary(self) -> dict[str, Any]:
        """More for summary.json."""
        return {}
