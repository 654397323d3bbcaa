"""All that held-out margins say of the labels, for training and for the audit alike."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Floats
from prefray.noise.annotators import Annotators, fit_annotators
from prefray.noise.estimate import Bins, fit
from prefray.noise.length import length_finding

LEAST_RATE = 0.005
"""No label is beyond doubt."""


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
        self, sample: HeldOutVotes, names: Sequence[str], votes: HeldOutVotes | None = None
    ) -> None:
        """`sample` has one vote a prompt. Annotators are judged on all `votes`, if given."""
        self.sample, self.names, self.votes = sample, names, votes or sample
        self.estimate = fit(sample.bins)

    @cached_property
    def annotators(self) -> Annotators:
        bins, _, who = self.votes
        return fit_annotators(bins, who, len(self.names), self.estimate.epsilon)

    def rates(self, annotators: NDArray[np.int32]) -> Floats:
        """Each label's chance of being flipped, going by who gave it alone."""
        return self.rate_table[annotators]

    @cached_property
    def rate_table(self) -> Floats:
        """Ends with the pooled rate, which the annotator -1 then gets."""
        pooled, (differ, own) = self.estimate.epsilon, self.annotators
        # Nobody counts as mostly wrong unless the whole interval says so.
        rates = [r["epsilon"] if r["low"] > 0.5 else min(r["epsilon"], 0.5) for r in own]
        rates = rates if differ else [pooled] * len(own)
        return np.maximum([*rates, pooled], LEAST_RATE)

    def summary(self) -> dict[str, Any]:
        estimate, (differ, rates) = self.estimate, self.annotators
        named: list[dict[str, Any]] = [
            {"name": name, **rate} for name, rate in zip(self.names, rates, strict=True)
        ]
        named.sort(key=lambda entry: -entry["epsilon"])
        return estimate.brief() | {
            "pairs": estimate.pairs,
            "posterior": estimate.posterior,
            "length": length_finding(self.sample.bins, self.sample.sides),
            "annotators": {"differ": differ, "rates": named} if named else None,
        }
