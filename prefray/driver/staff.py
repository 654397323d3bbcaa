"""Place a job's roles on the cluster, and start a team of actors for each."""

import time
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from prefray.cluster.layout import lay_out
from prefray.cluster.nodes import live_nodes, possible_nodes
from prefray.cluster.place import in_order, place
from prefray.cluster.request import Want
from prefray.cluster.reservation import rooms_left
from prefray.cluster.team import Team
from prefray.config import Config
from prefray.errors import Lost, PrefrayError
from prefray.model.load import Precision
from prefray.report.console import say

WAIT_FOR_BUSY, WAIT_FOR_NODES = 30, 900


def wants(config: Config) -> list[Want]:
    found = [Want("trainer", config.trainer, config.trainer.gpus)]
    if config.uses_reference:
        found.append(Want("reference", config.reference, config.reference.gpus))
    if generation := config.generation:
        spans, judge = generation.tensor_parallel, generation.judge
        found.append(Want("generator", generation, spans if spans > 1 else None))
        gpus = judge.gpus if judge.type == "classifier" else judge.gpus or 0
        found.append(Want("judge", judge, gpus))
    return found


def precision_for(config: Config, team: Team[Any]) -> Precision:
    if config.model.precision != "auto":
        return config.model.precision
    return "bf16" if all(site.precision == "bf16" for site in team.sites) else "fp32"


class Staff:
    """The placement of a job's roles, from which each role's team is started."""

    def __init__(self, config: Config, on_gpus: Collection[str] = ()) -> None:
        """Waits, if the config allows it, until the cluster has nodes enough for all roles."""
        self.config, possible = config, possible_nodes()
        wanted = [replace(want, insists=want.role in on_gpus) for want in wants(config)]
        deadline, told = time.monotonic() + (config.cluster.wait or 0), False
        while True:
            self.nodes = live_nodes()
            requests, shortfall = place(wanted, possible or self.nodes)
            if not shortfall:
                break
            if possible or time.monotonic() >= deadline:
                advice = "" if possible else ". If more nodes are on their way, raise cluster.wait"
                raise PrefrayError(shortfall + advice)
            if not told:
                say(f"Waiting up to {config.cluster.wait:g} s for nodes, since {shortfall}")
                told = True
            time.sleep(1)
        self.requests = {request.want.role: request for request in requests}
        self.autoscales = bool(possible)
        self.wait: float = WAIT_FOR_NODES if possible else WAIT_FOR_BUSY
        if config.cluster.wait is not None:
            self.wait = config.cluster.wait

    def reserve_no_cpus(self) -> None:
        """Leave room for more roles, unless it takes a request to avoid a node with no CPUs."""
        for role, request in self.requests.items():
            if all(node.cpus for node in self.nodes) and not request.gpus:
                self.requests[role] = replace(request, cpus=request.want.settings.cpus or 0)

    def can_keep(self, team: Team[Any]) -> bool:
        """Whether a team from an earlier placement leaves room for the other roles of this one."""
        others = in_order([request for role, request in self.requests.items() if role != team.name])
        fit = self.autoscales or len(lay_out(others, rooms_left())) == len(others)
        return fit and team.request.gpus == self.requests[team.name].gpus

    def hire(self, role: str) -> Team[Any]:
        """The caller releases the team, which is a context manager."""
        if role not in self.requests:
            raise PrefrayError(f"this config has no {role}")
        try:
            plan = list(self.requests.values())
            return Team(self.requests[role], self.wait, self.config.cluster.timeout, plan)
        except PrefrayError as error:
            if len(live_nodes()) < len(self.nodes):  # Ray takes a while to notice a dead one.
                raise Lost("a node was lost while the roles were being placed") from error
            raise
