"""Derive the token budget, and whether to recompute activations, from the memory at hand."""

from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from torch import Tensor
from transformers import PreTrainedModel

from prefray.config import TrainerConfig
from prefray.errors import ActorLost
from prefray.model.probe import probe_groups
from prefray.model.score import Scorer, decoder_layers

LARGEST_PACK = {"cpu": 2048, "cuda": 16384}
"""Larger packs are no faster."""
SMALLEST_PACK = {"cpu": 1, "cuda": 2048}
"""Smaller packs cost more time than recomputing does."""
USABLE = 0.7
"""The rest is for temporaries, fragmentation, and a reference on the same device."""


class MemoryPlan(NamedTuple):
    """How much a forward pass takes on, and what it keeps for the backward pass."""

    tokens_per_pack: int
    recompute: bool


class OutOfMemory(ActorLost):
    """A rank ran out of memory, which leaves the others waiting. All must start again."""

    def __init__(self, plan: MemoryPlan) -> None:
        super().__init__(plan)
        self.plan = plan

    def __str__(self) -> str:
        return "a trainer ran out of memory"


class TokenBytes(NamedTuple):
    """What a token needs for the backward pass."""

    kept: float
    recomputed: float


class StateBytes(NamedTuple):
    """What a rank holds besides activations."""

    weights: int
    """The working and the master weights."""
    coming: int
    """The fp32 gradient and Adam's two moments, which the first update allocates."""


def state_bytes(model: PreTrainedModel, trainer: TrainerConfig, width: int) -> StateBytes:
    """For a model that is not yet sharded, and that computes in `width` bytes."""
    total, trained = model.num_parameters(), model.num_parameters(only_trainable=True)
    ranks = trainer.workers
    if stage := trainer.zero_stage:
        shard = 0 if trainer.offload else 4 * trained // ranks
        working = width * total // (ranks if stage == 3 else 1)
        return StateBytes(working + shard, 4 * trained // (ranks if stage > 1 else 1) + 2 * shard)
    working = width * trained if ranks == 1 and width < 4 else 0
    weights = width * (total - trained) + 4 * trained + working
    return StateBytes(weights // ranks, 12 * trained // ranks)


def choose_plan(
    spare: float,
    needs: TokenBytes,
    longest: int,
    device: str,
    tokens: int | None,
    recompute: bool | None,
) -> MemoryPlan:
    """Fill in `tokens` and `recompute`, where they are None, so that `spare` bytes are enough."""
    usable = USABLE * spare
    if recompute is None:
        recompute = needs.kept * max(longest, tokens or SMALLEST_PACK[device]) > usable
    fitting = int(usable / (needs.recomputed if recompute else needs.kept))
    return MemoryPlan(tokens or max(1, min(fitting, LARGEST_PACK[device])), recompute)


def measure(scorer: Scorer) -> TokenBytes:
    """Count what autograd keeps for a pair that is nearly all reply, the costliest kind."""
    sizes: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    groups = probe_groups(scorer.model, [(2, 16, 16)])
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        scorer(groups)
    for parameter in scorer.model.parameters():
        sizes.pop(parameter.untyped_storage().data_ptr(), None)
    width = scorer.model.dtype.itemsize
    return token_bytes(scorer.model, sum(sizes.values()) / scorer.cost(groups[0]), width)


def estimate_token_bytes(model: PreTrainedModel, width: int) -> TokenBytes:
    """Like `measure`, from the shapes alone, for a model whose weights are not loaded.

    Around each matrix, autograd keeps about one value for each of its inputs and outputs.
    """
    embedding = model.get_input_embeddings().weight
    matrices = [w for layer in decoder_layers(model) for w in layer.parameters() if w.ndim > 1]
    values = sum(sum(matrix.shape[-2:]) for matrix in matrices) * 1.3 + len(embedding)
    return token_bytes(model, values * width, width)


def token_bytes(model: PreTrainedModel, kept: float, width: int) -> TokenBytes:
    """Recomputing keeps each layer's input, and holds one layer with its gradients at a time."""
    layers = max(1, len(decoder_layers(model)))
    inputs = layers * model.get_input_embeddings().weight.shape[1] * width
    return TokenBytes(kept, recomputed=min(kept, inputs + 2 * kept / layers))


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
