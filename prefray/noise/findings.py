"""All that held-out margins say of the labels, for training and for the audit alike."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Floats
from prefray.noise.annotators import Annotators, fit_annotators
from prefray.noise.estimate import EDGES, Bins, binned, fit, logit, sigmoid
from prefray.noise.labels import Labels
from prefray.noise.length import length_finding


class HeldOutVotes(NamedTuple):
    """Held-out votes: each one's scaled margin, side and annotator."""

    bins: Bins
    sides: NDArray[np.int8]
    annotators: NDArray[np.int32]

    def part(self, which: slice | NDArray[Any]) -> "HeldOutVotes":
        return HeldOutVotes(self.bins[which], self.sides[which], self.annotators[which])

    def joined(self, later: "HeldOutVotes") -> "HeldOutVotes":
        return HeldOutVotes._make(np.append(self[i], later[i]) for i in (0, 1, 2))


class Findings:
    """The flip rates that fit a sample of held-out votes: pooled, and by annotator."""

    def __init__(
        self, sample: HeldOutVotes, names: Sequence[str], weights: Floats | None = None
    ) -> None:
        self.sample, self.names = sample, names
        self.weights = np.ones(len(sample.bins)) if weights is None else weights
        self.estimate = fit(sample.bins, self.weights)

    @classmethod
    def of(cls, labels: Labels, scaled: Floats, names: Sequence[str]) -> Self:
        """From a whole set's scaled margins, of which the unknown ones are 0."""
        usable = labels.single & (scaled != 0)
        sample = HeldOutVotes(binned(scaled), labels.sides, labels.annotators)
        return cls(sample.part(usable), names, labels.independence[usable])

    @cached_property
    def annotators(self) -> Annotators:
        bins, _, who = self.sample
        return fit_annotators(bins, who, len(self.names), self.estimate.epsilon)

    @cached_property
    def rates(self) -> Floats:
        """The least flip rate that the evidence allows each annotator, and last the pooled one.

        A model that has learned little looks like noisy labels, so without evidence they are 0.
        """
        estimate, (differ, own) = self.estimate, self.annotators
        pooled = estimate.low * estimate.shows_noise
        # A weak model would raise everyone's rate alike, so it cannot be behind a difference.
        least = 0 if estimate.is_informative else min((rate["high"] for rate in own), default=0)
        lows = (rate["low"] * (rate["low"] > least) if differ else pooled for rate in own)
        return np.array([*lows, pooled])

    @cached_property
    def priors(self) -> Floats:
        """The log-odds that a label is right, for each of `rates`."""
        with np.errstate(divide="ignore"):
            return -logit(self.rates)

    @cached_property
    def mean_weights(self) -> tuple[float, float]:
        """The means of q and of |2q - 1|, where q is the chance that a label is right."""
        bins, _, who = self.sample
        middles = (EDGES[:-1] + EDGES[1:]) / 2
        right = sigmoid(self.priors[who] + self.estimate.slope * middles[bins])
        return right.mean(), np.abs(2 * right - 1).mean()

    def summary(self) -> dict[str, Any]:
        estimate, (differ, rates) = self.estimate, self.annotators
        named: list[dict[str, Any]] = [
            {"name": name, **rate} for name, rate in zip(self.names, rates, strict=True)
        ]
        named.sort(key=lambda entry: -entry["epsilon"])
        return estimate.brief() | {
            "pairs": estimate.pairs,
            "posterior": estimate.posterior,
            "length": length_finding(self.sample.bins, self.sample.sides, self.weights),
            "annotators": {"differ": differ, "rates": named} if named else None,
        }
