"""A metric by step, from one of our runs or from another trainer's TensorBoard events."""

import math
from collections import defaultdict
from pathlib import Path

from shardsmith.errors import InputError
from shardsmith.files import LineFollower
from shardsmith.run_folder import RunFolder

Curve = dict[int, float]  # NaN where a step's value was not finite

# Megatron-LM's, Megatron-DeepSpeed's and NeoX's names for ours.
_TAGS = {
    "loss": ["lm loss", "lm-loss-training/lm loss", "train/lm_loss"],
    "val_loss": ["lm loss validation", "lm-loss-validation/lm loss validation", "validation/lm_loss"],
    "grad_norm": ["grad-norm", "grad-norm/grad-norm"],
    "lr": ["learning-rate", "learning-rate/learning-rate", "train/learning_rate"],
}


def read_curve(path: Path, metric: str) -> Curve:
    metrics = path if path.suffix == ".jsonl" else RunFolder(path).metrics
    curve, names = _from_metrics(metrics, metric) if metrics.is_file() else _from_events(path, metric)
    if not curve:
        raise InputError(f"{path} has no values of {metric!r}. It has: {', '.join(sorted(names)[:30]) or 'none'}.")
    return dict(sorted(curve.items()))


def _from_metrics(path: Path, metric: str) -> tuple[Curve, set[str]]:
    curve, names = {}, set()
    for line in LineFollower(path).read_new():
        if not isinstance(line, dict) or not isinstance(line.get("step"), int):
            raise InputError(f"{path} is not a run's metrics: it has a line with no step.")
        names |= {key for key, value in line.items() if isinstance(value, int | float)}
        if isinstance(line.get(metric), int | float):
            curve[line["step"]] = line[metric]
        elif metric in ("loss", "grad_norm") and line.get("tokens_per_second"):  # computed, and yet null
            curve[line["step"]] = math.nan
    return curve, names


def _from_events(path: Path, metric: str) -> tuple[Curve, set[str]]:
    """A resumed run has a file per start. From its first step on, a later start replaces an earlier one."""
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
    from tensorboard.util.tensor_util import make_ndarray

    if not (files := [path] if path.is_file() else sorted(path.rglob("*tfevents*"))):
        raise InputError(f"{path} has neither a metrics.jsonl nor TensorBoard events.")
    curves: dict[Path, Curve] = defaultdict(dict)
    names, wanted = set(), [metric, *_TAGS.get(metric, [])]
    for file in files:
        curve, last_step = curves[file.parent], math.inf
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                names.add(value.tag)
                if value.tag in wanted:
                    for redone in [step for step in curve if step >= event.step] if event.step <= last_step else []:
                        del curve[redone]
                    is_tensor, last_step = value.HasField("tensor"), event.step
                    curve[event.step] = make_ndarray(value.tensor).item() if is_tensor else value.simple_value
    if len(folders := [folder for folder, curve in curves.items() if curve]) > 1:
        raise InputError(f"{path} holds several runs, such as {folders[0]} and {folders[1]}. Name each.")
    return curves[folders[0]] if folders else {}, names
