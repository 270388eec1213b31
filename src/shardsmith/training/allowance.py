"""How long each part of a run may take before it counts as a hang."""

import time
from datetime import timedelta

from torch.distributed import distributed_c10d

from shardsmith import heartbeat
from shardsmith.config.run import RunSettings

_STEPS_TO_A_HANG = 10  # a step that takes as long as this many of the longest so far has hung
_NEVER_SECONDS = 20 * 86400  # stands for no timeout. In milliseconds it still fits 32 bits
_MARGIN_SECONDS = 60


class Allowance:
    """Tells the heartbeat what this rank is doing, and how long that may take before it counts as a hang.

    The heartbeat (`heartbeat.py`) is what notices a hang. This class also keeps the collectives' timeout longer than
    the heartbeat's limit, so that the heartbeat speaks first.
    """

    def __init__(self, run: RunSettings) -> None:
        self._run = run
        self._longest_step_seconds = 0.0
        self._step_began = time.monotonic()
        self._is_slow_now = True
        self._is_next_step_slow = True
        self._set_timeout_beyond(max(run.hang_seconds, run.hang_long_seconds) if run.hang_seconds else _NEVER_SECONDS)

    def for_slow_work(self, doing: str) -> None:
        """Allow a long time for some work, and for the next step, which may compile or wait for a slower rank."""
        self._is_slow_now = True
        self._is_next_step_slow = True
        self._expect(doing)

    def for_step(self, step: int) -> None:
        """Begin a step, and note how long the last one took. Slow work, and the step after it, are not noted."""
        now = time.monotonic()
        if not self._is_slow_now:
            self._longest_step_seconds = max(self._longest_step_seconds, now - self._step_began)
        self._step_began = now
        self._is_slow_now = self._is_next_step_slow
        self._is_next_step_slow = False
        self._expect(f"step {step}")

    def _expect(self, doing: str) -> None:
        hang_seconds = self._run.hang_seconds
        if not hang_seconds:
            return
        limit = max(hang_seconds, _STEPS_TO_A_HANG * self._longest_step_seconds)
        if self._is_slow_now:
            limit = max(limit, self._run.hang_long_seconds)
        heartbeat.expect(doing, limit, hang_seconds)
        if limit > self._covered_seconds:
            self._set_timeout_beyond(limit)

    def _set_timeout_beyond(self, seconds: float) -> None:
        """Set the collectives' timeout. The heartbeat can say where a run hung, so its limit must be reached first."""
        self._covered_seconds = seconds
        self.timeout = timedelta(seconds=min(2 * seconds + _MARGIN_SECONDS, _NEVER_SECONDS))
        # Groups that are yet to come would not take it from the world's.
        distributed_c10d.default_pg_timeout = self.timeout
        distributed_c10d.default_pg_nccl_timeout = self.timeout
        for group in distributed_c10d._world.pg_map:
            group.set_timeout(self.timeout)
