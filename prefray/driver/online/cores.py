"""Divide the CPU cores that overlapping roles have in common."""

from collections import Counter
from typing import Any

import torch

from prefray.cluster.worker_group import WorkerGroup


def halve_cores(roles: dict[str, WorkerGroup[Any]]) -> None:
    """Half for the trainer, and half for the roles that pass a batch from one to the next.

    With a thread on every core each, both sides would mostly wait for their own threads.
    """
    trainer = roles["trainer"]
    crowd = [t for t in roles.values() if not t.request.gpus and t.shares_device_with(trainer)]
    if roles["generator"] not in crowd:
        return
    for workers in (workers for workers in crowd if not workers.request.needs.settings.cpus):
        counts = Counter(location.node for location in workers.locations)
        for actor, location in zip(workers.actors, workers.locations, strict=True):
            half = (location.cores + (workers is trainer)) // 2
            actor.run(torch.set_num_threads, max(1, half // counts[location.node]))
