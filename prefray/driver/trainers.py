"""The trainer's ranks, called as one."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Concatenate

from prefray.cluster.actor import Pending, gather
from prefray.cluster.rendezvous import host_meeting, join_ranks
from prefray.cluster.team import Team
from prefray.config import Config
from prefray.data.pairs import Logps, Pair
from prefray.errors import Lost, UpdateRefused
from prefray.losses import LossFunction
from prefray.model.load import Precision
from prefray.model.locate import Located
from prefray.model.memory import Plan
from prefray.model.objective import UNGUIDED, Guidance
from prefray.report.console import say
from prefray.roles.role import ScoringRole
from prefray.roles.trainer import Trainer, Update
from prefray.storage import Folder

PING_SECONDS, STORAGE_PATIENCE = 60, 10


class Trainers:
    def __init__(
        self,
        team: Team[Trainer],
        model: Located,
        precision: Precision,
        max_length: int,
        config: Config,
        loss: LossFunction | None = None,
    ) -> None:
        """Returns while the model is still loading."""
        self.team, self.updates = team, 0
        self.is_distributed = config.trainer.is_distributed
        self.sound = False
        """Whether the weights are those after `updates`, with every rank free to save them."""
        team.refuse_unseen(model.folders, "the model")
        if self.is_distributed:
            meeting, ranks = team.actors[0].run(host_meeting).result(), len(team.actors)
            joining = [
                actor.run(join_ranks, meeting, rank, ranks, config.cluster.timeout)
                for rank, actor in enumerate(team.actors)
            ]
            gather(joining)
        self.loading = team.create(Trainer, model, precision, max_length, config, loss)

    def prepare(self, longest_pair: int, plan: Plan | None = None) -> Plan:
        """Wait for the model. Follow `plan`, or else the one that suits the tightest rank."""
        gather(self.loading)
        if plan is None:
            crowds = Counter(site.node for site in self.team.sites if site.device == "cpu")
            sharers = max(crowds.values(), default=1)
            plans = gather(self.team.call(Trainer.plan, longest_pair, sharers))
            recompute = any(plan.recompute for plan in plans)
            plan = Plan(min(plan.tokens_per_pack for plan in plans), recompute)
        self.path = follow(self.team, plan)
        self.sound = True
        return plan

    def call[**P, T](
        self, method: Callable[Concatenate[Trainer, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> T:
        return self.wait(self.ask(method, *args, **kwargs))

    def ask[**P, T](
        self, method: Callable[Concatenate[Trainer, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Pending[T]]:
        if not self.sound:
            raise Lost("the trainer's ranks are out of step since an earlier failure")
        return self.team.call(method, *args, **kwargs)

    def store[**P](
        self, method: Callable[Concatenate[Trainer, P], None], /, *args: P.args, **kwargs: P.kwargs
    ) -> None:
        """A call that moves the whole model to or from storage, which may take far longer."""
        limit = STORAGE_PATIENCE * self.team.actors[0].timeout
        self.wait([replace(call, timeout=limit) for call in self.ask(method, *args, **kwargs)])

    def check(self) -> None:
        """Find out whether the ranks went down with another role, as on a lost node."""
        with suppress(Lost):
            self.wait([replace(call, timeout=PING_SECONDS) for call in self.ask(id)])

    def wait[T](self, calls: Sequence[Pending[T]]) -> T:
        """The first answer. If a rank fails, the others may be left waiting for it for good."""
        self.sound = False
        try:
            answer = gather(calls)[0]
        except Exception as error:
            alone = not (self.is_distributed or isinstance(error, Lost))
            self.sound = alone or isinstance(error, UpdateRefused)  # All ranks refuse together.
            raise
        self.sound = True
        return answer

    def step(
        self, pairs: Sequence[Pair], reference: Logps, rate: float, guidance: Guidance = UNGUIDED
    ) -> Update:
        update = self.call(Trainer.step, pairs, reference, rate, guidance)
        self.updates += 1
        return update

    def score(self, pairs: Sequence[Pair]) -> Logps:
        return self.call(Trainer.score, pairs)

    def load(self, folder: Folder, updates: int, ranks: int) -> None:
        self.store(Trainer.load, folder, updates, ranks)
        self.updates = updates

    def refuse_unseen(self, output: Folder) -> None:
        self.team.refuse_unseen([output] if isinstance(output, Path) else [], "the output")


def follow(team: Team[Any], plan: Plan) -> str:
    """Give a team the plan, so that the trainer and the reference form like packs.

    Returns the path that its model takes.
    """
    gather(team.call(ScoringRole.follow, plan))
    if reason := team.actors[0].call(ScoringRole.plain_path_reason).result():
        say(f"The {team.name}'s model takes the slower plain path, because {reason}")
    return "plain" if reason else "fast"
