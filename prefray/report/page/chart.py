"""The geometry of a chart. Places are percentages, so it fits any width and its text stays put.

A plotting library would take longer to import than the whole page takes to write.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from prefray.report.page.words import number, percent

Points = Sequence[tuple[float, float]]
type Colour = Literal["blue", "orange", "green", "purple", "pink", "gold", "cyan", "grey"]
SPILL = 0.05
"""Of the distance between ticks."""


class Mark(NamedTuple):
    """One series of a chart."""

    kind: Literal["line", "dots", "band", "bars"]
    """Dots are joined by a line. A band's points are its outline."""
    colour: Colour
    points: Points
    label: str = ""
    width: float = 0
    """Of each bar."""


@dataclass(frozen=True)
class Axis:
    """The range and the ticks of one axis."""

    low: float
    high: float
    step: float
    share: bool

    @classmethod
    def over(cls, values: Sequence[float], share: bool = False, whole: bool = False) -> "Axis":
        """`whole` keeps the ticks on whole numbers."""
        low, high = min(values), max(values)
        if high - low <= max(abs(high) * 1e-4, 1e-30):  # A flat line needs room around it.
            room = 1 if whole or abs(high) < 1e-20 else abs(high) / 10
            low, high = (0, 1) if share else (low - room, high + room)
        least = max((high - low) / 5, whole)
        power = 10.0 ** math.floor(math.log10(least))
        step = next(size * power for size in (1, 2, 5, 10, 20) if size * power >= least)
        return cls(low, high, step, share)

    def rounded(self) -> "Axis":
        """Widened to the next tick at each end. A value just past a tick spills over instead."""
        low = math.floor(self.low / self.step + SPILL)
        high = math.ceil(self.high / self.step - SPILL)
        return Axis(low * self.step, high * self.step, self.step, self.share)

    def at(self, value: float) -> float:
        return round(100 * (value - self.low) / (self.high - self.low), 2)

    def ticks(self) -> list[tuple[float, str]]:
        first = math.ceil(self.low / self.step - 1e-9)
        last = math.floor(self.high / self.step + 1e-9)
        values = (count * self.step for count in range(first, last + 1))
        return [(self.at(value), self.label(value)) for value in values]

    def label(self, value: float) -> str:
        if self.share:
            return f"{100 * value:g}%"
        if value and 1000 <= self.step < 1e6:
            return f"{value / 1000:g}k"
        return f"{value:g}".replace("e-0", "e-")

    def words(self, value: float) -> str:
        return percent(value, 1) if self.share else number(value)


class Chart:
    """Lays out marks and axes for the SVG template."""

    def __init__(
        self,
        title: str,
        caption: str,
        *marks: Mark,
        across: str = "update",
        shares: Literal["", "y", "xy"] = "",
        rule: float | None = None,
    ) -> None:
        """`shares` names the axes in percent, and `rule` is a level to compare the marks with."""
        self.title, self.caption, self.across, self.rule = title, caption, across, rule
        self.marks = [mark for mark in marks if mark.points]
        if self.marks:
            xs = [x + side * m.width / 2 for m in marks for x, _ in m.points for side in (-1, 1)]
            ys = [y for mark in marks for _, y in mark.points] + ([] if rule is None else [rule])
            self.x = Axis.over(xs, "x" in shares, whole=across == "update")
            self.y = Axis.over(ys, "y" in shares).rounded()

    def __bool__(self) -> bool:
        return bool(self.marks)

    def down(self, value: float) -> float:
        return round(100 - self.y.at(value), 2)

    def path(self, mark: Mark) -> str:
        if mark.kind != "bars":
            return "M" + " ".join(f"{self.x.at(x):g},{self.down(y):g}" for x, y in mark.points)
        half, floor = 0.42 * mark.width, self.down(0)
        return "".join(
            f"M{self.x.at(x - half):g},{floor:g}V{self.down(y):g}H{self.x.at(x + half):g}V{floor:g}"
            for x, y in mark.points
        )
