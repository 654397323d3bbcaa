"""What a role wants, and what it then asks of a given cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

from prefray.cluster.nodes import Node
from prefray.config import RoleConfig

ACCELERATOR = "ray.io/accelerator-type"


@dataclass(frozen=True)
class RoleNeeds:
    """What a role's settings ask for, whatever the cluster has."""

    role: str
    settings: RoleConfig
    gpus: int | None
    """For each worker. None takes one, or a share of one, if the role's nodes have any."""
    requires_gpu: bool = False
    """Makes None ask for a GPU even if they have none."""

    @property
    def labels(self) -> dict[str, str]:
        accelerator = self.settings.accelerator
        return self.settings.labels | ({ACCELERATOR: accelerator} if accelerator else {})

    def whole_gpus(self, nodes: Sequence[Node]) -> int:
        has_any = self.requires_gpu or any(node.gpus and self.suits(node) for node in nodes)
        return int(has_any) if self.gpus is None else self.gpus

    def suits(self, node: Node) -> bool:
        return node.labels_unknown or self.labels.items() <= node.labels.items()


@dataclass(frozen=True)
class ResourceRequest:
    """The CPUs and GPUs that each worker of a role asks Ray for."""

    needs: RoleNeeds
    cpus: float
    gpus: float

    @property
    def ray_gpus(self) -> float:
        """A share is a little less, since Ray rounds down what a node has left."""
        return round(self.gpus - 0.0002, 4) if self.gpus % 1 else self.gpus

    def __str__(self) -> str:
        workers, labels = self.needs.settings.workers, self.needs.labels
        parts = [f"{self.cpus:g} CPU"] * bool(self.needs.settings.cpus or not self.gpus)
        parts += [f"{self.gpus:g} GPU"] * bool(self.gpus)
        where = f" on nodes with {', '.join(map('='.join, labels.items()))}" if labels else ""
        return f"{workers} {self.needs.role}{'s' * (workers > 1)} of {' and '.join(parts)}{where}"
