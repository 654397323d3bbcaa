"""Find the most memory that a pack takes, by running it on tensors that have only shapes."""

import weakref
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from prefray.model import attention
from prefray.model.memory import MemoryPlan
from prefray.model.probe import first_layers, layer_kinds, probe_groups
from prefray.model.score import PackedScorer, decoder_layers


class LiveBytes(TorchDispatchMode):
    """Counts the bytes that operators allocate on the meta device, for as long as they live."""

    def __init__(self) -> None:
        super().__init__()
        self.now = self.peak = 0
        self.seen = weakref.WeakSet[torch.UntypedStorage]()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.seen.update(storages((args, kwargs)))
        if func is torch.ops.aten.copy_.default:  # Offloading copies from a tensor with no values.
            return args[0]
        if func is torch.ops.aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.empty_like(args[0], device="cpu")
        result = func(*args, **kwargs)
        for storage in set(storages(result)) - set(self.seen):
            self.seen.add(storage)
            self.add(storage.nbytes())
            weakref.finalize(storage, self.add, -storage.nbytes())
        return result

    def add(self, size: int) -> None:
        self.now += size
        self.peak = max(self.peak, self.now)


def storages(values: Any) -> list[torch.UntypedStorage]:
    return [x.untyped_storage() for x in tree_leaves(values) if isinstance(x, Tensor) and x.is_meta]


class Activations:
    """The peak of one pack, besides the weights and their state, for a model on the meta device."""

    def __init__(self, model: PreTrainedModel, chunks_head: bool = True) -> None:
        self.model, self.chunks_head = model, chunks_head
        self.trains = any(weight.requires_grad for weight in model.parameters())
        self.peak = cache(self.traced_or_estimated)

    def traced_or_estimated(self, plan: MemoryPlan) -> float:
        try:
            return self.traced(plan)
        except Exception:  # The model's code takes no pack, or it looks at values.
            return self.estimated(plan)

    def traced(self, plan: MemoryPlan) -> float:
        """Only the first layers run. Each of the others keeps what the last of its kind did."""
        model, live = first_layers(self.model, extra=1), LiveBytes()
        model.set_attn_implementation(attention.NAME)
        scorer, layers = PackedScorer(model, chunks_head=self.chunks_head), decoder_layers(model)
        if plan.recompute:
            (scorer.offload_activations if plan.offload else scorer.recompute_activations)()
        at_entry: dict[nn.Module, int] = {}
        for layer in layers:
            layer.register_forward_pre_hook(lambda layer, _: at_entry.update({layer: live.now}))
        for weight in (weight for weight in model.parameters() if weight.requires_grad):
            weight.register_post_accumulate_grad_hook(lambda w: setattr(w, "grad", None))
        reply = max(2, plan.tokens_per_pack // 2)  # A pair that is all reply is the costliest kind.
        with live, torch.set_grad_enabled(self.trains):
            scores = scorer(probe_groups(model, [(1, reply, reply)]))
            if self.trains:
                scores.sum().backward()
        kinds, levels = layer_kinds(self.model), list(at_entry.values())
        kept = {kinds[n]: max(0, levels[n + 1] - levels[n]) for n in range(len(levels) - 1)}
        return live.peak + sum(kept[kind] for kind in kinds[len(layers) :])

    def estimated(self, plan: MemoryPlan) -> float:
        """Around each matrix, autograd keeps about one value for each of its inputs and outputs."""
        rows, width = self.model.get_input_embeddings().weight.shape
        layers = decoder_layers(self.model) or [self.model]
        matrices = [w for layer in layers for w in layer.parameters() if w.ndim > 1]
        kept = 1.3 * sum(sum(matrix.shape[-2:]) for matrix in matrices)
        if plan.recompute or not self.trains:
            kept = 2 * kept / len(layers) + len(layers) * width * self.trains * (not plan.offload)
        return plan.tokens_per_pack * (kept + 2 * rows) * self.model.dtype.itemsize
