"""Reads a torchtitan job into native settings. The layout and FP8 have files of their own."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardsmith.config.model import ModelSettings
from shardsmith.config.values import nearest
from shardsmith.trainers.common.keys import Converter, Keys, count, natural, number, one_of, several, text
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.torchtitan import tables
from shardsmith.trainers.torchtitan.asking import NEEDS_TRUST
from shardsmith.trainers.torchtitan.flavours import FEATURES, FLAVOURS
from shardsmith.trainers.torchtitan.job import TitanJob
from shardsmith.trainers.torchtitan.layout_reading import read_layout
from shardsmith.trainers.torchtitan.precision import read_low_precision

_DTYPE = one_of("bfloat16", "float32")
_TOTAL_STEPS = tables.SETTINGS["optimizer.decay_steps"].name


def read(job: TitanJob, origins: str | Mapping[str, str], workdir: str, reading: Reading) -> None:
    """Read a whole job. `origins` says where its keys were set, and its relative paths start from `workdir`."""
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
    read_low_precision(job, keys, reading)
    reading.note_all(keys, tables.LACKING, changes_learning=True)
    reading.note_all(keys, tables.NOT_HONOURED)
    reading.account_for_the_rest(keys, tables.IRRELEVANT)


def _get(keys: Keys, convert: Converter, name: str) -> Any:
    """Return a key's converted value, or torchtitan's default if the key is not set."""
    return keys.get(convert, name, default=tables.DEFAULTS.get(name))


def read_model(job: TitanJob, keys: Keys, reading: Reading) -> None:
    """Read the `model` section from the job's flavour. If that is unknown, the user must describe the model."""
    name = _get(keys, text, tables.MODEL_NAME)
    flavor = _get(keys, text, tables.MODEL_FLAVOR)
    title = f"{name} {flavor}"
    flavour = job.flavour
    if flavour is None:
        _explain_unknown_model(title, reading)
        return

    values = {"norm": "rms", "qk_norm": False, "qkv_bias": False, "balance_loss": 0.0}  # unless the flavour differs
    long_context = flavour.get("long_context", {})
    seq_len = reading.final("data.seq_len") or 0
    if long_context and seq_len > long_context["rotary_scaling"]["original_positions"]:
        values |= long_context
    values |= flavour
    for key, value in values.items():
        if key in ModelSettings.model_fields:
            reading.put(f"model.{key}", value, keys, tables.MODEL_FLAVOR)
        elif key in FEATURES:
            feature_key = f"{tables.MODEL_FLAVOR}.{key}"  # no file has such a key; it names the feature in the report
            reason = f"{title} has {FEATURES[key]}, which our model lacks"
            reading.lack(Keys({feature_key: value}, ""), feature_key, reason)
    reading.name_family()
    reading.assume("data.mask_documents", flavour.get("masks_documents", False))


def _explain_unknown_model(title: str, reading: Reading) -> None:
    """Tell the user that the job's model is not a stock one, and how to have their installation asked about it."""
    stock_titles = [f"{name} {flavor}" for name, flavours in FLAVOURS.items() for flavor in flavours]
    sentence = f"torchtitan 0.2 has no {title}; the nearest is {nearest(title, stock_titles)}. {NEEDS_TRUST}"
    reading.imported.hints["model.layers"] = sentence
    if "model.layers" not in reading.later:
        reading.warn(sentence)


def _read_data(keys: Keys, workdir: str, reading: Reading) -> None:
    """Read the tokenizer's folder, and the dataset if that is on disk."""
    tokenizer = keys.get(text, tables.TOKENIZER_PATH) or _get(keys, text, tables.HF_ASSETS)
    reading.put("data.tokenizer", str(Path(workdir, tokenizer)), keys, tables.TOKENIZER_PATH, tables.HF_ASSETS)
    reading.assume("data.split", [1.0])
    dataset = _get(keys, text, tables.DATASET)
    path = keys.get(text, tables.DATASET_PATH)
    # For any other dataset, the path may name a set on the hub.
    if path and (dataset == tables.FOLDER_DATASET or Path(workdir, path).exists()):
        reading.put("data.paths", [str(Path(workdir, path))], keys, tables.DATASET_PATH)
    elif name := keys.find(tables.DATASET_PATH, tables.DATASET):
        reading.note(keys, name, "our trainer reads only files; see data.paths")


def _read_optimizer(keys: Keys, reading: Reading) -> None:
    """Read the optimizer and the clipping of gradients. Adam without weight decay is the same as AdamW."""
    name = _get(keys, text, "optimizer.name")
    acts_as_adamw = name == "AdamW" or (name == "Adam" and not reading.values.get("optimizer.weight_decay"))
    if not acts_as_adamw:
        reading.lack(keys, "optimizer.name", "our trainer has AdamW, whose weight decay is decoupled", "optimizer.name")
    betas = keys.get(several(number, exactly=2), tables.BETAS)
    if not betas:
        betas = [_get(keys, number, tables.BETA1), _get(keys, number, tables.BETA2)]
    reading.put("optimizer.betas", betas, keys, tables.BETAS, tables.BETA1, tables.BETA2)

    max_norm = keys.values.get(tables.MAX_NORM)
    if max_norm in (float("inf"), "inf"):
        reading.put("train.clip_grad", 0.0, keys, tables.MAX_NORM)  # our value for no clipping
        return
    reading.put("train.clip_grad", _get(keys, number, tables.MAX_NORM), keys, tables.MAX_NORM)
    if max_norm == 0:
        reading.lack(keys, tables.MAX_NORM, "torchtitan then zeroes every gradient, and ours clips none")


def _read_schedule(keys: Keys, reading: Reading) -> None:
    """Read the learning rate's schedule, which in torchtitan is always a warm-up, a plateau and a decay."""
    total_steps = reading.final("optimizer.decay_steps") or reading.final("train.steps") or 1
    if total_steps < (reading.final("train.steps") or 0) and _TOTAL_STEPS in keys:
        reading.note(keys, _TOTAL_STEPS, "after it our rate has a floor, and torchtitan's has none")
    warmup_steps = min(total_steps, _get(keys, natural, tables.WARMUP_STEPS))
    reading.put("optimizer.warmup_steps", warmup_steps, keys, tables.WARMUP_STEPS)
    _read_decay(keys, reading)

    min_lr_factor = _get(keys, number, tables.MIN_LR_FACTOR)
    peak_lr = reading.later.get("optimizer.lr")
    if not isinstance(peak_lr, int | float):
        peak_lr = reading.values.get("optimizer.lr", 0)
    reading.put("optimizer.min_lr", min_lr_factor * peak_lr, keys, tables.MIN_LR_FACTOR)


def _read_decay(keys: Keys, reading: Reading) -> None:
    """Read the decay's shape and its share of the steps. Without `decay_ratio` there is no plateau."""
    style = _get(keys, one_of("linear", "sqrt", "cosine"), tables.DECAY_TYPE)
    decay_ratio = keys.get(number, tables.DECAY_RATIO)
    if decay_ratio == 0:
        reading.put("optimizer.schedule", "constant", keys, tables.DECAY_RATIO)
        return
    if style == "sqrt":
        reading.lack(keys, tables.DECAY_TYPE, "our trainer has no such decay", "optimizer.schedule")
        style = "linear"
    if decay_ratio is None:
        reading.put("optimizer.schedule", style, keys, tables.DECAY_TYPE)
        return
    reading.put("optimizer.schedule", "wsd", keys, tables.DECAY_TYPE)
    reading.put("optimizer.wsd_decay_fraction", min(1.0, decay_ratio), keys, tables.DECAY_RATIO)
    reading.assume("optimizer.wsd_decay_style", style)


def _read_operations(keys: Keys, reading: Reading) -> None:
    """Read how the job is run: compiling, saving, validating and communicating."""
    reading.put("train.compile", keys.is_on(tables.COMPILE), keys, tables.COMPILE)
    save_every = _get(keys, count, tables.SAVE_EVERY)
    reading.put("run.save_every", save_every if keys.is_on(tables.SAVES) else 0, keys, tables.SAVES)
    reading.assume("run.keep_last", _get(keys, natural, tables.KEEP_LAST) or None, even_none=True)  # 0 keeps them all
    reading.assume("run.eval_every", 0)
    if keys.is_on("validation.enable"):
        reading.note(keys, "validation.enable", "our trainer validates on a share of its data; see data.split")
    if _get(keys, text, "comm.mode") in tables.SIMULATED_COMM_MODES:
        reading.lack(keys, "comm.mode", "our trainer's ranks really communicate")


def _read_precision(job: TitanJob, keys: Keys, reading: Reading) -> None:
    """Read the precision that the job really computes in, which in 0.2 depends on its layout."""
    has_bf16_weights = _get(keys, _DTYPE, "training.dtype") == "bfloat16"
    if has_bf16_weights:
        reading.lack(keys, "training.dtype", "our trainer keeps weights and optimizer state in fp32")
    is_mixed = _get(keys, _DTYPE, tables.PRECISION) == "bfloat16"

    values = reading.values
    splits_model = values.get("layout.tp", 1) * values.get("layout.pp", 1) > 1
    lacks_fsdp = values.get("layout.dp") == 1 and values.get("layout.cp") == 1
    falls_back_to_fp32 = splits_model and lacks_fsdp and not has_bf16_weights and not job.is_function
    if is_mixed and falls_back_to_fp32 and "train.precision" not in reading.later:
        reading.warn(
            "With tp or pp but no FSDP, torchtitan 0.2 switches mixed precision off, so this job computes in fp32. "
            "Pass train.precision=bf16 for the layouts that keep it on."
        )
        is_mixed = False
    reading.put("train.precision", "bf16" if is_mixed else "fp32", keys, tables.PRECISION)
