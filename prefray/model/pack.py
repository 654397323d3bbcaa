"""Lay groups end to end, with no padding and with nothing twice.

Each reply with its prompt is a sequence. The sequences form a tree: one branches off where it
first differs from those before it, and its positions go on from there. So a prompt is there once,
and so is a system message that many prompts start with. A reply's last token is only a target, so
it is not fed in.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from prefray.data.groups import Group, shared_length

ALIGNMENT = 16
"""A pack ends in filler up to a multiple of this: odd sizes slow matrix products by a quarter."""


@dataclass(frozen=True)
class Segments:
    """Who attends to whom.

    The pack's tokens, in order, split into runs of queries. `keys` indexes each run's keys: the
    tokens before it in its own sequence, then the run itself. Put another way, a token is seen by
    all from itself up to its entry in `ends`.
    """

    keys: Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_key: int
    ends: Tensor
    positions: Tensor
    used: Tensor
    """The tokens whose outputs predict a scored token, each once."""

    def to(self, device: torch.device) -> "Segments":
        moved = {k: v.to(device) for k, v in vars(self).items() if isinstance(v, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Pack:
    """The input of one forward pass."""

    tokens: Tensor
    segments: Segments
    sources: Tensor
    """For each scored token, the place in the pack whose output predicts it."""


def pack(groups: Sequence[Group], device: torch.device) -> Pack:
    replies = [(group.prompt, reply) for group in groups for reply in group.replies]
    rows = [np.concatenate([prompt, reply.ids[:-1]]) for prompt, reply in replies]
    tokens, positions, keys, sources = [], [], [], {}
    end, previous, places = 0, rows[0][:0], np.arange(0)
    # Sorted, no earlier row has more in common with a row than the one before it.
    for index, row in sorted(enumerate(rows), key=lambda entry: entry[1].tobytes()):
        shared = shared_length(previous, row)
        own = len(row) - shared
        places = np.concatenate([places[:shared], end + np.arange(own)])
        prompt, reply = replies[index]
        sources[index] = places[len(prompt) - 1 :][reply.scored]
        if own:
            tokens.append(row[shared:])
            positions.append(np.arange(shared, len(row)))
            keys.append(places)
        end, previous = end + own, row
    if filler := -end % ALIGNMENT:
        tokens.append(np.full(filler, tokens[0][0]))
        positions.append(np.zeros(filler, int))
        keys.append(np.arange(end, end + filler))

    ends = np.empty(end + filler, int)
    for seen in keys:
        ends[seen] = seen[-1] + 1

    def starts(lengths: list[int]) -> Tensor:
        return send([np.cumsum([0, *lengths])], device).int()

    queries, key_lengths = [len(run) for run in tokens], [len(run) for run in keys]
    segments = Segments(
        keys=send(keys, device),
        query_lengths=queries,
        key_lengths=key_lengths,
        query_starts=starts(queries),
        key_starts=starts(key_lengths),
        longest_query=max(queries),
        longest_key=max(key_lengths),
        ends=send([ends], device),
        positions=send(positions, device),
        used=send([np.unique(np.concatenate(list(sources.values())))], device),
    )
    in_order = send([sources[index] for index in range(len(rows))], device)
    return Pack(send(tokens, device), segments, in_order)


def send(parts: Sequence[NDArray[np.integer]], device: torch.device) -> Tensor:
    """Join index arrays on the device, without waiting for the work queued there."""
    joined = torch.from_numpy(np.concatenate(parts, dtype=np.int64))
    if device.type == "cuda" and torch.cuda.is_available():
        joined = joined.pin_memory()
    return joined.to(device, non_blocking=True)


def spread(costs: Sequence[int], budget: int, ranks: int = 1) -> list[list[int]]:
    """Spread items of these costs evenly over few packs within `budget`; return their indices.

    An item that is over the budget by itself gets a pack of its own. The number of packs is a
    multiple of `ranks`, so some may be empty, and packs that run side by side cost about the same.
    """
    capped = [min(cost, budget) for cost in costs]
    count = -(-sum(capped) // budget)
    while True:
        packs: list[list[int]] = [[] for _ in range(count + -count % ranks)]
        loads = [0] * len(packs)
        for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
            lightest = loads.index(min(loads))
            if loads[lightest] + capped[index] > budget:
                lightest = len(packs)
                packs.append([])
                loads.append(0)
            packs[lightest].append(index)
            loads[lightest] += capped[index]
        count = len(packs)
        if not count % ranks:
            return sorted(packs, key=lambda members: -sum(costs[index] for index in members))
