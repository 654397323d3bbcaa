"""Causal attention for bf16 on a CPU, as batched matrix products over blocks of queries.

torch's fused CPU kernel takes about twice as long, because it makes poor use of the processor's
bf16 instructions. As in that kernel, the attention weights are computed again going backward, so
memory grows with the length and not with its square.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prefray.model.pack import Segments

BLOCK = 256
SMALL_AREA = 1 << 14
"""Queries times keys, below which a block costs more to call than to compute."""


class BlockedAttention(torch.autograd.Function):
    """Takes and returns (tokens, heads, width)."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
    ) -> Tensor:
        ctx.save_for_backward(query, key, value)
        ctx.layout = segments, scale
        output = query.new_empty(*query.shape[:2], value.shape[2])
        for block in blocks(query, key, value, segments, scale):
            put(block.weights @ block.value, output[block.rows])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value = ctx.saved_tensors
        segments, scale = ctx.layout
        # Several blocks add to one key's gradient only where a segment is longer than a block.
        dtype = torch.float32 if segments.longest_query > BLOCK else key.dtype
        d_key, d_value = (torch.zeros_like(x, dtype=dtype) for x in (key, value))
        d_query = torch.empty_like(query)
        for rows, seen, q, k, v, weights in blocks(query, key, value, segments, scale):
            d_output = grouped(grad[rows], len(k))
            d_scores = torch._softmax_backward_data(d_output @ v.mT, weights, 2, weights.dtype)
            put(d_scores @ k, d_query[rows])
            d_key[seen].add_((d_scores.mT @ q).transpose(0, 1))
            d_value[seen].add_((weights.mT @ d_output).transpose(0, 1))
        return d_query.mul_(scale), d_key.to(key.dtype), d_value.to(value.dtype), None, None


class Block(NamedTuple):
    """One tile's queries, keys and values, and its attention weights."""

    rows: slice
    seen: slice
    query: Tensor
    key: Tensor
    value: Tensor
    weights: Tensor


def blocks(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float
) -> Iterator[Block]:
    groups, query = key.shape[1], query * scale
    for rows, seen, bias in tiles(tuple(segments.query_lengths), tuple(segments.key_lengths)):
        q, k, v = (grouped(x, groups) for x in (query[rows], key[seen], value[seen]))
        scores = q @ k.mT
        scores.unflatten(1, (len(bias), -1))[..., -bias.shape[2] :].add_(bias)
        yield Block(rows, seen, q, k, v, scores.softmax(2))


class Tile(NamedTuple):
    """Some consecutive queries, and the keys that they may see."""

    rows: slice
    seen: slice
    bias: Tensor
    """Hides some of the last keys: (queries, 1, keys)."""


@lru_cache(maxsize=1)  # Every layer asks for the same.
def tiles(query_lengths: tuple[int, ...], key_lengths: tuple[int, ...]) -> list[Tile]:
    """A long segment is cut into blocks, and short ones share one."""
    found: list[Tile] = []
    row = first_key = 0
    future = torch.full((BLOCK, BLOCK), -torch.inf, dtype=torch.bfloat16).triu(1)[:, None]
    for queries, keys in zip(query_lengths, key_lengths, strict=True):
        for done in range(0, queries, BLOCK):
            size = min(BLOCK, queries - done)
            seen = slice(first_key, first_key + keys - queries + done + size)
            tile = Tile(slice(row, row + size), seen, future[:size, :, :size])
            if found and not done and area(found[-1], tile) <= SMALL_AREA:
                tile = joined(found.pop(), tile)
            found.append(tile)
            row += size
        first_key += keys
    return found


def area(first: Tile, last: Tile) -> int:
    return (last.rows.stop - first.rows.start) * (last.seen.stop - first.seen.start)


def joined(first: Tile, second: Tile) -> Tile:
    """Of two segments, which do not see each other."""
    rows = slice(first.rows.start, second.rows.stop)
    seen = slice(first.seen.start, second.seen.stop)
    bias = first.bias.new_full((rows.stop - rows.start, 1, seen.stop - seen.start), -torch.inf)
    height, width = len(first.bias), first.seen.stop - seen.start
    for part, tile in [(bias[:height, :, :width], first), (bias[height:, :, width:], second)]:
        part.zero_()[..., -tile.bias.shape[2] :] = tile.bias
    return Tile(rows, seen, bias)


def grouped(x: Tensor, groups: int) -> Tensor:
    """The heads that share keys become rows of one product, so the keys are never repeated."""
    return x.unflatten(1, (groups, -1)).transpose(0, 1).contiguous().flatten(1, 2)


def put(block: Tensor, into: Tensor) -> None:
    """The inverse of `grouped`."""
    target = into.unflatten(1, (len(block), -1)).transpose(0, 1)
    target.copy_(block.view(target.shape))
