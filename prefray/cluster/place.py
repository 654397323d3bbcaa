"""Decide what each role asks Ray for. Roles share CPUs and GPUs only when there are too few."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from prefray.cluster.layout import Room, lay_out
from prefray.cluster.nodes import Node
from prefray.cluster.request import ResourceRequest, RoleNeeds

MOST_CPUS = 4
TRAINER_SHARE = 0.51
"""Over half, so that no two ranks land on one GPU, which NCCL refuses."""


def place(
    role_needs: Sequence[RoleNeeds], nodes: Sequence[Node]
) -> tuple[list[ResourceRequest], str | None]:
    """The most generous requests that fit. If none do: the least, and what they lack."""
    for requests in offers(role_needs, nodes):
        if not (unmet := first_unmet(requests, nodes)):
            return requests, None
    assert unmet
    suitable = [node for node in nodes if unmet.needs.suits(node)]
    needed = [sum(r.cpus * r.needs.settings.workers for r in requests)]
    needed += [sum(r.gpus * r.needs.settings.workers for r in requests)]
    shortfall = (
        f"there is no room for {unmet}. Needed, for all roles: {needed[0]:g} CPUs and"
        f" {math.ceil(needed[1])} GPUs. Available: {sum(n.cpus for n in suitable):g} CPUs and"
        f" {sum(n.gpus for n in suitable)} GPUs, on {len(suitable)} suitable nodes"
    )
    return requests, shortfall


def offers(
    role_needs: Sequence[RoleNeeds], nodes: Sequence[Node]
) -> Iterator[list[ResourceRequest]]:
    workers = sum(needs.settings.workers for needs in role_needs)
    # So little that CPUs never decide where a role can go, also after a node is lost.
    smallest = min((node.cpus for node in nodes if node.cpus), default=1)
    even = min(MOST_CPUS, fraction(smallest, workers))
    whole = [
        ResourceRequest(needs, needs.settings.cpus or even, needs.whole_gpus(nodes))
        for needs in role_needs
    ]
    sharers = [r for r in whole if r.gpus and r.needs.gpus is None and r.needs.role != "trainer"]
    counts = range(1, 1 + sum(request.needs.settings.workers for request in sharers))
    shares = [(1.0, 1.0), *((1.0, fraction(1, count)) for count in counts[1:])]
    shares += [(TRAINER_SHARE, fraction(1 - TRAINER_SHARE, count)) for count in counts]
    for trainer, other in shares:
        offer = [
            replace(r, gpus=r.gpus * (other if r in sharers else trainer if leads(r) else 1))
            for r in whole
        ]
        yield offer
        yield [replace(r, cpus=r.needs.settings.cpus or 0) for r in offer]


def leads(request: ResourceRequest) -> bool:
    return request.needs.role == "trainer"


def fraction(whole: float, sharers: int) -> float:
    return math.floor(10_000 * whole / sharers) / 10_000  # Ray counts in ten-thousandths.


def in_order(requests: Sequence[ResourceRequest]) -> list[ResourceRequest]:
    """Those with the least choice go first."""
    return sorted(requests, key=lambda r: (not r.needs.labels, -r.gpus, -r.cpus))


def first_unmet(
    requests: Sequence[ResourceRequest], nodes: Sequence[Node]
) -> ResourceRequest | None:
    ordered = in_order(requests)
    unmet = ordered[len(lay_out(ordered, [Room(node) for node in nodes])) :]
    return unmet[0] if unmet else None
