"""Puts changed flags back into a FlagScale tree, which is then one file."""

import re
from collections.abc import Mapping
from typing import Any

from shardsmith.config.documents import with_changes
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
from shardsmith.trainers.flagscale.tree import flag_of, leaf_paths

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
    """Return a tree that runs Megatron into the config's folder, and has no flags for the job yet."""
    experiment = {
        "exp_name": config.model.family,
        "exp_dir": config.run.dir,
        "task": {"type": "train", "backend": "megatron", "entrypoint": "flagscale/train/train_gpt.py"},
        "runner": {"backend": "torchrun"},
        "envs": {name: as_reference(value) for name, value in config.backend.env.items()},
    }
    train = {"system": {"logging": {"log_interval": 1}, "checkpoint": {}}, "model": {}, "data": {}}
    return escaped({"experiment": experiment, "action": "run", "train": train})


def with_cluster_sizes(tree: dict[str, Any], config: Config, is_new: bool) -> dict[str, Any]:
    """Return the tree with the config's nodes and devices, unless it is the user's and leaves those open."""
    cluster = config.cluster
    experiment = tree.get("experiment") or {}
    runner = experiment.get("runner") or {}
    if not cluster.devices_per_node or not ("nproc_per_node" in runner or is_new):
        return tree
    sizes = {"experiment.runner.nnodes": cluster.nodes, "experiment.runner.nproc_per_node": cluster.devices_per_node}
    return with_changes(tree, sizes)


def with_variables(tree: dict[str, Any], config: Config, needed: Mapping[str, str]) -> dict[str, Any]:
    """Return the tree with those of the needed environment variables that the job does not already set so."""
    changes = {}
    for name, value in needed.items():
        if config.backend.env.get(name) != value:
            changes[f"experiment.envs.{name}"] = value
    return with_changes(tree, changes)


def _new_path(name: str) -> str:
    """Return the dotted path for a flag that the tree does not have yet."""
    for home, words in _HOMES.items():
        if any(word in name for word in words):
            return f"train.{home}.{name}"
    return f"train.model.{name}"


def with_leaves(tree: dict[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """Return the tree with these flags, each changed wherever it already stands, and otherwise added if it is on."""
    flag_paths = leaf_paths(tree)
    flat = flatten(tree)
    changes: dict[str, Any] = {}
    for name, value in flags.items():
        paths = [path for path in flag_paths if flag_of(path) == name]
        if not paths and value is not None and value is not False:
            paths = [_new_path(name)]
        changes |= {path: escaped(value) for path in paths if flat.get(path) != value}
    return with_changes(tree, changes)


def without_secrets(tree: dict[str, Any], config: Config, secrets: Secrets) -> dict[str, Any]:
    """Return the tree with a reference to the environment in the place of each secret."""

    def with_references(value: Any) -> Any:
        if isinstance(value, list):
            return [with_references(item) for item in value]
        if not isinstance(value, str):
            return value
        # `with_marks` replaces each secret by its variable's name between two marks. Hydra spells that
        # `${oc.env:NAME}`.
        return re.sub(f"{MARK}(.*?){MARK}", r"${oc.env:\1}", with_marks(value, secrets))

    changes = {}
    for path, value in flatten(tree).items():
        name = path.rpartition(".")[2]
        is_secret_variable = ".envs." in path and is_secret(name, value) and "${" not in str(value)
        if ".cmds." in path and isinstance(value, str):
            changes[path] = with_references(redact_shell(value, config.backend.env))
        elif is_secret_variable or is_secret_setting(name, value):
            variable = secrets.get(str(value), variable_for(name))
            changes[path] = "${oc.env:" + variable + "}"
        elif with_references(value) != value:
            changes[path] = with_references(value)
    return with_changes(tree, changes)
