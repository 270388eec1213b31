"""When no layout fits: what would."""

from collections.abc import Mapping
from dataclasses import replace

from shardsmith.config.layout import Allowed, Layout
from shardsmith.planner.hardware import built_in, built_in_names
from shardsmith.planner.predictor import Prediction, Predictor
from shardsmith.planner.setting import Setting
from shardsmith.planner.survey import survey

MAX_DEVICES = 2**15
_MIN_SEQUENCE = 128
_WORTH_SAYING = 1.05


def with_devices(setting: Setting, count: int) -> Setting:
    """The same job on another number of devices. Nodes keep their size, or grow to the profile's."""
    node = max(setting.work.devices_per_node, setting.hardware.devices_per_node)
    if setting.work.num_devices > setting.work.devices_per_node:
        node = setting.work.devices_per_node
    per_node = count if setting.on_cpu else min(count, node)
    return replace(setting, work=setting.work._replace(num_devices=count, devices_per_node=per_node))


def _fits(setting: Setting, allowed: Allowed) -> bool:
    return any(one.fits for one in survey(Predictor(setting), allowed, effort=100).values())


def what_fp8_would_gain(predictor: Predictor, layout: Layout, offered: list[str | None] | None) -> str | None:
    """The user chooses it, since it changes the numbers. `offered` is the trainer's recipes, unless it has all."""
    setting = predictor.setting
    if setting.fp8 or setting.precision != "bf16" or setting.on_cpu:
        return None
    recipes = [recipe for recipe in setting.hardware.fp8_recipes if offered is None or recipe in offered]
    in_fp8 = [replace(setting, fp8=recipe) for recipe in recipes]
    # Where experts are launched one by one, the gain hangs on the host's speed, and is not promised.
    chosen = next((one for one in in_fp8 if not one.loops_over_experts), None)
    if chosen is None:
        return None
    gain = predictor.predict(layout).step_seconds / Predictor(chosen).predict(layout).step_seconds
    if gain < _WORTH_SAYING:
        return None
    return (
        f"With train.fp8={chosen.fp8}, which changes the numbers, the pick is predicted to be {gain:.2f} times as fast."
    )


def what_would_fit(predictor: Predictor, allowed: Allowed, found: Mapping[Layout, Prediction]) -> list[str]:
    setting, work = predictor.setting, predictor.setting.work
    layout, least = min(found.items(), key=lambda item: item[1].fullness)
    lines = [f"No layout fits. The thriftiest, {layout}, needs {least.need}."]
    if least.fit == "doubtful":
        lines.append("That is within the planner's error, so `tune` would try it.")
    changes = []
    if allowed and _fits(setting, {}):
        changes.append("a wider tune.space")
    if setting.memory_limit_gib and _fits(replace(setting, memory_limit_gib=None), allowed):
        changes.append("a higher cluster.memory_limit_gib")
    if least.host_gib <= least.host_room_gib and (
        hosted := [one.host_gib for one in found.values() if one.peak_gib <= one.room_gib]
    ):
        changes.append(f"{min(hosted):.3g} GiB of the host's memory per device, for layout.offload=optimizer")
    counts = [work.num_devices * 2**doublings for doublings in range(1, 16)]
    if count := next((n for n in counts if n <= MAX_DEVICES and _fits(with_devices(setting, n), allowed)), None):
        changes.append(f"{count} devices")
    if (
        setting.precision == "fp32"
        and "bf16" in setting.hardware.tflops
        and _fits(replace(setting, precision="bf16"), allowed)
    ):
        changes.append("train.precision=bf16")
    if setting.moment_bytes == 4 and setting.traits.is_ours and _fits(replace(setting, moment_bytes=2), allowed):
        changes.append("optimizer.state_precision=bf16")
    seq_len = work.shape.seq_len
    while (seq_len := seq_len // 2) >= _MIN_SEQUENCE:
        shorter = Predictor(replace(setting, work=work._replace(shape=work.shape.changed(seq_len=seq_len))))
        if shorter.peak_gib(layout) <= shorter.room_gib_for(layout):
            changes.append(f"data.seq_len={seq_len}")
            break
    if not setting.on_cpu and not setting.memory_limit_gib:
        usable = [one for one in map(built_in, built_in_names()) if setting.precision in one.tflops]
        usable = [one for one in usable if setting.fp8 in (None, *one.fp8_recipes)]
        larger = [
            one for one in usable if Predictor(replace(setting, profile=one)).room_gib_for(layout) >= least.peak_gib
        ]
        changes += [f"cluster.hardware={min(larger, key=lambda one: one.memory_gib).name}"] if larger else []
    remedy = f"It would fit with any one of: {'; '.join(changes)}."
    return [*lines, remedy if changes else "No single change of devices, precision or sequence length is enough."]
