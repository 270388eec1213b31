"""Puts changed flags back into a FlagScale tree, which is then one file."""

import re
from collections.abc import Mapping
from typing import Any

from shardsmith.architecture.stages import uneven_ends
from shardsmith.config.documents import with_changes
from shardsmith.config.layout import Layout
from shardsmith.config.native import escaped
from shardsmith.config.secrets import (
    MARK,
    Secrets,
    as_reference,
    is_secret,
    is_secret_setting,
    redact_shell,
    variable_for,
    with_marks,
)
from shardsmith.config.settings import Config
from shardsmith.config.values import flatten
from shardsmith.trainers.common.keys import normal
from shardsmith.trainers.flagscale.tree import leaf_paths
from shardsmith.trainers.flagscale.tuner import DIMENSIONS

# Where a new leaf goes, by a word in its name. The rest go under train.model.
_HOMES = {
    "system": ("parallel", "pipeline", "recompute", "distributed", "offload"),
    "system.precision": ("fp16", "bf16", "loss_scale"),
    "system.checkpoint": ("save", "load"),
    "data.tokenizer": ("tokenizer", "vocab"),
    "data": ("data", "split", "reset_", "eod_"),
    "model.optimizer.lr_scheduler": ("lr",),
    "model.optimizer": ("adam", "weight_decay"),
}


def new_tree(config: Config) -> dict[str, Any]:
    experiment = {
        "exp_name": config.model.family,
        "exp_dir": config.run.dir,
        "task": {"type": "train", "backend": "megatron", "entrypoint": "flagscale/train/train_gpt.py"},
        "runner": {"backend": "torchrun"},
        "envs": {name: as_reference(value) for name, value in config.backend.env.items()},
    }
    train = {"system": {"logging": {"log_interval": 1}, "checkpoint": {}}, "model": {}, "data": {}}
    return escaped({"experiment": experiment, "action": "run", "train": train})


def with_leaves(tree: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    paths, flat = leaf_paths(tree), flatten(tree)
    changes: dict[str, Any] = {}
    for name, value in flags.items():
        places = [path for path in paths if normal(path.rpartition(".")[2]) == name]
        if not places and value is not None and value is not False:
            home = next((home for home, words in _HOMES.items() if any(word in name for word in words)), "model")
            places = [f"train.{home}.{name}"]
        changes |= {path: escaped(value) for path in places if flat.get(path) != value}
    return with_changes(tree, changes)


def without_secrets(tree: dict[str, Any], config: Config, secrets: Secrets) -> dict[str, Any]:
    """Return the tree with a reference to the environment in the place of each secret."""

    def referring(value: Any) -> Any:
        if isinstance(value, list):
            return [referring(item) for item in value]
        if not isinstance(value, str):
            return value
        return re.sub(f"{MARK}(.*?){MARK}", r"${oc.env:\1}", with_marks(value, secrets))

    changes = {}
    for path, value in flatten(tree).items():
        name = path.rpartition(".")[2]
        is_secret_variable = ".envs." in path and is_secret(name, value) and "${" not in str(value)
        if ".cmds." in path and isinstance(value, str):
            changes[path] = referring(redact_shell(value, config.backend.env))
        elif is_secret_variable or is_secret_setting(name, value):
            changes[path] = f"${{oc.env:{secrets.get(str(value), variable_for(name))}}}"
        elif referring(value) != value:
            changes[path] = referring(value)
    return with_changes(tree, changes)


def history_columns(config: Config, layout: Layout) -> dict[str, Any]:
    """A layout as history.csv has it."""
    layers, is_full = config.model.layers, layout.recompute == "full"
    row = {dimension: key and getattr(layout, key) for dimension, (_, key) in DIMENSIONS.items()}
    ends = uneven_ends(layers, layout.pp) if layers % layout.pp and config.backend.kind != "native" else (None, None)
    if layout.stage_split and layout.virtual_stages == 1:
        ends = layout.stage_split[0], layout.stage_split[-1]
    return row | {
        "use_distributed_optimizer": layout.zero > 0,
        "num_layers_per_virtual_pipeline_stage": layers // layout.num_stages if layout.virtual_stages > 1 else None,
        "use_recompute": layout.recompute != "none",
        "recompute_method": layout.recompute_method if is_full else None,
        "recompute_granularity": None if layout.recompute == "none" else "full" if is_full else "selective",
        "recompute_num_layers": layout.recompute_layers if is_full else None,
        "decoder_first_pipeline_num_layers": ends[0],
        "decoder_last_pipeline_num_layers": ends[1],
        "acc_step": layout.num_micro_batches(config.train.global_batch),
    }
