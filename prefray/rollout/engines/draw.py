"""Draw tokens from logits, each row with a random number of its own."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from prefray.model.head import BLOCK_ELEMENTS
from prefray.rollout.engines.base import Sampling

GROUP = 256


def draw(logits: Tensor, uniforms: Tensor, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """Each row's token, and the log-probability that the model gives it."""
    rows = max(1, BLOCK_ELEMENTS[logits.device.type] // logits.shape[1])
    tokens, logps = [], []
    for block, numbers in zip(logits.split(rows), uniforms.split(rows), strict=True):
        own = shaped = block.softmax(1, torch.float32)
        if sampling.temperature != 1:
            shaped = (block.float() / sampling.temperature).softmax(1)
        if sampling.top_p < 1:
            shaped = nucleus(shaped, sampling.top_p)
        tokens.append(quantile(shaped, numbers))
        logps.append(own.gather(1, tokens[-1][:, None])[:, 0].log())
    return torch.cat(tokens), torch.cat(logps)


def nucleus(chances: Tensor, top_p: float) -> Tensor:
    ranked, order = chances.sort(1, descending=True)
    ranked[ranked.cumsum(1) - ranked >= top_p] = 0
    return chances.scatter(1, order, ranked)


def quantile(chances: Tensor, uniforms: Tensor) -> Tensor:
    """Invert each row's distribution: find the group of tokens, and then the token in it.

    On a CPU `torch.multinomial` costs more than the model does, as it draws a number a token.
    """
    if spare := -chances.shape[1] % GROUP:
        chances = pad(chances, (0, spare))
    groups = chances.view(len(chances), -1, GROUP)
    group, within = locate(groups.sum(2), uniforms)
    token, _ = locate(groups[torch.arange(len(groups), device=group.device), group], within)
    return group * GROUP + token


def locate(masses: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which a share of each row's total falls, and how far into that column."""
    ends = masses.double().cumsum(1)
    points = shares[:, None].clamp(0, 1 - 1e-12) * ends[:, -1:]
    column = (ends <= points).sum(1, keepdim=True)
    return column[:, 0], (1 - (ends.gather(1, column) - points) / masses.gather(1, column))[:, 0]
