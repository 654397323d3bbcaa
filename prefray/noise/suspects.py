"""Each label's chance of being wrong, given a model's margins and any other votes on its pair."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefray.data.groups import Floats
from prefray.data.pairset import PairSet
from prefray.data.table import SIDES
from prefray.data.text import readable, row_of
from prefray.data.votes import votes
from prefray.noise.estimate import logit, root_mean_square, sigmoid, threshold
from prefray.noise.findings import Findings
from prefray.noise.labels import Labels


@dataclass(frozen=True, slots=True)
class Suspect:
    """A pair, with how likely its label is to be wrong."""

    pairs: PairSet
    index: int
    score: float
    """The chance that the label names the worse reply."""
    margin: float
    """Scaled, and NaN if the model has not seen the pair."""

    def cell(self, name: str) -> Any:
        return self.pairs.cell(name, self.index)

    def line(self) -> dict[str, Any]:
        row = row_of(self.pairs, self.index)
        facts = {name: self.cell(name) for name in ("label", "annotator")}
        texts = {part: readable(row[part]) for part in SIDES}
        margin = None if math.isnan(self.margin) else round(self.margin, 4)
        return {"row": self.cell("row"), "score": self.score, "margin": margin, **facts, **texts}

    def softened(self, informed: bool) -> dict[str, Any]:
        """A row to train on. Its label follows the score, if that is `informed`."""
        label = self.cell("label")
        soft = 1 - self.score if informed and label != 0.5 else label
        facts = {"soft_label": round(soft, 4), "weight": self.cell("weight")}
        return {"row": self.cell("row"), **row_of(self.pairs, self.index), **facts}


def suspects(pairs: PairSet, margins: Floats, findings: Findings, held_out: bool) -> list[Suspect]:
    """Most suspect first. A margin is NaN where the model has not seen the pair."""
    found, label, known = votes(pairs), pairs.column("label"), np.isfinite(margins)
    rates = findings.rates(Labels.of(pairs).annotators)
    # The log-odds that a label is right. A soft one says less than a hard one.
    strengths = logit(label * (1 - rates) + (1 - label) * rates) * found.leanings
    support = np.bincount(found.groups, strengths).astype(float)[found.groups] * found.leanings
    scaled = margins / root_mean_square(margins[known])
    support[known] += findings.estimate.slope * scaled[known]
    judged = known & (found.leanings != 0)
    if not held_out and judged.any():  # Training has pulled each margin toward its label.
        support[judged] -= threshold(support[judged], rates[judged].mean())
    support[found.leanings == 0] = np.inf  # A tie names no reply, so it names no worse one.
    scores, order = sigmoid(-support).tolist(), np.argsort(support, kind="stable")
    return [Suspect(pairs, i, scores[i], scaled[i].item()) for i in order.tolist()]
