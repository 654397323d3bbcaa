"""Place a run's roles on the cluster, and start a group of workers for each."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from prefray.cluster.layout import lay_out
from prefray.cluster.nodes import Node, live_nodes, possible_nodes
from prefray.cluster.place import in_order, place
from prefray.cluster.request import ResourceRequest, RoleNeeds
from prefray.cluster.reservation import rooms_left
from prefray.cluster.worker_group import WorkerGroup
from prefray.config import RoleConfig
from prefray.config.schema import ClusterConfig, Config
from prefray.console import say
from prefray.errors import ActorLost, PrefrayError
from prefray.model.load import Precision

WAIT_FOR_BUSY, WAIT_FOR_NODES = 30, 900


def first_pass_needs(config: Config, trainer: ResourceRequest, nodes: Sequence[Node]) -> RoleNeeds:
    """The reference on all of the trainer's GPUs, or with a worker for each of its nodes."""
    ranks, span = config.trainer.workers, config.reference.gpus or int(bool(trainer.gpus))
    suitable = sum(bool(node.cpus) and trainer.needs.suits(node) for node in nodes)
    workers = ranks // max(1, span) if span or config.trainer.cpus else min(ranks, suitable)
    return RoleNeeds("reference", resources(config.trainer, max(1, workers)), span)


def resources(role: RoleConfig, workers: int) -> RoleConfig:
    return RoleConfig(
        workers=workers, cpus=role.cpus, labels=role.labels, accelerator=role.accelerator
    )


def training_needs(config: Config, policy_has_adapter: bool = False) -> list[RoleNeeds]:
    """The roles that have actors while the trainer does."""
    runs = reference_runs(config, policy_has_adapter)
    return [n for n in role_needs(config) if n.role != "reference" or runs == "beside"]


def reference_runs(config: Config, policy_has_adapter: bool) -> str | None:
    """A policy that starts with an adapter has that in its reference too."""
    runs = config.reference_runs
    return "beside" if runs == "in the trainer" and policy_has_adapter else runs


def role_needs(config: Config) -> list[RoleNeeds]:
    """Of all roles, were they to run at once."""
    found = [RoleNeeds("trainer", config.trainer, config.trainer.gpus)]
    if config.uses_reference:
        own = config.reference
        found.append(RoleNeeds("reference", resources(own, own.workers or 1), own.gpus))
    if generation := config.generation:
        spans, judge = generation.tensor_parallel, generation.judge
        found.append(RoleNeeds("generator", generation, spans if spans > 1 else None))
        gpus = judge.gpus if judge.type == "classifier" else judge.gpus or 0
        found.append(RoleNeeds("judge", judge, gpus))
    return found


def precision_for(asked: Precision | Literal["auto"], workers: WorkerGroup[Any]) -> Precision:
    if asked != "auto":
        return asked
    return "bf16" if all(location.precision == "bf16" for location in workers.locations) else "fp32"


class Placement:
    """Where a run's roles fit, and what starts each role's workers there."""

    def __init__(self, needs: Sequence[RoleNeeds], config: ClusterConfig) -> None:
        """Waits, if the config allows it, until the cluster has nodes enough for all roles."""
        self.config, possible = config, possible_nodes()
        deadline, told = time.monotonic() + (config.wait or 0), False
        while True:
            self.nodes = live_nodes()
            requests, shortfall = place(needs, possible or self.nodes)
            if not shortfall:
                break
            if possible or time.monotonic() >= deadline:
                advice = "" if possible else ". If more nodes are on their way, raise cluster.wait"
                raise PrefrayError(shortfall + advice)
            if not told:
                say(f"Waiting up to {config.wait:g} s for nodes, since {shortfall}")
                told = True
            time.sleep(1)
        self.requests = {request.needs.role: request for request in requests}
        self.autoscales = bool(possible)
        self.wait: float = WAIT_FOR_NODES if possible else WAIT_FOR_BUSY
        if config.wait is not None:
            self.wait = config.wait

    def also(self, needs: RoleNeeds) -> None:
        """Add a role that shares the others' cores, and so always fits."""
        self.requests[needs.role] = ResourceRequest(needs, 0, 0)

    def reserve_no_cpus(self) -> None:
        """Leave room for more roles, unless it takes a request to avoid a node with no CPUs."""
        for role, request in self.requests.items():
            if all(node.cpus for node in self.nodes) and not request.gpus:
                self.requests[role] = replace(request, cpus=request.needs.settings.cpus or 0)

    def can_keep(self, workers: WorkerGroup[Any]) -> bool:
        """Whether workers from an earlier placement leave room for the other roles of this one."""
        others = in_order(
            [request for role, request in self.requests.items() if role != workers.name]
        )
        fit = self.autoscales or len(lay_out(others, rooms_left())) == len(others)
        return fit and workers.request.gpus == self.requests[workers.name].gpus

    def start(self, role: str) -> WorkerGroup[Any]:
        """The caller releases the group, which is a context manager."""
        if role not in self.requests:
            raise PrefrayError(f"this config has no {role}")
        try:
            plan = list(self.requests.values())
            return WorkerGroup(self.requests[role], self.wait, self.config.timeout, plan)
        except PrefrayError as error:
            if len(live_nodes()) < len(self.nodes):  # Ray takes a while to notice a dead one.
                raise ActorLost("a node was lost while the roles were being placed") from error
            raise
