"""The reference's actors, behind the one interface that every caller uses."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from prefray.cluster.actor import Pending, gather
from prefray.cluster.scatter import ScatteredCall
from prefray.cluster.worker_group import WorkerGroup
from prefray.config import TrainerConfig
from prefray.data.groups import Group, Scores, by_group
from prefray.driver.trainer_group import TrainerGroup, apply_plan
from prefray.model.load import Precision
from prefray.model.memory import LARGEST_PACK, MemoryPlan
from prefray.model.source import ModelSource, locate
from prefray.storage import Folder, fetched
from prefray.workers.reference import ReferenceWorker
from prefray.workers.trainer import TrainerWorker


class PendingScores(ScatteredCall[Scores]):
    """The reference's scores of some groups, which may not have come yet."""

    def by_reply(self) -> Scores:
        return np.concatenate(self.result() or [np.zeros(0, np.float32)])


class ReferenceGroup:
    """Has a frozen model score groups, on as many of its actors as they keep busy."""

    def __init__(self, workers: WorkerGroup[ReferenceWorker]) -> None:
        self.workers, self.turns = workers, deque(workers.actors)
        self.loading: list[Pending[None]] = []

    def load(self, model: ModelSource, precision: Precision, max_length: int) -> None:
        """Returns while the model is still loading."""
        self.workers.refuse_unseen(model.folders, "the model")
        gpus = int(self.workers.request.gpus)
        self.loading = self.workers.create(ReferenceWorker, model, precision, max_length, gpus)

    def load_export(
        self, folder: Folder, trusted: bool, precision: Precision, max_length: int
    ) -> None:
        """Like `load`, for a folder that may be in an object store."""
        self.workers.refuse_unseen([folder] if isinstance(folder, Path) else [], "the output")
        options = (precision, max_length, int(self.workers.request.gpus))
        self.loading = self.workers.create(reference_from, folder, trusted, *options)

    def prepare(self, config: TrainerConfig, plan: MemoryPlan | None = None) -> str:
        """Wait for the model, and follow the trainer's plan if there is one. Returns the path."""
        gather(self.loading)
        largest = LARGEST_PACK[self.workers.locations[0].device]
        self.plan = plan or MemoryPlan(config.tokens_per_pack or largest, recompute=False)
        return apply_plan(self.workers, self.plan, config.compile)

    def score(self, groups: Sequence[Group]) -> PendingScores:
        return self.share(ReferenceWorker.score, groups)

    def read(self, groups: Sequence[Group], scored: bool = True) -> PendingScores:
        """A row for each reply, with its score and then its pooled state."""
        return self.share(partial(ReferenceWorker.read, scored=scored), groups)

    def share(self, work: Callable[..., Scores], groups: Sequence[Group]) -> PendingScores:
        """Each actor gets a full pack at least, and the next call starts with the next actor."""
        tokens = sum(len(g.prompt) + sum(len(reply.ids) for reply in g.replies) for g in groups)
        actors = list(self.turns)[: min(len(groups), max(1, tokens // self.plan.tokens_per_pack))]
        self.turns.rotate(-len(actors))
        return PendingScores(actors, partial(score_groups, work=work), groups)


def reference_from(
    folder: Folder, trusted: bool, precision: Precision, max_length: int, gpus: int
) -> ReferenceWorker:
    with fetched(folder, "*") as local:
        return ReferenceWorker(locate(str(local), trusted=trusted), precision, max_length, gpus)


def score_groups(
    reference: ReferenceWorker, groups: list[Group], work: Callable[..., Scores]
) -> list[Scores]:
    return by_group(work(reference, groups), groups)


class ReadyScores(NamedTuple):
    """Like `PendingScores`, for scores that have come."""

    scores: Scores
    groups: Sequence[Group]
    seconds: float

    def result(self) -> list[Scores]:
        return by_group(self.scores, self.groups)

    def by_reply(self) -> Scores:
        return self.scores


class TrainerAsReference:
    """Has the trainer do a reference's work: with its adapter off, or before its first update.

    Its ranks must get their calls in one order, so only the main thread may use it.
    """

    turns = ()

    def __init__(self, trainers: TrainerGroup, adapter_off: bool) -> None:
        self.trainers, self.adapter_off = trainers, adapter_off

    def score(self, groups: Sequence[Group]) -> ReadyScores:
        answer = self.read(groups)
        return answer._replace(scores=answer.scores[:, 0])

    def read(self, groups: Sequence[Group], scored: bool = True) -> ReadyScores:
        started = time.perf_counter()
        work = (
            TrainerWorker.read_base
            if self.adapter_off
            else partial(TrainerWorker.read, scored=scored)
        )
        return ReadyScores(self.trainers.call(work, groups), groups, time.perf_counter() - started)
