"""The reference's actors, behind the one interface that every caller uses."""

from collections import deque
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from prefray.cluster.actor import Pending, gather
from prefray.cluster.scatter import ScatteredCall
from prefray.cluster.worker_group import WorkerGroup
from prefray.config import TrainerConfig
from prefray.data.groups import Group, Scores, by_group
from prefray.driver.trainer_group import apply_plan
from prefray.model.load import Precision
from prefray.model.memory import LARGEST_PACK, MemoryPlan
from prefray.model.source import ModelSource, locate
from prefray.storage import Folder, fetched
from prefray.workers.reference import ReferenceWorker


class PendingScores(ScatteredCall[Scores]):
    """The reference's scores of some groups, which may not have come yet."""

    def by_reply(self) -> Scores:
        return np.concatenate([np.zeros(0, np.float32), *self.result()])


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
        """Each actor gets a full pack at least, and the next call starts with the next actor."""
        tokens = sum(len(g.prompt) + sum(len(reply.ids) for reply in g.replies) for g in groups)
        actors = list(self.turns)[: min(len(groups), max(1, tokens // self.plan.tokens_per_pack))]
        self.turns.rotate(-len(actors))
        return PendingScores(actors, score_groups, groups)


def reference_from(
    folder: Folder, trusted: bool, precision: Precision, max_length: int, gpus: int
) -> ReferenceWorker:
    with fetched(folder, "*") as local:
        return ReferenceWorker(locate(str(local), trusted=trusted), precision, max_length, gpus)


def score_groups(reference: ReferenceWorker, groups: list[Group]) -> list[Scores]:
    return by_group(reference.score(groups), groups)
