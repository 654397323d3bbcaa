"""What the driver knows of the labels' noise, and how it guides each update."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.config.loss import LossConfig, NoiseConfig
from prefray.data.groups import Batch, Indices
from prefray.data.pairset import PairSet
from prefray.losses import LOSSES
from prefray.model.objective import Guidance
from prefray.noise.estimate import root_mean_square
from prefray.noise.evidence import Evidence, later_part
from prefray.noise.findings import Findings
from prefray.noise.labels import Labels, annotator_names
from prefray.noise.length import offset_gradient
from prefray.noise.recipe import Recipe, trust

REFIT_PAIRS, REFIT_SHARE = 256, 0.01
SCALE_PAIRS = 32
ONLINE_WINDOW = 6144
PLAIN = ("trained", "offset", "ignored", "totals", "visits", "met", "aside")


class NoiseModel:
    """Learns from each update's margins how noisy the labels are, and guides the next update."""

    def __init__(
        self,
        loss: LossConfig,
        config: NoiseConfig,
        batch_pairs: int,
        pairs: PairSet | None = None,
        max_steps: int | None = None,
    ) -> None:
        """`pairs` is None for online training, which never leaves its first epoch."""
        self.loss, self.config, self.batch_pairs = loss, config, batch_pairs
        self.size = len(pairs) if pairs else 0
        self.early = min(self.size, (max_steps or self.size) * batch_pairs) // 3
        """How many pairs come before the margins say much."""
        self.labels = Labels.of(pairs) if pairs else None
        self.names = annotator_names(pairs) if pairs else []
        self.evidence, self.recipe = Evidence(None if pairs else ONLINE_WINDOW), Recipe()
        self.findings = Findings(self.evidence.in_use, self.names)
        self.trained = 0
        self.offset = 0.0
        """What being the longer reply adds to a margin, by the labels' taste."""
        self.ignored = 0
        """How often a label was set aside."""
        self.aside = np.zeros(self.size, bool)
        """Whether each label was set aside when it last came up."""
        self.met = np.zeros(self.size, bool)
        self.totals, self.visits = np.zeros(self.size), np.zeros(self.size, np.int32)
        """Of each pair's scaled margins, after the first third of the first epoch."""

    @property
    def first_epoch(self) -> bool:
        return not self.size or self.trained < self.size

    def for_evaluation(self) -> Guidance:
        return Guidance(self.loss.flip_rate(self.findings.estimate.brief()))

    def guide(self, indices: Indices, batch: Batch) -> Guidance:
        """This may be asked again for the same batch, so it changes nothing."""
        return self.guidance(self.labels_of(indices, batch))

    def labels_of(self, indices: Indices, batch: Batch) -> Labels:
        return self.labels[indices] if self.labels else Labels.of_generated(batch)

    def guidance(self, labels: Labels) -> Guidance:
        guidance = self.for_evaluation()
        if self.config.correct_length_bias:
            guidance = replace(guidance, offsets=self.offset * labels.sides)
        if LOSSES[self.loss.type].adaptive:
            doubt = self.recipe.doubt(self.findings, labels, self.first_epoch)
            guidance = replace(guidance, trust=trust(self.findings, labels), doubt=doubt)
        return guidance

    def observe(
        self, indices: Indices, batch: Batch, margins: NDArray[np.float32]
    ) -> dict[str, Any]:
        """Take in the margins from before an update, and return values for its line."""
        labels = self.labels_of(indices, batch)
        loss, first_epoch = self.loss, self.first_epoch
        used = self.guidance(labels)
        line: dict[str, Any] = {} if loss.epsilon is None else {"epsilon": used.epsilon}
        aside = used.sets_aside(margins)
        self.ignored += int(aside.sum())
        if LOSSES[loss.type].adaptive:
            line["noise/set_aside"] = float(aside.mean())
        if used.offsets is not None:
            line["noise/length_offset"] = self.offset
            if first_epoch:  # Later, the policy has memorised what the offset would explain.
                shares = batch.labels
                scale = LOSSES[loss.type].log_odds
                gradient = offset_gradient(scale * (margins + used.offsets), shares, labels.sides)
                # A short last batch must not move it as far as a whole one.
                self.offset += gradient / max(len(batch), self.batch_pairs, 32) / scale

        self.evidence.add(labels, margins)
        if self.size:
            self.met[indices], self.aside[indices] = True, aside
            if self.trained >= self.early:
                latest = np.append(self.recipe.margins, margins)[-max(SCALE_PAIRS, len(margins)) :]
                np.add.at(self.totals, indices, margins / root_mean_square(latest))
                np.add.at(self.visits, indices, 1)
        self.recipe.add(labels, margins)
        self.trained += len(margins)
        due = self.evidence.waiting >= max(REFIT_PAIRS, REFIT_SHARE * self.evidence.settled)
        if due or first_epoch != self.first_epoch:
            self.evidence.settle()
            self.findings = Findings(self.evidence.in_use, self.names)
        return line | {f"noise/{k}": value for k, value in self.findings.estimate.brief().items()}

    def final_findings(self) -> Findings:
        """With the evidence that has come since the last fit."""
        return Findings(later_part(self.evidence.sample), self.names)

    def summary(self) -> dict[str, Any]:
        summary = self.final_findings().summary()
        summary["length"]["offset"] = self.offset if self.config.correct_length_bias else None
        aside = int(self.aside.sum()) if self.size else self.ignored
        return summary | {"set_aside": aside}

    def state_dict(self) -> dict[str, Any]:
        parts = {"evidence": self.evidence.state_dict(), "recipe": self.recipe.state_dict()}
        return parts | {name: getattr(self, name) for name in PLAIN}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in PLAIN:
            setattr(self, name, state[name])
        self.evidence.load_state_dict(state["evidence"])
        self.recipe.load_state_dict(state["recipe"])
        self.findings = Findings(self.evidence.in_use, self.names)
