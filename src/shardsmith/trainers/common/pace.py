"""Follows a trial's steps as they come, and ends one that is out of time, hung or clearly slow."""

import time

from shardsmith.measurement import Status
from shardsmith.trainers.common.trials import TimeLimits

FOREIGN_WARMUP_STEPS = 2  # the updates of another trainer's trial that are not timed
# A trial has hung when it goes without a step for the longer of these two.
STALL_SECONDS = 30
STALL_STEPS = 10  # times its longest step so far
_FIRST_STEP_FACTOR = 20  # times the expected step time, which the first step is allowed on top of the start
# A trial is clearly slow when its fastest timed step takes this many times as long as the best trial's.
_SLOW_AFTER_ONE_STEP = 2.0
_SLOW_AFTER_TWO_STEPS = 1.3


class TrialEnded(Exception):
    """Ends a trial early, with the status to record and the reason."""

    def __init__(self, status: Status, reason: str) -> None:
        super().__init__(reason)
        self.status = status


class Pace:
    """Keeps a running trial's step times, and checks them against its limits.

    Only steps that update the weights count, as warm-up or as timed, since a step that overflows does less work.

    A step's *figure* is what the trainer reported for it: seconds, or else the user's own metric (`backend.step_unit`).
    Lower is always better, since `logs.py` has turned a metric such as a throughput into its reciprocal. The limits'
    `best_step_seconds` is the best trial's figure, in the same unit, so the ratio of the two holds for either kind.
    """

    def __init__(self, limits: TimeLimits, start_seconds: float, warmup_steps: int, timed_steps: int) -> None:
        self._limits = limits
        self._warmup_steps = warmup_steps
        self._timed_steps = timed_steps
        self._started_at = time.monotonic()
        self._last_step_at = self._started_at
        self._patience_seconds = start_seconds + _FIRST_STEP_FACTOR * limits.expected_step_seconds
        self._step_seconds: list[float] = []  # of every step, by the clock or as reported, whichever is longer
        self._update_figures: list[float] = []  # as reported

    @property
    def timings(self) -> list[float]:
        """The reported figures of the updates after the warm-up."""
        return self._update_figures[self._warmup_steps :]

    def add_step(self, seconds: float, is_update: bool, is_time: bool = True) -> None:
        """Record a step's reported figure, and set how long to wait for the next step.

        `seconds` is the figure, and `is_time` is false if that is the user's metric. Such a figure ranks the trial, but
        only the clock then says how long to wait. The clock counts beside a reported time too, since another trainer's
        may leave out its data loading.
        """
        now = time.monotonic()
        is_first = not self._step_seconds
        reported_seconds = seconds if is_time else 0.0
        clock_seconds = 0.0 if is_first else now - self._last_step_at  # the first would include the start
        self._step_seconds.append(max(reported_seconds, clock_seconds))
        if is_update:
            self._update_figures.append(seconds)
        self._last_step_at = now
        self._patience_seconds = max(STALL_SECONDS, STALL_STEPS * max(self._step_seconds))
        if is_first and not is_time:  # all that is known of a step's time is that it fits in the time so far
            self._patience_seconds = max(self._patience_seconds, now - self._started_at)

    def check(self) -> None:
        """Raise TrialEnded if the trial is clearly slow, out of time or hung."""
        now = time.monotonic()
        limits = self._limits
        timings = self.timings
        if limits.best_step_seconds and 0 < len(timings) < self._timed_steps:
            ratio = min(timings) / limits.best_step_seconds
            slow_ratio = _SLOW_AFTER_ONE_STEP if len(timings) == 1 else _SLOW_AFTER_TWO_STEPS
            if ratio > slow_ratio:
                raise TrialEnded("stopped", f"ended early, at {ratio:.1f} times the step time of the best so far")
        num_steps = len(self._step_seconds)
        if now - self._started_at > limits.max_seconds:
            raise TrialEnded("timeout", f"out of time after {limits.max_seconds:.3g} s and {num_steps} step(s)")
        if now - self._last_step_at > self._patience_seconds:
            raise TrialEnded("timeout", f"hung: no step for {self._patience_seconds:.3g} s, after {num_steps} step(s)")
