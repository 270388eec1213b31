"""torchtitan's keys for FP8 and for the optimizer's moments, both ways."""

import re
from typing import Any

from shardsmith.config.settings import Config
from shardsmith.trainers.common.keys import Keys, several, text
from shardsmith.trainers.common.reading import Groups, Reading
from shardsmith.trainers.torchtitan.job import TitanJob

_CONVERTERS, _KERNEL, _NARROW = "model.converters", "optimizer.implementation", "fused_opt_states_bf16"
_FLOAT8 = "quantize.linear.float8."
_KINDS = {"tensorwise": "float8", "rowwise": "float8", "mxfp8": "mx"}
_OURS = {f"quantize.{part}.{kind}": kind for part in ("linear", "grouped_mm") for kind in ("float8", "mx")}
_OURS |= {"float8": "float8", "mx": "mx"}  # before 0.2


def _recipe(job: TitanJob, keys: Keys) -> str | None:
    converters = keys.get(several(text), _CONVERTERS, default=[])
    linear = [_OURS[name] for name in converters if name in _OURS and "grouped_mm" not in name]
    if linear == ["float8"]:
        return str(keys.get(text, f"{_FLOAT8}recipe_name", default="tensorwise"))
    if linear == ["mx"]:
        return str(keys.get(text, "quantize.linear.mx.recipe_name", default="mxfp8")).partition("_")[0]
    return (job.flavour or {}).get("fp8")


def read_precisions(job: TitanJob, keys: Keys, reading: Reading) -> None:
    """After `train.precision`."""
    if keys.get(text, _KERNEL) == _NARROW:
        reading.put("optimizer.state_precision", "bf16", keys, _KERNEL)
    converters, recipe = list(filter(None, keys.get(several(text), _CONVERTERS, default=[]))), _recipe(job, keys)
    if recipe in _KINDS and reading.values["train.precision"] == "bf16":
        reading.put("train.fp8", recipe, keys, _CONVERTERS)
        if reading.values.get("model.experts") and converters and "grouped_mm" not in str(converters):
            reading.note(keys, _CONVERTERS, "our FP8 is in the experts too, and it is planned so")
        for name in (f"quantize.linear.{kind}.filter_fqns" for kind in ("float8", "mx")):
            if any(
                part and not re.search("output|router|gate$", part)
                for part in keys.get(several(text), name, default=[])
            ):
                reading.note(keys, name, "our FP8 is in all of the blocks' matmuls, and it is planned so")
    elif recipe or set(converters) & _OURS.keys():
        reason = "our FP8 has no such recipe, is in all of the blocks' matmuls, and works on top of bf16"
        reading.lack(keys, _CONVERTERS, reason, "train.fp8")
    if set(converters) - _OURS.keys():
        reading.lack(keys, _CONVERTERS, "our trainer has no converter but FP8")


def offered_settings(job: TitanJob) -> dict[str, list[Any]]:
    """From 0.3 on, FP8 is part of the function's model, which no flag reaches."""
    if not job.is_function:
        return {"train.fp8": [None, *_KINDS], "optimizer.state_precision": ["fp32"]}
    return {"train.fp8": [(job.flavour or {}).get("fp8")]}


def with_recipe(config: Config, job: TitanJob) -> TitanJob:
    is_same = job.is_function or config.train.fp8 == _recipe(job, Keys(job.stated, "backend.settings"))
    return job if is_same or not config.train.fp8 else job.with_flags(precision_groups(config, job)["fp8"])


def precision_groups(config: Config, job: TitanJob) -> Groups:
    if job.is_function:
        return {"moments": {_KERNEL: _NARROW if config.optimizer.state_precision == "bf16" else "fused"}}
    given = several(text)(job[_CONVERTERS] or [])
    converters, keys = [name for name in given if name not in _OURS], dict[str, Any]()
    if (recipe := config.train.fp8) in _KINDS:
        kind = _KINDS[recipe]
        converters.append(linear := f"quantize.linear.{kind}")
        keys[f"{linear}.filter_fqns"] = job[f"{linear}.filter_fqns"] or ["output", "router.gate"]
        if config.model.experts and recipe != "tensorwise":  # which it lacks for them
            converters.append(grouped := f"quantize.grouped_mm.{kind}")
            keys[f"{grouped}.fqns"] = ["experts"]
    if recipe == "mxfp8":
        keys["quantize.linear.mx.recipe_name"] = job["quantize.linear.mx.recipe_name"] and "mxfp8_cublas"
    elif recipe:  # it refuses to gather in FP8 by any named recipe
        keys[f"{_FLOAT8}recipe_name"] = None if recipe == "tensorwise" else recipe
        keys |= {} if recipe == "tensorwise" else {f"{_FLOAT8}enable_fsdp_float8_all_gather": False}
    return {"fp8": keys | {_CONVERTERS: converters if converters or given else None}}
