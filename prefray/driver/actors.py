"""The actors of a run. Starting, resuming and recovering all build them here."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from prefray.backends.base import PolicySpec
from prefray.backends.memory import TrainerMemory
from prefray.cluster.actor import gather
from prefray.cluster.place import in_order
from prefray.cluster.placement import (
    Placement,
    first_pass_needs,
    precision_for,
    reference_runs,
    training_needs,
)
from prefray.cluster.request import RoleNeeds
from prefray.cluster.worker_group import WorkerGroup
from prefray.console import say
from prefray.driver.reference_group import ReferenceGroup, TrainerAsReference
from prefray.driver.reference_pass import form_opinion, open_cache, score_all
from prefray.driver.reference_scores import Prefetcher
from prefray.driver.score_cache import ScoreCache
from prefray.driver.state import State
from prefray.driver.trainer_group import TrainerGroup
from prefray.model.objective import Objective
from prefray.report.describe import kernels_line, location_line, setup_line
from prefray.report.noise import opinion_line
from prefray.rundir.checkpoints import Checkpoints
from prefray.rundir.output import RECORD
from prefray.spec.memory import RunMemory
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
        self.reference_runs = reference_runs(spec.config, bool(spec.models.policy.adapter))

    @property
    def trainers(self) -> TrainerGroup:
        assert self.held
        return self.held

    @property
    def reference(self) -> ReferenceGroup | None:
        """If it has actors at present."""
        group = self.prefetcher.group
        return group if isinstance(group, ReferenceGroup) else None

    def check(self) -> None:
        if self.held:
            self.held.check()

    def holds(self, state: State) -> bool:
        """Whether the trainer has the weights that go with this state."""
        return bool(self.held and self.held.sound and self.held.updates == state.updates)

    @contextmanager
    def started(self, state: State) -> Iterator[None]:
        spec, config = self.spec, self.spec.config
        wanted = training_needs(config, bool(spec.models.policy.adapter))
        needs = [replace(n, requires_gpu=n.role in self.on_gpus) for n in wanted]
        placement = Placement(needs, config.cluster)
        self.on_gpus = {role for role, request in placement.requests.items() if request.gpus}
        self.setup = {"paths": {}, "nodes": {}, "reference_pairs_to_score": 0}
        if self.held and not placement.can_keep(self.held.workers):
            self.checkpoints.save(state, self.held)  # Its place is needed, or has changed.
            self.close()
        if self.reference_runs == "first" and state.missing:
            request = placement.requests["trainer"]
            first = first_pass_needs(config, request, placement.nodes)
            if first.gpus or config.trainer.cpus:
                self.score_before_trainer(state, first)
            else:
                placement.also(first)
        with ExitStack() as stack:
            # Starting all at once also has them import the model code side by side.
            self.roles = {"trainer": self.held.workers} if self.held else {}
            for request in in_order(list(placement.requests.values())):
                if (role := request.needs.role) not in self.roles:
                    self.roles[role] = placement.start(role)
                    stack.callback(self.release, role)
            trainer, fresh = self.roles["trainer"], self.held is None
            state.precision = state.precision or precision_for(config.model.precision, trainer)
            if fresh:
                self.held = TrainerGroup(trainer, self.policy(state), self.objective)
            self.trainers.refuse_unseen(self.checkpoints.output.folder / RECORD)
            cache = stack.enter_context(self.cache(state, self.roles.get("reference", trainer)))
            self.start_reference(state, cache)
            if fresh:
                self.restore_trainer(state)
            assert state.plan
            self.setup |= {"device": trainer.locations[0].device, "precision": state.precision}
            self.setup["paths"]["trainer"] = self.trainers.path
            if self.reference:
                self.setup["paths"]["reference"] = self.reference.prepare(
                    config.trainer, state.plan
                )
            self.announce({role: group for role, group in self.roles.items() if group.actors})
            say(setup_line(self.setup, state.plan, config.train.learning_rate))
            self.score_first(state, cache)
            yield

    def policy(self, state: State) -> PolicySpec:
        spec = self.spec
        assert state.precision
        return PolicySpec.of(
            spec.config, spec.models.policy, state.precision, spec.longest_sequence
        )

    def announce(self, roles: dict[str, WorkerGroup[Any]]) -> None:
        for role, group in roles.items():
            self.setup["nodes"][role] = [at.node for at in group.locations]
            say(location_line(role, group.locations))

    @contextmanager
    def cache(self, state: State, workers: WorkerGroup[Any]) -> Iterator[ScoreCache]:
        """The state gets what the cache has of these workers' results."""
        spec, device = self.spec, workers.locations[0].device
        assert state.precision
        model = spec.models.reference or spec.models.policy
        with open_cache(spec.config.cache_dir, model, state.precision, device) as cache:
            for scores in state.sets:
                scores.look_up(cache)
            self.setup["reference_pairs_to_score"] += state.missing
            yield cache

    def score_before_trainer(self, state: State, needs: RoleNeeds) -> None:
        """On the devices that the trainer will have, and that it must be seen to fit on first."""
        spec, config = self.spec, self.spec.config
        with Placement([needs], config.cluster).start("reference") as workers:
            state.precision = state.precision or precision_for(config.model.precision, workers)
            with self.cache(state, workers) as cache:
                if not state.missing:
                    return
                assert spec.models.reference
                reference, at = ReferenceGroup(workers), workers.locations[0]
                reference.load(spec.models.reference, state.precision, spec.longest_sequence)
                memory = TrainerMemory.of(self.policy(state))
                free = min(location.free_bytes for location in workers.locations)
                plan = state.plan or memory.checked_plan(
                    free - sum(memory.state), spec.longest_pair, at.device
                )
                self.setup["paths"]["reference"] = reference.prepare(config.trainer, plan)
                self.announce({"reference": workers})
                self.setup["reference_pass"] = score_all(Prefetcher(reference, cache), state.sets)
        if at.device == "cuda" and not config.generation:  # Or other roles may share its GPU.
            state.plan = plan

    def score_first(self, state: State, cache: ScoreCache) -> None:
        """Do what is left of the reference's pass, unless it can go on beside training."""
        loss, opinion = self.spec.config.loss, state.opinion
        if self.spec.config.online or (self.reference_runs == "beside" and not loss.needs_opinion):
            return
        group = self.prefetcher.group
        if not self.reference_runs:  # Before its first update, the trainer has the same states.
            group = TrainerAsReference(self.trainers, adapter_off=False)
        if times := score_all(Prefetcher(group, cache), state.sets):
            self.setup["reference_pass"] = times
        self.release_idle(state)
        if opinion and not state.step:
            form_opinion(opinion, state.train_reference)
            say(opinion_line(opinion.findings.estimate.brief()))

    def note_kernels(self) -> None:
        """Record and say what an update has really run, which shows only after one."""
        if "attention" not in self.setup:
            path = self.trainers.call(TrainerWorker.path)
            self.setup |= {"attention": path.attention, "compiled_layers": path.compiled_layers}
            if self.setup["device"] == "cuda":
                say(kernels_line(path))

    def start_reference(self, state: State, cache: ScoreCache) -> None:
        spec, trainer = self.spec, self.roles["trainer"]
        self.prefetcher = Prefetcher(None, cache)
        if self.reference_runs == "in the trainer":
            self.prefetcher.group = TrainerAsReference(self.trainers, adapter_off=True)
        if workers := self.roles.get("reference"):
            on_cpu = trainer.locations[0].device == "cpu"
            take_turns = on_cpu and workers.shares_device_with(trainer)
            self.prefetcher = Prefetcher(ReferenceGroup(workers), cache, take_turns)
        self.release_idle(state)
        if self.reference:
            assert spec.models.reference and state.precision
            self.reference.load(spec.models.reference, state.precision, spec.longest_sequence)

    def release_idle(self, state: State) -> None:
        """With a fixed data set, the reference has no more to do once every score is known."""
        if self.reference and not self.spec.config.online and not state.missing:
            self.reference.workers.release()
            self.prefetcher.group = None

    def restore_trainer(self, state: State) -> None:
        if self.reference:
            gather(self.reference.loading)  # The plan goes by the memory that it leaves.
        trainer, reserved = self.roles["trainer"], 0.0
        for role in {"generator", "judge"} & self.roles.keys():
            if trainer.request.gpus and self.roles[role].shares_device_with(trainer):
                assert state.precision
                memory = RunMemory.of(self.spec, state.precision)
                size = sum(memory.of_role(role, trainer.locations[0].free_bytes).values())
                reserved += size * -(-len(self.roles[role].actors) // len(trainer.actors))
        state.plan = self.trainers.prepare(self.spec.longest_pair, state.plan, reserved)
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
