"""Estimate the share of flipped labels from held-out margins.

A label agrees with a scaled margin u with the chance e + (1 - 2e) sigmoid(a u). The posterior of e
is found on a grid, with the slope a summed out.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Floats

type Bins = NDArray[np.uint8]

RATES = np.arange(49) / 100
SLOPES = np.geomspace(0.25, 32, 29)
EDGES = np.linspace(-4, 4, 65)
BINS = len(EDGES) - 1
WIDEST_INTERVAL = 0.2
LEAST_NOISE, HIGHEST_CREDIBLE = 0.03, 0.38
"""On clean labels a weak model gives a flat posterior, whose interval passes one or the other."""


def sigmoid(x: Any) -> Floats:
    result: Floats = np.exp(-np.logaddexp(0, -x))
    return result


def logit(p: Any) -> Floats:
    result: Floats = np.log(p / (1 - p))
    return result


def root_mean_square(values: NDArray[Any]) -> float:
    """Never zero, so that it can divide."""
    return float(np.sqrt(np.square(values, dtype=float).sum() / max(1, len(values)))) or 1.0


AGREEMENT = 1 / (1 + np.exp(-np.outer(SLOPES, (EDGES[:-1] + EDGES[1:]) / 2)))


def log_likelihoods(gained: Floats, lost: Floats) -> Floats:
    """Of one label, by rate, slope and bin, where a reply can gain a vote or lose one by error."""
    gained, lost = gained[..., None, None], lost[..., None, None]
    return np.log(gained * (1 - AGREEMENT) + (1 - lost) * AGREEMENT)


LOG_LIKELIHOOD = log_likelihoods(RATES, RATES)


def binned(scaled: NDArray[Any]) -> Bins:
    return np.digitize(scaled, EDGES[1:-1]).astype(np.uint8)


def normalised(log_weights: Floats) -> Floats:
    weights: Floats = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def interval(rates: Floats, posterior: Floats) -> dict[str, float]:
    """The median, and the ends of the central 95%."""
    places = np.searchsorted(posterior.cumsum() / posterior.sum(), [0.5, 0.025, 0.975])
    return dict(zip(("epsilon", "low", "high"), rates[places].tolist(), strict=True))


@dataclass(frozen=True)
class Estimate:
    """A flip rate with its interval, and how well margins predict labels."""

    epsilon: float
    low: float
    high: float
    pairs: int
    slope: float
    """The likeliest one at `low`."""
    log_likelihood: float
    """Of the labels, over all rates and slopes. It is the higher, the better the margins."""
    posterior: list[float]
    """The chance of each of `RATES`."""

    @property
    def determined(self) -> bool:
        # A model that has learned nothing yet looks like labels that are all noise.
        return round(self.high - self.low, 2) <= WIDEST_INTERVAL and self.high < RATES[-1].item()

    @property
    def is_informative(self) -> bool:
        """The model has learned enough to tell some flips from its own mistakes."""
        return self.determined or self.high <= HIGHEST_CREDIBLE

    @property
    def shows_noise(self) -> bool:
        return self.is_informative and self.low >= LEAST_NOISE

    def brief(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("epsilon", "low", "high", "determined")}


def fit(bins: Bins, weights: Floats | None = None) -> Estimate:
    logs = LOG_LIKELIHOOD @ np.bincount(bins, weights, minlength=BINS)
    posterior = normalised(logs).sum(1)
    found = interval(RATES, posterior)
    return Estimate(
        **found,
        pairs=len(bins) if weights is None else round(weights.sum()),
        slope=SLOPES[logs[np.searchsorted(RATES, found["low"])].argmax()].item(),
        log_likelihood=log_mean(logs),
        posterior=posterior.round(6).tolist(),
    )


def log_mean(logs: Floats) -> float:
    return float(logs.max() + np.log(np.exp(logs - logs.max()).mean()))
