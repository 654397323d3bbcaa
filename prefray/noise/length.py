"""A taste for length in the labels: measure it, and keep the policy from learning it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from prefray.config import LossConfig
from prefray.losses import LOSSES, Comparison
from prefray.noise.estimate import BINS, Bins, interval, log_likelihoods, normalised

RATES = np.arange(33) / 50
CERTAIN, SLIGHT = 0.995, 0.03
"""The labels favour a side if its rate is the higher by more than slightly, with this chance."""
STEP = 0.5
"""Of the offset, for a batch in which every label pulls one way as hard as at a margin of 0."""


def length_finding(bins: Bins, sides: NDArray[np.int8]) -> dict[str, Any]:
    """Fit two flip rates: toward the longer reply, and toward the shorter.

    With one rate, a model that shares the labels' taste makes them look clean.
    """
    to_longer, to_shorter = np.meshgrid(RATES, RATES, indexing="ij")
    table = log_likelihoods(to_longer, to_shorter)
    longer, shorter = (table @ np.bincount(bins[sides == s], minlength=BINS) for s in (1, -1))
    possible = to_longer + to_shorter < 1
    joint = normalised(longer + shorter.transpose(1, 0, 2)).sum(2) * possible
    joint /= joint.sum()
    gaps = to_longer - to_shorter
    chances = {"longer": joint[gaps > SLIGHT].sum(), "shorter": joint[gaps < -SLIGHT].sum()}
    return {
        "toward_longer": interval(RATES, joint.sum(1)),
        "toward_shorter": interval(RATES, joint.sum(0)),
        "favours": next((side for side, chance in chances.items() if chance > CERTAIN), None),
    }


def offset_step(
    config: LossConfig,
    epsilon: float,
    margins: NDArray[Any],
    labels: NDArray[Any],
    sides: NDArray[np.int8],
) -> float:
    """One step of descent on the loss, for the offset that `margins` already include."""
    points = torch.tensor([0.0, *margins], dtype=torch.float64, requires_grad=True)
    zeros = torch.zeros_like(points)
    settings = (config.beta, epsilon, config.gamma or 0.0)
    comparison = Comparison(points / config.beta, zeros, zeros + 1, zeros + 1, *settings)
    function, shares = LOSSES[config.type].function, torch.tensor([1.0, *labels])
    losses = shares * function(comparison) + (1 - shares) * function(comparison.flipped())
    gradient = torch.autograd.grad(losses.sum(), points)[0].numpy()
    # Measured against the gradient at 0, so that one step size suits every loss.
    return float(STEP * np.mean(gradient[1:] * sides) / gradient[0])
