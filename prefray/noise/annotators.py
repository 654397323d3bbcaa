"""A flip rate for each annotator, shrunk toward the pooled one, and whether they differ at all."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Floats
from prefray.noise.estimate import BINS, Bins, interval, log_likelihoods, log_mean, normalised

RATES = np.arange(100) / 100
"""An annotator may be wrong more often than not."""
LOG_LIKELIHOOD = log_likelihoods(RATES, RATES)
CONCENTRATIONS = (4, 16, 64)
"""How closely the annotators may gather around the pooled rate, in votes."""
OUTLIERS = 0.1
CLEARLY = 100
"""The Bayes factor at which annotators count as different."""


class Annotators(NamedTuple):
    """Whether the annotators' flip rates differ, and what they are."""

    differ: bool
    rates: list[dict[str, float]]
    """Each one's `epsilon`, `low` and `high`, and the `pairs` that these rest on."""


def fit_annotators(bins: Bins, who: NDArray[np.int32], count: int, pooled: float) -> Annotators:
    if not count:
        return Annotators(False, [])
    counts = np.zeros((count, BINS))
    np.add.at(counts, (who[who >= 0], bins[who >= 0]), 1)
    logs = np.tensordot(counts, LOG_LIKELIHOOD, (1, 2))  # By annotator, rate and slope.
    logs -= logs.max(1, keepdims=True).max(2, keepdims=True)
    likelihoods = np.exp(logs) + 1e-300

    priors = [prior_around(pooled, concentration) for concentration in CONCENTRATIONS]
    prior = max(priors, key=lambda prior: log_mean(np.log(prior @ likelihoods).sum(0)))
    marginals = prior @ likelihoods
    by_slope = np.log(marginals).sum(0)
    alike = log_mean(logs.sum(0)[RATES < 0.5])
    posteriors = prior * ((likelihoods / marginals[:, None]) @ normalised(by_slope))
    rates = [
        interval(RATES, posterior) | {"pairs": int(own.sum())}
        for posterior, own in zip(posteriors, counts, strict=True)
    ]
    return Annotators(count > 1 and bool(log_mean(by_slope) - alike > np.log(CLEARLY)), rates)


def prior_around(pooled: float, concentration: float) -> Floats:
    middles, mean = RATES + 0.005, max(pooled, 0.02)
    beta = (concentration * mean - 1) * np.log(middles)
    beta += (concentration * (1 - mean) - 1) * np.log(1 - middles)
    return (1 - OUTLIERS) * normalised(beta) + OUTLIERS / len(RATES)
