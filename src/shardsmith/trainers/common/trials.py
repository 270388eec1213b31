"""What the tuner needs from a trainer."""

from pathlib import Path
from typing import NamedTuple, Protocol

from shardsmith.config.layout import Layout
from shardsmith.measurement import Measurement


class TimeLimits(NamedTuple):
    """The times by which a trial is judged to be out of time, hung or slow."""

    # The most that the whole trial may take, with its start.
    max_seconds: float
    # The step time that is expected, or 0 for none. It lengthens the wait for the first step, so that a long step is
    # not taken for a hang.
    expected_step_seconds: float = 0
    # The step time of the best trial so far. A trial that is clearly slower is ended early. With None, none is.
    best_step_seconds: float | None = None


class Backend(Protocol):
    """Runs the trials of a search on one trainer."""

    def measure(self, layout: Layout, folder: Path, limits: TimeLimits) -> Measurement:
        """Run one trial, writing only under `folder`. A failure is a result, and leaves no process behind."""
