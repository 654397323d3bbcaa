"""Derive the token budget, and whether to recompute activations, from the memory at hand."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from prefray.config import TrainerConfig
from prefray.errors import ActorLost

LARGEST_PACK = {"cpu": 2048, "cuda": 16384}
"""Larger packs are no faster."""
SMALLEST_PACK = {"cpu": 1, "cuda": 2048}
"""Smaller packs cost more time than recomputing does."""
USABLE = 0.8
"""Of the memory that is spare. The rest is for fragmentation."""


class MemoryPlan(NamedTuple):
    """How much a forward pass takes on, and what it keeps for the backward pass."""

    tokens_per_pack: int
    recompute: bool
    offload: bool = False
    """Layers' inputs wait in the host's memory, and feed-forward parts take tokens in chunks."""


class OutOfMemory(ActorLost):
    """A rank ran out of memory, which leaves the others waiting. All must start again."""

    def __init__(self, plan: MemoryPlan) -> None:
        super().__init__(plan)
        self.plan = plan

    def __str__(self) -> str:
        return "a trainer ran out of memory"


def thrift(asked: TrainerConfig) -> list[tuple[bool, bool]]:
    """The values of `recompute` and `offload` that a plan may have, from the fastest."""
    ways = [(False, False), (True, False), (True, True)]
    return [way for way in ways if asked.recompute in (None, way[0])]


def choose_plan(
    spare: float,
    peak: Callable[[MemoryPlan], float],
    longest: int,
    device: str,
    asked: TrainerConfig,
) -> MemoryPlan:
    """The fastest plan whose `peak` is within `spare` bytes, or else the smallest."""
    usable, largest = USABLE * spare, LARGEST_PACK[device]
    least = max(longest, asked.tokens_per_pack or SMALLEST_PACK[device])
    for way in thrift(asked):
        if (low := peak(MemoryPlan(least, *way))) <= usable:
            break
    if asked.tokens_per_pack or least >= largest:
        return MemoryPlan(asked.tokens_per_pack or largest, *way)
    if low > usable:
        return MemoryPlan(max(1, int(least * usable / low)), *way)
    if (high := peak(MemoryPlan(largest, *way))) <= usable:
        return MemoryPlan(largest, *way)
    # The peak is convex in the tokens, so it stays under this line.
    return MemoryPlan(int(least + (largest - least) * (usable - low) / (high - low)), *way)


def free_bytes(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device.index)
        return min(free, allowed - torch.cuda.memory_reserved(device))
    return min(psutil.virtual_memory().available, container_room(Path("/sys/fs/cgroup")))


def container_room(cgroup: Path) -> float:
    """What a container's limit leaves. psutil sees only the host."""
    try:
        limit = int((cgroup / "memory.max").read_text())
        used = dict(line.split() for line in (cgroup / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # No such file, or the word "max".
        return float("inf")
    return limit - int(used["anon"]) - int(used["shmem"])
