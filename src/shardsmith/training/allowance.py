"""How long each part of a run may take before it counts as a hang."""

import time
from datetime import timedelta

from torch.distributed import distributed_c10d

from shardsmith import heartbeat
from shardsmith.config.run import RunSettings

_USUAL_STEPS = 10
_NEVER_SECONDS = 20 * 86400  # in milliseconds it still fits 32 bits
_MARGIN_SECONDS = 60


class Allowance:
    def __init__(self, run: RunSettings) -> None:
        self._run, self._longest_step, self._began = run, 0.0, time.monotonic()
        self._is_slow = self._was_slow = True
        self._outlast(max(run.hang_seconds, run.hang_long_seconds) if run.hang_seconds else _NEVER_SECONDS)

    def _outlast(self, seconds: float) -> None:
        """Sets the collectives' timeout. The heartbeat can say where a run hung, so it must come first."""
        self._covered_seconds = seconds
        self.timeout = timedelta(seconds=min(2 * seconds + _MARGIN_SECONDS, _NEVER_SECONDS))
        # Groups that are yet to come would not take it from the world's.
        distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = self.timeout
        for group in distributed_c10d._world.pg_map:
            group.set_timeout(self.timeout)

    def _expect(self, doing: str) -> None:
        if seconds := self._run.hang_seconds:
            least = self._run.hang_long_seconds if self._is_slow else 0
            heartbeat.expect(doing, limit := max(seconds, least, _USUAL_STEPS * self._longest_step), seconds)
            if limit > self._covered_seconds:
                self._outlast(limit)

    def for_slow_work(self, doing: str) -> None:
        """The next step gets as long, since it may compile, or wait for a rank that is still at this."""
        self._is_slow = self._was_slow = True
        self._expect(doing)

    def for_step(self, step: int) -> None:
        now = time.monotonic()
        if not self._is_slow:
            self._longest_step = max(self._longest_step, now - self._began)
        self._began, self._is_slow, self._was_slow = now, self._was_slow, False
        self._expect(f"step {step}")
