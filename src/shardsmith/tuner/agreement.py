"""Whether trials that share weights and data computed the same numbers, and if not, which are wrong."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.measurement import Measurement

_UPDATES_COMPARED = 3  # rounding grows with each
# Relative. Ten times or more the largest difference between layouts that `benchmarks/rounding.py` has measured.
_TOLERANCES = {"fp32": (1e-5, 1e-3), "bf16": (5e-3, 3e-2), "fp16": (1e-3, 5e-3), "fp8": (1e-2, 1e-1)}


class Tolerance(NamedTuple):
    loss: float
    grad_norm: float
    may_overflow: bool

    @classmethod
    def of(cls, config: Config) -> Self | None:
        """None where trials cannot be compared."""
        if config.model.dropout or config.model.attention_dropout:
            return None
        return cls(
            *_TOLERANCES["fp8" if config.train.fp8 else config.train.precision],
            may_overflow=config.train.precision == "fp16",
        )


def difference(result: Measurement, reference: Measurement, tolerance: Tolerance) -> str | None:
    updates = 0
    steps = zip(result.losses, reference.losses, result.grad_norms, reference.grad_norms, strict=False)
    for step, (loss, right_loss, norm, right_norm) in enumerate(steps, 1):
        if loss is not None and right_loss is not None and abs(loss - right_loss) > tolerance.loss * abs(right_loss):
            return f"the loss at step {step} is {loss:.6g}, against {right_loss:.6g}"
        if norm is None or right_norm is None:
            if norm != right_norm:  # only one of them has updated its weights, so nothing later compares
                return (
                    None
                    if tolerance.may_overflow
                    else f"the gradient norm at step {step} is {norm}, against {right_norm}"
                )
        elif abs(norm - right_norm) > tolerance.grad_norm * right_norm:
            return f"the gradient norm at step {step} is {norm:.6g}, against {right_norm:.6g}"
        elif (updates := updates + 1) == _UPDATES_COMPARED:
            break
    return None


def _intricacy(layout: Layout) -> tuple[int, int]:
    return sum(size > 1 for size in (layout.tp, layout.pp, layout.cp, layout.ep)), len(layout.notable())


def mismatches(results: Mapping[Layout, Measurement], tolerance: Tolerance | None) -> dict[Layout, str]:
    """The reference is the plainest layout that another bears out. A majority would not do: the search piles its
    trials onto whatever is fast, and a layout that leaves out work is fast.
    """
    wrong = {layout: "the loss is not finite" for layout, result in results.items() if None in result.losses}
    compared = sorted((key for key, one in results.items() if one.losses and key not in wrong), key=_intricacy)
    if tolerance is None or not compared:
        return wrong

    def against(reference: Layout) -> dict[Layout, str]:
        found = {layout: difference(results[layout], results[reference], tolerance) for layout in compared}
        return {layout: f"{text} with {reference}" for layout, text in found.items() if text}

    verdicts = (verdict for verdict in map(against, compared) if len(verdict) < len(compared) - 1)
    return wrong | next(verdicts, against(compared[0]))
