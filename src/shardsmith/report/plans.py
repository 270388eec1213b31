"""A plan, as tables for the terminal."""

from typing import Any

from rich.table import Table

from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.planner.predictor import Predictor
from shardsmith.report.tables import figure, layout_cells, layout_columns, new_table, shown

PLAN_FIGURES = {
    "predicted_step_seconds": ("step s", ".3g"),
    "predicted_tokens_per_second": ("tokens/s", ",.0f"),
    "predicted_mfu": ("MFU", ".0%"),
    "predicted_peak_gib": ("GiB", ".3g"),
    "predicted_days": ("days", ".3g"),
    "predicted_device_hours": ("device hours", ".3g"),
}
PART_NAMES = {
    "matmul": "matmuls",
    "memory_bound": "memory-bound work",
    "launch": "waiting for the host",
    **{f"{kind}_parallel": f"{kind} parallel traffic" for kind in ("tensor", "context", "expert", "data")},
}


def part_name(key: str) -> str:
    return PART_NAMES.get(key, key.replace("_", " "))


def remarks(row: dict[str, Any]) -> str:
    words = ["pick"] * row.get("is_pick", False) + ["yours"] * row.get("is_own", False)
    words += {"narrow": ["narrow fit"], "no": ["does not fit"]}.get(row.get("fit", ""), [])
    return ", ".join(words) or row.get("reason") or ""


def plan_table(rows: list[dict[str, Any]], first_column: str = "rank") -> Table:
    keys = layout_columns([row["layout"] for row in rows if row["layout"]])
    table = new_table(first_column, *keys.values(), *(heading for heading, _ in PLAN_FIGURES.values()))
    table.add_column("")
    for row in rows:
        layout = layout_cells(row["layout"], keys) if row["layout"] else [""] * len(keys)
        figures = [figure(row.get(key), form) for key, (_, form) in PLAN_FIGURES.items()]
        table.add_row(shown(row[first_column]), *layout, *figures, remarks(row))
    return table


def time_table(row: dict[str, Any]) -> Table:
    table = new_table("time", "seconds", "share")
    for key, seconds in sorted(row["predicted_seconds_by_part"].items(), key=lambda item: -item[1]):
        if (share := seconds / row["predicted_step_seconds"]) >= 0.0005:
            table.add_row(part_name(key), figure(seconds, ".3g"), figure(share, ".1%"))
    return table


def memory_table(row: dict[str, Any]) -> Table:
    stages = row["predicted_gib_by_stage"]
    parts = [key for key in stages[0] if key not in ("stage", "layers")]
    fullest = max(stages, key=lambda stage: stage["peak"])
    table = new_table("GiB on stage", "layers", *parts)
    for stage in stages:
        if len(stages) <= 8 or stage in (stages[0], fullest, stages[-1]):
            table.add_row(str(stage["stage"]), str(stage["layers"]), *(figure(stage[key], ".3g") for key in parts))
    return table


def describe_layout(layout: Layout, predictor: Predictor, config: Config) -> dict[str, Any]:
    prediction = predictor.predict(layout)
    seconds = prediction.step_seconds
    hours = seconds * config.train.steps * (1 + config.optimizer.extra_passes) / 3600
    return {
        "layout": layout.settings(),
        "predicted_step_seconds": seconds,
        "predicted_peak_gib": prediction.peak_gib,
        "predicted_host_gib": prediction.host_gib,
        "predicted_tokens_per_second": config.train.global_batch * config.data.seq_len / seconds,
        "predicted_mfu": predictor.mfu(seconds),
        "predicted_days": hours / 24,
        "predicted_device_hours": hours * layout.num_devices,
        "fit": prediction.fit,
        "room_gib": prediction.room_gib,
        "predicted_seconds_by_part": predictor.time_breakdown(layout),
        "predicted_gib_by_stage": predictor.memory_breakdown(layout),
    }
