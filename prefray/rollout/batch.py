"""A step's prompts and replies, once they are judged and scored: their pairs and their measures."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prefray.config.online import OnlineConfig
from prefray.data.groups import Group, Indices, Scores
from prefray.data.pairs import Pair
from prefray.data.prompts import Prompt
from prefray.rollout.engines.base import Sample
from prefray.rollout.pairing import Choice, choose
from prefray.rollout.records import pair_record
from prefray.rollout.verdict import Case, Verdict
from prefray.rollout.winrate import mean

COUNTS = ("prompts", "ties", "identical", "empty", "failed")


@dataclass(frozen=True)
class JudgedGroup:
    """One prompt's replies."""

    case: Case
    samples: list[Sample]
    verdict: Verdict
    reference: Scores | None
    """The reference's score of each reply, if the loss has one."""


def as_group(prompt: Prompt, samples: Sequence[Sample]) -> Group:
    return Group(prompt.row, prompt.ids, [sample.reply for sample in samples])


class Rollout:
    """One step's judged groups, the pairs that they give, and what was lost on the way."""

    def __init__(self, groups: list[JudgedGroup], config: OnlineConfig) -> None:
        self.groups, self.counts = groups, Counter[str]()
        self.choices: list[tuple[JudgedGroup, Choice]] = []
        for group in groups:
            replies, ended = group.case.replies, [sample.ended for sample in group.samples]
            choices, lost = choose(group.verdict, replies, ended, config)
            self.choices += [(group, choice) for choice in choices]
            empty = sum(not reply.strip() for reply in replies)
            self.counts.update(lost, empty=empty, failed=group.verdict.failed)
        gaps = [pair.lengths[0] - pair.lengths[1] for pair in self.pairs if pair.label > 0.5]
        self.counts.update(
            prompts=len(groups),
            longer=sum(gap > 0 for gap in gaps),
            shorter=sum(gap < 0 for gap in gaps),
        )

    @property
    def pairs(self) -> list[Pair]:
        return [
            Pair(g.case.prompt.row, g.case.prompt.ids, g.samples[a].reply, g.samples[b].reply, q)
            for g, (a, b, q) in self.choices
        ]

    @property
    def reply_numbers(self) -> Indices:
        """Of each pair's replies, numbered through all groups."""
        starts = np.cumsum([0, *(len(group.samples) for group in self.groups)])
        first = {id(group): start for group, start in zip(self.groups, starts, strict=False)}
        rows = [(first[id(g)] + a, first[id(g)] + b) for g, (a, b, _) in self.choices]
        return np.array(rows, np.int64).reshape(-1, 2)

    @property
    def error(self) -> str | None:
        return next((group.verdict.error for group in self.groups if group.verdict.error), None)

    @property
    def lost_to_failures(self) -> bool:
        return self.counts["failed"] > 0 and not self.choices

    def records(self) -> list[dict[str, Any]]:
        return [pair_record(group.case, choice) for group, choice in self.choices]

    def metrics(self, trained: Scores | None) -> dict[str, float | None]:
        """`trained` starts with the trainer's scores of the pairs, from before its update."""
        samples = [sample for group in self.groups for sample in group.samples]
        # Over every reply: the best and the worst alone are no sample of the policy.
        ratios = [
            sample.logps.sum() - score
            for group in self.groups
            if group.reference is not None
            for sample, score in zip(group.samples, group.reference, strict=True)
        ]
        scores = [x for g in self.groups if not g.verdict.pairwise for x in g.verdict.answers]
        paired = [group.samples[index] for group, (a, b, _) in self.choices for index in (a, b)]
        gap = None
        if paired and trained is not None:
            errors = trained.ravel()[: len(paired)] - [sample.logps.sum() for sample in paired]
            gap = float(np.abs(errors).sum() / sum(len(sample.ids) for sample in paired))
        return {
            "score": mean(scores),
            "kl": mean(ratios),
            "length": mean([len(sample.ids) for sample in samples]),
            "ended": mean([sample.ended for sample in samples]),
            "logprob_gap": gap,
            **{name: self.counts[name] for name in COUNTS},
        }
