"""From a verdict on a prompt's replies to preferences."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prefray.config.online import OnlineConfig
from prefray.rollout.verdict import Verdict


class Choice(NamedTuple):
    """A preference between two replies, by their places among a prompt's replies."""

    chosen: int
    rejected: int
    label: float
    """The chance that the chosen reply is the better: 1 unless the judge is pairwise."""


def choose(
    verdict: Verdict, replies: Sequence[str], ended: Sequence[bool], config: OnlineConfig
) -> tuple[list[Choice], Counter[str]]:
    """The preferences, and how many were lost to `ties` and to `identical` replies.

    A reply that is empty, or whose judgement failed, is in no preference.
    """
    penalties = config.unfinished_penalty * ~np.array(ended, bool)
    chances, strengths = verdict.chances(penalties), verdict.strengths(penalties)
    usable = [index for index, reply in enumerate(replies) if reply.strip()]
    choices, lost = [], Counter[str]()
    for a, b in itertools.combinations(usable, 2):
        chance = float(chances[a, b])
        if (replies[a], ended[a]) == (replies[b], ended[b]):
            lost["identical"] += 1
        elif chance == 0.5 and not verdict.disputed(a, b):
            lost["ties"] += 1
        elif not np.isnan(chance):
            choices.append(Choice(a, b, chance) if chance >= 0.5 else Choice(b, a, 1 - chance))
    if config.pairs == "all":
        return choices, lost
    if not choices:
        return [], Counter(["ties"] if lost["ties"] else lost.keys())

    def contrast(choice: Choice) -> tuple[bool, float, float]:
        gap = strengths[choice.chosen] - strengths[choice.rejected]
        return choice.label > 0.5, gap, choice.label

    return [max(choices, key=contrast)], Counter()
