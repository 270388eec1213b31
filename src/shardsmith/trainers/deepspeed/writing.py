"""From native settings to changes in DeepSpeed's JSON, by dotted path. None removes a key."""

import math
from collections.abc import Mapping
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten
from shardsmith.trainers.common.offloading import DEVICE, OLD_SWITCH, SECTION, changed_offload
from shardsmith.trainers.common.reading import Groups
from shardsmith.trainers.deepspeed.autotuning import ACCUMULATION, MICRO_BATCH, STAGE


def applies_at(option: str, stage: int) -> bool:
    if not option.startswith("zero_optimization."):
        return True
    return stage >= (3 if "stage3_" in option or "offload_param" in option else 1)


def layout_changes(config: AnyConfig, layout: Layout | None, settings: Mapping[str, Any]) -> dict[str, Any]:
    """Leaves a JSON that trains: no `autotuning` block, and no list of values to search."""
    if layout is None:
        return {"train_batch_size": config.train.global_batch}
    flat = flatten({"zero_optimization": settings.get("zero_optimization") or {}})
    changes: dict[str, Any] = {name: None for name, value in flat.items() if isinstance(value, list)}
    changes |= dict.fromkeys(["autotuning", "autotuning_config"])
    changes |= {name: value for name, value in config.backend.options.items() if name not in dict(layout.options)}
    if layout.zero < 3:
        changes["zero_optimization.offload_param"] = None
    if (is_offloaded := changed_offload(config, layout, settings)) is False or layout.zero < 1:
        changes |= dict.fromkeys([SECTION, OLD_SWITCH])
    elif is_offloaded:
        changes |= {DEVICE: "cpu", f"{SECTION}.pin_memory": True}
    return (
        changes
        | layout.set_options
        | {
            "train_batch_size": config.train.global_batch,
            MICRO_BATCH: layout.micro_batch,
            ACCUMULATION: layout.num_micro_batches(config.train.global_batch),
            STAGE: layout.zero,
        }
    )


def engine_groups(config: AnyConfig) -> Groups:
    train = config.train
    is_fp16 = train.precision == "fp16"
    return {
        "precision": {
            "fp16.enabled": is_fp16 or None,
            "bf16.enabled": train.precision == "bf16" or None,
            **dict.fromkeys(["bfloat16", "fp16.type"]),
        },
        "scale": {
            "fp16.initial_scale_power": round(math.log2(train.loss_scale)) if is_fp16 else None,
            "fp16.loss_scale_window": train.loss_scale_window if is_fp16 else None,
        },
        "clipping": {"gradient_clipping": train.clip_grad},
    }


def adam(config: AnyConfig, kind: str) -> dict[str, Any]:
    settings = config.optimizer
    values = {"lr": settings.lr, "betas": list(settings.betas), "eps": settings.eps}
    return {"optimizer.type": kind} | {f"optimizer.params.{name}": value for name, value in values.items()}


def setting_groups(config: AnyConfig) -> Groups:
    """All but the layout."""
    settings = config.optimizer
    params: dict[str, Any] = {"warmup_num_steps": settings.warmup_steps, "warmup_type": settings.warmup_style}
    if settings.schedule != "constant":
        params["total_num_steps"] = settings.decay_steps or config.train.steps
    if settings.schedule == "cosine":
        peak = settings.lr or 1
        params |= {"warmup_min_ratio": settings.warmup_lr / peak, "cos_min_ratio": settings.min_lr / peak}
    else:
        params |= {"warmup_min_lr": settings.warmup_lr, "warmup_max_lr": settings.lr}
    kind = {"constant": "WarmupLR", "cosine": "WarmupCosineLR"}.get(settings.schedule, "WarmupDecayLR")
    is_flat = settings.schedule == "constant" and not settings.warmup_steps
    return engine_groups(config) | {
        "optimizer": adam(config, "AdamW") | {"optimizer.params.weight_decay": settings.weight_decay},
        "scheduler": {"scheduler": None if is_flat else {"type": kind, "params": params}},
    }
