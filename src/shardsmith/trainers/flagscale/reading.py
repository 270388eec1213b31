"""From a FlagScale tree to native settings."""

import re
from typing import Any

from shardsmith.config.native import COMMAND_LINE, marking_environment
from shardsmith.config.secrets import MARK
from shardsmith.config.values import flatten
from shardsmith.trainers.common.corpus import is_weight
from shardsmith.trainers.common.flags import with_flags
from shardsmith.trainers.common.hosts import read_sizes
from shardsmith.trainers.common.keys import Converter, Keys, Unresolved, count, one_of, text, word
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.flagscale.tree import Tree, flag_of, leaf_paths, resolve
from shardsmith.trainers.flagscale.tuner import read_tuner
from shardsmith.trainers.megatron import reading as megatron

_TRAINERS = {"megatron": "megatron", "shardsmith": "native"}  # our `backend.kind` for each `experiment.task.backend`
_USUAL_DEVICES_PER_NODE = 8
_DEFAULT_SAVE_INTERVAL = 1000  # that FlagScale's runner fills in
_COMMAND_NOTES = {
    "experiment.cmds.before_start": "shell text runs only before your own trainer",
    "experiment.cmds.after_stop": "it is never run",
}


def read_tree(tree: Tree, reading: Reading) -> None:
    """Read a tree: the leaves under `train` as Megatron's flags, and the other keys as the experiment's settings."""
    values = resolve(tree)
    flat = {path: value for path, value in flatten(values).items() if value != {}}
    flag_paths = leaf_paths(values)
    origins = {path: tree.origin_of(path) for path in flat}
    experiment = Keys({path: value for path, value in flat.items() if path not in flag_paths}, origins)
    _read_task(experiment, reading)
    _read_runner(experiment, reading, tree.origin)

    path_of_flag = {flag_of(path): path for path in flag_paths}
    flags = {name: _as_words(name, flat[path]) for name, path in path_of_flag.items() if flat[path] is not False}
    wandb_key = flags.pop("wandb_api_key", None)
    _read_environment(experiment, reading, wandb_key)
    _record_references(tree, flat, reading)
    flag_origins = {name: origins[path] for name, path in path_of_flag.items()}
    megatron.read(Keys(flags, flag_origins), None, reading)
    reading.imported.args = _runner_args(flags, reading.values.get("run.dir"))

    read_tuner(experiment, reading)
    _note_unused_keys(experiment, reading, tree)


def _as_text(value: Any) -> str:
    """Parse the value of an environment variable."""
    if isinstance(value, bool):
        return str(value)
    if isinstance(value, list):
        return ",".join(map(str, value))
    return text(value)


def _as_words(name: str, value: Any) -> Any:
    """Split a text that holds a flag's several values, as the shell does to which FlagScale hands its flags.

    For example, a `data_path` of "0.7 web 0.3 code" becomes four words. Only a text that starts with a number is split,
    and only for the flags that take data, a ramp-up or ranges.
    """
    words = value.split() if isinstance(value, str) else []
    is_list = len(words) > 1 and is_weight(words[0]) and re.search("data_path|rampup|range", name)
    return words if is_list else value


def _read_environment(experiment: Keys, reading: Reading, wandb_key: Any) -> None:
    env = {}
    for path in experiment.matching(r"experiment\.envs\..*"):
        env[path.removeprefix("experiment.envs.")] = experiment.get(_as_text, path)
    if isinstance(wandb_key, str):
        env["WANDB_API_KEY"] = wandb_key
    reading.assume("backend.env", env)


def _record_references(tree: Tree, flat: dict[str, Any], reading: Reading) -> None:
    """Record which variables and setup commands came from the environment, so that files refer to it again.

    A value such as `${oc.env:HF_TOKEN}` may be a secret, which must not be written out. To find such values, the tree
    is resolved a second time, with a mark around each variable's name in the place of its value. `flat` holds the
    really resolved values, by dotted path.
    """
    marked_tree = tree._replace(values=marking_environment(tree.values))
    for path, marked in flatten(resolve(marked_tree)).items():
        key = re.sub(r"^experiment\.envs\.", "backend.env.", path)
        key = key.replace("experiment.cmds.before_start", "backend.setup")
        if key != path and isinstance(marked, str) and MARK in marked:
            reading.imported.references[key, str(flat[path])] = marked


def _runner_args(flags: dict[str, Any], exp_dir: str | None) -> list[str]:
    """Return the words that FlagScale's runner would give Megatron, with its defaults for checkpoints."""
    args = {name: value for name, value in flags.items() if not isinstance(value, Unresolved)}
    if exp_dir:
        for name in ("save", "load"):
            args[name] = args.get(name) or f"{exp_dir}/checkpoints"
        args["save_interval"] = args.get("save_interval") or _DEFAULT_SAVE_INTERVAL
    return with_flags([], args)


def _note_unused_keys(experiment: Keys, reading: Reading, tree: Tree) -> None:
    """Name the keys that have no effect. A free key of `experiment` is a variable, which something must refer to."""
    for path in experiment.matching(r"train\..*"):
        reading.note(experiment, path, "FlagScale reads only train.system, train.model and train.data")
    written = str(tree.values)
    for path in experiment.matching(r"experiment\.[^.]+"):
        if tree.origin_of(path) == COMMAND_LINE and path != "experiment.exp_name" and path not in written:
            reading.warn(f"Nothing in the config uses {path}.")


def _read_task(keys: Keys, reading: Reading) -> None:
    """Read which trainer runs which script, into which folder, and after which shell commands."""
    if keys.get(word, "experiment.task.type", default="train") != "train":
        raise keys.blame("experiment.task.type", "is not a training job, which is all that Shardsmith reads.")
    backend = keys.get(one_of(*_TRAINERS), "experiment.task.backend", default="megatron")
    reading.put("backend.kind", _TRAINERS[backend], keys, "experiment.task.backend")
    entrypoint = keys.get(text, "experiment.task.entrypoint")
    reading.put("backend.entrypoint", entrypoint, keys, "experiment.task.entrypoint")
    if "run.dir" not in reading.later:
        reading.put("run.dir", keys.get(text, "experiment.exp_dir"), keys, "experiment.exp_dir")
    reading.imported.action = keys.get(word, "action", default="run")

    setup = keys.values.get("experiment.cmds.before_start")
    if isinstance(setup, str):
        reading.assume("backend.setup", setup)
    for name, reason in _COMMAND_NOTES.items():
        if keys.values.pop(name, None):  # noted without its text, which may hold a secret
            reading.note(keys, name, reason)


def _read_runner(keys: Keys, reading: Reading, origin: str) -> None:
    """Read the nodes, their devices, and how they are reached. A value that cannot be resolved counts as not set."""

    def runner_value(parse: Converter, name: str) -> Any:
        path = f"experiment.runner.{name}"
        is_set = path in keys and not isinstance(keys.values[path], Unresolved)
        return keys.get(parse, path) if is_set else None

    nodes = runner_value(count, "nnodes")
    devices_per_node = runner_value(count, "nproc_per_node")
    hostfile = runner_value(text, "hostfile")
    read_sizes(reading, f"{origin} (experiment.runner)", hostfile, nodes, devices_per_node)
    if port := runner_value(count, "ssh_port"):
        reading.put("cluster.ssh_options", ["-p", str(port)], keys, "experiment.runner.ssh_port")
    if any(re.match(r"(experiment\.)?auto_tuner\.", name) for name in keys.values):
        reading.assume("cluster.devices_per_node", _USUAL_DEVICES_PER_NODE)
    if "train" in keys:
        raise keys.blame("train", "should be a section, or name a group of the file's `defaults:`.")
