"""Tables for the terminal."""

from collections.abc import Iterable
from typing import Any

from rich import box
from rich.table import Table

from shardsmith.config.layout import KEYS, OPTION_PREFIX, Layout

_SHORT = {"micro_batch": "micro", "shard_size": "shard", "sequence_parallel": "sp", "expert_tp": "etp"}
_SHORT |= {"ep_per_node": "ep/node", "async_tp": "async"}
_MERGED = {"virtual_stages": "schedule", "recompute_method": "recompute", "recompute_layers": "recompute"}
_DISPENSABLE = ("MFU", "tokens/s", "samples/s", "±")
TRIAL_FIGURES = {
    "search_seconds": ("search s", "#.4g"),
    "final_seconds": ("finals s", "#.4g"),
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
        table.add_column(heading, justify="right", no_wrap=True)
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


def with_finals_apart(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Times from the finals and from the search were not taken in turns, so they do not share a column."""
    if not any(row["final_rounds"] and row["step_seconds"] for row in rows):
        return [row | {"final_seconds": None, "search_seconds": None} for row in rows]
    return [row | {"final_seconds": row["step_seconds"] if row["final_rounds"] else None} for row in rows]


def trial_figures(rows: list[dict[str, Any]]) -> dict[str, tuple[str, str]]:
    """Those that this trainer gives, of rows with their finals apart."""
    given = {key: form for key, form in TRIAL_FIGURES.items() if any(row[key] is not None for row in rows)}
    if "compute_seconds" in given:  # which ranks them together with their predicted traffic
        given["predicted_step_seconds"] = ("pred. s", "#.3g")
    replaced = {"samples_per_second": "tokens_per_second", "step_seconds": "final_seconds"}
    return {key: form for key, form in given.items() if replaced.get(key) not in given}


def trial_table(rows: list[dict[str, Any]], width: int) -> Table:
    """To fit `width`, the keys that all share go into the caption, and then the figures that follow from others."""
    keys, forms = layout_columns(rows := with_finals_apart(rows)), trial_figures(rows)
    cells = [dict(zip(keys, layout_cells(row, keys), strict=True)) for row in rows]
    columns = {"trial": [str(row["trial"]) for row in rows], "": [standing(row) for row in rows]}
    columns |= {heading: [one[key] for one in cells] for key, heading in keys.items()}
    columns |= {heading: [figure(row[key], form) for row in rows] for key, (heading, form) in forms.items()}

    def is_too_wide() -> bool:
        return sum(max(map(len, [heading, *values])) + 2 for heading, values in columns.items()) - 2 > width

    shared = [heading for heading in keys.values() if is_too_wide() and len(set(columns[heading])) == 1]
    notes = [f"All have {', '.join(f'{key} {columns.pop(key)[0]}' for key in shared)}."] if shared else []
    for heading in _DISPENSABLE:
        if is_too_wide():
            columns.pop(heading, None)
    if "final_seconds" in forms:
        notes.append("The finals decide: there the best ran again, in turns.")
    notes += [f"Trial {row['trial']}: {row['reason']}." for row in rows if row["status"] == "ok" and row["reason"]]
    table = new_table(*columns)
    table.padding = (0, 0) if is_too_wide() else table.padding
    table.caption, table.caption_justify, table.caption_style = "\n".join(notes) or None, "left", "none"
    for line in zip(*columns.values(), strict=True):
        table.add_row(*line)
    return table


def standing(row: dict[str, Any]) -> str:
    return "winner" if row["is_winner"] else "to beat" if row["is_own"] and row["status"] == "ok" else row["status"]


def loss_table(found: dict[str, Any]) -> Table:
    forms = {"loss": ".4f", "perplexity": ".4g", "bits_per_byte": ".4f", "tokens": ",d"}
    table = new_table("", *(key.replace("_", " ") for key in forms))
    for name, row in [("all", found), *found["sources"].items()]:
        table.add_row(name, *(figure(row[key], form) for key, form in forms.items()))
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
