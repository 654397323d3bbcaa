"""Lay workers out on nodes and on their GPUs."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from prefray.cluster.nodes import Node
from prefray.cluster.request import ResourceRequest

ROUNDING = 1e-6
REPORTING_ERROR = 1e-3
"""Ray counts in ten-thousandths, and may drop one each time it passes an amount on."""


class Slot(NamedTuple):
    """What one worker has of a node."""

    node: str
    cpus: float
    gpus: tuple[int, ...]
    share: float
    """Of each of those GPUs."""


class Room:
    """What is still free on one node."""

    def __init__(self, node: Node, taken: Iterable[Slot] = ()) -> None:
        self.node, self.cpus, self.gpus = node, node.cpus, [1.0] * node.gpus
        self.others_hold_gpus = False
        for slot in taken:
            if slot.node == node.id:
                self.take(slot)

    def limit_to(self, free: Mapping[str, float]) -> None:
        """Leave out what other jobs hold. Ray gives only its sum, and not the GPUs it is on."""
        self.cpus = min(self.cpus, free.get("CPU", 0) + REPORTING_ERROR)
        excess = sum(self.gpus) - free.get("GPU", 0) - REPORTING_ERROR
        self.others_hold_gpus = excess > 0
        for gpu in sorted(range(len(self.gpus)), key=lambda gpu: -self.gpus[gpu]):
            if excess > 0:
                excess, self.gpus[gpu] = excess - self.gpus[gpu], 0

    def slot_for(self, request: ResourceRequest) -> Slot | None:
        share, count = min(request.gpus, 1), math.ceil(request.gpus)
        fitting = [gpu for gpu, free in enumerate(self.gpus) if free >= share - ROUNDING]
        if len(fitting) < count or self.cpus < request.cpus - ROUNDING:
            return None
        # Ray, too, puts a share on the fullest GPU that can take it.
        fitting.sort(key=self.gpus.__getitem__)
        return Slot(self.node.id, request.cpus, tuple(fitting[:count]), share)

    def take(self, slot: Slot) -> None:
        self.cpus -= slot.cpus
        for gpu in slot.gpus:
            self.gpus[gpu] -= slot.share


def lay_out(requests: Sequence[ResourceRequest], rooms: Sequence[Room]) -> list[list[Slot]]:
    """Take a slot for each worker of each request in turn, up to the first that does not fit."""
    layout = []
    for request in requests:
        if not (slots := take_slots(request, rooms)):
            break
        layout.append(slots)
    return layout


def take_slots(request: ResourceRequest, rooms: Sequence[Room]) -> list[Slot] | None:
    """Workers are packed for NCCL's sake, unless they gain cores by being apart."""
    rooms = [room for room in rooms if room.node.cpus and request.needs.suits(room.node)]
    apart = not (request.gpus or request.needs.settings.cpus)
    slots: list[Slot] = []
    counts = Counter[Room]()
    while rooms and len(slots) < request.needs.settings.workers:
        room = min(rooms, key=lambda room: (counts[room], -room.cpus)) if apart else rooms[0]
        if slot := room.slot_for(request):
            room.take(slot)
            slots.append(slot)
            counts[room] += 1
        else:
            rooms.remove(room)
    return slots if rooms else None
