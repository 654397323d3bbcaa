"""The second opinion on each label: of a whole set before training, or of pairs as they come."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Floats, Indices
from prefray.data.pairset import PairSet
from prefray.noise.estimate import root_mean_square
from prefray.noise.evidence import Evidence
from prefray.noise.findings import Findings
from prefray.noise.labels import Labels, annotator_names
from prefray.noise.probe import Features, OnlineProbe, held_out_margins

ONLINE_WINDOW = 6144


class Opinion:
    """Of a fixed set of pairs."""

    def __init__(self, pairs: PairSet) -> None:
        self.pairs, self.labels, self.names = pairs, Labels.of(pairs), annotator_names(pairs)
        self.scaled = np.zeros(len(pairs))
        """Each pair's held-out margin over their root mean square, or 0 where there is none."""
        self.is_formed = False

    def form(self, features: Callable[[Indices], Features], known: NDArray[np.bool_]) -> None:
        """`known` says which pairs have features."""
        if len(places := np.flatnonzero(known)):
            labels, targets = self.labels[places], 2 * self.pairs.column("label")[places] - 1
            margins = held_out_margins(
                lambda some: features(places[some]), targets, labels.units, labels.independence
            )
            self.scaled[places] = margins / root_mean_square(margins)
        self.load_state_dict({"scaled": self.scaled, "is_formed": True})

    @cached_property
    def findings(self) -> Findings:
        return Findings.of(self.labels, self.scaled, self.names)

    def margins(self, indices: Indices, features: Features | None) -> Floats:
        return self.scaled[indices]

    def learn(self, labels: Labels, targets: Floats, features: Features | None) -> None:
        """It has seen every label already."""

    def refit(self) -> None:
        """Likewise."""

    def state_dict(self) -> dict[str, Any]:
        return {"scaled": self.scaled, "is_formed": self.is_formed}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        vars(self).pop("findings", None)


class OnlineOpinion:
    """Of each new pair, from the pairs so far."""

    names: Sequence[str] = ()

    def __init__(self) -> None:
        self.probe, self.evidence = OnlineProbe(), Evidence(ONLINE_WINDOW)
        self.findings = Findings(self.evidence.in_use, ())

    def margins(self, indices: Indices, features: Features | None) -> Floats:
        if features is None:
            return np.zeros(len(indices))
        return self.probe.margins(features) / self.evidence.scale

    def learn(self, labels: Labels, targets: Floats, features: Features | None) -> None:
        """From pairs that have not come before."""
        if features is not None:
            usable = labels.single & ((margins := self.probe.margins(features)) != 0)
            self.evidence.add(labels[usable], margins[usable])
            self.probe.add(features, targets)

    def refit(self) -> None:
        self.probe.refit()
        self.evidence.settle()
        self.findings = Findings(self.evidence.in_use, ())

    def state_dict(self) -> dict[str, Any]:
        return {"probe": self.probe.state_dict(), "evidence": self.evidence.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.probe.load_state_dict(state["probe"])
        self.evidence.load_state_dict(state["evidence"])
        self.findings = Findings(self.evidence.in_use, ())
