"""`loss.type: auto`: which labels to doubt, going by the margins of the latest batches.

Let e be the flip rate, and d the share of the latest labels that the model disagrees with. While d
is well above e, the model is still learning, and its lowest margins are hard pairs with right
labels. As d nears e, they are the flipped ones. Below e, it is memorising those.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.data.groups import Floats
from prefray.model.objective import Doubt
from prefray.noise.estimate import logit, root_mean_square, threshold
from prefray.noise.findings import Findings
from prefray.noise.labels import Labels

WINDOW = 512
DOUBT_FROM = 0.7
"""In the first epoch, labels are doubted once e / d is surely above this."""
REVERSE_FROM = 0.85
"""Later, doubted labels are reversed as e / d goes from this to 1."""
LEAST_TRUST = 0.2
"""Someone who seems to guess may be labelling pairs that the model has yet to learn."""


class Recipe:
    """Keeps the latest margins, and decides from them how much to doubt each label."""

    def __init__(self) -> None:
        self.margins = np.zeros(0, np.float32)
        self.annotators = np.zeros(0, np.int32)

    def add(self, labels: Labels, margins: NDArray[np.float32]) -> None:
        start = -max(WINDOW, len(margins))
        self.margins = np.append(self.margins, margins[labels.single])[start:]
        self.annotators = np.append(self.annotators, labels.annotators[labels.single])[start:]

    def doubt(self, findings: Findings, labels: Labels, first_epoch: bool) -> Doubt | None:
        estimate = findings.estimate
        if not estimate.shows_noise:
            return None
        given = findings.rates(self.annotators)
        rates, margins = folded(given), np.where(given > 0.5, -self.margins, self.margins)
        rate, disagreement = rates.mean(), max(1, int(np.sum(margins < 0))) / len(margins)
        surely = rate - (estimate.epsilon - estimate.low)
        if first_epoch and not (estimate.determined and surely >= DOUBT_FROM * disagreement):
            return None
        reverse = np.interp(rate / disagreement, [REVERSE_FROM, 1], [0, 1]) * (not first_epoch)
        # Memorising lifts every margin, so the threshold moves to keep the share e in doubt.
        slope = estimate.slope / root_mean_square(margins)
        shift = threshold(slope * margins - logit(rates), rate)
        thresholds = shift + logit(folded(findings.rates(labels.annotators)))
        # Votes that disagree already add up to a soft label.
        thresholds[labels.disputed | ~labels.single] = -np.inf
        return Doubt(slope, thresholds, float(reverse), float(1 - rate * (1 - reverse)))

    def state_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


def trust(findings: Findings, labels: Labels) -> Floats | None:
    """Where annotators differ, a weight for each label: negative if it is likelier wrong."""
    if not findings.annotators.differ:
        return None
    worth = 1 - 2 * findings.rates(labels.annotators)
    return np.copysign(np.maximum(np.abs(worth), LEAST_TRUST), worth)


def folded(rates: Floats) -> Floats:
    """The flip rates once those who are mostly wrong are read the other way round."""
    return np.minimum(rates, 1 - rates)
