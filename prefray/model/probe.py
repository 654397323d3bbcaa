"""Choose a model's scoring path, by comparing the fast one with the model's own forward."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from transformers import PreTrainedModel

from prefray.data.groups import Group, Reply
from prefray.model import attention
from prefray.model.attention import NotPackable
from prefray.model.oom import is_out_of_memory
from prefray.model.score import PackedScorer, PlainScorer, Scorer, decoder_layers

# Errors allowed, as shares of how much the probe's log-probabilities vary.
EXACT, ROUNDED = 3e-4, 0.25
# Beyond these lengths a model attends only to its best keys, and padding sways which those are.
KEY_LIMITS = ("keep_window_size", "index_topk")


class InFp32(TorchFunctionMode):
    """Runs a bf16 model in fp32, one tensor at a time, so rounding cannot hide a difference.

    That includes TF32, which NVIDIA's images turn on for every fp32 product.
    """

    def __enter__(self) -> Self:
        self.before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.allow_tf32 = False
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        products, torch.backends.cudnn.allow_tf32 = self.before
        torch.set_float32_matmul_precision(products)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype == torch.bfloat16 else tensor

        args, kwargs = tree_map_only(Tensor, widen, (args, kwargs or {}))
        return func(*args, **kwargs)


@torch.no_grad()
def choose_scorer(model: PreTrainedModel, max_length: int) -> tuple[Scorer, str | None]:
    """The fast path if it gives what the model gives; otherwise the plain path, and why."""
    unpadded = PlainScorer(model, padding=0)
    if switches_positions(model, max_length):
        return unpadded, "its position encoding depends on the row's length"
    text_config = model.config.get_text_config()
    own_attention = model.config._attn_implementation
    try:
        return checked_fast_path(model), None
    except NotPackable as error:
        reason = str(error)
    except Exception as error:  # Whatever the model's code makes of a pack, it has a plain path.
        if is_out_of_memory(error):
            raise
        reason = f"its code cannot take a pack ({error!r:.150})"
    model.set_attn_implementation(own_attention)
    if any(max_length > (getattr(text_config, name, None) or max_length) for name in KEY_LIMITS):
        return unpadded, reason
    padded, groups = PlainScorer(model, padding=0.2), probe_groups(model, [(5, 8, 6)])
    with suppress(RuntimeError), InFp32():
        if agree(padded.token_scores(groups), unpadded.token_scores(groups)):
            return padded, reason
    return unpadded, reason


def layer_kinds(model: PreTrainedModel) -> list[int]:
    """For each layer, the number of the first one that is like it."""
    types = getattr(model.config.get_text_config(), "layer_types", None) or []
    kinds = [(repr(layer), types[n : n + 1]) for n, layer in enumerate(decoder_layers(model))]
    return list(map(kinds.index, kinds))


def first_layers(
    model: PreTrainedModel, extra: int = 0, value: Callable[[Tensor], Tensor] = Tensor.detach
) -> PreTrainedModel:
    """A copy with the model's first layers, until each kind has come up, and `extra` more."""
    left_out = set(decoder_layers(model)[max([1, *layer_kinds(model)]) + 1 + extra :])
    copies: dict[int, Any] = {id(layer): None for layer in left_out}
    unused = {weight for layer in left_out for weight in layer.parameters()}
    for weight in (weight for weight in model.parameters() if weight not in unused):
        copies[id(weight)] = nn.Parameter(value(weight), weight.requires_grad)
    copied = copy.deepcopy(model, copies)
    for stack in model.modules():
        if isinstance(stack, nn.ModuleList) and left_out & set(stack):
            del copies[id(stack)][len(set(stack) - left_out) :]
    return copied


def switches_positions(model: PreTrainedModel, max_length: int) -> bool:
    """LongRoPE changes its frequencies at a length that the probe does not reach."""
    rope = getattr(model.config.get_text_config(), "rope_parameters", None) or {}
    return any(
        part.get("rope_type") == "longrope"
        and max_length > part.get("original_max_position_embeddings", 0)
        for part in (rope, *rope.values())
        if isinstance(part, dict)
    )


def checked_fast_path(model: PreTrainedModel) -> PackedScorer:
    groups = probe_groups(model, [(5, 8, 8), (9, 4, 4)])
    model.set_attn_implementation("eager")
    with InFp32():
        expected = PlainScorer(model, padding=0).token_scores(groups)
    model.set_attn_implementation(attention.NAME)
    scorer = PackedScorer(model)
    with InFp32():
        if not agree(scorer.token_scores(groups), expected):
            raise NotPackable("packing changes its log-probabilities")
    if model.dtype == torch.bfloat16:  # bf16 has attention kernels of its own.
        error = (scorer.token_scores(groups) - expected).abs().median()
        if not error <= ROUNDED * expected.std():
            raise NotPackable("the bf16 attention kernel changes its log-probabilities")
    if leaks(scorer, groups):
        raise NotPackable("it mixes tokens outside attention")
    return scorer


@torch.enable_grad()
def leaks(scorer: PackedScorer, groups: list[Group]) -> bool:
    """Whether the first group sways the second. However slight that is, training may add to it."""
    embedded: list[Tensor] = []

    def watch(_: nn.Module, __: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    with scorer.model.get_input_embeddings().register_forward_hook(watch):
        (gradient,) = torch.autograd.grad(scorer(groups)[2:].sum(), embedded[0])
    return bool(gradient[0, : scorer.cost(groups[0])].any())


def agree(logps: Tensor, expected: Tensor) -> bool:
    return bool((logps - expected).abs().max() <= EXACT * expected.std() + 5e-6)


def probe_groups(model: PreTrainedModel, lengths: list[tuple[int, int, int]]) -> list[Group]:
    """Groups of random tokens, with the given lengths of prompt and replies."""
    random = np.random.default_rng(0)
    vocabulary = min(model.config.get_text_config().vocab_size, 1000)
    groups = []
    for row, sizes in enumerate(lengths):
        prompt, *replies = (random.integers(vocabulary, size=n, dtype=np.int32) for n in sizes)
        prompt[0] = (4 + row) % vocabulary  # So that a pack keeps them apart, and in this order.
        groups.append(Group(row, prompt, [Reply(ids, np.ones(len(ids), bool)) for ids in replies]))
    return groups
