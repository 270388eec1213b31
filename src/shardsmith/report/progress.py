"""What a terminal shows while training or tuning runs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn
from rich.spinner import Spinner
from rich.text import Text

from shardsmith.report.tables import trial_table

_LIVE_ROWS = 12


def step_summary(line: dict[str, Any]) -> str:
    parts = ["loss " + ("not finite" if line["loss"] is None else f"{line['loss']:.4f}")]
    if line["val_loss"] is not None:
        parts.append(f"validation {line['val_loss']:.4f}")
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
    every, is_first = min(100, max(1, steps // 10)), True
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=steps)

        def show(line: dict[str, Any]) -> None:
            nonlocal is_first
            step, summary = line["step"], step_summary(line)
            bar.update(task, completed=step, description=summary)
            if is_first or step % every == 0 or step == steps or line["val_loss"] is not None or line["skip_reason"]:
                console.print(f"step {step:>{len(str(steps))}}  {summary}", soft_wrap=True)
            is_first = False

        yield show


@contextmanager
def tuning_progress(console: Console) -> Iterator[Callable[[list[dict[str, Any]], str], None]]:
    """The leading trials, above the one that is running. Gives the function to call before each."""
    with Live(console=console, transient=True, refresh_per_second=2, auto_refresh=console.is_terminal) as live:

        def show(rows: list[dict[str, Any]], running: str) -> None:
            table = ["", trial_table(rows[:_LIVE_ROWS])] if rows else []
            live.update(Group(*table, Spinner("dots", Text(running))), refresh=True)  # type: ignore[arg-type]

        yield show
