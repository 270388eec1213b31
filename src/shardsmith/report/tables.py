"""Tables for the terminal."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.table import Table

from shardsmith.config.layout import KEYS, OPTION_PREFIX, Layout

_SHORT = {"micro_batch": "micro", "shard_size": "shard", "sequence_parallel": "sp"}
_MERGED = {"virtual_stages": "schedule", "recompute_method": "recompute", "recompute_layers": "recompute"}
TRIAL_FIGURES = {
    "step_seconds": ("step s", "#.4g"),
    "spread_seconds": ("±", ".2g"),
    "tokens_per_second": ("tokens/s", ",.0f"),
    "samples_per_second": ("samples/s", ",.1f"),
    "metric": ("metric", ".4g"),
    "compute_seconds": ("compute s", "#.4g"),
    "mfu": ("MFU", ".0%"),
    "peak_gib": ("GiB", "#.3g"),
}


def figure(value: float | None, form: str) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if form.endswith("g") and value >= 999.5 else format(value, form).removesuffix(".")


def shown(value: Any) -> str:
    return "" if value is None else ("no", "yes")[value] if isinstance(value, bool) else str(value)


def new_table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for heading in headings:
        table.add_column(heading, justify="right", overflow="fold")
    return table


def layout_of(row: dict[str, Any]) -> Layout:
    options = tuple((key.removeprefix(OPTION_PREFIX), v) for key, v in row.items() if key.startswith(OPTION_PREFIX))
    keys: dict[str, Any] = {key: tuple(row[key]) if isinstance(row[key], list) else row[key] for key in KEYS}
    return Layout(**keys, options=options)


def layout_columns(layouts: list[dict[str, Any]]) -> dict[str, str]:
    """Headings, by key, for the keys that any of the layouts moves from its plainest value."""
    notable = {_MERGED.get(key, key) for layout in layouts for key in layout_of(layout).notable()}
    options = {key: key.rpartition(".")[2] for row in layouts for key in row if key.startswith(OPTION_PREFIX)}
    return {key: _SHORT.get(key, key) for key in KEYS if key in notable} | options


def layout_cells(row: dict[str, Any], keys: Iterable[str]) -> list[str]:
    layout = layout_of(row)
    cells = {key: shown(value) for key, value in row.items()}
    cells["schedule"] += f" x{layout.virtual_stages}" * (layout.virtual_stages > 1)
    if layout.pp == 1:
        cells["schedule"] = ""
    if (layout.recompute_method, layout.recompute_layers) != ("uniform", 1):
        cells["recompute"] += f", {layout.recompute_method} {layout.recompute_layers}"
    return [cells.get(key, "") for key in keys]


def trial_figures(rows: list[dict[str, Any]]) -> dict[str, tuple[str, str]]:
    """Those that this trainer gives."""
    given = {key: form for key, form in TRIAL_FIGURES.items() if any(row[key] is not None for row in rows)}
    if "compute_seconds" in given:  # which ranks them together with their predicted traffic
        given["predicted_step_seconds"] = ("pred. s", "#.3g")
    return {key: form for key, form in given.items() if key != "samples_per_second" or "tokens_per_second" not in given}


def trial_table(rows: list[dict[str, Any]]) -> Table:
    keys, forms = layout_columns(rows), trial_figures(rows)
    table = new_table("trial", "status", *keys.values(), *(heading for heading, _ in forms.values()))
    table.add_column("")
    for row in rows:
        figures = (figure(row[key], form) for key, (_, form) in forms.items())
        remark = row["reason"] if row["status"] == "ok" else ""
        table.add_row(str(row["trial"]), row["status"], *layout_cells(row, keys), *figures, remark)
    return table


def stage_table(stages: list[dict[str, Any]]) -> Table:
    """Of a rehearsal."""
    counts = {"stage": "stage", "rank": "rank", "stands_for": "stands for", "layers": "layers"}
    forms = {key: TRIAL_FIGURES[key] for key in ("compute_seconds", "spread_seconds", "peak_gib")}
    forms["reserved_gib"] = ("reserved GiB", "#.3g")
    table = new_table(*counts.values(), *(heading for heading, _ in forms.values()))
    for row in stages:
        table.add_row(*(str(row[key]) for key in counts), *(figure(row[key], form) for key, (_, form) in forms.items()))
    return table
