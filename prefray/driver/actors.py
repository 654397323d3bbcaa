"""The actors of a run. Starting, resuming and recovering all build them here."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np
import transformers

from prefray.cluster.actor import gather
from prefray.cluster.place import in_order
from prefray.cluster.placement import Placement, precision_for
from prefray.cluster.worker_group import WorkerGroup
from prefray.console import say
from prefray.data.digest import text_digest
from prefray.driver.reference_group import ReferenceGroup
from prefray.driver.score_cache import ScoreCache
from prefray.driver.state import State
from prefray.driver.trainer_group import TrainerGroup
from prefray.losses import LossFunction
from prefray.model.load import Precision
from prefray.report.describe import location_line, setup_line
from prefray.rundir.checkpoints import Checkpoints
from prefray.rundir.output import RECORD
from prefray.spec.run import RunSpec


class RunActors:
    """The trainer outlives the loss of any other role, so that no update is lost with it."""

    references: ReferenceGroup
    roles: dict[str, WorkerGroup[Any]]
    setup: dict[str, Any]
    """How the run was set up, for summary.json."""

    def __init__(self, spec: RunSpec, loss: LossFunction | None, checkpoints: Checkpoints) -> None:
        self.spec, self.loss, self.checkpoints = spec, loss, checkpoints
        self.held: TrainerGroup | None = None
        self.on_gpus: set[str] = set()
        """These roles wait for GPUs after a loss, and do not move to the CPU."""

    @property
    def trainers(self) -> TrainerGroup:
        assert self.held
        return self.held

    def check(self) -> None:
        if self.held:
            self.held.check()

    def holds(self, state: State) -> bool:
        """Whether the trainer has the weights that go with this state."""
        return bool(self.held and self.held.sound and self.held.updates == state.updates)

    @contextmanager
    def started(self, state: State) -> Iterator[None]:
        spec, placement = self.spec, Placement(self.spec.config, self.on_gpus)
        self.on_gpus = {role for role, request in placement.requests.items() if request.gpus}
        if self.held and not placement.can_keep(self.held.workers):
            self.checkpoints.save(state, self.held)  # Its place is needed, or has changed.
            self.close()
        with ExitStack() as stack:
            # Starting all at once also has them import the model code side by side.
            self.roles = {"trainer": self.held.workers} if self.held else {}
            for request in in_order(list(placement.requests.values())):
                if (role := request.needs.role) not in self.roles:
                    self.roles[role] = placement.start(role)
                    stack.callback(self.release, role)
            trainer, fresh = self.roles["trainer"], self.held is None
            precision = state.precision = state.precision or precision_for(spec.config, trainer)
            if fresh:
                held = TrainerGroup(
                    trainer, spec.policy, precision, spec.longest_row, spec.config, self.loss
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
                "device": trainer.locations[0].device,
                "precision": precision,
                "paths": {role: path for role, path in paths.items() if path},
                "reference_pairs_to_score": state.missing,
                "nodes": {
                    n: [s.node for s in t.locations] for n, t in self.roles.items() if t.actors
                },
            }
            say(*(location_line(n, t.locations) for n, t in self.roles.items() if t.actors))
            say(setup_line(self.setup, state.plan))
            yield

    def open_cache(self, precision: Precision) -> ScoreCache:
        if not (self.spec.reference and self.spec.cache):
            return ScoreCache(None, "")
        device = self.roles["reference"].locations[0].device
        scorer = text_digest(
            self.spec.reference.digest, precision, device, transformers.__version__
        )
        return ScoreCache(self.spec.cache, scorer)

    def start_references(self, state: State, precision: Precision, cache: ScoreCache) -> None:
        spec, workers = self.spec, self.roles.get("reference")
        on_cpu = self.roles["trainer"].locations[0].device == "cpu"
        take_turns = bool(workers and on_cpu and workers.shares_device_with(self.roles["trainer"]))
        self.references = ReferenceGroup(workers, cache, take_turns)
        if spec.reference:
            state.train.look_up([] if spec.config.online else spec.order, cache)
            if state.eval:
                state.eval.look_up([np.arange(len(state.eval.pairs))], cache)
            self.release_idle(state)
            self.references.load(spec.reference, precision, spec.longest_row)

    def release_idle(self, state: State) -> None:
        if self.references.workers and not (state.missing or self.spec.config.online):
            self.references.release()

    def restore_trainer(self, state: State) -> None:
        gather(self.references.loading)  # The plan goes by the memory that they leave.
        state.plan = self.trainers.prepare(self.spec.longest_pair, state.plan)
        if state.step:
            self.trainers.load(
                self.checkpoints.at(state.step) / "trainer", state.updates, state.trainer["workers"]
            )
        state.trainer = self.spec.config.trainer.model_dump()

    def release(self, role: str) -> None:
        if role != "trainer" or not self.held:
            self.roles[role].release()

    def close(self) -> None:
        if self.held:
            self.held.workers.release()
        self.held = None
