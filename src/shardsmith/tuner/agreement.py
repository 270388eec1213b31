"""Whether trials that share weights and data computed the same numbers, and if not, which are wrong."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.measurement import Measurement

_UPDATES_COMPARED = 3  # rounding errors grow with each update of the weights
# For each precision: of the loss, and of the gradient norm. They are relative, and ten times or more the largest
# difference between layouts that `benchmarks/rounding.py` has measured.
_TOLERANCES = {"fp32": (1e-5, 1e-3), "bf16": (5e-3, 3e-2), "fp16": (1e-3, 5e-3), "fp8": (1e-2, 1e-1)}


class Tolerance(NamedTuple):
    """The relative differences that rounding alone may cause between the numbers of two layouts."""

    loss: float
    grad_norm: float
    may_overflow: bool  # whether a step may overflow in one layout and not in another, as in fp16

    @classmethod
    def of(cls, config: AnyConfig) -> Self | None:
        """Return the tolerance for a config's precision, or None if dropout makes its trials incomparable."""
        if isinstance(config, Config) and (config.model.dropout or config.model.attention_dropout):
            return None
        precision = "fp8" if config.train.fp8 else config.train.precision
        loss, grad_norm = _TOLERANCES[precision]
        return cls(loss=loss, grad_norm=grad_norm, may_overflow=config.train.precision == "fp16")


def difference(result: Measurement, reference: Measurement, tolerance: Tolerance) -> str | None:
    """Describe the first loss or gradient norm in which two trials differ by more than rounding, or return None.

    Only the steps up to the third update of the weights are compared. A gradient norm of None means that the step made
    no update, as after an overflow in fp16.
    """
    num_updates = 0
    steps = zip(result.losses, reference.losses, result.grad_norms, reference.grad_norms, strict=False)
    for step, (loss, right_loss, norm, right_norm) in enumerate(steps, 1):
        if loss is not None and right_loss is not None and abs(loss - right_loss) > tolerance.loss * abs(right_loss):
            return f"the loss at step {step} is {loss:.6g}, against {right_loss:.6g}"
        if norm is None and right_norm is None:  # both have skipped this update
            continue
        if norm is None or right_norm is None:  # only one has updated its weights, so nothing later compares
            if tolerance.may_overflow:
                return None
            return f"the gradient norm at step {step} is {norm}, against {right_norm}"
        if abs(norm - right_norm) > tolerance.grad_norm * right_norm:
            return f"the gradient norm at step {step} is {norm:.6g}, against {right_norm:.6g}"
        num_updates += 1
        if num_updates == _UPDATES_COMPARED:
            break
    return None


def _intricacy(layout: Layout) -> tuple[int, int]:
    """Return a key that sorts plain layouts first: by their kinds of model parallelism, then their notable keys."""
    num_splits = sum(size > 1 for size in (layout.tp, layout.pp, layout.cp, layout.ep))
    return num_splits, len(layout.notable())


def mismatches(
    results: Mapping[Layout, Measurement], tolerance: Tolerance | None, trusted: Layout | None = None
) -> dict[Layout, str]:
    """Return the layouts that computed wrong numbers, each with the reason.

    The reference is the plainest layout that another bears out. A majority would not do: the search piles its trials
    onto whatever is fast, and a layout that leaves out work is fast. Without a tolerance, a loss need only be finite.

    `trusted` is the reference whatever the others say, if it has numbers. A user's script defines what is right by what
    it computes in its own layout.
    """
    not_finite = {layout: "the loss is not finite" for layout, result in results.items() if None in result.losses}
    compared = [layout for layout, result in results.items() if result.losses and layout not in not_finite]
    compared.sort(key=_intricacy)
    if tolerance is None or not compared:
        return not_finite

    def differing_from(reference: Layout) -> dict[Layout, str]:
        reasons = {}
        for layout in compared:
            if reason := difference(results[layout], results[reference], tolerance):
                reasons[layout] = f"{reason} with {reference}"
        return reasons

    if trusted in compared:
        return not_finite | differing_from(trusted)
    # A layout is borne out if at least one other agrees with it, so that fewer than all the others differ.
    num_others = len(compared) - 1
    for reference in compared:
        differing = differing_from(reference)
        if len(differing) < num_others:
            return not_finite | differing
    return not_finite | differing_from(compared[0])  # no two agree, so the plainest is trusted
