"""95% intervals for results on held-out examples, of which those of one prompt go together."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

Z = 1.96


class Interval(NamedTuple):
    """An estimate with its ends."""

    value: float
    low: float
    high: float


def wilson(share: float, count: float) -> Interval:
    middle = (share + Z**2 / 2 / count) / (1 + Z**2 / count)
    reach = Z * math.sqrt(share * (1 - share) / count + Z**2 / 4 / count**2) / (1 + Z**2 / count)
    return Interval(share, max(0.0, middle - reach), min(1.0, middle + reach))


def mean_of(
    held_out: dict[str, Any], values: Sequence[float | None], is_share: bool = False
) -> Interval | None:
    """Of a value for each example of a held_out.json, or None for one that is left out."""
    sums, weights = defaultdict[int, float](float), defaultdict[int, float](float)
    for unit, weight, value in zip(held_out["units"], held_out["weights"], values, strict=True):
        if weight and value is not None and math.isfinite(value):
            sums[unit] += weight * value
            weights[unit] += weight
    if (count := len(weights)) < 2:
        return None
    total = sum(weights.values())
    mean = sum(sums.values()) / total
    squares = sum((sums[unit] - mean * weight) ** 2 for unit, weight in weights.items())
    # Each comparison of two thumbs is in the results of both, which would halve the error.
    error = (
        math.sqrt(squares * count / (count - 1))
        / total
        * (2 if held_out["unit"] == "thumbs" else 1)
    )
    if is_share:
        mean = min(1.0, max(0.0, mean))
        return wilson(mean, mean * (1 - mean) / error**2 if error > 1e-9 else count - 1)
    reach = (Z + 2.4 / (count - 1) + 8.4 / (count - 1) ** 2) * error  # Near to Student's t.
    return Interval(mean, mean - reach, mean + reach)


def difference(held_out: dict[str, Any], others: Sequence[float | None]) -> Interval | None:
    """Its results less the others, example by example."""
    pairs = zip(held_out["results"], others, strict=True)
    gaps = [None if a is None or b is None else a - b for a, b in pairs]
    if not (found := mean_of(held_out, gaps)) or held_out["measure"] != "accuracy":
        return found
    # What has not happened once in n tries may still have a chance of 3 / n.
    reach = max(found.high - found.value, 3 / (len(gaps) - gaps.count(None)))
    return Interval(found.value, found.value - reach, found.value + reach)
