"""Renders the HTML page of `compare`, with a chart of the runs' curves and a chart of their differences."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from shardsmith.report.charts import Axis, horizontal_axis, vertical_axis
from shardsmith.report.curves import Curve
from shardsmith.report.page import load_template

_BUCKETS = 700  # two per pixel of the chart's width


class _LineChart(NamedTuple):
    """A chart with a line for each run, ready to be drawn."""

    x: Axis
    y: Axis
    lines: dict[str, list[tuple[float, float]]]  # in pixels, by the run's name
    level: float | None  # the pixel of a dashed horizontal line, which marks the tolerance; None for no line


def comparison_page(
    metric: str,
    verdict: list[str],
    curves: Mapping[str, Curve],
    differences: Mapping[str, Curve],
    tolerance: float,
    parts_at: int | None,
    axis: str,
) -> str:
    """Render the page. `differences` are relative to the first run, and first pass the `tolerance` at `parts_at`."""
    percentages = {name: Curve(steps=curve.steps, values=100 * curve.values) for name, curve in differences.items()}
    charts = [
        _line_chart(axis, metric, curves),
        _line_chart(axis, "difference from the first run, %", percentages, level=100 * tolerance),
    ]
    return load_template("comparison.html.j2").render(
        metric=metric,
        verdict=verdict,
        names=list(curves),
        charts=[chart for chart in charts if chart],
        parts_at=parts_at,
    )


def _line_chart(
    x_title: str, y_title: str, curves: Mapping[str, Curve], level: float | None = None
) -> _LineChart | None:
    """Lay out curves, with a `level` to mark if one is given. Return None if no curve has a finite value."""
    lines = {name: _thinned(curve) for name, curve in curves.items()}
    points = [point for line in lines.values() for point in line]
    if not points:
        return None
    steps = [step for step, _ in points]
    values = [value for _, value in points]
    if level is not None:
        values += [0, level]
    x = horizontal_axis(x_title, steps)
    y = vertical_axis(y_title, values)
    placed = {}
    for name, line in lines.items():
        placed[name] = [(x.place(step), y.place(value)) for step, value in line]
    return _LineChart(x=x, y=y, lines=placed, level=None if level is None else y.place(level))


def _thinned(curve: Curve) -> list[tuple[int, float]]:
    """Keep the lowest and the highest finite point of each bucket, so that a spike in a long run still shows."""
    is_finite = np.isfinite(curve.values)
    steps = curve.steps[is_finite]
    values = curve.values[is_finite]
    bucket_size = 1 + len(steps) // _BUCKETS
    extremes = set()
    for start in range(0, len(steps), bucket_size):
        bucket = values[start : start + bucket_size]
        extremes.add(start + bucket.argmin())
        extremes.add(start + bucket.argmax())
    return [(int(steps[index]), float(values[index])) for index in sorted(extremes)]
