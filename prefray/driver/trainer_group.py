"""The trainer's ranks, called as one."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate

from prefray.backends.base import PolicySpec
from prefray.cluster.actor import Pending, gather
from prefray.cluster.rendezvous import host_rendezvous, join_ranks
from prefray.cluster.scatter import ScatteredCall
from prefray.cluster.worker_group import WorkerGroup
from prefray.console import say
from prefray.data.groups import Batch, Group, Scores
from prefray.errors import ActorLost, UpdateRefused
from prefray.model.memory import MemoryPlan
from prefray.model.objective import UNGUIDED, Guidance, Objective
from prefray.rundir.ownership import digest_files
from prefray.storage import Folder
from prefray.workers.scoring import ScoringWorker
from prefray.workers.trainer import TrainerWorker, Update

PING_SECONDS, STORAGE_PATIENCE = 60, 10


class TrainerGroup:
    """Sends each call to all of the trainer's ranks, and knows whether they are still in step."""

    def __init__(
        self, workers: WorkerGroup[TrainerWorker], policy: PolicySpec, objective: Objective
    ) -> None:
        """Returns while the model is still loading."""
        self.workers, self.updates, self.config = workers, 0, policy.trainer
        self.is_distributed = policy.trainer.is_distributed
        self.sound = False
        """Whether the weights are those after `updates`, with every rank free to save them."""
        workers.refuse_unseen(policy.source.folders, "the model")
        if self.is_distributed:
            rendezvous, ranks = workers.actors[0].run(host_rendezvous).result(), len(workers.actors)
            joining = [
                actor.run(join_ranks, rendezvous, rank, ranks, actor.timeout)
                for rank, actor in enumerate(workers.actors)
            ]
            gather(joining)
        self.loading = workers.create(TrainerWorker, policy, objective)

    def prepare(self, longest_pair: int, plan: MemoryPlan | None = None) -> MemoryPlan:
        """Wait for the model. Follow `plan`, or else the one that suits the tightest rank."""
        gather(self.loading)
        if plan is None:
            crowds = Counter(
                location.node for location in self.workers.locations if location.device == "cpu"
            )
            sharers = max(crowds.values(), default=1)
            plans = gather(self.workers.call(TrainerWorker.plan, longest_pair, sharers))
            recompute = any(plan.recompute for plan in plans)
            plan = MemoryPlan(min(plan.tokens_per_pack for plan in plans), recompute)
        self.path = apply_plan(self.workers, plan, self.config.compile)
        self.sound = True
        return plan

    def call[**P, T](
        self,
        method: Callable[Concatenate[TrainerWorker, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        return self.wait(self.ask(method, *args, **kwargs))

    def ask[**P, T](
        self,
        method: Callable[Concatenate[TrainerWorker, P], T],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> list[Pending[T]]:
        if not self.sound:
            raise ActorLost("the trainer's ranks are out of step since an earlier failure")
        return self.workers.call(method, *args, **kwargs)

    def store[**P](
        self,
        method: Callable[Concatenate[TrainerWorker, P], None],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> None:
        """A call that moves the whole model to or from storage, which may take far longer."""
        limit = STORAGE_PATIENCE * self.workers.actors[0].timeout
        self.wait([replace(call, timeout=limit) for call in self.ask(method, *args, **kwargs)])

    def check(self) -> None:
        """Find out whether the ranks went down with another role, as on a lost node."""
        with suppress(ActorLost):
            self.wait([replace(call, timeout=PING_SECONDS) for call in self.ask(id)])

    def wait[T](self, calls: Sequence[Pending[T]]) -> T:
        """The first answer. If a rank fails, the others may be left waiting for it for good."""
        self.sound = False
        try:
            answer = gather(calls)[0]
        except Exception as error:
            alone = not (self.is_distributed or isinstance(error, ActorLost))
            self.sound = alone or isinstance(error, UpdateRefused)  # All ranks refuse together.
            raise
        self.sound = True
        return answer

    def step(
        self, batch: Batch, reference: Scores, rate: float, guidance: Guidance = UNGUIDED
    ) -> Update:
        update = self.call(TrainerWorker.step, batch, reference, rate, guidance)
        self.updates += 1
        return update

    def score(self, groups: Sequence[Group]) -> Scores:
        return self.call(TrainerWorker.score, groups)

    def save(self, folder: Folder) -> None:
        self.store(TrainerWorker.save, folder)

    def digest_files(self, paths: Sequence[Folder]) -> list[str]:
        """Each rank reads a share, so that a large model does not pass through the driver."""
        return ScatteredCall(self.workers.actors, digest_share, paths).result()

    def load(self, folder: Folder, updates: int, ranks: int) -> None:
        self.store(TrainerWorker.load, folder, updates, ranks)
        self.updates = updates

    def refuse_unseen(self, output: Folder) -> None:
        self.workers.refuse_unseen([output] if isinstance(output, Path) else [], "the output")


def digest_share(_: TrainerWorker, paths: list[Folder]) -> list[str]:
    return digest_files(paths)


def apply_plan(workers: WorkerGroup[Any], plan: MemoryPlan, compile: bool) -> str:
    """Give workers the plan, so that the trainer and the reference form like packs.

    Returns the path that their model takes.
    """
    gather(workers.call(ScoringWorker.apply_plan, plan, compile))
    if reason := workers.actors[0].call(ScoringWorker.plain_path_reason).result():
        say(f"The {workers.name}'s model takes the slower plain path, because {reason}")
    return "plain" if reason else "fast"
