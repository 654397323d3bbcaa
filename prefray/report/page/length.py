"""What can be said of length bias, in a few words and in a sentence."""

import math
from typing import NamedTuple

from prefray.report.page.read import Run
from prefray.report.page.words import percent

LEAST_LEANING = 0.03


class LengthBias(NamedTuple):
    """Whether the labels favour a length, in a few words and in a sentence."""

    brief: str
    sentence: str


def length_verdict(run: Run) -> LengthBias:
    if not (length := run.noise.get("length")):
        return LengthBias(
            "Not known yet", "Length bias, which hides from this, is not measured yet."
        )
    if length["favours"]:
        return LengthBias(f"To {length['favours']}", "")  # It has a finding of its own.
    # A taste that the model has learned leaves no trace in the two rates, only in who wins.
    share, pairs = run.summary["data"]["chosen_longer"], run.summary["data"]["pairs"]
    if share is not None and abs(share - 0.5) > max(LEAST_LEANING, 1.5 / math.sqrt(pairs)):
        side = "longer" if share > 0.5 else "shorter"
        return LengthBias(
            f"{side.title()} wins",
            f"The {side} reply wins {percent(max(share, 1 - share))} of the pairs, and the data"
            " cannot tell whether that is merit or bias.",
        )
    if not length["determined"]:
        return LengthBias("Not determined", "Length bias is not determined.")
    return LengthBias("None found", "No length bias was found.")
