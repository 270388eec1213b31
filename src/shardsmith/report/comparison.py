"""The page of `compare`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from shardsmith.report.charts import axes_for
from shardsmith.report.curves import Curve
from shardsmith.report.page import template

_BUCKETS = 700  # two per pixel of the chart's width


def _thinned(curve: Curve) -> list[tuple[int, float]]:
    """The lowest and highest point of each stretch, so that a spike in a long run still shows."""
    steps, values = (column[np.isfinite(curve.values)] for column in curve)
    size = 1 + len(steps) // _BUCKETS
    ends = {at + end(values[at : at + size]) for at in range(0, len(steps), size) for end in (np.argmin, np.argmax)}
    return [(int(steps[at]), float(values[at])) for at in sorted(ends)]


def _chart(axis: str, title: str, curves: Mapping[str, Curve], level: float | None = None) -> dict[str, Any] | None:
    lines = {name: _thinned(curve) for name, curve in curves.items()}
    if not (points := [point for line in lines.values() for point in line]):
        return None
    steps, values = zip(*points, strict=True)
    x, y = axes_for((axis, title), steps, values if level is None else [*values, 0, level])
    placed = {name: [(x.place(step), y.place(value)) for step, value in line] for name, line in lines.items()}
    return {"x": x, "y": y, "lines": placed, "level": None if level is None else y.place(level)}


def comparison_page(
    metric: str,
    verdict: list[str],
    curves: Mapping[str, Curve],
    differences: Mapping[str, Curve],
    tolerance: float,
    parts_at: int | None,
    axis: str,
) -> str:
    percent = {name: Curve(curve.steps, 100 * curve.values) for name, curve in differences.items()}
    charts = [_chart(axis, metric, curves), _chart(axis, "difference from the first run, %", percent, 100 * tolerance)]
    return template("comparison.html.j2").render(
        metric=metric, verdict=verdict, names=list(curves), charts=list(filter(None, charts)), parts_at=parts_at
    )
