"""The actors of a run. Starting, resuming and recovering all build them here."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from typing import Any

import transformers

from prefray.backends.base import PolicySpec
from prefray.cluster.actor import gather
from prefray.cluster.place import in_order
from prefray.cluster.placement import Placement, precision_for, role_needs
from prefray.cluster.worker_group import WorkerGroup
from prefray.console import say
from prefray.data.digest import text_digest
from prefray.driver.reference_group import ReferenceGroup
from prefray.driver.reference_scores import Prefetcher
from prefray.driver.score_cache import ScoreCache
from prefray.driver.state import State
from prefray.driver.trainer_group import TrainerGroup
from prefray.model.load import Precision
from prefray.model.objective import Objective
from prefray.report.describe import kernels_line, location_line, setup_line
from prefray.rundir.checkpoints import Checkpoints
from prefray.rundir.output import RECORD
from prefray.spec.data import cache_folder
from prefray.spec.run import RunSpec
from prefray.workers.trainer import TrainerWorker


class RunActors:
    """Starts and holds a run's actors. The trainer outlives the loss of any other role."""

    prefetcher: Prefetcher
    roles: dict[str, WorkerGroup[Any]]
    setup: dict[str, Any]
    """How the run was set up, for summary.json."""

    def __init__(self, spec: RunSpec, objective: Objective, checkpoints: Checkpoints) -> None:
        self.spec, self.objective, self.checkpoints = spec, objective, checkpoints
        self.held: TrainerGroup | None = None
        self.on_gpus: set[str] = set()
        """These roles wait for GPUs after a loss, and do not move to the CPU."""

    @property
    def trainers(self) -> TrainerGroup:
        assert self.held
        return self.held

    @property
    def reference(self) -> ReferenceGroup | None:
        return self.prefetcher.group

    @property
    def scores_anew(self) -> bool:
        """Whether each batch has sequences that the reference cannot have scored before."""
        return bool(self.spec.config.online) or self.spec.config.loss.unit == "thumbs"

    def check(self) -> None:
        if self.held:
            self.held.check()

    def holds(self, state: State) -> bool:
        """Whether the trainer has the weights that go with this state."""
        return bool(self.held and self.held.sound and self.held.updates == state.updates)

    @contextmanager
    def started(self, state: State) -> Iterator[None]:
        spec, config = self.spec, self.spec.config
        needs = [replace(n, requires_gpu=n.role in self.on_gpus) for n in role_needs(config)]
        placement = Placement(needs, config.cluster)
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
            precision = state.precision or precision_for(config.model.precision, trainer)
            state.precision = precision
            if fresh:
                policy = PolicySpec.of(config, spec.models.policy, precision, spec.longest_sequence)
                self.held = TrainerGroup(trainer, policy, self.objective)
            self.trainers.refuse_unseen(self.checkpoints.output.folder / RECORD)
            cache = stack.enter_context(closing(self.open_cache(precision)))
            self.start_reference(state, precision, cache)
            if fresh:
                self.restore_trainer(state)
            assert state.plan
            paths = {"trainer": self.trainers.path}
            if self.reference:
                paths["reference"] = self.reference.prepare(config.trainer, state.plan)
            running = {role: group for role, group in self.roles.items() if group.actors}
            self.setup = {
                "device": trainer.locations[0].device,
                "precision": precision,
                "paths": paths,
                "reference_pairs_to_score": state.missing,
                "nodes": {role: [at.node for at in g.locations] for role, g in running.items()},
            }
            say(*(location_line(role, group.locations) for role, group in running.items()))
            say(setup_line(self.setup, state.plan, config.loss.unit))
            yield

    def note_kernels(self) -> None:
        """Record and say what an update has really run, which shows only after one."""
        if "attention" not in self.setup:
            path = self.trainers.call(TrainerWorker.path)
            self.setup |= {"attention": path.attention, "compiled_layers": path.compiled_layers}
            if self.setup["device"] == "cuda":
                say(kernels_line(path))

    def open_cache(self, precision: Precision) -> ScoreCache:
        model, folder = self.spec.models.reference, cache_folder(self.spec.config.cache_dir)
        if not (model and folder):
            return ScoreCache(None, "")
        device = self.roles["reference"].locations[0].device
        scorer = text_digest(model.digest, precision, device, transformers.__version__)
        return ScoreCache(folder, scorer)

    def start_reference(self, state: State, precision: Precision, cache: ScoreCache) -> None:
        spec, trainer = self.spec, self.roles["trainer"]
        if not (model := spec.models.reference):
            self.prefetcher = Prefetcher(None, cache, take_turns=False)
            return
        workers = self.roles["reference"]
        take_turns = trainer.locations[0].device == "cpu" and workers.shares_device_with(trainer)
        self.prefetcher = Prefetcher(ReferenceGroup(workers), cache, take_turns)
        state.train_reference.look_up([] if self.scores_anew else list(spec.order), cache)
        if state.eval_reference:
            state.eval_reference.look_up(spec.scoring_order(state.eval_reference.pairs), cache)
        self.release_idle(state)
        if self.reference:
            self.reference.load(model, precision, spec.longest_sequence)

    def release_idle(self, state: State) -> None:
        """With a fixed data set, the reference has no more to do once every score is known."""
        if self.reference and not self.scores_anew and state.has_all_scores:
            self.reference.workers.release()
            self.prefetcher.group = None

    def restore_trainer(self, state: State) -> None:
        if self.reference:
            gather(self.reference.loading)  # The plan goes by the memory that it leaves.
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
