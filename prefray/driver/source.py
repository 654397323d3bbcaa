"""Where a run's batches come from. Offline and online training differ in nothing else."""

from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np

from prefray.data.groups import select
from prefray.driver.context import LoopContext
from prefray.driver.online.sampler import Sampler
from prefray.driver.reference_scores import ScoredBatch
from prefray.driver.thumbs import MismatchedThumbs
from prefray.model.objective import Guidance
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
        state, actors = self.context.state, self.context.actors
        scores = state.train_reference
        for batch in actors.prefetcher.batches(scores, scores.order[state.step :]):
            actors.release_idle(state)
            yield batch

    def trained(self, update: Update | None) -> dict[str, Any]:
        return {}

    def evaluate(self) -> dict[str, Any]:
        return self.sampler.win_rate() if self.sampler else {}

    def summary(self) -> dict[str, Any]:
        return {}


class ThumbSource(OfflineSource):
    """Gives thumbs in their order, with the mean log-ratio of replies to other prompts."""

    kl = 0.0

    def batches(self) -> Iterator[ScoredBatch]:
        thumbs = self.context.state.train_reference.pairs
        assert isinstance(thumbs, MismatchedThumbs)
        for both in super().batches():
            mismatched = select(both.batch.groups, both.batch.reply_numbers[:, 1])
            policy = self.context.actors.trainers.score(mismatched)
            self.kl = max(0.0, float(np.mean(policy - both.reference[:, 1])))
            indices, guidance = thumbs.indices[both.indices], Guidance(baseline=self.kl)
            yield ScoredBatch(
                indices, thumbs.thumbs.batch(indices), both.reference[:, :1], guidance
            )

    def trained(self, update: Update | None) -> dict[str, Any]:
        return {"kl": self.kl}
