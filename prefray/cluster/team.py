"""The actors of one role, in a placement group of their own."""

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, Concatenate, NamedTuple, Self

import psutil
import ray
import torch
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from prefray.cluster.actor import Actor, Pending, gather
from prefray.cluster.host import call, encode
from prefray.cluster.place import Request
from prefray.errors import PrefrayError
from prefray.model.load import Precision, fastest_precision, local_device
from prefray.report.console import say

TOKEN_MEMORY = 1 << 20
"""Keeps a bundle from being empty."""


class Site(NamedTuple):
    """Where an actor landed."""

    node: str
    address: str
    device: str
    gpus: tuple[str, ...]
    cores: int
    precision: Precision


def site() -> Site:
    node = ray.get_runtime_context().get_node_id()
    offered = next(n for n in ray.nodes() if n["NodeID"] == node)["Resources"].get("CPU", 1)
    cores = max(1, min(psutil.cpu_count(logical=False) or 1, int(offered)))
    gpus = tuple(map(str, ray.get_gpu_ids()))
    address = ray.util.get_node_ip_address()
    return Site(node, address, local_device().type, gpus, cores, fastest_precision())


class Team[R]:
    def __init__(self, request: Request, wait: float, timeout: float) -> None:
        """Returns once the resources are reserved, while the actors are still starting."""
        self.request, self.name = request, request.want.role
        workers, labels = request.want.settings.workers, request.want.labels
        bundle = {"CPU": request.cpus, "GPU": request.gpus, "memory": TOKEN_MEMORY}
        self.actors: list[Actor[R]] = []
        self.group = placement_group(
            [{name: amount for name, amount in bundle.items() if amount}] * workers,
            "PACK" if request.gpus else "SPREAD",  # Near for NCCL's sake, apart for more cores.
            bundle_label_selector=[labels] * workers if labels else None,
        )
        try:
            self.reserve(wait)
        except BaseException:
            self.release()
            raise
        # Without a GPU of its own, an actor must not see those of the others.
        hidden = {} if request.gpus else {"CUDA_VISIBLE_DEVICES": ""}
        for index in range(workers):
            strategy = PlacementGroupSchedulingStrategy(self.group, index)
            title = f"{self.name}-{index}-{self.group.id.hex()[:8]}"  # For Ray's dashboard.
            options = {"name": title, "num_cpus": request.cpus, "num_gpus": request.gpus}
            self.actors.append(
                Actor(self.name, timeout, hidden, scheduling_strategy=strategy, **options)
            )
        self.landing = [actor.run(site) for actor in self.actors]

    def reserve(self, wait: float) -> None:
        started, told = time.monotonic(), False
        while not self.group.wait(2):
            if time.monotonic() - started >= wait:
                free = ray.available_resources()
                raise PrefrayError(
                    f"after {wait:g} s (cluster.wait) there is still no room. Needed:"
                    f" {self.request}. Available: {free.get('CPU', 0):g} CPUs and"
                    f" {free.get('GPU', 0):g} GPUs"
                )
            if not told:
                say(f"Waiting up to {wait:g} s for room for {self.request}")
                told = True

    @cached_property
    def sites(self) -> list[Site]:
        sites = gather(self.landing)
        crowds = Counter(site.node for site in sites)
        for actor, site in zip(self.actors, sites, strict=True):
            own = self.request.want.settings.cpus or site.device == "cuda"
            threads = math.ceil(self.request.cpus) if own else site.cores // crowds[site.node]
            actor.run(torch.set_num_threads, max(1, threads))
        return sites

    def shares_device_with(self, other: "Team[Any]") -> bool:
        """Whether the two draw on one GPU or, with no CPUs of their own, on the same cores."""
        own_cpus = self.request.want.settings.cpus and other.request.want.settings.cpus
        return any(
            ours.node == theirs.node
            and ours.device == theirs.device
            and (bool(set(ours.gpus) & set(theirs.gpus)) if ours.gpus else not own_cpus)
            for ours in self.sites
            for theirs in other.sites
        )

    def refuse_unseen(self, paths: Sequence[Path], what: str) -> None:
        for path in paths:
            found = gather([actor.run(Path.exists, path) for actor in self.actors])
            if not all(found):
                raise PrefrayError(
                    f"the {self.name}'s node {self.sites[found.index(False)].address} cannot see"
                    f" {what} ({path}); put it on storage that every node has at that path"
                )

    def create[**P](
        self, role: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Pending[None]]:
        self.sites  # noqa: B018 (threads are set first)
        return [actor.create(role, *args, **kwargs) for actor in self.actors]

    def call[**P, T](
        self, method: Callable[Concatenate[R, P], T], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Pending[T]]:
        """The same call on every actor. `gather` waits for the answers."""
        message = encode(call, method, *args, **kwargs)
        return [actor.send(message) for actor in self.actors]

    def release(self) -> None:
        with suppress(ray.exceptions.RayError):  # The cluster itself may be gone.
            for actor in self.actors:
                actor.release()
            remove_placement_group(self.group)
        self.actors = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
