"""A metric by step or by tokens, from one of our runs or from another trainer's TensorBoard events."""

import math
from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from shardsmith.config.stored import read_stored
from shardsmith.errors import InputError
from shardsmith.files import LineFollower, last_lines
from shardsmith.run_folder import RunFolder


class Curve(NamedTuple):
    """Arrays, since a long run has millions of steps."""

    steps: np.ndarray  # rising
    values: np.ndarray  # NaN where a step's value was not finite

    @classmethod
    def of(cls, steps: Sequence[int], values: Sequence[float]) -> "Curve":
        """Of a step that stands twice, the later counts."""
        unique, places = np.unique(np.asarray(steps, np.int64)[::-1], return_index=True)
        return cls(unique, np.asarray(values, np.float64)[::-1][places])


# Megatron-LM's, Megatron-DeepSpeed's and NeoX's names for ours.
_TAGS = {
    "loss": ["lm loss", "lm-loss-training/lm loss", "train/lm_loss"],
    "val_loss": ["lm loss validation", "lm-loss-validation/lm loss validation", "validation/lm_loss"],
    "grad_norm": ["grad-norm", "grad-norm/grad-norm"],
    "lr": ["learning-rate", "learning-rate/learning-rate", "train/learning_rate"],
}


def read_curve(path: Path, metric: str, axis: str = "step") -> Curve:
    metrics = path if path.suffix == ".jsonl" else RunFolder(path).metrics
    if axis != "step" and not metrics.is_file():
        raise InputError(f"{path} is not one of our runs, so its tokens are not known. Compare by step.")
    curve, names = _from_metrics(metrics, metric, axis) if metrics.is_file() else _from_events(path, metric)
    if not len(curve.steps):
        raise InputError(f"{path} has no values of {metric!r}. It has: {', '.join(sorted(names)[:30]) or 'none'}.")
    return curve


def _lines(path: Path, until: float = math.inf) -> Iterator[tuple[dict[str, Any], int | None]]:
    """A branch's come after its parent's, as far as that is still there. Each comes with its run's sequence length."""
    folder = RunFolder(path.parent)
    if (parent := folder.read_parent()) and not parent.weights_only and parent.step < until:
        yield from _lines(RunFolder(Path(parent.run)).metrics, parent.step)
    config = read_stored(folder) if folder.config.exists() else None
    for line in LineFollower(path):
        if not isinstance(line, dict) or not isinstance(line.get("step"), int):
            raise InputError(f"{path} is not a run's metrics: it has a line with no step.")
        if line["step"] > until:
            return
        for name, loss in (line.get("val_losses") or {}).items():
            line[f"val_losses/{name}"] = loss
        yield line, config.data.seq_len if config else None


def _from_metrics(path: Path, metric: str, axis: str) -> tuple[Curve, set[str]]:
    steps, values, names = array("q"), array("d"), set()
    for line, seq_len in _lines(path):
        if not steps:  # only an error lists them
            names |= {key for key, value in line.items() if isinstance(value, int | float)}
        is_number = isinstance(line.get(metric), int | float)
        if is_number or (metric in ("loss", "grad_norm") and line.get("tokens_per_second")):  # computed, and yet null
            if axis != "step" and "consumed_tokens" not in line and not (seq_len and "consumed_samples" in line):
                raise InputError(f"{path} does not count its tokens. Compare by step.")
            steps.append(
                line["step"]
                if axis == "step"
                else line.get("consumed_tokens", (seq_len or 0) * line["consumed_samples"])
            )
            values.append(line[metric] if is_number else math.nan)
    return Curve.of(steps, values), names


def last_losses(path: Path) -> tuple[int, dict[str, float]] | None:
    """The step of one of our runs' last validation, and its losses by source, with `val_loss` for the whole set."""
    metrics, found = path if path.suffix == ".jsonl" else RunFolder(path).metrics, None
    for lines in (last_lines(metrics), LineFollower(metrics)):
        for line in lines:
            losses = {"val_loss": line.get("val_loss")} | (line.get("val_losses") or {})
            if losses := {name: loss for name, loss in losses.items() if loss is not None}:
                found = line["step"], losses
        if found:
            break
    return found


def _from_events(path: Path, metric: str) -> tuple[Curve, set[str]]:
    """A resumed run has a file per start. From its first step on, a later start replaces an earlier one."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    if not (files := [path] if path.is_file() else sorted(path.rglob("*tfevents*"))):
        raise InputError(f"{path} has neither a metrics.jsonl nor TensorBoard events.")
    curves: dict[Path, tuple[array[int], array[float]]] = defaultdict(lambda: (array("q"), array("d")))
    names, wanted = set(), [metric, *_TAGS.get(metric, [])]
    for file in files:
        steps, values = curves[file.parent]
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                names.add(value.tag)
                if value.tag in wanted:
                    kept = bisect_left(steps, event.step)
                    del steps[kept:], values[kept:]
                    steps.append(event.step)
                    values.append(make_ndarray(value.tensor).item() if value.HasField("tensor") else value.simple_value)
    if len(folders := [folder for folder, (steps, _) in curves.items() if steps]) > 1:
        raise InputError(f"{path} holds several runs, such as {folders[0]} and {folders[1]}. Name each.")
    return Curve.of(*curves[folders[0]]) if folders else Curve.of([], []), names
