"""The actors of one role, in a placement group of their own."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, Self

import psutil
import ray
import torch
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from prefray.cluster.actor import Actor, Pending, gather
from prefray.cluster.cuda import cuda_fault
from prefray.cluster.host import call, encode
from prefray.cluster.request import ResourceRequest
from prefray.cluster.reservation import Reservation
from prefray.errors import PrefrayError
from prefray.model.load import Precision, fastest_precision, local_device
from prefray.model.memory import free_bytes


class ActorLocation(NamedTuple):
    """Where an actor landed."""

    node: str
    address: str
    device: str
    gpus: tuple[str, ...]
    cores: int
    precision: Precision
    free_bytes: float = 0
    """Of its device, before it has loaded anything."""


def location(role: str) -> ActorLocation:
    node = ray.get_runtime_context().get_node_id()
    offered = next(n for n in ray.nodes() if n["NodeID"] == node)["Resources"].get("CPU", 1)
    cores = max(1, min(psutil.cpu_count(logical=False) or 1, int(offered)))
    gpus = tuple(map(str, ray.get_gpu_ids()))
    address = ray.util.get_node_ip_address()
    if gpus and (fault := cuda_fault()):
        setting = "" if role == "generator" else f", and {role}.gpus=0 the {role} alone"
        raise PrefrayError(
            f"Ray gave the {role} a GPU on {address}, but CUDA does not work there: {fault}."
            f' CUDA_VISIBLE_DEVICES="" where Ray starts puts the whole run on the CPU{setting}'
        )
    device = local_device()
    return ActorLocation(
        node, address, device.type, gpus, cores, fastest_precision(), free_bytes(device)
    )


class WorkerGroup[R]:
    """The actors of one role, and the resources that they hold."""

    def __init__(
        self,
        request: ResourceRequest,
        wait: float,
        timeout: float,
        plan: Sequence[ResourceRequest] = (),
    ) -> None:
        """Returns once the resources are reserved, while the actors are still starting.

        `plan` has the requests of all the run's roles, this one among them.
        """
        self.request, self.name = request, request.needs.role
        self.actors: list[Actor[R]] = []
        self.reservation = Reservation(request, plan, wait)
        try:
            self.start(timeout)
        except BaseException:
            self.release()
            raise

    def start(self, timeout: float) -> None:
        request, group = self.request, self.reservation.group
        # Without a GPU of its own, an actor must not see those of the others.
        hidden = {} if request.gpus else {"CUDA_VISIBLE_DEVICES": ""}
        for index in range(request.needs.settings.workers):
            strategy = PlacementGroupSchedulingStrategy(group, index)
            title = f"{self.name}-{index}-{group.id.hex()[:8]}"  # For Ray's dashboard.
            options = {"name": title, "num_cpus": request.cpus, "num_gpus": request.ray_gpus}
            self.actors.append(
                Actor(self.name, timeout, hidden, scheduling_strategy=strategy, **options)
            )
        self.locating = [actor.run(location, self.name) for actor in self.actors]

    @cached_property
    def locations(self) -> list[ActorLocation]:
        locations = gather(self.locating)
        crowds = Counter(location.node for location in locations)
        for actor, location in zip(self.actors, locations, strict=True):
            own = self.request.needs.settings.cpus or location.device == "cuda"
            threads = (
                math.ceil(self.request.cpus) if own else location.cores // crowds[location.node]
            )
            actor.run(torch.set_num_threads, max(1, threads))
        return locations

    def shares_device_with(self, other: "WorkerGroup[Any]") -> bool:
        """Whether the two draw on one GPU or, with no CPUs of their own, on the same cores."""
        own_cpus = self.request.needs.settings.cpus and other.request.needs.settings.cpus
        return any(
            ours.node == theirs.node
            and ours.device == theirs.device
            and (bool(set(ours.gpus) & set(theirs.gpus)) if ours.gpus else not own_cpus)
            for ours in self.locations
            for theirs in other.locations
        )

    def refuse_unseen(self, paths: Sequence[Path], what: str) -> None:
        for path in paths:
            found = gather([actor.run(Path.exists, path) for actor in self.actors])
            if not all(found):
                address = self.locations[found.index(False)].address
                raise PrefrayError(
                    f"the {self.name}'s node {address} cannot see {what} ({path});"
                    " put it on storage that every node has at that path"
                )

    def create[**P](
        self, kind: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Pending[None]]:
        self.locations  # noqa: B018 (threads are set first)
        return [actor.create(kind, *args, **kwargs) for actor in self.actors]

    def call[**P, T](
        self, method: Callable[Concatenate[R, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Pending[T]]:
        """The same call on every actor. `gather` waits for the answers."""
        message = encode(call, method, *args, **kwargs)
        return [actor.send(message) for actor in self.actors]

    def release(self) -> None:
        with suppress(ray.exceptions.RayError):  # The cluster itself may be gone.
            try:
                for actor in self.actors:
                    actor.release()
            finally:
                self.reservation.release()
        self.actors = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
