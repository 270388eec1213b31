"""Tables for the terminal."""

from typing import Any

from rich import box
from rich.table import Table

from shardsmith.config.layout import Layout


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def trial_table(rows: list[dict[str, Any]]) -> Table:
    varied = [key for key in Layout._fields if len({row[key] for row in rows}) > 1] or ["dp", "micro_batch", "zero"]
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("trial", "status", *varied, "step s", "tokens/s", "MFU", "peak GiB"):
        table.add_column(heading, justify="right")
    for row in rows:
        figures = zip(
            ("step_seconds", "tokens_per_second", "mfu", "peak_gib"), (".3f", ",.0f", ".0%", ".3f"), strict=True
        )
        table.add_row(
            *(str(row[key]) for key in ("trial", "status", *varied)), *(_number(row[k], f) for k, f in figures)
        )
    return table
