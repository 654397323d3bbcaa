"""The actors of a run. Starting, resuming and recovering all build them here."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import transformers

from prefray.cluster.actor import gather
from prefray.cluster.place import in_order
from prefray.cluster.team import Team
from prefray.data.digest import text_digest
from prefray.driver.cache import ScoreCache
from prefray.driver.checkpoints import Checkpoints
from prefray.driver.job import Job
from prefray.driver.output import RECORD
from prefray.driver.references import References
from prefray.driver.staff import Staff, precision_for
from prefray.driver.state import State
from prefray.driver.trainers import Trainers
from prefray.losses import LossFunction
from prefray.model.load import Precision
from prefray.report.console import say
from prefray.report.describe import landing_line, setup_line


class Crew:
    """The trainer outlives the loss of any other role, so that no update is lost with it."""

    references: References
    teams: dict[str, Team[Any]]
    setup: dict[str, Any]
    """How the run was set up, for summary.json."""

    def __init__(self, job: Job, loss: LossFunction | None, checkpoints: Checkpoints) -> None:
        self.job, self.loss, self.checkpoints = job, loss, checkpoints
        self.held: Trainers | None = None
        self.on_gpus: set[str] = set()
        """These roles wait for GPUs after a loss, and do not move to the CPU."""

    @property
    def trainers(self) -> Trainers:
        assert self.held
        return self.held

    def check(self) -> None:
        if self.held:
            self.held.check()

    def holds(self, state: State) -> bool:
        """Whether the trainer has the weights that go with this state."""
        return bool(self.held and self.held.sound and self.held.updates == state.updates)

    @contextmanager
    def assembled(self, state: State) -> Iterator[None]:
        job, staff = self.job, Staff(self.job.config, self.on_gpus)
        self.on_gpus = {role for role, request in staff.requests.items() if request.gpus}
        if self.held and self.held.team.request.gpus != staff.requests["trainer"].gpus:
            self.checkpoints.save(state, self.held)  # It has to share its GPUs now.
            self.close()
        with ExitStack() as stack:
            # Hiring all at once also has them import the model code side by side.
            self.teams = {"trainer": self.held.team} if self.held else {}
            for request in in_order(list(staff.requests.values())):
                if (role := request.want.role) not in self.teams:
                    self.teams[role] = staff.hire(role)
                    stack.callback(self.dismiss, role)
            trainer, fresh = self.teams["trainer"], self.held is None
            precision = state.precision = state.precision or precision_for(job.config, trainer)
            if fresh:
                held = Trainers(
                    trainer, job.policy, precision, job.longest_row, job.config, self.loss
                )
                self.held = held
            self.trainers.refuse_unseen(self.checkpoints.output.folder / RECORD)
            cache = stack.enter_context(closing(self.open_cache(precision)))
            self.start_references(state, precision, cache)
            if fresh:
                self.restore_trainer(state)
            assert state.plan
            paths = {
                "trainer": self.trainers.path,
                "reference": self.references.prepare(state.plan),
            }
            self.setup = {
                "device": trainer.sites[0].device,
                "precision": precision,
                "paths": {role: path for role, path in paths.items() if path},
                "reference_pairs_to_score": state.missing,
                "nodes": {n: [s.node for s in t.sites] for n, t in self.teams.items() if t.actors},
            }
            say(*(landing_line(n, t.sites) for n, t in self.teams.items() if t.actors))
            say(setup_line(self.setup, state.plan))
            yield

    def open_cache(self, precision: Precision) -> ScoreCache:
        if not (self.job.reference and self.job.cache):
            return ScoreCache(None, "")
        device = self.teams["reference"].sites[0].device
        scorer = text_digest(self.job.reference.digest, precision, device, transformers.__version__)
        return ScoreCache(self.job.cache, scorer)

    def start_references(self, state: State, precision: Precision, cache: ScoreCache) -> None:
        job, team = self.job, self.teams.get("reference")
        on_cpu = self.teams["trainer"].sites[0].device == "cpu"
        take_turns = bool(team and on_cpu and team.shares_device_with(self.teams["trainer"]))
        self.references = References(team, cache, take_turns)
        if job.reference:
            state.train.look_up([] if job.config.online else job.order, cache)
            if state.eval:
                state.eval.look_up([np.arange(len(state.eval.pairs))], cache)
            self.release_idle(state)
            self.references.load(job.reference, precision, job.longest_row)

    def release_idle(self, state: State) -> None:
        if self.references.team and not (state.missing or self.job.config.online):
            self.references.release()

    def restore_trainer(self, state: State) -> None:
        gather(self.references.loading)  # The plan goes by the memory that they leave.
        state.plan = self.trainers.prepare(self.job.longest_pair, state.plan)
        if state.step:
            self.trainers.load(
                self.checkpoints.at(state.step) / "trainer", state.updates, state.trainer["workers"]
            )
        state.trainer = self.job.config.trainer.model_dump()

    def dismiss(self, role: str) -> None:
        if role != "trainer" or not self.held:
            self.teams[role].release()

    def close(self) -> None:
        if self.held:
            self.held.team.release()
        self.held = None
