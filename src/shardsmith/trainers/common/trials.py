"""What the tuner needs from a trainer."""

from pathlib import Path
from typing import NamedTuple, Protocol

from shardsmith.config.layout import Layout
from shardsmith.measurement import Measurement


class TimeLimits(NamedTuple):
    """The times by which a trial is judged to be out of time, hung or slow."""

    max_seconds: float
    expected_step_seconds: float = 0  # a long step is not a hang
    best_step_seconds: float | None = None  # a trial that is clearly slower is ended early


class Backend(Protocol):
    """Runs the trials of a search on one trainer."""

    def measure(self, layout: Layout, folder: Path, limits: TimeLimits) -> Measurement:
        """Run one trial, writing only under `folder`. A failure is a result, and leaves no process behind."""
