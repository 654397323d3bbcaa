"""The `torch` back end: one process, or FSDP2. Each reads the other's checkpoints."""

import math
import warnings
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor

from prefray.backends.base import (
    Backend,
    OptimizerStep,
    PolicySpec,
    ShardedRoot,
    make_adamw,
    set_step,
)
from prefray.model import lora
from prefray.model.load import DTYPES, load, load_adapted, local_device, move_to_device
from prefray.model.probe import choose_scorer
from prefray.model.score import decoder_layers
from prefray.storage import Folder

MOMENTS = ("exp_avg", "exp_avg_sq")
SAVING = timedelta(days=1)
"""It is the driver that gives up on a save."""


class TorchBackend(Backend):
    """AdamW on fp32 master weights, saved with torch.distributed.checkpoint."""

    def __init__(self, masters: dict[str, Tensor], weight_decay: float, ranks: int) -> None:
        self.masters, self.ranks = masters, ranks
        # A save goes on beside training, so their collectives must not mix.
        self.saving_group = dist.new_group(backend="gloo", timeout=SAVING) if ranks > 1 else None
        # Adam steps on this rank's shards, which spares it DTensor's dispatch.
        self.shards = {name: local(weight).detach() for name, weight in masters.items()}
        self.adamw = make_adamw(((w, w.ndim) for w in self.shards.values()), weight_decay)

    @torch.no_grad()
    def step(self, step: OptimizerStep) -> float:
        for name, master in self.masters.items():
            self.shards[name].grad = None if master.grad is None else local(master.grad)
            master.grad = None
        gradients = [shard.grad for shard in self.shards.values() if shard.grad is not None]
        squares = nn.utils.get_total_norm(gradients).double().square()
        if self.ranks > 1:
            dist.all_reduce(squares)
        divisor = step.divisor / self.ranks  # FSDP2 takes the mean over ranks.
        norm = (squares.sqrt() / divisor).item()
        if step.applies and math.isfinite(norm):
            set_step(self.adamw, step.learning_rate, divisor * step.clipping(norm))
            self.adamw.step()
            self.refresh()
        self.adamw.zero_grad()
        return norm

    def refresh(self) -> None:
        """The master weights have changed."""

    def state(self) -> dict[str, Tensor]:
        state = {}
        for name, master in self.masters.items():
            shard, kept = self.shards[name], self.adamw.state[self.shards[name]]
            if not kept:  # Adam would make these on the weight's first gradient.
                kept |= {moment: torch.zeros_like(shard) for moment in MOMENTS}
                kept["step"] = torch.zeros((), device=shard.device)
            state[name] = master.detach()
            state[f"{name}.step"] = kept["step"]
            state |= {f"{name}.{moment}": sharded_like(master, kept[moment]) for moment in MOMENTS}
        return state

    def save(self, folder: Folder, copies: bool) -> Callable[[], None]:
        # These are slow to import.
        from torch.distributed.checkpoint._fsspec_filesystem import FsspecWriter
        from torch.distributed.checkpoint.filesystem import FileSystemWriter
        from torch.distributed.checkpoint.state_dict_saver import save

        # The writer keeps a file's tensors in host memory until the file is complete.
        each: dict[str, Any] = {"single_file_per_rank": local_device().type == "cpu"}
        writer = (
            FileSystemWriter(folder, **each)
            if isinstance(folder, Path)
            else FsspecWriter(str(folder), sync_files=False, **each)
        )
        state = self.state()
        state = writer.stage(state) if copies else state
        return partial(self.checkpoint, save, state, storage_writer=writer)

    def load(self, folder: Folder, ranks: int) -> None:
        from torch.distributed.checkpoint.state_dict_loader import load as read

        self.checkpoint(read, self.state(), storage_reader=reader_of(folder))
        self.refresh()

    def checkpoint(self, action: Callable[..., Any], state: Any, **place: Any) -> None:
        from torch.distributed.checkpoint.api import CheckpointException

        warnings.filterwarnings("ignore", module=r"torch\.distributed|prefray\.backends")
        try:
            action(state, no_dist=self.ranks == 1, process_group=self.saving_group, **place)
        except CheckpointException as error:  # It wraps each rank's own.
            raise next(iter(error.failures.values()))[0] from error


def reader_of(folder: Folder) -> Any:
    from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader
    from torch.distributed.checkpoint.filesystem import FileSystemReader

    return FileSystemReader(folder) if isinstance(folder, Path) else FsspecReader(str(folder))


class SingleProcess(TorchBackend):
    """In bf16 a working copy computes, and its gradients add up on fp32 master weights."""

    def __init__(self, policy: PolicySpec) -> None:
        model = load_adapted(policy.source, policy.precision, policy.lora, policy.seed)
        self.model = policy.checked(model).to(local_device())
        trained = {name: w for name, w in self.model.named_parameters() if w.requires_grad}
        masters: dict[str, Tensor] = dict(trained)
        self.copies = []
        if policy.precision != "fp32":
            exact = self.model if lora.is_adapted(self.model) else load(policy.source, "fp32")
            for name, working in trained.items():
                master = exact.get_parameter(name).data.to(working.device)
                if lora.is_adapted(self.model):
                    working.data = working.data.to(DTYPES[policy.precision])
                working.register_post_accumulate_grad_hook(partial(move_gradient, to=master))
                masters[name] = master
                self.copies.append((working, master))
        self.scorer, self.why_plain = choose_scorer(self.model, policy.max_length)
        super().__init__(masters, policy.train.weight_decay, ranks=1)

    def zero_grad(self) -> None:
        for master in self.masters.values():
            master.grad = None

    @torch.no_grad()
    def refresh(self) -> None:
        for working, master in self.copies:
            working.copy_(master)

    def whole(self, name: str) -> Tensor:
        return self.masters.get(name, self.model.get_parameter(name)).detach()


class Fsdp(TorchBackend):
    """Shards each layer over the ranks with FSDP2."""

    def __init__(self, policy: PolicySpec) -> None:
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # Slow to import.

        self.root = ShardedRoot(policy)
        self.model, self.why_plain = self.root.model, self.root.why_plain
        dtype, ranks = DTYPES[policy.precision], dist.get_world_size()
        mesh = init_device_mesh(local_device().type, (ranks,))
        precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        for module in (*decoder_layers(self.model), self.root):
            move_to_device(module, torch.float32, dtype, self.root.experts.value)
            fully_shard(module, mesh=mesh, mp_policy=precision)
        self.scorer = self.root.make_scorer(chunks_head=True)
        self.weights = dict(self.model.named_parameters())
        masters: dict[str, Tensor] = {n: w for n, w in self.weights.items() if w.requires_grad}
        super().__init__(masters, policy.train.weight_decay, ranks)

    def within[T](self, work: Callable[[], T]) -> T:
        return self.root(work)

    def whole(self, name: str) -> Tensor:
        weight: Any = self.weights[name]
        return weight.detach().full_tensor()


def move_gradient(working: Tensor, to: Tensor) -> None:
    """Sum over packs in fp32, and free each bf16 gradient as soon as it is complete."""
    assert working.grad is not None
    to.grad = working.grad.float() if to.grad is None else to.grad.add_(working.grad)
    working.grad = None


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def sharded_like(model: Tensor, shard: Tensor) -> Tensor:
    if not isinstance(model, DTensor):
        return shard
    return DTensor.from_local(
        shard, model.device_mesh, model.placements, shape=model.shape, stride=model.stride()
    )
