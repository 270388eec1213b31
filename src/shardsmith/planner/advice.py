"""Advice on changes to a job: which would make a layout fit, and what FP8 would gain."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from shardsmith.config.layout import Allowed, Layout
from shardsmith.planner.hardware import Hardware, built_in, built_in_names
from shardsmith.planner.predictor import Prediction, Predictor
from shardsmith.planner.setting import FP32_BYTES, HALF_BYTES, Setting
from shardsmith.planner.survey import survey

MAX_DEVICES = 2**15
_MIN_SEQ_LEN = 128  # that is ever suggested
_MIN_SPEEDUP = 1.05  # that is worth a suggestion
_FIT_EFFORT = 100  # layouts to predict, where it only matters whether any fits


def with_devices(setting: Setting, count: int) -> Setting:
    """Return the same job on another number of devices.

    A job on several nodes keeps its devices per node. A job on one node may be using only a part of it, so its node may
    grow to the profile's size. On the CPU, all ranks stay on one machine.
    """
    work = setting.work
    if work.num_devices > work.devices_per_node:
        node_size = work.devices_per_node
    else:
        node_size = max(work.devices_per_node, setting.hardware.devices_per_node)
    per_node = count if setting.on_cpu else min(count, node_size)
    return replace(setting, work=work._replace(num_devices=count, devices_per_node=per_node))


def what_fp8_would_gain(predictor: Predictor, layout: Layout, offered: list[str | None] | None) -> str | None:
    """Return a sentence on how much faster the layout would be in FP8, if that is worth saying.

    FP8 is left to the user, since it changes the numbers. `offered` is the trainer's recipes, or None if it has all.
    """
    setting = predictor.setting
    if setting.fp8 or setting.precision != "bf16" or setting.on_cpu:
        return None
    recipes = [recipe for recipe in setting.hardware.fp8_recipes if offered is None or recipe in offered]
    candidates = (replace(setting, fp8=recipe) for recipe in recipes)
    # Where experts are launched one by one, the gain hangs on the host's speed, and is not promised.
    in_fp8 = next((candidate for candidate in candidates if not candidate.loops_over_experts), None)
    if in_fp8 is None:
        return None
    speedup = predictor.predict(layout).step_seconds / Predictor(in_fp8).predict(layout).step_seconds
    if speedup < _MIN_SPEEDUP:
        return None
    return (
        f"With train.fp8={in_fp8.fp8}, which changes the numbers, "
        f"the pick is predicted to be {speedup:.2f} times as fast."
    )


def what_would_fit(predictor: Predictor, allowed: Allowed, predictions: Mapping[Layout, Prediction]) -> list[str]:
    """Return sentences for a job of which no layout fits: what it needs, and the single changes that would do.

    `predictions` is the survey of the `allowed` layouts. The *thriftiest* is the one that takes the least of its room.
    """
    thriftiest = min(predictions, key=lambda layout: predictions[layout].fullness)
    least = predictions[thriftiest]
    lines = [f"No layout fits. The thriftiest, {thriftiest}, needs {least.need}."]
    if least.fit == "doubtful":
        lines.append("That is within the planner's error, so `tune` would try it.")

    setting = predictor.setting
    changes = list(_looser_limits(setting, allowed))
    if (host_gib := _host_gib_that_fits(predictions, least)) is not None:
        changes.append(f"{host_gib:.3g} GiB of the host's memory per device, for layout.offload=optimizer")
    if num_devices := _more_devices_that_fit(setting, allowed):
        changes.append(f"{num_devices} devices")
    changes += _narrower_types(setting, allowed)
    if seq_len := _shorter_sequence_that_fits(setting, thriftiest):
        changes.append(f"data.seq_len={seq_len}")
    if card := _smallest_card_that_fits(setting, thriftiest, least.peak_gib):
        changes.append(f"cluster.hardware={card.name}")

    if changes:
        lines.append(f"It would fit with any one of: {'; '.join(changes)}.")
    else:
        lines.append("No single change of devices, precision or sequence length is enough.")
    return lines


def _any_layout_fits(setting: Setting, allowed: Allowed) -> bool:
    predictions = survey(Predictor(setting), allowed, _FIT_EFFORT)
    return any(prediction.fits for prediction in predictions.values())


def _looser_limits(setting: Setting, allowed: Allowed) -> Iterator[str]:
    """Name those of the user's own limits without which a layout would fit."""
    if allowed and _any_layout_fits(setting, {}):
        yield "a wider tune.space"
    if setting.memory_limit_gib and _any_layout_fits(replace(setting, memory_limit_gib=None), allowed):
        yield "a higher cluster.memory_limit_gib"


def _host_gib_that_fits(predictions: Mapping[Layout, Prediction], least: Prediction) -> float | None:
    """Return the least of the host's memory with which a layout would fit on the device."""
    if least.host_gib > least.host_room_gib:  # the advice has already said what the thriftiest layout needs there
        return None
    fitting_on_device = [
        prediction for prediction in predictions.values() if prediction.peak_gib <= prediction.room_gib
    ]
    return min((prediction.host_gib for prediction in fitting_on_device), default=None)


def _more_devices_that_fit(setting: Setting, allowed: Allowed) -> int | None:
    """Double the number of devices until a layout fits."""
    count = 2 * setting.work.num_devices
    while count <= MAX_DEVICES:
        if _any_layout_fits(with_devices(setting, count), allowed):
            return count
        count *= 2
    return None


def _narrower_types(setting: Setting, allowed: Allowed) -> Iterator[str]:
    """Name the changes from fp32 to bf16 with which a layout would fit."""
    can_narrow_precision = setting.precision == "fp32" and "bf16" in setting.hardware.tflops
    if can_narrow_precision and _any_layout_fits(replace(setting, precision="bf16"), allowed):
        yield "train.precision=bf16"
    can_narrow_moments = setting.moment_bytes == FP32_BYTES and setting.traits.updates_in_portions
    if can_narrow_moments and _any_layout_fits(replace(setting, moment_bytes=HALF_BYTES), allowed):
        yield "optimizer.state_precision=bf16"


def _shorter_sequence_that_fits(setting: Setting, layout: Layout) -> int | None:
    """Halve the sequence length until this layout fits."""
    seq_len = setting.shape.seq_len // 2
    while seq_len >= _MIN_SEQ_LEN:
        work = setting.work._replace(shape=setting.shape.changed(seq_len=seq_len))
        predictor = Predictor(replace(setting, work=work))
        if predictor.peak_gib(layout) <= predictor.room_gib_for(layout):
            return seq_len
        seq_len //= 2
    return None


def _smallest_card_that_fits(setting: Setting, layout: Layout, peak_gib: float) -> Hardware | None:
    """Return the built-in profile with the least memory that has the job's types, and room for this layout's peak."""
    if setting.on_cpu or setting.memory_limit_gib:
        return None
    large_enough = []
    for name in built_in_names():
        card = built_in(name)
        has_types = setting.precision in card.tflops and setting.fp8 in (None, *card.fp8_recipes)
        if has_types and Predictor(replace(setting, profile=card)).room_gib_for(layout) >= peak_gib:
            large_enough.append(card)
    return min(large_enough, key=lambda card: card.memory_gib, default=None)
