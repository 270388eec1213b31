"""What came of running one layout."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Literal

# How a trial ended, besides "ok", "failed" and "oom" (out of memory):
# - "timeout": it hung, or ran out of the time that it was given.
# - "stopped": it was ended early, since its steps were much slower than the best layout's. Its timings still count.
# - "mismatch": it ran, but the tuner found that its losses or gradient norms disagree with the other layouts'.
# - "pruned": the layout had no trial at all. Only the table of results has this status.
Status = Literal["ok", "oom", "failed", "timeout", "stopped", "mismatch", "pruned"]
# The `reason` of a trial that finished, but was slowed by a lack of memory.
ALLOCATOR_RETRY_REASON = (
    "the allocator ran short in every step, and had to wait for the device and empty its cache, which is slow; "
    "a layout that needs less memory would avoid that"
)


@dataclass(frozen=True)
class Measurement:
    """The outcome of one trial: how it ended, its step times and peak memory, and the numbers that it computed."""

    status: Status
    timings: list[float] = field(default_factory=list)  # seconds of each timed step, on the slowest rank
    peak_gib: float | None = None  # of one device's memory; None if the trial reported none
    reason: str | None = None  # for the user: why the status is not "ok", or what slowed a trial that finished
    log: str | None = None  # the path of the trial's log
    losses: list[float | None] = field(default_factory=list)  # of every step, warm-up included; None is not finite
    grad_norms: list[float | None] = field(default_factory=list)
    # Only for a rehearsal, which measures this and the peak. Its timings add the waiting that the planner predicts.
    compute_seconds: float | None = None

    def can_win(self, room_gib: float | None) -> bool:
        """Tell whether the trial finished with timings, and peaked within `room_gib` if that is given."""
        fits = (self.peak_gib or 0) <= (room_gib or math.inf)
        return self.status == "ok" and bool(self.timings) and fits

    @property
    def step_seconds(self) -> float | None:
        """The median time of the timed steps, or None if there are none."""
        return statistics.median(self.timings) if self.timings else None

    @property
    def spread_seconds(self) -> float | None:
        """Half the distance between the timings' quartiles, or None with fewer than two timings."""
        if len(self.timings) < 2:
            return None
        lower, _, upper = statistics.quantiles(self.timings, method="inclusive")
        return (upper - lower) / 2
