"""Reads and writes torchtitan's keys for FP8, and for the precision of the optimizer's moments."""

import re
from typing import Any

from shardsmith.config.settings import Config
from shardsmith.trainers.common.keys import Keys, several, text
from shardsmith.trainers.common.reading import Groups, Reading
from shardsmith.trainers.torchtitan.job import TitanJob
from shardsmith.trainers.torchtitan.tables import ADAM_KERNEL, BF16_MOMENTS

# torchtitan 0.2 turns FP8 on with converters, which rewrite the model. They come in two families, float8 and mx.
_CONVERTERS = "model.converters"
_FLOAT8_RECIPE = "quantize.linear.float8.recipe_name"
_MX_RECIPE = "quantize.linear.mx.recipe_name"
_FAMILY_OF_RECIPE = {"tensorwise": "float8", "rowwise": "float8", "mxfp8": "mx"}
_FAMILY_OF_CONVERTER = {
    "quantize.linear.float8": "float8",
    "quantize.linear.mx": "mx",
    # These convert the experts.
    "quantize.grouped_mm.float8": "float8",
    "quantize.grouped_mm.mx": "mx",
    # These are the names from before 0.2.
    "float8": "float8",
    "mx": "mx",
}
_NEVER_IN_FP8 = re.compile("output|router|gate$")  # the modules that our FP8 leaves out too


def _recipe(job: TitanJob, keys: Keys) -> str | None:
    """Return the FP8 recipe of the job's linear layers, which may be one that we lack, or None if it has no FP8."""
    converters = keys.get(several(text), _CONVERTERS, default=[])
    linear_converters = [name for name in converters if name in _FAMILY_OF_CONVERTER and "grouped_mm" not in name]
    families = [_FAMILY_OF_CONVERTER[name] for name in linear_converters]
    if families == ["float8"]:
        return str(keys.get(text, _FLOAT8_RECIPE, default="tensorwise"))
    if families == ["mx"]:
        recipe, _, _kernel = str(keys.get(text, _MX_RECIPE, default="mxfp8")).partition("_")
        return recipe
    return (job.flavour or {}).get("fp8")


def read_low_precision(job: TitanJob, keys: Keys, reading: Reading) -> None:
    """Read `optimizer.state_precision` and `train.fp8`. The model and `train.precision` must have been read."""
    if keys.get(text, ADAM_KERNEL) == BF16_MOMENTS:
        reading.put("optimizer.state_precision", "bf16", keys, ADAM_KERNEL)
    converters = [name for name in keys.get(several(text), _CONVERTERS, default=[]) if name]
    recipe = _recipe(job, keys)
    if recipe in _FAMILY_OF_RECIPE and reading.values["train.precision"] == "bf16":
        reading.put("train.fp8", recipe, keys, _CONVERTERS)
        _note_matmuls_without_fp8(keys, reading, converters)
    elif recipe or set(converters) & _FAMILY_OF_CONVERTER.keys():
        reason = "our FP8 has no such recipe, is in all of the blocks' matmuls, and works on top of bf16"
        reading.lack(keys, _CONVERTERS, reason, "train.fp8")
    if set(converters) - _FAMILY_OF_CONVERTER.keys():
        reading.lack(keys, _CONVERTERS, "our trainer has no converter but FP8")


def _note_matmuls_without_fp8(keys: Keys, reading: Reading, converters: list[str]) -> None:
    """Note the experts and the filtered modules that the job keeps out of FP8, where our trainer would not."""
    converts_experts = any("grouped_mm" in name for name in converters)
    if reading.values.get("model.experts") and converters and not converts_experts:
        reading.note(keys, _CONVERTERS, "our FP8 is in the experts too, and it is planned so")
    for family in ("float8", "mx"):
        filter_key = f"quantize.linear.{family}.filter_fqns"
        filtered_modules = keys.get(several(text), filter_key, default=[])
        if any(module and not _NEVER_IN_FP8.search(module) for module in filtered_modules):
            reading.note(keys, filter_key, "our FP8 is in all of the blocks' matmuls, and it is planned so")


def offered_settings(job: TitanJob) -> dict[str, list[Any]]:
    """Return the precisions that can be set for a job. From 0.3 on, FP8 is part of the model, which no flag reaches."""
    if job.is_function:
        return {"train.fp8": [(job.flavour or {}).get("fp8")]}
    return {"train.fp8": [None, *_FAMILY_OF_RECIPE], "optimizer.state_precision": ["fp32"]}


def with_recipe(config: Config, job: TitanJob) -> TitanJob:
    """Return the job with flags for the config's FP8 recipe, if the config has one that the job lacks and can take.

    A recipe is a way to scale tensors for FP8, and a value of `train.fp8`, such as "rowwise". The layout rules look at
    the job's converters, so they must see the recipe with which the job will really run.
    """
    if job.is_function:
        return job
    jobs_recipe = _recipe(job, Keys(job.stated, "backend.settings"))
    if not config.train.fp8 or config.train.fp8 == jobs_recipe:
        return job
    return job.with_flags(_fp8_keys(config, job))


def precision_groups(config: Config, job: TitanJob) -> Groups:
    """Return the group of keys that the job's release has: for the moments in 0.3, and for FP8 in 0.2."""
    if job.is_function:
        kernel = BF16_MOMENTS if config.optimizer.state_precision == "bf16" else "fused"
        return {"moments": {ADAM_KERNEL: kernel}}
    return {"fp8": _fp8_keys(config, job)}


def _fp8_keys(config: Config, job: TitanJob) -> dict[str, Any]:
    """Return 0.2's keys for the config's FP8 recipe, or for no FP8. The job's other converters stay."""
    jobs_converters = several(text)(job[_CONVERTERS] or [])
    converters = [name for name in jobs_converters if name not in _FAMILY_OF_CONVERTER]
    keys: dict[str, Any] = {}
    recipe = config.train.fp8
    if recipe in _FAMILY_OF_RECIPE:
        linear = f"quantize.linear.{_FAMILY_OF_RECIPE[recipe]}"
        converters.append(linear)
        keys[f"{linear}.filter_fqns"] = job[f"{linear}.filter_fqns"] or ["output", "router.gate"]
        if config.model.experts and recipe != "tensorwise":  # torchtitan lacks that recipe for experts
            grouped = f"quantize.grouped_mm.{_FAMILY_OF_RECIPE[recipe]}"
            converters.append(grouped)
            keys[f"{grouped}.fqns"] = ["experts"]
    keys |= _recipe_keys(recipe, job)
    keys[_CONVERTERS] = converters if converters or jobs_converters else None
    return keys


def _recipe_keys(recipe: str | None, job: TitanJob) -> dict[str, Any]:
    """Return the keys that choose a recipe within its family of converters.

    torchtitan refuses to gather weights in FP8 under any named float8 recipe, so tensorwise is left as its default.
    """
    if not recipe:
        return {}
    if recipe == "mxfp8":
        return {_MX_RECIPE: "mxfp8_cublas"} if job[_MX_RECIPE] else {}
    if recipe == "tensorwise":
        return {_FLOAT8_RECIPE: None}
    return {_FLOAT8_RECIPE: recipe, "quantize.linear.float8.enable_fsdp_float8_all_gather": False}
