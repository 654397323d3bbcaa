"""Attention over a pack with FlexAttention, for what the flash kernel cannot do.

That is a cap on the scores (Gemma 2), attention sinks (gpt-oss), and values that are narrower than
the keys (DeepSeek). It is a fused kernel only inside compiled code.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from prefray.model.pack import Segments

BLOCK = 128


def flex(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    window: int | None,
    scale: float,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
) -> Tensor:
    """Takes (1, heads, tokens, width) and returns (1, tokens, heads, width)."""

    def capped(score: Tensor, *_: Any) -> Tensor:
        return (score / softcap).tanh() * softcap if softcap else score

    output, extra = flex_attention(
        query,
        key,
        value,
        score_mod=lambda score, batch, head, q, k: capped(score),
        block_mask=block_mask(segments, window),
        scale=scale,
        enable_gqa=True,
        kernel_options={"BACKEND": "TRITON"},  # Short packs would be compiled again, to decode.
        return_aux=AuxRequest(lse=True),
    )
    if s_aux is not None:  # A sink is one more key with no value, so it only takes a share.
        assert extra.lse is not None
        output = (output * (extra.lse - s_aux[:, None]).sigmoid()[..., None]).to(query.dtype)
    return output.transpose(1, 2)


def block_mask(segments: Segments, window: int | None) -> BlockMask:
    """Built from each block's extremes, since a mask of all tokens would grow with their square."""
    count = len(segments.ends)
    blocks = (count + BLOCK - 1) // BLOCK
    ends = pad(segments.ends, (0, blocks * BLOCK - count))
    positions = pad(segments.positions, (0, blocks * BLOCK - count))

    def sees(batch: Tensor, head: Tensor, q: Tensor, k: Tensor) -> Tensor:
        seen = (k <= q) & (q < ends[k])
        return seen if window is None else seen & (positions[q] - positions[k] < window)

    firsts = torch.arange(blocks, device=ends.device) * BLOCK
    queries, block_ends = firsts[:, None], ends.view(blocks, BLOCK)
    some = (firsts <= queries) & (queries < block_ends.amax(1))
    every = (firsts < queries) & (queries + BLOCK <= block_ends.amin(1))
    if window is not None:
        low, high = positions.view(blocks, BLOCK).aminmax(dim=1)
        some, every = some & (low[:, None] - high < window), every & (high[:, None] - low < window)
    return BlockMask.from_kv_blocks(
        *listed(some & ~every), *listed(every), BLOCK, sees, seq_lengths=(count, count)
    )


def listed(chosen: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys are chosen, and those blocks first."""
    flags = chosen[None, None].int()
    return flags.sum(-1).int(), flags.argsort(dim=-1, descending=True, stable=True).int()
