"""`compare`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from shardsmith.errors import InputError
from shardsmith.files import write_atomically, write_table
from shardsmith.outputs import writing
from shardsmith.report.comparison import comparison_page
from shardsmith.report.curves import Curve, read_curve
from shardsmith.report.ranking import rank_endings

_ROWS_AT_ONCE = 10_000


def _differences(reference: Curve, other: Curve) -> Curve:
    """Relative, at the steps that both have. A value that is not finite agrees with nothing."""
    steps, here, there = np.intersect1d(reference.steps, other.steps, assume_unique=True, return_indices=True)
    ours, theirs = reference.values[here], other.values[there]
    with np.errstate(all="ignore"):
        apart = np.where(ours == theirs, 0, abs(theirs - ours) / abs(ours))
        return Curve(steps, np.where(np.isfinite(ours + theirs), apart, np.inf))


def _rows(curves: list[Curve]) -> Iterator[list[Any]]:
    steps = np.sort(np.concatenate([curve.steps for curve in curves]))
    steps = steps[np.diff(steps, prepend=steps[0] - 1) > 0]  # np.unique's hash table takes five times the memory
    for some in np.array_split(steps, 1 + len(steps) // _ROWS_AT_ONCE):
        stretches = [(curve, slice(*np.searchsorted(curve.steps, [some[0], some[-1] + 1]))) for curve in curves]
        columns = [dict(zip(one.steps[at].tolist(), one.values[at].tolist(), strict=True)) for one, at in stretches]
        yield from ([step, *(column.get(step) for column in columns)] for step in some.tolist())


def _at(place: int, axis: str) -> str:
    return f"step {place}" if axis == "step" else f"{place:,} tokens"


def _judge(name: str, differences: Curve, tolerance: float, axis: str) -> tuple[dict[str, Any], str]:
    steps, sizes = differences
    worst, largest = int(steps[sizes.argmax()]), float(sizes.max()) if np.isfinite(sizes.max()) else None
    parts_at = next(map(int, steps[sizes > tolerance]), None)
    outcome = "agrees" if parts_at is None else f"parts at {_at(parts_at, axis)}"
    size = "is not finite" if largest is None else f"is {100 * largest:.3g}%"
    span = f"{steps[0]} to {steps[-1]}" + " tokens" * (axis != "step")
    sentence = (
        f"{name} {outcome}. Over {len(steps):,} shared steps from {span}, "
        f"the largest difference {size}, at {_at(worst, axis)}."
    )
    figures = {"shared_steps": len(steps), "largest_difference": largest, "largest_at": worst}
    return {"run": name, "agrees": parts_at is None, "parts_at": parts_at} | figures, sentence


def compare(
    runs: Sequence[Path], metric: str, tolerance: float, prefix: Path, force: bool = False, axis: str = "step"
) -> dict[str, Any]:
    """Holds each run against the first. `axis` is `step` or `tokens`."""
    if len(set(runs)) != len(runs) or len(runs) < 2:
        raise InputError("Give two or more different runs to compare.")
    named = {f"./{run}" if str(run) == axis else str(run): run for run in runs}
    curves = {name: read_curve(run, metric, axis) for name, run in named.items()}
    first, *others = curves
    differences = {name: _differences(curves[first], curves[name]) for name in others}
    apart = [name for name in others if not len(differences[name].steps)]
    if apart and axis == "step":
        raise InputError(f"{first} and {apart[0]} have {metric!r} at no step in common.")
    judged = [_judge(name, differences[name], tolerance, axis) for name in others if name not in apart]
    results = [result for result, _ in judged]
    parts_at = min((result["parts_at"] for result in results if not result["agrees"]), default=None)
    outcome = "agree" if parts_at is None else f"part at {_at(parts_at, axis)}"
    verdict = [f"The runs {outcome}: {metric} may differ from {first} by {100 * tolerance:g}%."] * bool(judged)
    verdict += [
        *(sentence for _, sentence in judged),
        *(f"{name} shares no count of tokens with {first}." for name in apart),
    ]
    best, endings = rank_endings(named)

    stem = prefix / "compare" if prefix.is_dir() else str(prefix).removesuffix(".csv").removesuffix(".html")
    table, page, verdict = Path(f"{stem}.csv"), Path(f"{stem}.html"), verdict + endings
    with writing("compare", [table, page], force):
        write_table(table, [axis, *curves], _rows(list(curves.values())))
        write_atomically(page, comparison_page(metric, verdict, curves, differences, tolerance, parts_at, axis))
    found = {"agree": parts_at is None and not apart, "parts_at": parts_at, "runs": results, "best": best}
    return found | {"verdict": verdict, "csv": str(table), "page": str(page)}
