"""Which trainer a config means, and the layout values that it has at all."""

import re
from typing import Any, Literal

from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.settings import AnyConfig

Trainer = Literal["native", "megatron", "megatron-deepspeed", "neox", "deepspeed", "command"]

NAMES: dict[Trainer, str] = {
    "native": "Shardsmith's trainer",
    "megatron": "Megatron-LM",
    "megatron-deepspeed": "Megatron-DeepSpeed",
    "neox": "GPT-NeoX",
    "deepspeed": "your DeepSpeed script",
    "command": "your command",
}
PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w.]*)\}")
_ON_DEEPSPEED: dict[str, list[Any]] = {
    "shard_size": [None],
    "schedule": ["1f1b"],
    "virtual_stages": [1],
    "recompute_method": ["uniform"],
}
OFFERED: dict[Trainer, dict[str, list[Any]]] = {
    "megatron": {"zero": [0, 1], "shard_size": [None], "schedule": ["1f1b", "interleaved"]},
    "megatron-deepspeed": _ON_DEEPSPEED | {"schedule": ["1f1b", "zero_bubble"]},
    "neox": _ON_DEEPSPEED | {"cp": [1], "ep": [1], "recompute": ["none", "full"]},
}


def trainer_of(config: AnyConfig) -> Trainer:
    backend = config.backend
    return "megatron-deepspeed" if backend.kind == "megatron" and "--deepspeed" in backend.args else backend.kind


def template_names(config: AnyConfig) -> list[str]:
    return PLACEHOLDER.findall(" ".join([*config.backend.args, *config.backend.env.values()]))


def fixed_keys(config: AnyConfig) -> list[str]:
    """The keys that there is no way to tell this trainer."""
    if config.backend.kind == "deepspeed":
        return [key for key in KEYS if key not in ("dp", "micro_batch", "zero")]
    if config.backend.kind == "command":
        names = {"dp", *(name.replace("accumulation", "micro_batch") for name in template_names(config))}
        return [key for key in KEYS if key not in names]
    return []


def allowed_values(config: AnyConfig) -> dict[str, list[Any]]:
    """`tune.space`, within what can be changed."""
    space, own = config.tune.space.model_dump(exclude_none=True), Layout.of(config)
    fixed = {key: [getattr(own, key)] for key in fixed_keys(config)}
    for key, values in fixed.items():
        if space.get(key, values) != values:
            remedy = f"Put {{{key}}} in backend.args." if config.backend.kind == "command" else "Remove it."
            raise config.blame(f"tune.space.{key}", f"cannot be told to {NAMES[trainer_of(config)]}. {remedy}")
    return space | fixed
