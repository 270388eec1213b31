"""What came of running one layout."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "oom", "failed", "timeout", "stopped", "mismatch", "pruned"]
RETRYING = (
    "the allocator ran short in every step, and had to wait for the device and empty its cache, which is slow; "
    "a layout that needs less memory would avoid that"
)


@dataclass(frozen=True)
class Measurement:
    status: Status
    timings: list[float] = field(default_factory=list)  # seconds of each timed step, on the slowest rank
    peak_gib: float | None = None
    reason: str | None = None
    log: str | None = None
    losses: list[float | None] = field(default_factory=list)  # of every step, warm-up included; None is not finite
    grad_norms: list[float | None] = field(default_factory=list)
    # Of a rehearsal, this and the peak are measured. Its timings are this plus the waiting that the planner predicts.
    compute_seconds: float | None = None

    def can_win(self, room_gib: float | None) -> bool:
        return self.status == "ok" and bool(self.timings) and (self.peak_gib or 0) <= (room_gib or math.inf)

    @property
    def step_seconds(self) -> float | None:
        return statistics.median(self.timings) if self.timings else None

    @property
    def spread_seconds(self) -> float | None:
        """Half the distance between the timings' quartiles."""
        if len(self.timings) < 2:
            return None
        lower, _, upper = statistics.quantiles(self.timings, method="inclusive")
        return (upper - lower) / 2
