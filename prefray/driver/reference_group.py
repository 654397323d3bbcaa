"""Reference scores: from the cache, or from actors that run ahead of the trainer."""

import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.cluster.actor import Pending, gather
from prefray.cluster.placement import precision_for
from prefray.cluster.scatter import ScatteredCall
from prefray.cluster.worker_group import WorkerGroup
from prefray.config import Config
from prefray.data.pairs import Logps, Pair
from prefray.data.pairset import Indices, PairSet
from prefray.driver.score_cache import ScoreCache
from prefray.driver.trainer_group import apply_plan
from prefray.model.load import Precision
from prefray.model.memory import LARGEST_PACK, MemoryPlan
from prefray.model.source import ModelSource
from prefray.workers.reference import ReferenceWorker

BATCHES_AHEAD = 2
"""For each actor."""


@dataclass(frozen=True)
class Batch:
    indices: Indices
    """Each pair's place in the training set, or -1 for one that was generated."""
    pairs: list[Pair]
    reference: Logps


class ReferenceScores:
    """A set of pairs, and its reference scores as far as they are known. The others are NaN."""

    def __init__(self, pairs: PairSet, has_reference: bool = True) -> None:
        self.pairs = pairs
        self.logps = np.full((len(pairs), 2), np.nan if has_reference else 0, np.float32)
        self.known = np.full(len(pairs), not has_reference)
        self.needed = np.zeros(len(pairs), bool)
        self.looked_up = False

    @property
    def missing(self) -> NDArray[np.bool_]:
        return self.needed & ~self.known

    def look_up(self, batches: Iterable[Indices], cache: ScoreCache) -> None:
        """Note what these batches need, and take it from the cache where it is there."""
        for batch in batches:
            self.needed[batch] = True
        # A resumed run goes by its checkpoint alone, as if it had never stopped.
        for index in [] if self.looked_up else np.flatnonzero(self.missing).tolist():
            if found := cache.get(self.pairs[index]):
                self.logps[index], self.known[index] = found, True
        self.looked_up = True

    def state_dict(self) -> dict[str, Any]:
        return {"logps": self.logps, "known": self.known}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.logps, self.known, self.looked_up = state["logps"], state["known"], True


def load_reference(
    workers: WorkerGroup[ReferenceWorker], model: ModelSource, precision: Precision, max_length: int
) -> list[Pending[None]]:
    workers.refuse_unseen(model.folders, "the model")
    return workers.create(ReferenceWorker, model, precision, max_length, int(workers.request.gpus))


def load_frozen(
    workers: WorkerGroup[ReferenceWorker], model: ModelSource, config: Config, max_length: int
) -> None:
    """Load a model to score with, where there is no trainer whose plan to follow."""
    gather(load_reference(workers, model, precision_for(config, workers), max_length))
    budget = config.trainer.tokens_per_pack or LARGEST_PACK[workers.locations[0].device]
    apply_plan(workers, MemoryPlan(budget, recompute=False))


def score_shared(workers: WorkerGroup[ReferenceWorker], pairs: Sequence[Pair]) -> Logps:
    """Each actor scores a share of the pairs."""
    return np.array(ScatteredCall(workers, ReferenceWorker.score, pairs).result())


class ReferenceGroup:
    def __init__(
        self, workers: WorkerGroup[ReferenceWorker] | None, cache: ScoreCache, take_turns: bool
    ) -> None:
        """Processes that share CPU cores slow each other down, so there they `take_turns`."""
        self.workers, self.cache, self.take_turns = workers, cache, take_turns
        self.turns = itertools.count()
        self.loading: list[Pending[None]] = []

    def load(self, model: ModelSource, precision: Precision, max_length: int) -> None:
        """Returns while the model is still loading."""
        if self.workers:
            self.loading = load_reference(self.workers, model, precision, max_length)

    def prepare(self, plan: MemoryPlan) -> str | None:
        gather(self.loading)
        return apply_plan(self.workers, plan) if self.workers else None

    def score(self, pairs: Sequence[Pair]) -> Pending[Logps]:
        """Ask the actor whose turn it is."""
        assert self.workers
        actor = self.workers.actors[next(self.turns) % len(self.workers.actors)]
        return actor.call(ReferenceWorker.score, pairs)

    def ahead(self, scored: ReferenceScores, batches: Iterable[Indices]) -> Iterator[Batch]:
        """A batch with any score missing is scored whole, so packs do not depend on the cache."""
        requests: deque[tuple[Indices, list[Pair], Pending[Logps] | None]] = deque()
        unasked = scored.missing
        for batch in batches:
            pairs = scored.pairs.take(batch)
            answer = self.score(pairs) if unasked[batch].any() else None
            unasked[batch] = False
            if answer and self.take_turns:
                answer.result()
            requests.append((batch, pairs, answer))
            while len(requests) > BATCHES_AHEAD * (len(self.workers.actors) if self.workers else 0):
                yield self.collect(scored, *requests.popleft())
        while requests:
            yield self.collect(scored, *requests.popleft())

    def collect(
        self,
        scored: ReferenceScores,
        batch: Indices,
        pairs: list[Pair],
        answer: Pending[Logps] | None,
    ) -> Batch:
        if answer:
            logps, new = answer.result(), ~scored.known[batch]
            scored.logps[batch[new]], scored.known[batch] = logps[new], True
            self.cache.put(pairs, logps)
        return Batch(batch, pairs, scored.logps[batch])

    def release(self) -> None:
        if self.workers:
            self.workers.release()
        self.workers = None
