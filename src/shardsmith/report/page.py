"""A search or a plan as one HTML file that works offline."""

import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from jinja2 import Environment, PackageLoader, StrictUndefined, Template

from shardsmith.report.charts import Chart, Point, chart
from shardsmith.report.plans import outlook, part_name, plan_figures, remarks, total_of
from shardsmith.report.tables import (
    figure,
    layout_cells,
    layout_columns,
    layout_of,
    shown,
    trial_figures,
    with_finals_apart,
)

Row = dict[str, Any]

_PREDICTED = {"predicted_step_seconds": ("pred. s", "#.3g"), "predicted_peak_gib": ("pred. GiB", "#.3g")}
_SKIPPED_SHOWN = 20  # for each reason


class Cell(NamedTuple):
    text: str
    order: Any = None  # what sorting goes by, where that is not the text
    link: str | None = None
    kind: str = ""


class Table(NamedTuple):
    headings: list[str]
    rows: list[tuple[str, list[Cell]]]  # each with its class


def _layout_cells(layout: Row, keys: dict[str, str]) -> list[Cell]:
    return [Cell(text) for text in layout_cells(layout, keys)]


def _figure_cells(row: Row, figures: dict[str, tuple[str, str]]) -> list[Cell]:
    kinds = {key: "predicted" if key.startswith("predicted") else "" for key in figures}
    return [Cell(figure(row[key], form), row[key], kind=kinds[key]) for key, (_, form) in figures.items()]


def _headings(figures: dict[str, tuple[str, str]]) -> list[str]:
    return [heading for heading, _ in figures.values()]


def _shares(parts: dict[str, float], unit: str) -> list[tuple[str, str, float]]:
    total, largest_first = sum(parts.values()), sorted(parts.items(), key=lambda item: -item[1])
    return [(part_name(key), f"{size:.3g} {unit}", size / total) for key, size in largest_first if size > total / 2000]


def _render(breakdown: Row | None, charts: Sequence[Chart | None], **parts: Any) -> str:
    shares = {}
    if breakdown:
        fullest = max(breakdown["predicted_gib_by_stage"], key=lambda stage: stage["peak"])
        tensors = {key: size for key, size in fullest.items() if key not in ("stage", "layers", "peak", "reserve")}
        shares["A step"] = _shares(breakdown["predicted_seconds_by_part"], "s")
        shares["The fullest rank's tensors"] = _shares(tensors, "GiB")
    return template("page.html.j2").render(charts=list(filter(None, charts)), shares=shares, **parts)


def template(name: str) -> Template:
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.trim_blocks = environment.lstrip_blocks = True
    return environment.get_template(name)


def tuning_page(
    subject: str,
    verdict: list[str],
    trials: list[Row],
    skipped: list[Row],
    progress: tuple[list[tuple[float, float]], float],
    has_winner: bool,
    winner: Row | None,
    provenance: str | None,
    folder: Path,
) -> str:
    """`progress` is the best rate at each time that it rose, and the time at the end. `winner` is the planner's row."""
    keys, figures = layout_columns(trials := with_finals_apart(trials)), trial_figures(trials) | _PREDICTED
    table, kinds = Table(["trial", "status", *keys.values(), *_headings(figures), "remark"], []), []
    for place, row in enumerate(trials):
        kinds.append("winner" if has_winner and not place else "own" if row["is_own"] else row["status"])
        link = row["log"] and quote(os.path.relpath(row["log"], folder))
        words = ["the winner"] * (kinds[-1] == "winner") + ["the one to beat"] * row["is_own"] + [row["reason"]]
        remark = "; ".join(filter(None, words))
        cells = [Cell(str(row["trial"]), link=link), Cell(row["status"], kind=row["status"]), *_layout_cells(row, keys)]
        table.rows.append((kinds[-1], [*cells, *_figure_cells(row, figures), Cell(remark, kind="words")]))
    charts = _trial_charts([pair for pair in zip(trials, kinds, strict=True) if pair[0]["step_seconds"]], *progress)
    title = "Rehearsed trials" if any(row["evidence"] == "rehearsed" for row in trials) else "Trials"
    parts = {"table": table, "table_title": title, "best": "winner", "skipped": _group_skipped(skipped)}
    return _render(winner, charts, title="Tuning", subject=subject, verdict=verdict, provenance=provenance, **parts)


def _trial_charts(timed: list[tuple[Row, str]], leads: list[tuple[float, float]], end: float) -> list[Chart | None]:
    def points(x: str, y: str) -> list[Point]:
        rows = [(row, kind) for row, kind in timed if row[x] is not None and row[y] is not None]
        return [Point(row[x], row[y], kind, f"trial {row['trial']}: {layout_of(row)}") for row, kind in rows]

    accuracy = points("predicted_step_seconds", "step_seconds")
    values = [value for point in accuracy for value in point[:2]] or [0]
    diagonal = [Point(value, value) for value in (min(values), max(values))]
    rises = [Point(at, rate, "ok", f"{rate:,.0f} tokens/s after {at:,.0f} s") for at, rate in leads]
    untils = [*(point.x for point in rises[1:]), end]
    stairs = [Point(at, rise.y) for rise, until in zip(rises, untils, strict=False) for at in (rise.x, until)]
    memory = points("peak_gib", "tokens_per_second")
    return [
        chart("Speed against memory", "Higher and further left is better.", ("peak GiB", "tokens/s"), memory),
        chart(
            "Predicted against measured",
            "Seconds a step. On the line, they agree.",
            ("predicted", "measured"),
            accuracy,
            diagonal,
        ),
        chart("Best so far", "As first measured, before the finals.", ("seconds spent", "tokens/s"), rises, stairs),
    ]


def _group_skipped(skipped: list[Row]) -> list[tuple[str, int, Table]]:
    by_reason, groups = defaultdict(list), []
    for row in skipped:
        by_reason[row["reason"]].append(row)
    for reason, rows in sorted(by_reason.items(), key=lambda item: -len(item[1])):
        keys = layout_columns(first := rows[:_SKIPPED_SHOWN])
        cells = [("", _layout_cells(row, keys) + _figure_cells(row, _PREDICTED)) for row in first]
        groups.append((reason, len(rows), Table([*keys.values(), *_headings(_PREDICTED)], cells)))
    return groups


def plan_page(subject: str, rows: list[Row], provenance: str, stages: Sequence[Row] = ()) -> str:
    keys, chosen = layout_columns([row["layout"] for row in rows]), next(row for row in rows if row["is_pick"])
    figures = plan_figures(rows)
    table, points = Table(["rank", *keys.values(), *_headings(figures), "remark"], []), []
    for row in rows:
        kind = "winner" if row["is_pick"] else "own" if row["is_own"] else "ok"
        cells = [Cell(shown(row["rank"])), *_layout_cells(row["layout"], keys), *_figure_cells(row, figures)]
        table.rows.append((kind, [*cells, Cell(remarks(row), kind="words")]))
        points.append(
            Point(row["predicted_peak_gib"], row["predicted_tokens_per_second"], kind, str(layout_of(row["layout"])))
        )
    seconds = chosen["predicted_step_seconds"]
    verdict = [f"The pick is {layout_of(chosen['layout'])}: {seconds:.3g} s a step, predicted.", outlook(chosen)]
    verdict += [
        f"Predicted {row['predicted_step_seconds'] / seconds:.2f} times as fast as yours, {layout_of(row['layout'])}."
        for row in rows
        if row["is_own"] and row["rank"] and not row["is_pick"]
    ]
    if stages:
        verdict.append(
            f"That is the first stage. All take {figure(total_of(list(stages))['predicted_days'], '.3g')} days."
        )
    verdict += [
        f"Steps {row['first_step']:,} to {row['last_step']:,}, at sequence {row['seq_len']:,} and global batch "
        f"{row['global_batch']:,}: {layout_of(row['layout'])}. {outlook(row)}"
        for row in stages
    ]
    verdict.append("Nothing on this page was measured.")
    charts = [chart("Speed against memory", "Both are predicted.", ("peak GiB", "tokens/s"), points)]
    parts = {"table": table, "table_title": "Layouts", "best": "pick", "skipped": []}
    return _render(chosen, charts, title="Plan", subject=subject, verdict=verdict, provenance=provenance, **parts)
