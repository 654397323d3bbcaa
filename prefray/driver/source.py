"""Where a run's batches come from. Offline and online training differ in nothing else."""

import itertools
from collections.abc import Iterator
from typing import Any

from prefray.driver.references import Batch
from prefray.driver.session import Session
from prefray.roles.trainer import Update


class Source:
    """Offline pairs. A source is built anew after any loss, from the session's state."""

    def __init__(self, session: Session) -> None:
        self.session = session

    def batches(self) -> Iterator[Batch]:
        """Those after `state.step`. The next is asked for once the last has been trained on."""
        job, state, crew = self.session.job, self.session.state, self.session.crew
        remaining = itertools.islice(job.order, state.step, None)
        for batch in crew.references.ahead(state.train, remaining):
            crew.release_idle(state)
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
