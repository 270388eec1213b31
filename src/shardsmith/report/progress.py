"""Shows progress in the terminal while training, tuning or tokenizing runs."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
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

from shardsmith.report.tables import Row, trial_table

_LIVE_TRIALS = 12
_MAX_SOURCE_LOSSES = 8  # with more sources, only the overall validation loss is shown, if there is one
_LINES_PER_RUN = 10
_MAX_STEPS_BETWEEN_LINES = 100


def _step_summary(line: Row) -> str:
    """Word a line of metrics: its losses, its speed, and why its update was skipped if it was."""
    phrases = []
    if line["loss"] is not None:
        phrases.append(f"loss {line['loss']:.4f}")
    for key, name in (("val_loss", "validation"), ("test_loss", "test")):
        if line.get(key) is not None:
            phrases.append(f"{name} {line[key]:.4f}")
    if source_losses := _source_losses(line):
        phrases.append(f"({source_losses})")
    if line["tokens_per_second"] is not None:
        phrases.append(f"{line['tokens_per_second']:,.0f} tokens/s")
    if line["mfu"] is not None:
        phrases.append(f"MFU {line['mfu']:.0%}")
    if line["skip_reason"]:
        phrases.append(f"update skipped: {line['skip_reason']}")
    return "  ".join(phrases)


def _source_losses(line: Row) -> str:
    """List a line's validation losses by source, if there are a few of them or there is no overall loss."""
    losses = line.get("val_losses")
    if not losses:
        return ""
    if 1 < len(losses) <= _MAX_SOURCE_LOSSES or line["val_loss"] is None:
        return ", ".join(f"{name} {math.nan if loss is None else loss:.4f}" for name, loss in losses.items())
    return ""


@contextmanager
def training_progress(console: Console, steps: int) -> Iterator[Callable[[Row], None]]:
    """Show a bar, and print about ten lines that stay. Yield the function to call with each line of metrics.

    A step also gets a line that stays if it has validation losses, or if its reason for skipping the update differs
    from that of the step before. A long run gets one at least every `_MAX_STEPS_BETWEEN_LINES` steps.
    """
    columns = (BarColumn(20), MofNCompleteColumn(), TimeRemainingColumn(), TextColumn("{task.description}"))
    steps_between_lines = min(_MAX_STEPS_BETWEEN_LINES, max(1, steps // _LINES_PER_RUN))
    step_digits = len(str(steps))
    last_skip_reason = ""  # unlike any line's, so that the first line is printed
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("starting", total=steps)

        def show(line: Row) -> None:
            nonlocal last_skip_reason
            step = line["step"]
            summary = _step_summary(line)
            bar.update(task, completed=step, description=summary)
            is_notable = line["val_losses"] or line["skip_reason"] != last_skip_reason
            if is_notable or step % steps_between_lines == 0 or step == steps:
                console.print(f"step {step:>{step_digits}}  {summary}", soft_wrap=True)
            last_skip_reason = line["skip_reason"]

        yield show


@contextmanager
def tuning_progress(console: Console) -> Iterator[Callable[[list[Row], str], None]]:
    """Show the leading trials above the one that is running.

    Yield the function to call before each trial, with the ranked rows so far and the words for that trial.
    """
    with Live(console=console, transient=True, refresh_per_second=2, auto_refresh=console.is_terminal) as live:

        def show(rows: list[Row], running: str) -> None:
            display: list[RenderableType] = []
            if rows:
                display += ["", trial_table(rows[:_LIVE_TRIALS], console.width)]
            display.append(Spinner("dots", Text(running)))
            live.update(Group(*display), refresh=True)

        yield show


@contextmanager
def reading_progress(console: Console) -> Iterator[Callable[[int, int], None]]:
    """Show a bar, or in a log a line for each tenth. Yield the function to call with the bytes read and their total."""
    columns = (BarColumn(30), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=None)
        last_tenths = 0

        def show(done_bytes: int, total_bytes: int) -> None:
            nonlocal last_tenths
            bar.update(task, completed=done_bytes, total=total_bytes)
            if console.is_terminal or done_bytes >= total_bytes:
                return
            tenths = 10 * done_bytes // total_bytes
            if tenths > last_tenths:
                console.print(f"{done_bytes / total_bytes:.0%} of {total_bytes / 1e6:,.1f} MB")
            last_tenths = tenths

        yield show
