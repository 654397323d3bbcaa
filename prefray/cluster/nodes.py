"""What a cluster has, or could have."""

import os
from dataclasses import dataclass, field

import ray

from prefray.cluster.ray_internals import autoscaler_groups

MOST_OF_A_KIND = 1024
NODE_ID = "ray.io/node-id"


@dataclass(frozen=True)
class Node:
    """One machine's resources and labels."""

    cpus: float
    gpus: int = 0
    labels: dict[str, str] = field(default_factory=dict)
    labels_unknown: bool = False
    """True for a node that is yet to be started."""

    @property
    def id(self) -> str:
        return self.labels.get(NODE_ID, "")

    @classmethod
    def of(cls, resources: dict[str, float], labels: dict[str, str] | None) -> "Node":
        gpus = int(resources.get("GPU", 0))
        return cls(resources.get("CPU", 0), gpus, labels or {}, labels is None)


def live_nodes() -> list[Node]:
    """Those with the most GPUs come first, so that a role spans few nodes."""
    nodes = [Node.of(node["Resources"], node["Labels"]) for node in ray.nodes() if node["Alive"]]
    return sorted(nodes, key=lambda node: (-node.gpus, -node.cpus, node.id))


def possible_nodes() -> list[Node]:
    """Every node that the autoscaler may run, or none if the cluster has no autoscaler."""
    return [
        Node.of(dict(group.resources), None)
        for group in autoscaler_groups()
        for _ in range(group.max_count if 0 <= group.max_count < MOST_OF_A_KIND else MOST_OF_A_KIND)
    ]


def this_machine() -> list[Node]:
    """What an embedded Ray would find."""
    import torch

    return [Node(os.cpu_count() or 1, torch.cuda.device_count())]
