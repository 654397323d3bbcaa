"""What a cluster has, or could have."""

import os
from dataclasses import dataclass, field

import ray
from ray._private.state import state

MOST_OF_A_KIND = 1024


@dataclass(frozen=True)
class Node:
    cpus: float
    gpus: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    labels_unknown: bool = False
    """True for a node that is yet to be started."""

    @classmethod
    def of(cls, resources: dict[str, float], labels: dict[str, str] | None) -> "Node":
        gpus = int(resources.get("GPU", 0))
        return cls(resources.get("CPU", 0), gpus, labels or {}, labels is None)


def live_nodes() -> list[Node]:
    return [Node.of(node["Resources"], node["Labels"]) for node in ray.nodes() if node["Alive"]]


def possible_nodes() -> list[Node]:
    """Every node that the autoscaler may run, or none if the cluster has no autoscaler."""
    groups = getattr(state.get_cluster_config(), "node_group_configs", [])
    # A cluster of fixed size reports each of its nodes as a group.
    groups = [group for group in groups if not group.name.startswith("node_")]
    return [
        Node.of(dict(group.resources), None)
        for group in groups
        for _ in range(group.max_count if 0 <= group.max_count < MOST_OF_A_KIND else MOST_OF_A_KIND)
    ]


def this_machine() -> list[Node]:
    """What an embedded Ray would find."""
    import torch

    return [Node(os.cpu_count() or 1, torch.cuda.device_count())]
