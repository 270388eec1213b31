"""The fewest devices on which a job ends in time."""

import math
from typing import NamedTuple

from shardsmith.config.layout import Allowed, Layout, divisors
from shardsmith.errors import RunError
from shardsmith.planner.advice import MAX_DEVICES, with_devices
from shardsmith.planner.choice import pick
from shardsmith.planner.predictor import Predictor
from shardsmith.planner.setting import Setting
from shardsmith.planner.survey import survey

_EFFORT = 600  # layouts for each count of devices
_CP_SIZES = (1, 2, 4, 8, 16, 32, 64)
_MAX_EFFICIENCY_GAIN = 1.1  # a count may use its devices this much better than any that was tried
_MAX_COUNTS_TRIED = 24  # between the powers of two
_MIN_COUNT_RATIO = 1.015  # a count that is nearer than this to one that failed is not tried


class SizedPlan(NamedTuple):
    """The layout to pick on one number of devices."""

    predictor: Predictor  # of the job on that number
    layout: Layout
    step_seconds: float


def fewest_devices(setting: Setting, allowed: Allowed, step_seconds: float) -> SizedPlan:
    """Plan the job on the fewest devices on which a step takes at most `step_seconds`.

    This doubles the devices until a step is short enough, and then tries the counts below that could do too.
    """
    search = _DeviceSearch(setting, allowed, step_seconds)
    lower_bound = _devices_at_peak_speed(setting, step_seconds)
    counts = [count for count in _possible_counts(setting) if count >= lower_bound]
    powers_of_two = [count for count in counts if count.bit_count() == 1]
    power_of_two = next(filter(search.is_enough, powers_of_two), None)

    limit = power_of_two or math.inf
    in_between = [count for count in counts if count not in powers_of_two and count < limit]
    fewest = search.first_enough(in_between) or power_of_two
    if fewest is None:
        raise _missed_deadline(search.plans, step_seconds)
    return search.plans[fewest]


class _DeviceSearch:
    """Plans one job on various numbers of devices, against a limit on its step time."""

    def __init__(self, setting: Setting, allowed: Allowed, step_seconds: float) -> None:
        self._setting = setting
        self._allowed = allowed
        self._step_seconds = step_seconds
        self.plans: dict[int, SizedPlan] = {}  # for each count that was tried and fits

    def is_enough(self, num_devices: int) -> bool:
        """Plan the job on so many devices, and tell whether it fits and is fast enough."""
        predictor = Predictor(with_devices(self._setting, num_devices))
        predictions = survey(predictor, self._allowed, _EFFORT)
        if not predictions:
            return False
        layout = pick(predictions)
        prediction = predictions[layout]
        if not prediction.fits:
            return False
        self.plans[num_devices] = SizedPlan(predictor=predictor, layout=layout, step_seconds=prediction.step_seconds)
        return prediction.step_seconds <= self._step_seconds

    def first_enough(self, counts: list[int]) -> int | None:
        """Try ascending counts until one is enough. It skips those that the plans so far show to be hopeless.

        It returns None if no count is enough, or if none of the first `_MAX_COUNTS_TRIED` that it tries is.
        """
        for _ in range(_MAX_COUNTS_TRIED):
            counts = [count for count in counts if self._could_be_enough(count)]
            if not counts:
                return None
            smallest = counts[0]
            if self.is_enough(smallest):
                return smallest
            counts = [count for count in counts if count > _MIN_COUNT_RATIO * smallest]
        return None

    def _could_be_enough(self, num_devices: int) -> bool:
        """Tell whether so many devices would do, if they were used a little better than in any plan so far."""
        device_seconds = [count * plan.step_seconds for count, plan in self.plans.items()]
        return num_devices * self._step_seconds * _MAX_EFFICIENCY_GAIN >= min(device_seconds, default=math.inf)


def _devices_at_peak_speed(setting: Setting, step_seconds: float) -> float:
    """Return a number of devices below which not even their peak rate would be enough."""
    if setting.fp8:
        peak_flops = setting.hardware.fp8_flops(setting.fp8)
    else:
        peak_flops = setting.hardware.peak_flops(setting.precision)
    least_flops = setting.shape.step_flops(setting.work.global_batch) / 2  # a safe floor: kernels skip masked scores
    return least_flops / peak_flops / step_seconds


def _possible_counts(setting: Setting) -> list[int]:
    """List the numbers of devices that the batch and the layers can be spread over: whole nodes, or a part of one."""
    node_size = with_devices(setting, MAX_DEVICES).work.devices_per_node
    # A width is a number of devices: tp x cp for one replica of a pipeline stage, and dp x tp x cp for the stage.
    replica_widths = {tp * cp for tp in divisors(setting.shape.heads) for cp in _CP_SIZES}
    stage_widths = {dp * width for dp in divisors(setting.work.global_batch) for width in replica_widths}
    counts: set[int] = set()
    for width in stage_widths:
        max_pp = min(setting.shape.layers, MAX_DEVICES // width)
        counts.update(width * pp for pp in range(1, max_pp + 1))
    return [count for count in sorted(counts) if count < node_size or count % node_size == 0]


def _missed_deadline(plans: dict[int, SizedPlan], step_seconds: float) -> RunError:
    """Make the error for a deadline that no count meets, which names the count that came nearest."""
    message = f"No number of devices up to {MAX_DEVICES:,} is predicted to meet the deadline."
    if plans:
        nearest = min(plans, key=lambda count: plans[count].step_seconds)
        slowdown = plans[nearest].step_seconds / step_seconds
        message += f" The nearest is {nearest:,}, which take {slowdown:.2f} times as long."
    return RunError(f"{message} Raise --days, or train.global_batch, which limits how far a step can be spread.")
