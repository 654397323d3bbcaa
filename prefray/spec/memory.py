"""What each of a run's roles needs of its device, and whether they all fit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import torch
from transformers import AutoModel

from prefray.backends.memory import ModelMemory, TrainerMemory, at_least
from prefray.cluster.layout import Room, lay_out
from prefray.cluster.nodes import Node
from prefray.cluster.place import in_order, place
from prefray.cluster.placement import first_pass_needs, reference_runs, training_needs
from prefray.cluster.request import ResourceRequest
from prefray.config import Config, LoraConfig
from prefray.model.load import DTYPES, Precision
from prefray.model.memory import MemoryPlan
from prefray.model.source import ModelSource, locate
from prefray.rollout.engines.local import GPU_CACHE_SHARE, cache_bytes_per_token
from prefray.spec.run import RunSpec

JUDGE_ACTIVATIONS = 1 << 30


@lru_cache(maxsize=8)
def shapes_of(
    source: ModelSource, precision: Precision, lora: str | None, trains: bool
) -> ModelMemory:
    """It keeps its traces, which settings that differ in other ways can then share."""
    return ModelMemory(
        source, precision, LoraConfig.model_validate_json(lora) if lora else None, trains
    )


@dataclass(frozen=True)
class RunMemory:
    """Works from the models' shapes and the lengths of the rows alone."""

    config: Config
    policy: ModelSource
    reference: ModelSource | None
    precision: Precision
    longest_pair: int
    longest_sequence: int

    @classmethod
    def of(cls, spec: RunSpec, precision: Precision) -> Self:
        models = spec.models.policy, spec.models.reference
        return cls(spec.config, *models, precision, spec.longest_pair, spec.longest_sequence)

    @cached_property
    def trainer(self) -> TrainerMemory:
        lora = self.config.model.lora and self.config.model.lora.model_dump_json()
        return TrainerMemory(
            shapes_of(self.policy, self.precision, lora, True), self.config.trainer
        )

    def of_role(self, role: str, capacity: float, plan: MemoryPlan | None = None) -> dict[str, int]:
        """The bytes of one worker on each of its devices. Those that take packs need a plan."""
        generation, weights, activations = self.config.generation, 0.0, 0.0
        if role == "trainer" and plan:
            weights = sum(self.trainer.state)
            activations = self.trainer.activations.peak(at_least(plan, self.longest_pair))
        elif role == "reference" and self.reference:
            model = shapes_of(self.reference, self.precision, None, False)
            weights = model.frozen_bytes / (self.config.reference.gpus or 1)
            if plan:
                activations = model.activations().peak(at_least(plan, self.longest_pair))
        elif role == "generator" and generation:
            model = shapes_of(self.policy, self.precision, None, False)
            replies = self.config.train.batch_size * getattr(generation, "samples", 1)
            cache = cache_bytes_per_token(model.model) * self.longest_sequence * replies
            weights = model.frozen_bytes / generation.tensor_parallel
            activations = min(cache, GPU_CACHE_SHARE * capacity)
        elif role == "judge" and generation and generation.judge.type == "classifier":
            name = generation.judge.name
            source = locate(name, with_weights=False) if name else self.policy
            with torch.device("meta"):
                size = AutoModel.from_config(source.stored_config).num_parameters()
            weights, activations = size * DTYPES[self.precision].itemsize, JUDGE_ACTIVATIONS
        return {"weights": int(weights), "activations": int(activations)}

    def on(self, nodes: Sequence[Node], capacity: float, least: bool = False) -> dict[str, Any]:
        """Place the roles on devices of `capacity` bytes. With `least`, only see if they fit."""
        config, has_adapter = self.config, bool(self.policy.adapter)
        requests, shortfall = place(training_needs(config, has_adapter), nodes)
        device, crowds = "cuda" if requests[0].gpus else "cpu", roles_by_gpu(requests, nodes)
        beside = (
            sum(sum(self.of_role(role, capacity).values()) for role in roles if role != "trainer")
            for roles in crowds
            if "trainer" in roles
        )
        spare = capacity - max(beside, default=0) - sum(self.trainer.state)
        fits = not shortfall and spare > 0 and self.trainer.least(self.longest_pair) <= spare
        if least and not fits:
            return {"fits": False}
        smallest = self.trainer.smallest_plan(self.longest_pair)
        plan = smallest if least else self.trainer.plan(spare, self.longest_pair, device)
        phases = {"training": crowds}
        if reference_runs(config, has_adapter) == "first":
            needs = first_pass_needs(config, requests[0], nodes)
            first, lacking = place([needs], nodes)
            phases = {"reference pass": roles_by_gpu(first, nodes)} | phases
            requests, shortfall = requests + first, shortfall or lacking
        memory = {r.needs.role: self.of_role(r.needs.role, capacity, plan) for r in requests}
        gpus: list[dict[str, Any]] = [
            {
                "phase": phase,
                "count": crowd.count(roles),
                "roles": sizes,
                "peak": sum(sizes.values()),
            }
            for phase, crowd in phases.items()
            for roles in dict.fromkeys(crowd)
            for sizes in [{r: roles.count(r) * sum(memory[r].values()) for r in roles}]
        ]
        return {
            "fits": fits and not shortfall and all(gpu["peak"] <= capacity for gpu in gpus),
            "shortfall": shortfall,
            "precision": self.precision,
            "placement": {
                r.needs.role: {
                    "workers": r.needs.settings.workers,
                    "device": "cuda" if r.gpus else "cpu",
                    "gpus": r.gpus,
                }
                for r in requests
            },
            "memory": {role: sizes for role, sizes in memory.items() if any(sizes.values())},
            "gpus": gpus,
            "capacity": int(capacity),
            "budget": plan._asdict(),
            "checkpoint_bytes": 12 * self.trainer.trained,
        }


def roles_by_gpu(
    requests: Sequence[ResourceRequest], nodes: Sequence[Node]
) -> list[tuple[str, ...]]:
    """For each GPU that is used, the roles of the workers on it."""
    ordered, found = in_order(requests), defaultdict[tuple[str, int], list[str]](list)
    for request, slots in zip(ordered, lay_out(ordered, list(map(Room, nodes))), strict=False):
        for gpu in ((slot.node, gpu) for slot in slots for gpu in slot.gpus):
            found[gpu].append(request.needs.role)
    return list(map(tuple, found.values()))
