"""Attention over a pack, registered with transformers so that no model code is copied."""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface

from prefray.model.blocked import BlockedAttention
from prefray.model.flex import flex
from prefray.model.pack import Segments

NAME = "prefray"
# Arguments with which a model changes the attention scores in ways that flash cannot.
SCORE_MODIFIERS = ("softcap", "s_aux")


class NotPackable(Exception):
    """Why a model must take the plain path."""


@dataclass(frozen=True)
class Causal:
    """Stands where the model expects a mask, so a model that edits its mask fails the probe."""

    window: int | None


def describe_mask(
    *, mask_function: Any, use_vmap: bool = False, local_size: int | None = None, **_: Any
) -> Causal | None:
    """Read the window from the mask that the model asks for, which a short probe cannot see.

    A window reaches back across position `local_size`, where a chunk would end. Any other mask
    is None, and is refused only if a layer uses it.
    """
    edge = torch.tensor(local_size or 1)
    zero = torch.zeros_like(edge)
    if use_vmap or not mask_function(zero, zero, edge, edge - 1):
        return None
    return Causal(local_size)


def packed_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Causal | None,
    *,
    segments: Segments,
    scaling: float | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width)."""
    if not isinstance(attention_mask, Causal):
        raise NotPackable("its attention mask is neither causal nor a sliding window")
    modifiers = {name: options[name] for name in SCORE_MODIFIERS if options.get(name) is not None}
    window = attention_mask.window
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    kernel = choose_kernel(query, value, segments, window, bool(modifiers))
    module.last_attention = kernel, torch.compiler.is_compiling()  # type: ignore[assignment]
    if kernel == "flex":
        return flex(query, key, value, segments, window, scale, **modifiers), None
    query = query[0].transpose(0, 1)
    key, value = (x[0].transpose(0, 1).index_select(0, segments.keys) for x in (key, value))
    if kernel == "flash":
        output = flash(query, key, value, segments, window, scale)
    elif kernel == "blocked":
        output = BlockedAttention.apply(query, key, value, segments, scale)
    else:
        output = by_segment(module, query, key, value, segments, window, scale, modifiers)
    return output[None], None


def choose_kernel(
    query: Tensor, value: Tensor, segments: Segments, window: int | None, modified: bool
) -> str:
    """The last two go segment by segment: `eager` is the model's own code."""
    if query.is_meta or (not modified and has_flash(query, value)):  # Meta is a trace of memory.
        return "flash"
    if not modified and has_blocked(query, segments, window):
        return "blocked"
    if has_flex(query, modified):
        return "flex"
    return "eager" if modified else "sdpa"


def last_attention(model: nn.Module) -> list[tuple[str, bool]]:
    """For each layer: the kernel of its last call, and whether that ran in compiled code."""
    return [vars(m)["last_attention"] for m in model.modules() if "last_attention" in vars(m)]


def has_flash(query: Tensor, value: Tensor) -> bool:
    width = query.shape[-1]
    fits = width == value.shape[-1] and width <= 256 and width % 8 == 0
    return query.is_cuda and query.dtype == torch.bfloat16 and fits and is_ampere_or_later()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_ampere_or_later() -> bool:
    return torch.cuda.get_device_capability() >= (8, 0)


def has_flex(query: Tensor, modified: bool) -> bool:
    is_faster = modified or query.dtype == torch.bfloat16
    return query.is_cuda and is_faster and torch.compiler.is_compiling()


def has_blocked(query: Tensor, segments: Segments, window: int | None) -> bool:
    sees_all = window is None or window >= segments.longest_key
    return query.is_cpu and query.dtype == torch.bfloat16 and sees_all


def flash(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    window: int | None,
    scale: float,
) -> Tensor:
    """One variable-length call, whose causal mask aligns to the bottom right of each segment.

    This is the operator beneath `torch.nn.attention.varlen`, whose own arguments differ between
    the supported versions of torch.
    """
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        segments.query_starts,
        segments.key_starts,
        segments.longest_query,
        segments.longest_key,
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=scale,
        window_size_left=None if window is None else window - 1,
        window_size_right=None if window is None else 0,
    )[0]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def by_segment(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    window: int | None,
    scale: float,
    modifiers: dict[str, Any],
) -> Tensor:
    outputs = []
    for parts in zip(
        query.split(segments.query_lengths),
        key.split(segments.key_lengths),
        value.split(segments.key_lengths),
        strict=True,
    ):
        q, k, v = (part.transpose(0, 1)[None] for part in parts)
        if modifiers:
            own = sys.modules[type(module).__module__].eager_attention_forward
            output = own(module, q, k, v, causal_bias(q, k, window), scaling=scale, **modifiers)[0]
        else:
            output = fused(q, k, v, window, scale).transpose(1, 2)
        outputs.append(output)
    return torch.cat(outputs, dim=1)[0]


def fused(query: Tensor, key: Tensor, value: Tensor, window: int | None, scale: float) -> Tensor:
    """torch's own kernel, for queries that are the last of the keys."""
    queries, keys = query.shape[2], key.shape[2]
    if query.is_cuda:  # There, only the quadratic kernel takes grouped heads in fp32.
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
    attend = partial(scaled_dot_product_attention, scale=scale, enable_gqa=query.is_cpu)
    if queries == keys and (window is None or window >= keys):
        return attend(query, key, value, is_causal=True)
    if query.is_cuda:
        return attend(query, key, value, causal_bias(query, key, window))
    # With the queries reversed, each row of the mask is the last one shifted, so a line holds all.
    line = query.new_full((queries + keys,), -torch.inf)
    line[max(0, keys - (window or keys)) : keys] = 0
    return attend(query.flip(2), key, value, line.as_strided((queries, keys), (1, 1))).flip(2)


def causal_bias(query: Tensor, key: Tensor, window: int | None) -> Tensor:
    """An additive mask for queries that are the last of the keys."""
    queries, keys = query.shape[2], key.shape[2]
    hidden = query.new_full((1, 1, queries, keys), -torch.inf)
    future = hidden.triu(keys - queries + 1)
    return future if window is None else future + hidden.tril(keys - queries - window)


AttentionInterface.register(NAME, packed_attention)
AttentionMaskInterface.register(NAME, describe_mask)
