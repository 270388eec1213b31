"""From native settings to changes in torchtitan's keys. None unsets a key."""

import os
from functools import partial
from pathlib import Path
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.learning_rate import decay_end, plateau_end
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.huggingface.hub import tokenizer_for_others
from shardsmith.trainers.common.reading import Groups, Reading, untold
from shardsmith.trainers.common.writing import changed_groups
from shardsmith.trainers.torchtitan import tables
from shardsmith.trainers.torchtitan.flavours import FEATURES, FLAVOURS, SIZES, Flavour
from shardsmith.trainers.torchtitan.job import TitanJob
from shardsmith.trainers.torchtitan.layouts import layout_keys
from shardsmith.trainers.torchtitan.precision import precision_groups
from shardsmith.trainers.torchtitan.reading import read

_TELLING = (*SIZES, "experts", "top_k", "tied_embeddings", "qk_norm")
_TOTAL_STEPS = tables.SETTINGS["optimizer.decay_steps"].name


def _differences(config: Config, flavour: Flavour) -> list[str]:
    shape = Shape.of(config.updated(model={"vocab": config.model.vocab or flavour["vocab"]}))
    return [key for key in _TELLING if getattr(shape, key) != flavour.get(key, 0)]


def model_keys(config: Config, job: TitanJob) -> dict[str, Any]:
    """A model cannot be described to torchtitan, only named. It is the job's own, if that has these sizes."""
    is_named = "model.flavor" in job.stated
    if is_named and (job.flavour is None or not _differences(config, job.flavour)):
        return {}
    if job.is_function and job.flavour:
        key = _differences(config, job.flavour)[0]
        raise config.blame(f"model.{key}", f"cannot be told to torchtitan: its config has {job.flavour.get(key, 0)}.")

    def distance(entry: tuple[str, str, Flavour]) -> tuple[int, int, bool]:
        masks = entry[2].get("masks_documents", False)
        return len(_differences(config, entry[2])), len(entry[2].keys() & FEATURES), masks != config.data.mask_documents

    stock = [(name, flavor, one) for name, flavours in FLAVOURS.items() for flavor, one in flavours.items()]
    name, flavor, nearest = min(stock, key=distance)
    if keys := _differences(config, nearest):
        sizes = " ".join(f"model.{key}={str(nearest.get(key, 0)).lower()}" for key in keys)
        raise InputError(f"torchtitan takes a model only by name. The nearest is {name} {flavor}, which has {sizes}.")
    return {"model.name": name, "model.flavor": flavor}


def _decay(config: Config) -> dict[str, Any]:
    """Return the keys for the shape of the decay, and for the share of the steps that it takes."""
    optimizer = config.optimizer
    style_key = "optimizer.wsd_decay_style" if optimizer.schedule == "wsd" else "optimizer.schedule"
    style = config.value(style_key)
    if style not in ("constant", "linear", "cosine"):
        return untold(style_key, style, "cannot be told to torchtitan. Choose linear or cosine.")
    ratio = None
    if style == "constant":
        ratio = 0.0
    elif optimizer.schedule == "wsd":
        total = max(decay_end(config), optimizer.warmup_steps)
        falling_steps = max(0, total - plateau_end(config))
        ratio = optimizer.wsd_decay_fraction
        if min(round(total * ratio), total - optimizer.warmup_steps) != falling_steps:  # as torchtitan counts them
            ratio = falling_steps / total
    return {"lr_scheduler.decay_ratio": ratio, "lr_scheduler.decay_type": "cosine" if style == "cosine" else "linear"}


def _length(config: Config) -> dict[str, Any]:
    """Return the key for the schedule's length. torchtitan's decay has no floor: it goes on past that length."""
    optimizer = config.optimizer
    steps = config.train.steps
    total = optimizer.decay_steps
    if optimizer.warmup_steps >= steps and optimizer.warmup_steps > (total or steps):  # it would shorten the warm-up
        total = optimizer.warmup_steps
    if total and total < steps:
        if optimizer.schedule == "constant":
            return {_TOTAL_STEPS: None}
        problem = (
            f"is below train.steps = {steps}, which cannot be told to torchtitan: after its decay the rate turns "
            "negative, or climbs again. Remove it, or end the run there."
        )
        return untold("optimizer.decay_steps", total, problem)
    return {_TOTAL_STEPS: total}


def _warmup(config: Config) -> dict[str, Any]:
    optimizer = config.optimizer
    problem = "cannot be told to torchtitan, whose warm-up rises in a line from 0."
    if optimizer.warmup_steps > 1 and optimizer.warmup_style != "linear":
        return untold("optimizer.warmup_style", optimizer.warmup_style, problem)
    if optimizer.warmup_steps > 1 and optimizer.warmup_lr:
        return untold("optimizer.warmup_lr", optimizer.warmup_lr, problem)
    return {"lr_scheduler.warmup_steps": optimizer.warmup_steps}


def _setting_groups(config: Config, job: TitanJob, workdir: str) -> Groups:
    """All but the model and the layout."""

    def from_workdir(path: str) -> str:
        return path if Path(path).is_absolute() else os.path.relpath(path, workdir)

    optimizer, data, run = config.optimizer, config.data, config.run
    groups: Groups = {key: {plain.name: config.value(key)} for key, plain in tables.SETTINGS.items()}
    if len(data.paths) == 1 and not Path(data.paths[0]).is_file():  # its loader takes a folder
        groups["data"] = {"training.dataset": "c4_test", "training.dataset_path": from_workdir(data.paths[0])}
    if data.tokenizer != "bytes":
        folder = Path(data.tokenizer).parent if Path(data.tokenizer).is_file() else tokenizer_for_others(data.tokenizer)
        groups["tokenizer"] = {"model.hf_assets_path": from_workdir(str(folder)), "model.tokenizer_path": None}
    floor = float(f"{optimizer.min_lr / (optimizer.lr or 1):.12g}")
    groups |= precision_groups(config, job)
    return groups | {
        "betas": {"optimizer.beta1": optimizer.betas[0], "optimizer.beta2": optimizer.betas[1]},
        "clipping": {"training.max_norm": config.train.clip_grad or float("inf")},
        "warm-up": _warmup(config),
        "schedule": _decay(config),
        "optimizer.decay_steps": _length(config),
        "floor": {"lr_scheduler.min_lr_factor": floor},
        "compile": {"compile.enable": bool(config.train.compile)},
        "saving": {"checkpoint.enable": run.save_every > 0}
        | ({"checkpoint.interval": run.save_every} if run.save_every else {}),
        # It refuses to keep only one, since that may be the one that is being written.
        "keeping": {"checkpoint.keep_latest_k": max(2, run.keep_last) if run.keep_last else 0},
    }


def _own_layout(config: Config, job: TitanJob) -> Layout | None:
    """That of the job as it stands, on the config's devices and with its batch."""
    reading = Reading({f"cluster.{key}": config.value(f"cluster.{key}") for key in ("nodes", "devices_per_node")})
    try:
        read(job, "backend.settings", config.backend.workdir, reading)
    except InputError:
        return None
    values, batch = reading.values, config.train.global_batch
    own = Layout(**{key: values[f"layout.{key}"] for key in KEYS if f"layout.{key}" in values})
    fits = (
        job[tables.SHARD] in (-1, own.dp // job[tables.REPLICATE]) and batch % (own.dp * job[tables.LOCAL_BATCH]) == 0
    )
    return own if fits else None


def changes(config: Config, job: TitanJob, layout: Layout | None) -> dict[str, Any]:
    """The job's own layout keeps its keys, which may say more than a layout does."""
    if config.train.precision == "fp16":
        raise config.blame("train.precision", "cannot be told to torchtitan, which has bf16 and fp32.")
    workdir, is_new = config.backend.workdir, not job.stated
    read_job = partial(read, job, "backend.settings", workdir)
    keys = model_keys(config, job)
    keys |= changed_groups(config, read_job, partial(_setting_groups, job=job, workdir=workdir), is_new)
    if job.is_function and "optimizer.beta1" in keys:
        keys["optimizer.betas"] = [keys.pop("optimizer.beta1"), keys.pop("optimizer.beta2")]
    keys[tables.GLOBAL_BATCH] = config.train.global_batch
    keys[tables.PRECISION] = "bfloat16" if config.train.precision == "bf16" else "float32"
    if layout and (is_new or layout != _own_layout(config, job)):
        keys |= layout_keys(job, layout, config.model.layers, config.train.global_batch)
    compiles = keys.get("compile.enable", job["compile.enable"]) and "model" in (job["compile.components"] or ["model"])
    if not compiles and (job.is_function or (layout or Layout.of(config)).tp > 1):  # it would refuse to start
        keys |= dict.fromkeys(tables.ASYNC_TP, False)
    return keys
