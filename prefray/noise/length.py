"""A taste for length in the labels: measure it, and keep the policy from learning it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Floats
from prefray.noise.estimate import (
    BINS,
    WIDEST_INTERVAL,
    Bins,
    interval,
    log_likelihoods,
    normalised,
    sigmoid,
)

RATES = np.arange(33) / 50
CERTAIN, SLIGHT = 0.995, 0.03
"""The labels favour a side if its rate is the higher by more than slightly, with this chance."""


def length_finding(bins: Bins, sides: NDArray[np.int8], weights: Floats) -> dict[str, Any]:
    """Fit two flip rates: toward the longer reply, and toward the shorter.

    With one rate, a model that shares the labels' taste makes them look clean.
    """
    to_longer, to_shorter = np.meshgrid(RATES, RATES, indexing="ij")
    table = log_likelihoods(to_longer, to_shorter)
    longer, shorter = (
        table @ np.bincount(bins, weights * (sides == s), minlength=BINS) for s in (1, -1)
    )
    possible = to_longer + to_shorter < 1
    joint = normalised(longer + shorter.transpose(1, 0, 2)).sum(2) * possible
    joint /= joint.sum()
    gaps = to_longer - to_shorter
    chances = {"longer": joint[gaps > SLIGHT].sum(), "shorter": joint[gaps < -SLIGHT].sum()}
    rates = {"toward_longer": joint.sum(1), "toward_shorter": joint.sum(0)}
    found = {name: interval(RATES, posterior) for name, posterior in rates.items()}
    if not {1, -1} <= set(sides.tolist()):  # Where one side always wins, no flip can show.
        return found | {"determined": False, "favours": None}
    return found | {
        "determined": all(r["high"] - r["low"] < WIDEST_INTERVAL + 0.01 for r in found.values()),
        "favours": next((side for side, chance in chances.items() if chance > CERTAIN), None),
    }


def offset_gradient(log_odds: NDArray[Any], labels: NDArray[Any], sides: NDArray[np.int8]) -> float:
    """Of the labels' log-likelihood, since some losses have no minimum in the offset."""
    return float(np.sum((labels - sigmoid(log_odds)) * sides))
