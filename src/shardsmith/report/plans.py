"""A plan, as tables for the terminal."""

from typing import Any

from rich.table import Table

from shardsmith.config.layout import Layout
from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config
from shardsmith.config.stages import Stage
from shardsmith.planner.predictor import Predictor
from shardsmith.report.tables import figure, layout_cells, layout_columns, new_table, shown

PLAN_FIGURES = {
    "predicted_step_seconds": ("step s", ".3g"),
    "predicted_tokens_per_second": ("tokens/s", ",.0f"),
    "predicted_mfu": ("MFU", ".0%"),
    "predicted_peak_gib": ("GiB", ".3g"),
    "predicted_days": ("days", ".3g"),
    "predicted_device_hours": ("device hours", ".3g"),
    "predicted_cost": ("cost", ".3g"),
}
_TOKEN_UNITS = (10**12, "T"), (10**9, "B"), (10**6, "M"), (10**3, "K"), (1, "")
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
    words += {"narrow": ["narrow fit"], "doubtful": ["doubtful fit"], "no": ["does not fit"]}.get(
        row.get("fit", ""), []
    )
    return ", ".join(words) or row.get("reason") or ""


def plan_figures(rows: list[dict[str, Any]]) -> dict[str, tuple[str, str]]:
    return {key: form for key, form in PLAN_FIGURES.items() if any(row.get(key) is not None for row in rows)}


def job_in_words(stages: list[Stage]) -> str:
    first, last = stages[0], stages[-1]
    train, seq_len = first.config.train, first.config.data.seq_len
    tokens = last.tokens_after(last.last) - first.tokens_after(first.first - 1)
    size, suffix = next((size, suffix) for size, suffix in _TOKEN_UNITS if tokens >= size)
    length = f"{last.last - first.first + 1:,} steps, {tokens / size:.4g}{suffix} tokens"
    return f"sequence {seq_len:,}, global batch {train.global_batch:,}, {length}"


def outlook(row: dict[str, Any]) -> str:
    """The whole run, with the range that holds 80% of real ones."""
    low, high = (row[f"predicted_step_seconds_{end}"] / row["predicted_step_seconds"] for end in ("low", "high"))

    def ranged(value: float, unit: str = "") -> str:
        return f"{figure(value, '.3g')}{unit} ({figure(low * value, '.3g')} to {figure(high * value, '.3g')})"

    days, cost = row["predicted_days"], row["predicted_cost"]
    parts = [
        ranged(row["predicted_step_seconds"], " s a step"),
        ranged(days, " days")
        if days >= 1
        else ranged(24 * days, " hours")
        if days > 0.1
        else ranged(1440 * days, " minutes"),
        f"{figure(row['predicted_device_hours'], '.3g')} device hours",
        *([f"a cost of {ranged(cost)}"] if cost else []),
    ]
    return f"Predicted: {', '.join(parts)}. Four of five real runs lie in such a range."


def plan_table(rows: list[dict[str, Any]], first_column: str = "rank") -> Table:
    keys, forms = layout_columns([row["layout"] for row in rows if row["layout"]]), plan_figures(rows)
    table = new_table(first_column, *keys.values(), *(heading for heading, _ in forms.values()))
    table.add_column("")
    for row in rows:
        layout = layout_cells(row["layout"], keys) if row["layout"] else [""] * len(keys)
        figures = [figure(row.get(key), form) for key, (_, form) in forms.items()]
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


def whole_steps(config: Config) -> float:
    """The run's work, in steps at the full batch."""
    samples = Rampup.of(config.train).samples_after(config.train.steps)
    return samples / config.train.global_batch * (1 + config.optimizer.extra_passes)


def stages_table(stages: list[dict[str, Any]]) -> Table:
    keys, forms = layout_columns([row["layout"] for row in stages]), plan_figures(stages)
    table = new_table("steps", "sequence", "batch", *keys.values(), *(heading for heading, _ in forms.values()))
    for row in stages:
        sizes = f"{row['first_step']:,} to {row['last_step']:,}", f"{row['seq_len']:,}", f"{row['global_batch']:,}"
        table.add_row(
            *sizes, *layout_cells(row["layout"], keys), *(figure(row[key], form) for key, (_, form) in forms.items())
        )
    totals = [figure(total_of(stages).get(key), form) for key, (_, form) in forms.items()]
    table.add_row("all", "", "", *[""] * len(keys), *totals)
    return table


def total_of(stages: list[dict[str, Any]]) -> dict[str, float | None]:
    keys = "predicted_days", "predicted_device_hours", "predicted_cost"
    return {key: sum(row[key] or 0 for row in stages) or None for key in keys}


def describe_layout(layout: Layout, predictor: Predictor, config: Config) -> dict[str, Any]:
    prediction = predictor.predict(layout)
    seconds = prediction.step_seconds
    hours, (low, high) = seconds * whole_steps(config) / 3600, predictor.time_range(seconds)
    price = config.cluster.price_per_device_hour
    return {
        "layout": layout.settings(),
        "predicted_step_seconds": seconds,
        "predicted_step_seconds_low": low,
        "predicted_step_seconds_high": high,
        "predicted_peak_gib": prediction.peak_gib,
        "predicted_host_gib": prediction.host_gib,
        "predicted_tokens_per_second": config.train.global_batch * config.data.seq_len / seconds,
        "predicted_mfu": predictor.mfu(seconds),
        "predicted_days": hours / 24,
        "predicted_device_hours": hours * layout.num_devices,
        "predicted_cost": price and price * hours * layout.num_devices,
        "fit": prediction.fit,
        "room_gib": prediction.room_gib,
        "predicted_seconds_by_part": predictor.time_breakdown(layout),
        "predicted_gib_by_stage": predictor.memory_breakdown(layout),
    }
