"""Training progress: a bar on a terminal, and about ten lines that stay."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn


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
    """Gives the function to call with each line of metrics."""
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
