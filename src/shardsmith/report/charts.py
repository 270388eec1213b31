"""Places points on a small chart. The template draws it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

# The plotting area, inside the template's view box of 440 by 300.
_LEFT, _RIGHT, _TOP, _BOTTOM = 72, 424, 12, 252


def _short(number: float) -> str:
    return f"{number / 1e6:.4g}M" if number >= 1e6 else f"{number / 1e3:.4g}k" if number >= 1e4 else f"{number:.4g}"


class Point(NamedTuple):
    x: float
    y: float
    kind: str = ""  # its class in the page
    label: str = ""


class Axis:
    """Runs between round numbers."""

    def __init__(self, title: str, values: Sequence[float], start: float, end: float) -> None:
        low, high = min(values), max(values)
        margin = 0.04 * (high - low or abs(high) or 1)
        low, high = low - margin if low < 0 else max(0, low - margin), high + margin
        power = 10 ** math.floor(math.log10((high - low) / 5))
        step = next(size * power for size in (1, 2, 5, 10) if size * power >= (high - low) / 5)
        ticks = [count * step for count in range(math.floor(low / step), math.ceil(high / step) + 1)]
        self.title, self.start, self.end, self.low, self.high = title, start, end, ticks[0], ticks[-1]
        self.ticks = [(self.place(tick), _short(tick)) for tick in ticks]

    def place(self, value: float) -> float:
        return round(self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start), 1)


def axes_for(titles: tuple[str, str], xs: Sequence[float], ys: Sequence[float]) -> tuple[Axis, Axis]:
    return Axis(titles[0], xs, _LEFT, _RIGHT), Axis(titles[1], ys, _BOTTOM, _TOP)


class Chart(NamedTuple):
    title: str
    caption: str
    x: Axis
    y: Axis
    points: list[Point]  # in pixels
    line: list[Point]


def chart(
    title: str, caption: str, axes: tuple[str, str], points: Sequence[Point], line: Sequence[Point] = ()
) -> Chart | None:
    """None without points. Earlier points are drawn on top."""
    if not points:
        return None
    x, y = axes_for(axes, [point.x for point in (*points, *line)], [point.y for point in (*points, *line)])
    placed = ([one._replace(x=x.place(one.x), y=y.place(one.y)) for one in group] for group in (points[::-1], line))
    return Chart(title, caption, x, y, *placed)
