"""Reserve a role's resources, with each worker's bundle pinned to a node.

Left to choose, Ray packs shares of GPUs by their sum, so it gives a node more ranks than it has
GPUs and never starts them. It also takes room that only a later role could have used.
"""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from prefray.cluster.layout import Room, Slot, lay_out
from prefray.cluster.nodes import NODE_ID, live_nodes
from prefray.cluster.place import in_order
from prefray.cluster.ray_internals import free_resources
from prefray.cluster.request import ResourceRequest
from prefray.console import say
from prefray.errors import PrefrayError

TOKEN_MEMORY = 1 << 20
"""Keeps a bundle from being empty."""
SETTLING_SECONDS = 2
"""In which Ray reports what has just been released as free."""
GRANT_SECONDS = 10
"""In which Ray grants a group that fits, unless another job came first or a node has died."""
held: list["Reservation"] = []
"""Those of this process. Ray does not tell which of a node's GPUs a share is on."""


class Reservation:
    """A placement group with a bundle for each worker of one role."""

    group: PlacementGroup
    slots: list[Slot]

    def __init__(
        self, request: ResourceRequest, plan: Sequence[ResourceRequest], wait: float
    ) -> None:
        """Leaves room for the other roles of `plan`, which may be reserved in any order."""
        self.request = request
        roles = {other.request.needs.role for other in held}
        self.coming = in_order(
            [r for r in plan or [request] if r == request or r.needs.role not in roles]
        )
        settled = time.monotonic() + SETTLING_SECONDS
        while not self.pin(self.coming):
            if time.monotonic() > settled:
                self.wait_for_room(wait)
                break
            time.sleep(0.1)
        held.append(self)

    def pin(self, requests: Sequence[ResourceRequest]) -> bool:
        """Reserve this role's part of a layout of all `requests`, if one fits now."""
        rooms, free = rooms_left(), free_resources()
        for room in rooms:
            room.limit_to(free.get(room.node.id, {}))
        rooms.sort(key=lambda room: room.others_hold_gpus)  # Their shares may be on every GPU.
        layout = lay_out(requests, rooms)
        if len(layout) < len(requests):
            return False
        position = requests.index(self.request)
        self.slots = layout[position]
        with ExitStack() as placeholders:
            # Ray picks the GPUs of a node, so the shares that come earlier must be on them.
            for request, slots in zip(requests[:position], layout, strict=False):
                if request.gpus % 1 and self.request.gpus % 1:
                    if not (placeholder := granted(request, slots)):
                        return False
                    placeholders.callback(remove_placement_group, placeholder)
            if group := granted(self.request, self.slots):
                self.group = group
            return bool(group)

    def pin_somehow(self) -> bool:
        """Where not all roles fit yet, the later ones wait in their turn."""
        return self.pin(self.coming) or self.pin([self.request])

    def wait_for_room(self, wait: float) -> None:
        """Wait for other jobs to end, or for the autoscaler to add nodes."""
        deadline = time.monotonic() + wait
        if self.pin_somehow():
            return
        say(f"Waiting up to {wait:g} s for room for {self.request}")
        while time.monotonic() < deadline:
            with demand(self.request) as group:
                while not group.wait(1) and time.monotonic() < deadline:
                    if self.pin_somehow():
                        return
            time.sleep(SETTLING_SECONDS)
            if self.pin_somehow():
                return
        free = ray.available_resources()
        raise PrefrayError(
            f"after {wait:g} s (cluster.wait) there is still no room. Needed: {self.request}."
            f" Available: {free.get('CPU', 0):g} CPUs and {free.get('GPU', 0):g} GPUs"
        )

    def release(self) -> None:
        if self in held:
            held.remove(self)
            remove_placement_group(self.group)


def rooms_left() -> list[Room]:
    """What the live nodes have beside this process's reservations."""
    taken = [slot for reservation in held for slot in reservation.slots]
    return [Room(node, taken) for node in live_nodes()]


def granted(request: ResourceRequest, slots: Sequence[Slot]) -> PlacementGroup | None:
    group = new_group(request.cpus, request.ray_gpus, [{NODE_ID: slot.node} for slot in slots])
    ready = False
    try:
        ready = group.wait(GRANT_SECONDS)
    finally:
        if not ready:
            remove_placement_group(group)
    return group if ready else None


@contextmanager
def demand(request: ResourceRequest) -> Iterator[PlacementGroup]:
    """Shows the autoscaler what is missing. It too goes by sums, so a rank asks for a whole GPU."""
    gpus = math.ceil(request.gpus) if request.gpus > 0.5 else request.ray_gpus
    group = new_group(request.cpus, gpus, [request.needs.labels] * request.needs.settings.workers)
    try:
        yield group
    finally:
        remove_placement_group(group)


def new_group(cpus: float, gpus: float, selectors: list[dict[str, str]]) -> PlacementGroup:
    amounts = {"CPU": cpus, "GPU": gpus, "memory": TOKEN_MEMORY}
    bundle = {name: amount for name, amount in amounts.items() if amount}
    return placement_group([bundle] * len(selectors), bundle_label_selector=selectors)
