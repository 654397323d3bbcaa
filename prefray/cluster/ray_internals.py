"""All that prefray needs from Ray's private modules. Check this file when Ray is upgraded."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from subprocess import Popen
from typing import Any

import psutil
import ray
from ray._private import ray_constants, services
from ray._private.state import state

SET_BY_INIT = {"PYTHONBREAKPOINT": "ray.util.rpdb._driver_set_trace"}
"""What `ray.init` puts in the driver's environment, and `ray.shutdown` leaves there."""


def autoscaler_groups() -> list[Any]:
    """Each kind of node that the autoscaler may start, with its `resources` and `max_count`."""
    groups = getattr(state.get_cluster_config(), "node_group_configs", [])
    # A cluster of fixed size reports each of its nodes as a group.
    return [group for group in groups if not group.name.startswith("node_")]


def free_resources() -> dict[str, dict[str, float]]:
    """By node id. They lag behind the latest reservations by a moment."""
    return state.available_resources_per_node()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Ray reads this from the environment only when it is imported."""
    with replaced(ray_constants, "ENABLE_RAY_CLUSTER", False):
        yield


def shut_down_by_killing() -> None:
    """Ray would ask each of its processes to end, with the signal that they do not get."""
    with replaced(services.ConsolePopen, "terminate", kill_with_children):
        ray.shutdown(wait_for_processes=True)


def kill_with_children(process: Popen[bytes]) -> None:
    root = psutil.Process(process.pid)
    for member in (root, *root.children(recursive=True)):
        with suppress(psutil.Error):
            member.kill()


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
