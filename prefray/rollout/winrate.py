"""The share of prompts on which a judge prefers the policy's reply to the starting model's."""

import math
from collections.abc import Sequence

import numpy as np

from prefray.data.groups import Floats
from prefray.rollout.verdict import Verdict

Z = 1.959964  # For 95%.


def win_rate(verdicts: Sequence[Verdict]) -> dict[str, float | None]:
    """Each verdict is on the policy's reply, then the starting model's. A tie is half a win."""
    chances = np.array([verdict.chances()[0, 1] for verdict in verdicts])
    judged = np.isfinite(chances)
    wins = (1 + np.sign(chances[judged] - 0.5)) / 2
    rate = mean(wins)
    low, high = (None, None) if rate is None else wilson(rate, len(wins))
    scores = np.array([v.answers for v in verdicts if not v.pairwise]).reshape(-1, 2)
    return {
        "win_rate": rate,
        "win_rate_low": low,
        "win_rate_high": high,
        "prompts": len(wins),
        "score": mean(scores[:, 0]),
        "start_score": mean(scores[:, 1]),
    }


def wilson(rate: float, count: int) -> tuple[float, float]:
    """Unlike the normal interval, it is sound at a rate of 0 or 1. Ties only widen it."""
    centre = rate + Z**2 / (2 * count)
    reach = Z * math.sqrt(rate * (1 - rate) / count + Z**2 / (4 * count**2))
    scale = 1 + Z**2 / count
    return max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)


def mean(values: Sequence[float] | Floats) -> float | None:
    """Of the finite values, if there are any."""
    array = np.asarray(values, float)
    finite = array[np.isfinite(array)]
    return float(finite.mean()) if len(finite) else None
