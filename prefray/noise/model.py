"""What the driver knows of the labels' noise, and how it guides each update.

There are two kinds of held-out margin: the second opinion's, and the policy's own on pairs that it
has yet to train on. The second opinion's count, unless the policy's clearly predict labels better.
"""

import itertools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefray.config.loss import LossConfig, NoiseConfig
from prefray.data.groups import Batch, Floats, Indices
from prefray.data.pairset import PairSet
from prefray.losses import LOSSES
from prefray.model.objective import Doubt, Guidance
from prefray.noise.estimate import binned, fit
from prefray.noise.evidence import Evidence
from prefray.noise.findings import Findings
from prefray.noise.labels import Labels
from prefray.noise.length import offset_gradient
from prefray.noise.opinion import ONLINE_WINDOW, OnlineOpinion, Opinion
from prefray.noise.probe import Features

REFIT_PAIRS, REFIT_SHARE = 256, 0.01
CLEARLY = 20
"""The Bayes factor at which the policy's margins count as the better evidence."""
LEAK = 0.015
"""Nats a pair by which it must also lead. A label sways the second opinion of other labels, so a
policy that is taught by those opinions knows a little of labels that it has not seen."""
PLAIN = ("trained", "offset", "ignored", "aside", "own", "rival")


class NoiseModel:
    """Judges each label by the best held-out margins that there are, and guides the updates."""

    def __init__(
        self, loss: LossConfig, config: NoiseConfig, batch_pairs: int, pairs: PairSet | None = None
    ) -> None:
        """`pairs` is None for online training, which never leaves its first epoch."""
        self.loss, self.config, self.batch_pairs = loss, config, batch_pairs
        self.size = len(pairs) if pairs else 0
        self.opinion = Opinion(pairs) if pairs else OnlineOpinion()
        self.evidence = Evidence(None if pairs else ONLINE_WINDOW)
        """The policy's."""
        self.rival = np.zeros(0, np.uint8)
        """The second opinion's bins for the latest pairs of `evidence`."""
        self.own = np.zeros(self.size)
        """Each pair's scaled margin from before the policy trained on its unit, or else 0."""
        self.seen: dict[int, None] = {}
        """The units that it has trained on."""
        self.trained = 0
        self.offset = 0.0
        """What being the longer reply adds to a margin, by the labels' taste."""
        self.ignored = 0
        """How often a label was reversed or set aside."""
        self.aside = np.zeros(self.size, bool)
        """Whether each label was reversed or set aside when it last came up."""
        self.compare()

    def compare(self) -> None:
        """Find out whose margins are the better, on the same pairs."""
        sample = self.evidence.in_use
        self.own_findings = Findings(sample, self.opinion.names)
        rival = self.rival[self.evidence.settled - len(sample.bins) : self.evidence.settled]
        estimate = self.own_findings.estimate
        self.lead = estimate.log_likelihood - fit(rival).log_likelihood

    @property
    def uses_policy(self) -> bool:
        probe, pairs = self.opinion.findings, self.own_findings.estimate.pairs
        has_taught = LOSSES[self.loss.type].adaptive and probe.rates.any()
        needed = math.log(CLEARLY) + (LEAK * pairs if has_taught else 0)
        return self.lead > needed or not probe.estimate.pairs

    @property
    def findings(self) -> Findings:
        return self.own_findings if self.uses_policy else self.opinion.findings

    @property
    def first_epoch(self) -> bool:
        return not self.size or self.trained < self.size

    def log_odds(self, indices: Indices, features: Features | None = None) -> Floats:
        """That the chosen reply is the better, going by the held-out margins that are known."""
        found = self.opinion.findings.estimate.slope * self.opinion.margins(indices, features)
        if self.uses_policy and self.size:
            own = self.own_findings.estimate.slope * self.own[indices]
            return np.where(own == 0, found, own)
        return found

    def for_evaluation(self) -> Guidance:
        return Guidance(self.loss.flip_rate(self.findings.estimate.brief()))

    def labels_of(self, indices: Indices, batch: Batch) -> Labels:
        if isinstance(self.opinion, Opinion):
            return self.opinion.labels[indices]
        return Labels.of_generated(batch)

    def guide(self, indices: Indices, batch: Batch, features: Features | None = None) -> Guidance:
        """This may be asked again for the same batch, so it changes nothing.

        Only an online batch comes with its `features`.
        """
        labels, guidance = self.labels_of(indices, batch), self.for_evaluation()
        if self.config.correct_length_bias:
            guidance = replace(guidance, offsets=self.offset * labels.sides)
        if LOSSES[self.loss.type].adaptive and self.findings.rates.any():
            guidance = replace(guidance, doubt=self.doubt(labels, indices, features))
        return guidance

    def doubt(self, labels: Labels, indices: Indices, features: Features | None) -> Doubt:
        findings, (mean_chance, mean_worth) = self.findings, self.findings.mean_weights
        # Votes that disagree already add up to a soft label.
        doubted = labels.single & ~labels.disputed
        log_odds = np.where(doubted, findings.priors[labels.annotators], np.inf)
        if self.uses_policy and self.first_epoch:  # Only the trainer will have these margins.
            return Doubt(log_odds, findings.estimate.slope / self.evidence.scale, mean_chance)
        return Doubt(log_odds + self.log_odds(indices, features), 0.0, mean_worth)

    def observe(
        self,
        indices: Indices,
        batch: Batch,
        margins: NDArray[np.float32],
        features: Features | None = None,
    ) -> dict[str, Any]:
        """Take in the policy's margins from before an update, and return values for its line."""
        labels, used = self.labels_of(indices, batch), self.guide(indices, batch, features)
        line: dict[str, Any] = {} if self.loss.epsilon is None else {"epsilon": used.epsilon}
        aside = used.doubt.sets_aside(margins) if used.doubt else np.zeros(len(margins), bool)
        self.ignored += int(aside.sum())
        if self.size:
            self.aside[indices] = aside
        if LOSSES[self.loss.type].adaptive:
            line["noise/set_aside"] = float(aside.mean())
        if used.offsets is not None:
            line["noise/length_offset"] = self.offset
            if self.first_epoch:  # Later, the policy has memorised what the offset would explain.
                scale = LOSSES[self.loss.type].log_odds
                log_odds = scale * (margins + used.offsets)
                gradient = offset_gradient(log_odds, batch.labels, labels.sides)
                # A short last batch must not move it as far as a whole one.
                self.offset += gradient / max(len(batch), self.batch_pairs, 32) / scale
        self.collect(indices, labels, 2 * batch.labels - 1, margins, features)
        return line | {f"noise/{k}": value for k, value in self.findings.estimate.brief().items()}

    def collect(
        self,
        indices: Indices,
        labels: Labels,
        targets: Floats,
        margins: NDArray[np.float32],
        features: Features | None,
    ) -> None:
        fresh = np.zeros(len(margins), bool)
        for index, unit in enumerate(labels.units.tolist()):
            fresh[index] = unit not in self.seen
            self.seen[unit] = None
        if (voted := fresh & labels.single & (margins != 0)).any():
            scaled = self.evidence.add(labels[voted], margins[voted])
            rival = binned(self.opinion.margins(indices, features)[voted])
            self.rival = np.append(self.rival, rival)
            if self.trained >= self.size // 3 > 0:
                self.own[indices[voted]] = scaled
        self.opinion.learn(
            labels[fresh], targets[fresh], None if features is None else features[fresh]
        )
        first_epoch, self.trained = self.first_epoch, self.trained + len(margins)
        due = self.evidence.waiting >= max(REFIT_PAIRS, REFIT_SHARE * self.evidence.settled)
        if due or first_epoch != self.first_epoch:
            self.settle()

    def settle(self) -> None:
        """Fit again, with the evidence that has come since the last time."""
        self.evidence.settle()
        self.rival = self.rival[len(self.rival) - self.evidence.settled :]
        if not self.size:
            excess = max(0, len(self.seen) - 16 * ONLINE_WINDOW)
            self.seen = dict.fromkeys(itertools.islice(self.seen, excess, None))
        self.opinion.refit()
        self.compare()

    def summary(self) -> dict[str, Any]:
        summary = self.findings.summary()
        summary["length"]["offset"] = self.offset if self.config.correct_length_bias else None
        return summary | {
            "evidence": "policy" if self.uses_policy else "probe",
            "set_aside": int(self.aside.sum()) if self.size else self.ignored,
        }

    def state_dict(self) -> dict[str, Any]:
        evidence = self.evidence.state_dict() | {"seen": np.fromiter(self.seen, np.uint64)}
        parts = {"evidence": evidence, "opinion": self.opinion.state_dict()}
        return parts | {name: getattr(self, name) for name in PLAIN}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.evidence.load_state_dict(state["evidence"])
        self.seen = dict.fromkeys(state["evidence"]["seen"].tolist())
        self.rival = binned(np.zeros(len(self.evidence.sample.bins)))
        vars(self).update({name: state[name] for name in PLAIN if name in state})
        if "opinion" in state:  # A run of format 1 has none, and goes by the policy's margins.
            self.opinion.load_state_dict(state["opinion"])
        self.compare()
