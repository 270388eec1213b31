"""The fewest devices on which a job ends in time."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from shardsmith.config.layout import Allowed, Layout, divisors
from shardsmith.errors import RunError
from shardsmith.planner.advice import MAX_DEVICES, with_devices
from shardsmith.planner.choice import pick
from shardsmith.planner.predictor import Predictor
from shardsmith.planner.setting import Setting
from shardsmith.planner.survey import survey

_EFFORT = 600  # layouts for each count
_LUCK = 1.1  # a count may use its devices this much better than any that was tried
_MOST_TRIED = 24


class Answer(NamedTuple):
    predictor: Predictor
    layout: Layout
    step_seconds: float


def _counts(setting: Setting) -> Iterator[int]:
    """Whole nodes, or a part of one, that the batch and the layers can be spread over."""
    node, shape = with_devices(setting, MAX_DEVICES).work.devices_per_node, setting.shape
    widths = {tp * 2**cp for tp in divisors(shape.heads) for cp in range(7)}
    spreads = {
        dp * width for dp in divisors(setting.work.global_batch) for width in widths if dp * width <= MAX_DEVICES
    }
    counts = {spread * pp for spread in spreads for pp in range(1, min(shape.layers, MAX_DEVICES // spread) + 1)}
    return (count for count in sorted(counts) if count < node or count % node == 0)


def fewest_devices(setting: Setting, allowed: Allowed, step_seconds: float) -> Answer:
    """It doubles the devices until a step is short enough, and then tries the counts below that could do too."""
    answers: dict[int, Answer] = {}

    def is_enough(count: int) -> bool:
        found = survey(predictor := Predictor(with_devices(setting, count)), allowed, _EFFORT)
        if found and found[layout := pick(found)].fits:
            answers[count] = Answer(predictor, layout, found[layout].step_seconds)
        return count in answers and answers[count].step_seconds <= step_seconds

    peak = setting.hardware.fp8_flops(setting.fp8) if setting.fp8 else setting.hardware.peak_flops(setting.precision)
    least = setting.shape.step_flops(setting.work.global_batch) / 2 / peak / step_seconds  # kernels skip masked scores
    counts = [count for count in _counts(setting) if count >= least]
    doublings = [count for count in counts if count & (count - 1) == 0]
    enough = next(filter(is_enough, doublings), None)
    for _ in range(_MOST_TRIED):
        thriftiest = min((count * one.step_seconds for count, one in answers.items()), default=math.inf)
        counts = [count for count in counts if count * step_seconds * _LUCK >= thriftiest and count not in doublings]
        if not counts or counts[0] > (enough or math.inf):
            break
        if is_enough(count := counts[0]):
            return answers[count]
        counts = [one for one in counts if one > 1.015 * count]
    if enough:
        return answers[enough]
    message = f"No number of devices up to {MAX_DEVICES:,} is predicted to meet the deadline."
    if answers:
        count, best = min(answers.items(), key=lambda item: item[1].step_seconds)
        message += f" The nearest is {count:,}, which take {best.step_seconds / step_seconds:.2f} times as long."
    raise RunError(f"{message} Raise --days, or train.global_batch, which limits how far a step can be spread.")
