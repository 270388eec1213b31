"""`compare`."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardsmith.errors import InputError
from shardsmith.files import write_atomically, write_csv
from shardsmith.report.comparison import comparison_page
from shardsmith.report.curves import Curve, read_curve


def _differences(reference: Curve, other: Curve) -> Curve:
    """Relative, at the steps that both have. A value that is not finite agrees with nothing."""

    def apart(ours: float, theirs: float) -> float:
        if not math.isfinite(ours + theirs):
            return math.inf
        return abs(theirs - ours) / abs(ours) if ours else math.inf if theirs else 0

    return {step: apart(value, other[step]) for step, value in reference.items() if step in other}


def _judge(name: str, differences: Curve, tolerance: float) -> tuple[dict[str, Any], str]:
    steps, worst = list(differences), max(differences, key=differences.__getitem__)
    parts_at = next((step for step in steps if differences[step] > tolerance), None)
    largest = differences[worst] if math.isfinite(differences[worst]) else None
    outcome = "agrees" if parts_at is None else f"parts at step {parts_at}"
    size = "is not finite" if largest is None else f"is {100 * largest:.3g}%"
    sentence = (
        f"{name} {outcome}. Over {len(steps):,} shared steps from {steps[0]} to {steps[-1]}, "
        f"the largest difference {size}, at step {worst}."
    )
    figures = {"shared_steps": len(steps), "largest_difference": largest, "largest_at": worst}
    return {"run": name, "agrees": parts_at is None, "parts_at": parts_at} | figures, sentence


def compare(runs: Sequence[Path], metric: str, tolerance: float, prefix: Path) -> dict[str, Any]:
    """Holds each run against the first."""
    if len(set(runs)) != len(runs) or len(runs) < 2:
        raise InputError("Give two or more different runs to compare.")
    curves = {f"./{run}" if str(run) == "step" else str(run): read_curve(run, metric) for run in runs}
    first, *others = curves
    differences = {name: _differences(curves[first], curves[name]) for name in others}
    for name in [name for name in others if not differences[name]]:
        raise InputError(f"{first} and {name} have {metric!r} at no step in common.")
    results, sentences = zip(*(_judge(name, differences[name], tolerance) for name in others), strict=True)
    parts_at = min((result["parts_at"] for result in results if not result["agrees"]), default=None)
    outcome = "agree" if parts_at is None else f"part at step {parts_at}"
    verdict = [f"The runs {outcome}: {metric} may differ from {first} by {100 * tolerance:g}%.", *sentences]

    stem = (
        prefix / "compare"
        if prefix.is_dir()
        else prefix.with_suffix("")
        if prefix.suffix in (".csv", ".html")
        else prefix
    )
    table, page = Path(f"{stem}.csv"), Path(f"{stem}.html")
    steps = sorted({step for curve in curves.values() for step in curve})
    write_csv(table, [{"step": step} | {name: curve.get(step) for name, curve in curves.items()} for step in steps])
    write_atomically(page, comparison_page(metric, verdict, curves, differences, tolerance, parts_at))
    files = {"csv": str(table), "page": str(page)}
    return {"agree": parts_at is None, "parts_at": parts_at, "runs": list(results), "verdict": verdict} | files
