"""What a step is held to, and what came of it."""

import math
from typing import Any, NamedTuple

# The values of `skip_reason`.
OVERFLOW = "fp16 overflow"  # which a lower loss scale may cure
NOT_FINITE = "non-finite gradient"
SPIKE = "spike"
LISTED = "train.skip_steps"
ROLLED_BACK = "rollback"


class Limits(NamedTuple):
    """A step updates the weights only if it stays below both."""

    loss: float
    grad_norm: float


NO_LIMITS = Limits(math.inf, math.inf)


class StepOutcome(NamedTuple):
    """What came of a step. It is the same on every rank."""

    loss: float | None  # None where nothing was computed
    grad_norm: float | None  # before clipping
    skip_reason: str | None
    further: dict[str, Any]  # metrics that only some models have

    @classmethod
    def not_computed(cls, skip_reason: str | None = None) -> "StepOutcome":
        return cls(loss=None, grad_norm=None, skip_reason=skip_reason, further={})
