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
from prefray.noise.estimate import logit, sigmoid
from prefray.noise.findings import Findings
from prefray.noise.labels import Labels

LEAST_RATE = 0.005
"""No label is beyond doubt."""
LEAST_IF_DISPUTED = 0.2
"""Where people vote both ways on one pair, some of them do err on it."""


@dataclass(frozen=True, slots=True)
class Suspect:
    """A pair, with how likely its label is to be wrong."""

    pairs: PairSet
    index: int
    score: float
    """The chance that the label names the worse reply."""
    margin: float
    """Scaled and held out, or NaN if the pair has none."""
    is_doubted: bool
    """Whether the labels of its annotator show noise."""

    def cell(self, name: str) -> Any:
        return self.pairs.cell(name, self.index)

    def line(self) -> dict[str, Any]:
        row = row_of(self.pairs, self.index)
        facts = {name: self.cell(name) for name in ("id", "label", "annotator")}
        texts = {part: readable(row[part]) for part in SIDES}
        margin = None if math.isnan(self.margin) else round(self.margin, 4)
        return {"row": self.cell("row"), "score": self.score, "margin": margin, **facts, **texts}

    def blind(self, key: str, chosen_is_a: bool) -> dict[str, Any]:
        """For the sheet, which must not show the label."""
        line = self.line()
        a, b = (line[side] for side in SIDES[1:][:: 1 if chosen_is_a else -1])
        return line | {"a": a, "b": b, "pair": key}

    def softened(self) -> dict[str, Any]:
        """A row to train on. Its label follows the score, if there is evidence to doubt it."""
        label = self.cell("label")
        soft = 1 - self.score if self.is_doubted and label != 0.5 else label
        facts = {"soft_label": round(soft, 4), "weight": self.cell("weight")}
        return {"row": self.cell("row"), **row_of(self.pairs, self.index), **facts}


def suspects(pairs: PairSet, log_odds: Floats, findings: Findings) -> list[Suspect]:
    """Most suspect first. `log_odds` are a model's for the chosen reply, or 0 where it has none."""
    found, label, estimate = votes(pairs), pairs.column("label"), findings.estimate
    rates = findings.rates[Labels.of(pairs).annotators]
    is_doubted = rates > 0
    rates = np.maximum(rates, np.where(found.disputed, LEAST_IF_DISPUTED, LEAST_RATE))
    # The log-odds that a label is right. A soft one says less than a hard one.
    strengths = logit(label * (1 - rates) + (1 - label) * rates) * found.leanings
    support = np.bincount(found.groups, strengths)[found.groups] * found.leanings + log_odds
    support[found.leanings == 0] = np.inf  # A tie names no reply, so it names no worse one.
    scores = np.minimum(sigmoid(-support), np.where(is_doubted | found.disputed, 1, 0.5))
    margins = np.where(log_odds == 0, np.nan, log_odds / estimate.slope).tolist()
    order = np.lexsort([support, -scores]).tolist()
    return [Suspect(pairs, i, scores[i].item(), margins[i], bool(is_doubted[i])) for i in order]
