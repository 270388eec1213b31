"""From torchtitan's keys to native settings."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardsmith.config.model import ModelSettings
from shardsmith.config.values import nearest
from shardsmith.trainers.common.keys import Keys, Kind, count, natural, number, one_of, several, text
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.torchtitan import tables
from shardsmith.trainers.torchtitan.asking import NEEDS_TRUST
from shardsmith.trainers.torchtitan.flavours import FEATURES, FLAVOURS
from shardsmith.trainers.torchtitan.job import TitanJob
from shardsmith.trainers.torchtitan.layouts import read_layout
from shardsmith.trainers.torchtitan.precision import read_precisions
from shardsmith.trainers.torchtitan.tables import DEFAULTS

_DTYPE = one_of("bfloat16", "float32")


def read(job: TitanJob, origins: str | Mapping[str, str], workdir: str, reading: Reading) -> None:
    keys = Keys(job.stated, origins)
    reading.assume("backend.kind", "torchtitan")
    reading.take(keys, tables.SETTINGS | tables.DEGREES)
    read_model(job, keys, reading)
    _read_data(keys, workdir, reading)
    _read_optimizer(keys, reading)
    _read_schedule(keys, reading)
    _read_operations(keys, reading)
    read_layout(keys, reading)
    _read_precision(job, keys, reading)
    read_precisions(job, keys, reading)
    reading.note_all(keys, tables.LACKING, changes_learning=True)
    reading.note_all(keys, tables.NOT_HONOURED)
    reading.account_for_the_rest(keys, tables.IRRELEVANT)


def _get(keys: Keys, kind: Kind, name: str) -> Any:
    return keys.get(kind, name, default=DEFAULTS.get(name))


def read_model(job: TitanJob, keys: Keys, reading: Reading) -> None:
    name, flavor = _get(keys, text, "model.name"), _get(keys, text, "model.flavor")
    if (flavour := job.flavour) is None:
        known = [f"{model} {one}" for model, flavours in FLAVOURS.items() for one in flavours]
        problem = f"torchtitan 0.2 has no {name} {flavor}; the nearest is {nearest(f'{name} {flavor}', known)}."
        reading.imported.hints["model.layers"] = sentence = f"{problem} {NEEDS_TRUST}"
        if "model.layers" not in reading.later:
            reading.warn(sentence)
        return
    plain = {"norm": "rms", "qk_norm": False, "qkv_bias": False, "balance_loss": 0.0}
    long = flavour.get("long_context", {})
    if long and (reading.final("data.seq_len") or 0) > long["rotary_scaling"]["original_positions"]:
        plain |= long
    for key, value in (plain | flavour).items():
        if key in ModelSettings.model_fields:
            reading.put(f"model.{key}", value, keys, "model.flavor")
        elif key in FEATURES:
            where = Keys({f"model.flavor.{key}": value}, "")
            reading.lack(where, f"model.flavor.{key}", f"{name} {flavor} has {FEATURES[key]}, which our model lacks")
    reading.name_family()
    reading.assume("data.mask_documents", flavour.get("masks_documents", False))


def _read_data(keys: Keys, workdir: str, reading: Reading) -> None:
    tokenizer = keys.get(text, "model.tokenizer_path") or _get(keys, text, "model.hf_assets_path")
    reading.put("data.tokenizer", str(Path(workdir, tokenizer)), keys, "model.tokenizer_path", "model.hf_assets_path")
    reading.assume("data.split", [1.0])
    dataset, path = _get(keys, text, "training.dataset"), keys.get(text, "training.dataset_path")
    if path and (dataset == "c4_test" or Path(workdir, path).exists()):  # the others may name a set on the hub
        reading.put("data.paths", [str(Path(workdir, path))], keys, "training.dataset_path")
    elif name := keys.find("training.dataset_path", "training.dataset"):
        reading.note(keys, name, "our trainer reads only files; see data.paths")


def _read_optimizer(keys: Keys, reading: Reading) -> None:
    name = _get(keys, text, "optimizer.name")
    if name != "AdamW" and (name != "Adam" or reading.values.get("optimizer.weight_decay")):
        reading.lack(keys, "optimizer.name", "our trainer has AdamW, whose weight decay is decoupled", "optimizer.name")
    names = ("optimizer.beta1", "optimizer.beta2")
    betas = keys.get(several(number, 2), "optimizer.betas") or [_get(keys, number, name) for name in names]
    reading.put("optimizer.betas", betas, keys, "optimizer.betas", *names)
    if (limit := keys.values.get("training.max_norm")) in (float("inf"), "inf"):
        reading.put("train.clip_grad", 0.0, keys, "training.max_norm")
        return
    reading.put("train.clip_grad", _get(keys, number, "training.max_norm"), keys, "training.max_norm")
    if limit == 0:
        reading.lack(keys, "training.max_norm", "torchtitan then zeroes every gradient, and ours clips none")


def _read_schedule(keys: Keys, reading: Reading) -> None:
    """Always warm-up, a plateau and a decay; without `decay_ratio` there is no plateau."""
    total = reading.final("optimizer.decay_steps") or reading.final("train.steps") or 1
    if total < (reading.final("train.steps") or 0) and "lr_scheduler.total_steps" in keys:
        reading.note(keys, "lr_scheduler.total_steps", "after it our rate has a floor, and torchtitan's has none")
    warmup = min(total, _get(keys, natural, "lr_scheduler.warmup_steps"))
    reading.put("optimizer.warmup_steps", warmup, keys, "lr_scheduler.warmup_steps")
    style = _get(keys, one_of("linear", "sqrt", "cosine"), "lr_scheduler.decay_type")
    if (ratio := keys.get(number, "lr_scheduler.decay_ratio")) == 0:
        reading.put("optimizer.schedule", "constant", keys, "lr_scheduler.decay_ratio")
    else:
        if style == "sqrt":
            reading.lack(keys, "lr_scheduler.decay_type", "our trainer has no such decay", "optimizer.schedule")
            style = "linear"
        reading.put("optimizer.schedule", "wsd" if ratio else style, keys, "lr_scheduler.decay_type")
        if ratio:
            reading.put("optimizer.wsd_decay_fraction", min(1.0, ratio), keys, "lr_scheduler.decay_ratio")
            reading.assume("optimizer.wsd_decay_style", style)
    factor, peak = _get(keys, number, "lr_scheduler.min_lr_factor"), reading.later.get("optimizer.lr")
    peak = peak if isinstance(peak, int | float) else reading.values.get("optimizer.lr", 0)
    reading.put("optimizer.min_lr", factor * peak, keys, "lr_scheduler.min_lr_factor")


def _read_operations(keys: Keys, reading: Reading) -> None:
    reading.put("train.compile", keys.is_on("compile.enable"), keys, "compile.enable")
    every = _get(keys, count, "checkpoint.interval") * keys.is_on("checkpoint.enable")
    reading.put("run.save_every", every, keys, "checkpoint.enable")
    reading.assume("run.keep_last", _get(keys, natural, "checkpoint.keep_latest_k") or None, even_none=True)
    reading.assume("run.eval_every", 0)
    if keys.is_on("validation.enable"):
        reading.note(keys, "validation.enable", "our trainer validates on a share of its data; see data.split")
    if _get(keys, text, "comm.mode") in ("fake_backend", "local_tensor"):
        reading.lack(keys, "comm.mode", "our trainer's ranks really communicate")


def _read_precision(job: TitanJob, keys: Keys, reading: Reading) -> None:
    is_pure = _get(keys, _DTYPE, "training.dtype") == "bfloat16"
    if is_pure:
        reading.lack(keys, "training.dtype", "our trainer keeps weights and optimizer state in fp32")
    is_mixed, values = _get(keys, _DTYPE, tables.PRECISION) == "bfloat16", reading.values
    is_split = values.get("layout.tp", 1) * values.get("layout.pp", 1) > 1
    is_alone = values.get("layout.dp") == values.get("layout.cp") == 1
    if is_mixed and is_split and is_alone and not (is_pure or job.is_function or "train.precision" in reading.later):
        reading.warn(
            "With tp or pp but no FSDP, torchtitan 0.2 switches mixed precision off, so this job computes in fp32. "
            "Pass train.precision=bf16 for the layouts that keep it on."
        )
        is_mixed = False
    reading.put("train.precision", "bf16" if is_mixed else "fp32", keys, tables.PRECISION)
