"""Put the findings on a set's labels into words."""

from collections.abc import Iterator
from typing import Any

LISTED_ANNOTATORS = 5


def rate_words(rate: dict[str, Any]) -> str:
    return f"{rate['epsilon']:.2f} (95%: {rate['low']:.2f} to {rate['high']:.2f})"


def noise_lines(noise: dict[str, Any], length_line: str) -> Iterator[str]:
    """A taste for length hides from the flip rate, so the two are always shown together."""
    finding = rate_words(noise) if noise["determined"] else "not determined"
    yield f"Unexplained label noise: {finding}. {length_line}"
    length = noise["length"]
    if side := length["favours"]:
        remedy = "noise.correct_length_bias keeps the model from learning that"
        yield (
            f"The labels favour {side} replies: {rate_words(length['toward_longer'])} are flipped"
            f" toward the longer, and {rate_words(length['toward_shorter'])} toward the shorter"
            + (f"; {remedy}" if length.get("offset") is None else "")
        )
    if annotators := noise["annotators"]:
        rates = annotators["rates"]
        if annotators["differ"]:
            yield f"The {len(rates):,} annotators differ. The highest flip rates:"
            yield from (f"  {r['name']:.60}: {rate_words(r)}" for r in rates[:LISTED_ANNOTATORS])
        elif len(rates) > 1:
            yield f"The {len(rates):,} annotators do not clearly differ, so they are pooled"
    if aside := noise.get("set_aside"):
        yield f"Labels set aside or reversed in training: {aside:,}. The data itself is unchanged"


def opinion_line(estimate: dict[str, Any]) -> str:
    if estimate["determined"]:
        return f"The second opinion puts the share of flipped labels at {rate_words(estimate)}"
    return "The second opinion does not determine the share of flipped labels"


def audit_lines(audit: dict[str, Any]) -> Iterator[str]:
    if audit["agreement"] is not None:
        yield f"The second opinion agrees with {audit['agreement']:.1%} of the labels"
    if audit["informative"]:
        yield f"{audit['suspects']:,} labels are more likely wrong than right"
    else:
        yield (
            "It is too weak to judge the labels, so the order of the suspects is only a hint, and"
            " the copy keeps the labels as they are. More pairs or a stronger model would help"
        )
