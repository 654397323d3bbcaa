"""GPUs by name, for planning a run on machines that are not at hand."""

import re
from typing import NamedTuple

from prefray.cluster.nodes import NODE_ID, Node
from prefray.errors import PrefrayError

RESERVED = 1 << 30
"""Of a GPU, for CUDA's context and for NCCL."""
MOST_GPUS = 4096


class Gpu(NamedTuple):
    """What the makers give for a kind of GPU."""

    gib: float
    tflops: float
    """Of dense matrix products: in bf16, or in fp32 if it has none."""
    has_bf16: bool = True

    @property
    def capacity(self) -> float:
        return self.gib * 2**30 - RESERVED


GPUS = {
    "B200": Gpu(179, 2250),
    "H200": Gpu(140, 989),
    "H100": Gpu(79.6, 989),
    "A100-80GB": Gpu(80, 312),
    "A100-40GB": Gpu(40, 312),
    "L40S": Gpu(45, 362),
    "A6000": Gpu(48, 155),
    "A10": Gpu(22.5, 125),
    "A10G": Gpu(22.5, 70),
    "L4": Gpu(22.5, 121),
    "RTX5090": Gpu(31.8, 210),
    "RTX4090": Gpu(24, 165),
    "RTX3090": Gpu(24, 71),
    "V100-32GB": Gpu(32, 15.7, has_bf16=False),
    "V100-16GB": Gpu(16, 15.7, has_bf16=False),
    "T4": Gpu(15, 8.1, has_bf16=False),
}


class Hardware(NamedTuple):
    """Some nodes that are alike."""

    nodes: list[Node]
    gpu: Gpu

    @property
    def size(self) -> int:
        return sum(node.gpus for node in self.nodes)


def hardware_named(text: str) -> Hardware:
    """From a name such as `1xL4`, `8xH100` or `2x8xA100-80GB`."""
    parts = re.fullmatch(r"(?:(?:([1-9]\d*)X)?([1-9]\d*)X)?(.+)", "".join(text.upper().split()))
    gpu = parts and GPUS.get(parts[3].replace("H100-80GB", "H100"))
    if not (parts and gpu):
        raise PrefrayError(
            f"the hardware should look like 1xL4, 8xH100 or 2x8xA100-80GB, not {text:.40}."
            f" The known GPUs are {', '.join(GPUS)}"
        )
    nodes, each = int(parts[1] or 1), int(parts[2] or 1)
    if nodes * each > MOST_GPUS:
        raise PrefrayError(f"a plan is for up to {MOST_GPUS:,} GPUs")
    return Hardware([Node(16 * each, each, {NODE_ID: str(n)}, True) for n in range(nodes)], gpu)
