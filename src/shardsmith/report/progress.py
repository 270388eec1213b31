"""What a terminal shows while training or tuning runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress import (
    BarColumn,
    DownloadColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)
from rich.spinner import Spinner
from rich.text import Text

from shardsmith.report.tables import trial_table

_LIVE_ROWS, _LOSSES_SHOWN = 12, 8


def step_summary(line: dict[str, Any]) -> str:
    parts = [] if line["loss"] is None else [f"loss {line['loss']:.4f}"]
    for key, name in (("val_loss", "validation"), ("test_loss", "test")):
        if line.get(key) is not None:
            parts.append(f"{name} {line[key]:.4f}")
    if 1 < len(losses := line.get("val_losses") or {}) <= _LOSSES_SHOWN or (losses and line["val_loss"] is None):
        parts.append(f"({', '.join(f'{name} {loss or math.nan:.4f}' for name, loss in losses.items())})")
    if line["tokens_per_second"] is not None:
        parts.append(f"{line['tokens_per_second']:,.0f} tokens/s")
    if line["mfu"] is not None:
        parts.append(f"MFU {line['mfu']:.0%}")
    if line["skip_reason"]:
        parts.append(f"update skipped: {line['skip_reason']}")
    return "  ".join(parts)


@contextmanager
def training_progress(console: Console, steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """A bar, and about ten lines that stay. Gives the function to call with each line of metrics."""
    columns = (BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    every, last_reason = min(100, max(1, steps // 10)), ""  # unlike any line's, so that the first is shown
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=steps)

        def show(line: dict[str, Any]) -> None:
            nonlocal last_reason
            step, summary = line["step"], step_summary(line)
            bar.update(task, completed=step, description=summary)
            is_notable = line["val_losses"] or line["skip_reason"] != last_reason
            if is_notable or step % every == 0 or step == steps:
                console.print(f"step {step:>{len(str(steps))}}  {summary}", soft_wrap=True)
            last_reason = line["skip_reason"]

        yield show


@contextmanager
def tuning_progress(console: Console) -> Iterator[Callable[[list[dict[str, Any]], str], None]]:
    """The leading trials, above the one that is running. Gives the function to call before each."""
    with Live(console=console, transient=True, refresh_per_second=2, auto_refresh=console.is_terminal) as live:

        def show(rows: list[dict[str, Any]], running: str) -> None:
            table = ["", trial_table(rows[:_LIVE_ROWS], console.width)] if rows else []
            live.update(Group(*table, Spinner("dots", Text(running))), refresh=True)  # type: ignore[arg-type]

        yield show


@contextmanager
def reading_progress(console: Console) -> Iterator[Callable[[int, int], None]]:
    """A bar, or in a log a line per tenth. Gives the function to call with the bytes that are read, and their total."""
    columns = (BarColumn(30), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task, tenths = bar.add_task("", total=None), 0

        def show(done: int, total: int) -> None:
            nonlocal tenths
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and done < total and tenths < (tenths := 10 * done // total):
                console.print(f"{done / total:.0%} of {total / 1e6:,.1f} MB")

        yield show
