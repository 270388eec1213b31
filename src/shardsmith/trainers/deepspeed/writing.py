"""Turns native settings into changes to DeepSpeed's JSON. A change is a dotted path and a value; None removes a key."""

import math
from collections.abc import Mapping
from typing import Any

from shardsmith.config.documents import nest
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten
from shardsmith.trainers.common.offloading import DEVICE, OLD_SWITCH, SECTION, changed_offload
from shardsmith.trainers.common.reading import Groups
from shardsmith.trainers.deepspeed import tables

_GLOBAL_BATCH = tables.SETTINGS["train.global_batch"].name


def applies_at(option: str, stage: int) -> bool:
    """Tell whether an option, given as a path in the JSON, has any effect at this ZeRO stage."""
    if not option.startswith("zero_optimization."):
        return True
    if "stage3_" in option or "offload_param" in option:
        return stage >= 3
    return stage >= 1


def layout_changes(config: AnyConfig, layout: Layout | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes that make the JSON `settings` train in this layout. Without one, only the batch is set."""
    global_batch = config.train.global_batch
    if layout is None:
        return {_GLOBAL_BATCH: global_batch}

    changes = _search_removals(settings)
    layout_options = dict(layout.options)
    changes |= {name: value for name, value in config.backend.options.items() if name not in layout_options}
    changes |= _offload_changes(config, layout, settings)
    changes |= layout.set_options
    changes[_GLOBAL_BATCH] = global_batch
    changes[tables.MICRO_BATCH] = layout.micro_batch
    changes[tables.ACCUMULATION] = layout.num_micro_batches(global_batch)
    changes[tables.STAGE] = layout.zero
    return changes


def _search_removals(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes that leave a JSON that trains: no list of values to search, and no `autotuning` block."""
    zero_options = flatten({"zero_optimization": settings.get("zero_optimization") or {}})
    searched = [name for name, value in zero_options.items() if isinstance(value, list)]
    return dict.fromkeys([*searched, "autotuning", "autotuning_config"])


def _offload_changes(config: AnyConfig, layout: Layout, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the changes that make the JSON offload what the layout does, and nothing that its stage cannot."""
    changes: dict[str, Any] = {}
    if layout.zero < 3:
        changes["zero_optimization.offload_param"] = None
    should_offload = changed_offload(config, layout, settings)  # None where the JSON needs no change
    if should_offload is False or layout.zero < 1:
        changes[SECTION] = None
        changes[OLD_SWITCH] = None
    elif should_offload:
        changes[DEVICE] = "cpu"
        changes[f"{SECTION}.pin_memory"] = True
    return changes


def engine_groups(config: AnyConfig) -> Groups:
    """Return the groups of keys that every trainer on DeepSpeed's engine has: precision, loss scale and clipping."""
    train = config.train
    is_fp16 = train.precision == "fp16"
    is_bf16 = train.precision == "bf16"
    return {
        "precision": {
            tables.FP16_ENABLED: True if is_fp16 else None,
            tables.BF16_ENABLED: True if is_bf16 else None,
            # The other ways to ask for bf16 are removed.
            "bfloat16": None,
            "fp16.type": None,
        },
        "scale": {
            tables.SCALE_POWER: round(math.log2(train.loss_scale)) if is_fp16 else None,
            tables.SETTINGS["train.loss_scale_window"].name: train.loss_scale_window if is_fp16 else None,
        },
        "clipping": {tables.SETTINGS["train.clip_grad"].name: train.clip_grad},
    }


def optimizer_keys(config: AnyConfig, optimizer_type: str, with_weight_decay: bool) -> dict[str, Any]:
    """Return the keys of the `optimizer` section, for one of DeepSpeed's types of Adam."""
    keys: dict[str, Any] = {tables.OPTIMIZER_TYPE: optimizer_type}
    for native_key, plain in tables.OPTIMIZER.items():
        if native_key == "optimizer.betas":
            keys[plain.name] = list(config.optimizer.betas)
        elif native_key != "optimizer.weight_decay" or with_weight_decay:
            keys[plain.name] = config.value(native_key)
    return keys


def _scheduler_section(config: AnyConfig) -> dict[str, Any] | None:
    """Return the whole `scheduler` section, or None if the rate never changes. A schedule that it lacks is linear."""
    optimizer = config.optimizer
    if optimizer.schedule == "constant" and not optimizer.warmup_steps:
        return None

    scheduler_type = tables.SCHEDULER_TYPES.get(optimizer.schedule, tables.SCHEDULER_TYPES["linear"])
    keys: dict[str, Any] = {tables.SCHEDULER_TYPE: scheduler_type}
    for native_key in ("optimizer.warmup_steps", "optimizer.warmup_style"):
        keys[tables.SCHEDULER[native_key].name] = config.value(native_key)
    if optimizer.schedule != "constant":
        keys[tables.SCHEDULER["optimizer.decay_steps"].name] = optimizer.decay_steps or config.train.steps
    if optimizer.schedule == "cosine":
        peak_lr = optimizer.lr or 1
        for native_key, plain in tables.COSINE_RATIOS.items():
            keys[plain.name] = config.value(native_key) / peak_lr
    else:
        keys[tables.WARMUP_MIN_LR] = optimizer.warmup_lr
        keys[tables.WARMUP_MAX_LR] = optimizer.lr
    return nest(keys)["scheduler"]


def setting_groups(config: AnyConfig) -> Groups:
    """Return the JSON's keys for everything but the layout, in groups that are rewritten together."""
    return engine_groups(config) | {
        "optimizer": optimizer_keys(config, "AdamW", with_weight_decay=True),
        "scheduler": {"scheduler": _scheduler_section(config)},
    }
