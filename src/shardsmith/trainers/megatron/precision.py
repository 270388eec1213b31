"""Megatron's flags for FP8, and for the type and the place of the optimizer's state, both ways."""

import re
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.trainers.common.keys import Keys, number, word
from shardsmith.trainers.common.reading import Groups, Reading
from shardsmith.trainers.megatron.arguments import Flags
from shardsmith.trainers.megatron.editions import Edition

PRECISION_AWARE = "use_precision_aware_optimizer"
OFFLOAD = "optimizer_cpu_offload"
MOMENTS = ("exp_avg_dtype", "exp_avg_sq_dtype")
_FP8_FORMATS = ("fp8_format", "fp8_hybrid", "fp8_e4m3")
# Our nearest recipe to each of Megatron's.
_RECIPES = {"delayed": "tensorwise", "tensorwise": "tensorwise", "blockwise": "blockwise", "mxfp8": "mxfp8"}
_NEEDS_MXFP8 = "reuse_grad_buf_for_mxfp8_param_ag"
_NEEDS_FP8 = re.compile(r".*fp8.* | first_last_layers_bf16 | moe_router_padding_for_quantization", re.VERBOSE)


def _has_fp8(job_flags: Flags) -> bool:
    return bool(job_flags.keys() & _FP8_FORMATS)


def has_delayed_scaling(job_flags: Flags) -> bool:
    """Tell whether the job uses FP8 with scales from earlier steps, which is Megatron's default recipe."""
    return _has_fp8(job_flags) and job_flags.get("fp8_recipe", "delayed") == "delayed"


def has_narrow_moments(job_flags: Flags) -> bool:
    """Tell whether the job stores either of Adam's moments in a type other than fp32."""
    return PRECISION_AWARE in job_flags and any(job_flags.get(name, "fp32") != "fp32" for name in MOMENTS)


def read_fp8(keys: Keys, reading: Reading) -> None:
    """Read `train.fp8`. `train.precision` must have been read."""
    name = keys.find(*_FP8_FORMATS)
    if not name:
        return
    recipe = keys.get(word, "fp8_recipe", default="delayed")
    if recipe not in _RECIPES:
        reading.lack(keys, "fp8_recipe", "a recipe that our trainer lacks", "train.fp8")
    elif reading.values["train.precision"] != "bf16":
        reading.lack(keys, name, "our FP8 works on top of bf16", "train.fp8")
    else:
        reading.put("train.fp8", _RECIPES[recipe], keys, name)
        if recipe == "delayed":
            reason = "our trainer takes a tensor's scale from its present values, not from earlier ones"
            reading.note(keys, name, reason)


def read_optimizer_state(keys: Keys, reading: Reading) -> None:
    """Read whether the optimizer's state is offloaded to the host, and the type of its moments."""
    is_offloaded = keys.is_on(OFFLOAD)
    is_precision_aware = keys.is_on(PRECISION_AWARE)
    if is_offloaded:
        reading.put("layout.offload", "optimizer", keys, OFFLOAD)
    if keys.get(number, "optimizer_offload_fraction", default=1) != 1 and is_offloaded:
        reading.note(keys, "optimizer_offload_fraction", "our trainer offloads all of the state, and it is planned so")

    dtypes = {name: keys.get(word, name, default="fp32") for name in MOMENTS}
    narrow = [name for name, dtype in dtypes.items() if dtype != "fp32"]
    if not is_precision_aware or not narrow:
        return
    if is_offloaded:
        reading.note(keys, narrow[0], "as upstream, it has no effect with offloading")
    elif set(dtypes.values()) == {"bf16"}:
        reading.put("optimizer.state_precision", "bf16", keys, *MOMENTS)
    else:
        reading.lack(keys, narrow[0], "our moments are both fp32 or both bf16", "optimizer.state_precision")


def offered_settings(job_flags: Flags, edition: Edition, optimizer: str) -> dict[str, list[Any]]:
    """Return the FP8 recipes and the types of moments that the job can use. Both come from Transformer Engine."""
    recipes: list[Any] = [None]
    has_transformer_engine = not edition.is_deepspeed and job_flags.get("transformer_impl") != "local"
    if _has_fp8(job_flags) or has_transformer_engine:
        recipes += dict.fromkeys(_RECIPES.values()) if edition.has_fp8_recipes else ["tensorwise"]
    state_precisions = ["fp32"]
    if edition.has_narrow_moments and optimizer == "adamw" and "use_torch_fsdp2" not in job_flags:
        state_precisions.append("bf16")
    return {"train.fp8": recipes, "optimizer.state_precision": state_precisions}


def _fp8_flags(recipe: str | None, job_flags: Flags, edition: Edition) -> dict[str, Any]:
    """Return the flags for an FP8 recipe. Megatron's recipe of the same name equals ours, and its default does not."""
    if recipe is None:
        return {name: None for name in job_flags if _NEEDS_FP8.fullmatch(name)}
    flags: dict[str, Any] = {}
    if not _has_fp8(job_flags):
        flags["fp8_format"] = "hybrid" if recipe == "tensorwise" else "e4m3"
    if edition.has_fp8_recipes:
        flags["fp8_recipe"] = recipe
    if recipe != "mxfp8":
        flags[_NEEDS_MXFP8] = None
    return flags


def precision_groups(config: AnyConfig, job_flags: Flags, edition: Edition) -> Groups:
    """Return the flags for `train.fp8` and for `optimizer.state_precision`, as the groups "fp8" and "moments"."""
    moments: dict[str, Any] = dict.fromkeys(MOMENTS)
    if config.optimizer.state_precision == "bf16":
        moments = dict.fromkeys(MOMENTS, "bf16")
        moments[PRECISION_AWARE] = True
    return {"fp8": _fp8_flags(config.train.fp8, job_flags, edition), "moments": moments}


def offload_flags(layout: Layout) -> dict[str, Any]:
    """Return Megatron-LM's flags for `layout.offload`."""
    if layout.offload == "optimizer":
        return {OFFLOAD: True, PRECISION_AWARE: True}
    return {OFFLOAD: None}
