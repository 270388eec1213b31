"""Megatron's flags for FP8, and for the type and the place of the optimizer's state, both ways."""

import re
from collections.abc import Mapping
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.trainers.common.keys import Keys, number, word
from shardsmith.trainers.common.reading import Groups, Reading
from shardsmith.trainers.megatron.editions import Edition

Flags = Mapping[str, Any]

AWARE, OFFLOAD = "use_precision_aware_optimizer", "optimizer_cpu_offload"
MOMENTS = ("exp_avg_dtype", "exp_avg_sq_dtype")
_FORMATS = ("fp8_format", "fp8_hybrid", "fp8_e4m3")
_RECIPES = {"delayed": "tensorwise"} | {name: name for name in ("tensorwise", "blockwise", "mxfp8")}
_OF_MXFP8 = "reuse_grad_buf_for_mxfp8_param_ag"
_OF_FP8 = re.compile(r".*fp8.* | first_last_layers_bf16 | moe_router_padding_for_quantization", re.VERBOSE)


def has_delayed_scaling(given: Flags) -> bool:
    return bool(given.keys() & _FORMATS) and given.get("fp8_recipe", "delayed") == "delayed"


def has_narrow_moments(given: Flags) -> bool:
    return AWARE in given and any(given.get(name, "fp32") != "fp32" for name in MOMENTS)


def read_fp8(keys: Keys, reading: Reading) -> None:
    if not (name := keys.find(*_FORMATS)):
        return
    if (recipe := keys.get(word, "fp8_recipe", default="delayed")) not in _RECIPES:
        reading.lack(keys, "fp8_recipe", "a recipe that our trainer lacks", "train.fp8")
    elif reading.values["train.precision"] != "bf16":
        reading.lack(keys, name, "our FP8 works on top of bf16", "train.fp8")
    else:
        reading.put("train.fp8", _RECIPES[recipe], keys, name)
        if recipe == "delayed":
            reading.note(
                keys, name, "our trainer takes a tensor's scale from its present values, not from earlier ones"
            )


def read_optimizer_state(keys: Keys, reading: Reading) -> None:
    is_offloaded, is_aware = keys.is_on(OFFLOAD), keys.is_on(AWARE)
    if is_offloaded:
        reading.put("layout.offload", "optimizer", keys, OFFLOAD)
    if keys.get(number, name := "optimizer_offload_fraction", default=1) != 1 and is_offloaded:
        reading.note(keys, name, "our trainer offloads all of the state, and it is planned so")
    types = {name: keys.get(word, name, default="fp32") for name in MOMENTS}
    narrow = [name for name, kind in types.items() if is_aware and kind != "fp32"]
    if narrow and is_offloaded:
        reading.note(keys, narrow[0], "as upstream, it has no effect with offloading")
    elif narrow and set(types.values()) == {"bf16"}:
        reading.put("optimizer.state_precision", "bf16", keys, *MOMENTS)
    elif narrow:
        reading.lack(keys, narrow[0], "our moments are both fp32 or both bf16", "optimizer.state_precision")


def offered_settings(given: Flags, edition: Edition, optimizer: str) -> dict[str, list[Any]]:
    """Transformer Engine has both the recipes and the Adam with narrow moments."""
    recipes: list[Any] = [None]
    if given.keys() & _FORMATS or not (edition.is_deepspeeds or given.get("transformer_impl") == "local"):
        recipes += dict.fromkeys(_RECIPES.values()) if edition.has_fp8_recipes else ["tensorwise"]
    has_bf16 = edition.has_narrow_moments and optimizer == "adamw" and "use_torch_fsdp2" not in given
    return {"train.fp8": recipes, "optimizer.state_precision": ["fp32", *["bf16"] * has_bf16]}


def precision_groups(config: AnyConfig, given: Flags, edition: Edition) -> Groups:
    """Unlike the default, delayed scaling, the recipe of our name is the same as ours."""
    if (recipe := config.train.fp8) is None:
        fp8 = dict.fromkeys(filter(_OF_FP8.fullmatch, given))
    else:
        fp8 = {} if given.keys() & _FORMATS else {"fp8_format": "hybrid" if recipe == "tensorwise" else "e4m3"}
        fp8 |= {"fp8_recipe": recipe} if edition.has_fp8_recipes else {}
        fp8 |= {} if recipe == "mxfp8" else {_OF_MXFP8: None}
    is_narrow = config.optimizer.state_precision == "bf16"
    moments: dict[str, Any] = dict.fromkeys(MOMENTS, "bf16" if is_narrow else None)
    return {"fp8": fp8, "moments": moments | ({AWARE: True} if is_narrow else {})}


def offload_flags(layout: Layout) -> dict[str, Any]:
    return {OFFLOAD: True, AWARE: True} if layout.offload == "optimizer" else {OFFLOAD: None}
