"""Numbers and users' text, as the page shows them."""

import re
from typing import Any

MISSING = "n/a"
# Control characters, the marks that reorder text, and halves of characters, which UTF-8 refuses.
UNSEEN = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def number(value: float | None) -> str:
    if value is None:
        return MISSING
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def percent(share: float | None, decimals: int = 0) -> str:
    return MISSING if share is None else f"{share:.{decimals}%}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def interval(rate: dict[str, Any]) -> str:
    return f"{percent(rate['low'])} to {percent(rate['high'])}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def cut(text: str, most: int = 1200) -> str:
    """Both ends are kept, since it is the last turn of a prompt that the replies answer."""
    text = text.strip()
    if len(text) <= most + 40:
        return text
    return f"{text[: most // 2]} [… {len(text) - most:,} characters cut …] {text[-most // 2 :]}"


def visible(text: str) -> str:
    return UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)
