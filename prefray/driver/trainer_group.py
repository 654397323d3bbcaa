"""The trainer's ranks, called as one."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Concatenate

from prefray.backends.base import PolicySpec
from prefray.cluster import background
from prefray.cluster.actor import Pending, gather
from prefray.cluster.rendezvous import host_rendezvous, join_ranks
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
        self.patience = STORAGE_PATIENCE * workers.actors[0].timeout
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

    def prepare(
        self, longest_pair: int, plan: MemoryPlan | None = None, reserved: float = 0
    ) -> MemoryPlan:
        """Wait for the model. Follow `plan`, or else the one that suits the tightest rank."""
        gather(self.loading)
        if plan is None:
            sharers = self.neighbours if self.workers.locations[0].device == "cpu" else 1
            plans = gather(self.workers.call(TrainerWorker.plan, longest_pair, sharers, reserved))
            tokens, recompute, offload = zip(*plans, strict=True)
            plan = MemoryPlan(min(tokens), any(recompute), any(offload))
        self.path = apply_plan(self.workers, plan, self.config.compile)
        self.sound = True
        return plan

    @property
    def neighbours(self) -> int:
        """The most ranks on one node."""
        return max(Counter(location.node for location in self.workers.locations).values())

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
        calls = self.ask(method, *args, **kwargs)
        self.wait([replace(call, timeout=self.patience) for call in calls])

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

    def begin_save(self, folder: Folder) -> Callable[[], object]:
        self.store(background.begin, TrainerWorker.begin_save, folder, self.neighbours)
        return partial(background.results, self.workers.actors, self.patience)

    def digest_files(self, paths: Sequence[Folder]) -> list[str]:
        """Each rank reads a share, so that a large model does not pass through the driver."""
        if not (actors := self.workers.actors):
            raise ActorLost("the trainer is gone")
        shares = [paths[rank :: len(actors)] for rank in range(len(actors))]
        gather(
            [a.call(background.begin, digesting, s) for a, s in zip(actors, shares, strict=True)]
        )
        found = background.results(actors, self.patience)
        return [found[n % len(actors)][n // len(actors)] for n in range(len(paths))]

    def load(self, folder: Folder, updates: int, ranks: int) -> None:
        self.store(TrainerWorker.load, folder, updates, ranks)
        self.updates = updates

    def refuse_unseen(self, output: Folder) -> None:
        self.workers.refuse_unseen([output] if isinstance(output, Path) else [], "the output")


def digesting(_: TrainerWorker, paths: Sequence[Folder]) -> Callable[[], list[str]]:
    return partial(digest_files, paths)


def apply_plan(workers: WorkerGroup[Any], plan: MemoryPlan, compile: bool) -> str:
    """Give workers the plan, so that the trainer and the reference form like packs.

    Returns the path that their model takes.
    """
    gather(workers.call(ScoringWorker.apply_plan, plan, compile))
    if reason := workers.actors[0].call(ScoringWorker.plain_path_reason).result():
        say(f"The {workers.name}'s model takes the slower plain path, because {reason}")
    return "plain" if reason else "fast"
