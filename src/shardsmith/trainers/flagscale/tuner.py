"""Reads FlagScale's `auto_tuner` block into the settings of a search."""

import re
from typing import Any, NamedTuple

from shardsmith.config.native import COMMAND_LINE
from shardsmith.config.values import nearest
from shardsmith.errors import InputError
from shardsmith.trainers.common.keys import Converter, Keys, count, natural, number, one_of, several, switch, text
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.megatron.recomputation import MODULE_LEVELS


class Dimension(NamedTuple):
    """One of the things that FlagScale's tuner varies."""

    parse: Converter  # one of its values
    layout_key: str | None = None  # where there is one of the same meaning


# In the order of the columns of history.csv.
DIMENSIONS = {
    "data_parallel_size": Dimension(count, layout_key="dp"),
    "use_distributed_optimizer": Dimension(switch),
    "tensor_model_parallel_size": Dimension(count, layout_key="tp"),
    "sequence_parallel": Dimension(switch, layout_key="sequence_parallel"),
    "pipeline_model_parallel_size": Dimension(count, layout_key="pp"),
    "num_layers_per_virtual_pipeline_stage": Dimension(natural),
    "use_recompute": Dimension(switch),
    "recompute_method": Dimension(one_of("uniform", "block"), layout_key="recompute_method"),
    "recompute_granularity": Dimension(one_of("full", "selective")),
    "recompute_num_layers": Dimension(count, layout_key="recompute_layers"),
    "micro_batch_size": Dimension(count, layout_key="micro_batch"),
    "context_parallel_size": Dimension(count, layout_key="cp"),
    "expert_model_parallel_size": Dimension(count, layout_key="ep"),
}
_KNOWN_KEYS = [
    *(f"space.{name}" for name in DIMENSIONS),
    *("algo.name", "algo.priority", "performance.name", "performance.order", "memory_model.model_name"),
    *("memory_model.gpu_memory", "memory_model.gpu_utilization", "control.max_time_per_task", "control.train_iters"),
    *("control.max_time", "control.interval", "control.run_best", "cards", "nnodes", "nproc_per_node"),
]
_NOT_HONOURED = {
    r".*\.gpu_utilization": "a layout that uses little memory may still be the fastest, so none is dropped for it",
    r".*\.platform\..*": "one vendor's cluster; see the cluster section",
}
_STEP_TIME = r"elapsed time per iteration \(ms\):"  # FlagScale's default metric
_FIGURE = r"\d+(?:\.\d*)?"
_PREFIX = "auto_tuner."
_MIB_PER_GIB = 1024


def read_tuner(experiment: Keys, reading: Reading) -> None:
    """Read the space, the metric, the strategy and the limits of a search. The job itself must have been read."""
    keys = _tuner_keys(experiment)
    reading.imported.runs_best = keys.is_on("auto_tuner.control.run_best", default=True)
    if not keys.values and reading.imported.action != "auto_tune":
        return
    _read_space(keys, reading)
    _read_metric(keys, reading)
    _read_strategy(keys, reading)
    _read_limits(keys, reading)
    reading.note_all(keys, _NOT_HONOURED)
    for name in keys.matching(r".*\.args_mapping\..*"):
        if keys.values[name] != name.rpartition(".")[2]:
            reading.note(keys, name, "the layout is written under Megatron's own names")


def _tuner_keys(experiment: Keys) -> Keys:
    """Gather the block's keys, which may stand at the top of the tree or under `experiment`. Refuse unknown ones."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for path in experiment.matching(r"(experiment\.)?auto_tuner\..*"):
        name = path.removeprefix("experiment.")
        value = experiment.values[path]
        if values.get(name, value) != value and experiment.origin(path) == origins[name]:
            raise InputError(f"{origins[name]}: {name} and experiment.{name} differ. Remove one.")
        if origins.get(name) != COMMAND_LINE:
            values[name] = value
            origins[name] = experiment.origin(path)

    keys = Keys(values, origins)
    for name in values:
        short_name = name.removeprefix(_PREFIX)
        if short_name not in _KNOWN_KEYS and not short_name.startswith(("platform.", "args_mapping.")):
            raise keys.blame(name, f"is not a setting. Did you mean {_PREFIX}{nearest(short_name, _KNOWN_KEYS)}?")
    return keys


def _read_strategy(keys: Keys, reading: Reading) -> None:
    name = "auto_tuner.algo.name"
    if keys.get(one_of("grid", "guided"), name):
        reading.put("tune.strategy", keys.values[name].lower(), keys, name)
    priority = keys.get(one_of("memory", "performance"), "auto_tuner.algo.priority")
    reading.assume("tune.grid_order", "memory" if priority == "memory" else "speed")


def _read_limits(keys: Keys, reading: Reading) -> None:
    """Read the limits on the search's time, and on each trial's time, steps and memory."""
    reading.assume("tune.max_seconds", keys.get(number, "auto_tuner.control.max_time"), even_none=True)
    reading.assume("tune.trial_seconds", keys.get(number, "auto_tuner.control.max_time_per_task", default=300.0))
    steps = keys.get(count, "auto_tuner.control.train_iters", default=5)
    reading.assume("tune.trial_steps", max(1, steps - 1))  # FlagScale does not time the first
    name = "auto_tuner.memory_model.gpu_memory"
    if memory_mib := keys.get(number, name):
        reading.put("cluster.memory_limit_gib", memory_mib / _MIB_PER_GIB, keys, name)


def _read_space(keys: Keys, reading: Reading) -> None:
    """Read the layouts to search, which are only those that FlagScale's own tuner could reach."""
    space = _read_listed_values(keys, reading)
    reading.assume("tune.space.zero", sorted(map(int, space.get("use_distributed_optimizer", [False, True]))))
    reading.assume("tune.space.schedule", ["1f1b", "interleaved"])
    # FlagScale has no dimension for these two, so they stay as the job has them.
    reading.assume("tune.space.offload", [reading.later.get("layout.offload") or reading.values["layout.offload"]])
    if reading.final("model.experts"):
        reading.assume("tune.space.expert_tp", [reading.final("layout.expert_tp")])
    reading.assume("tune.space.recompute", _recompute_levels(space, reading.values["layout.recompute"]))

    # These are the layers of each virtual stage to search, where 0 stands for no interleaving.
    stage_layers = space.get("num_layers_per_virtual_pipeline_stage")
    if stage_layers == [1]:
        stage_layers = [0, 1]
        reading.remark(
            "num_layers_per_virtual_pipeline_stage: [1] meant no interleaving until June 2024, and has meant one layer "
            "per stage since. Both are tried."
        )
    reading.assume("tune.space.stage_layers", stage_layers)


def _read_listed_values(keys: Keys, reading: Reading) -> dict[str, list[Any]]:
    """Return the values of each dimension that is not `auto`, and record those that are layout keys."""
    space = {}
    for name, dimension in DIMENSIONS.items():
        path = f"{_PREFIX}space.{name}"
        if keys.values.get(path, "auto") in ("auto", ["auto"]):
            continue
        space[name] = list(dict.fromkeys(keys.get(several(dimension.parse), path)))
        if not space[name]:
            raise keys.blame(path, "should have at least one value, or be auto.")
        if dimension.layout_key:
            reading.put(f"tune.space.{dimension.layout_key}", space[name], keys, path)
    return space


def _recompute_levels(space: dict[str, list[Any]], job_level: str) -> list[str]:
    """List the values of `layout.recompute` to search. FlagScale's `selective` keeps the job's own modules."""
    use_recompute = space.get("use_recompute", [False, True])
    levels = ["none"] if False in use_recompute else []
    if True in use_recompute:
        for granularity in space.get("recompute_granularity", ["selective", "full"]):
            keeps_job_modules = granularity == "selective" and job_level in MODULE_LEVELS
            levels.append(job_level if keeps_job_modules else granularity)
    return levels


def _read_metric(keys: Keys, reading: Reading) -> None:
    """Read by which figure in the log the trials are ranked, if that is not the shortest step.

    FlagScale names the figure by its label, a regular expression. That becomes a `backend.step_pattern` which captures
    the number after the label, as in `TFLOPs: 140.5`, or before it, as in `140.5 TFLOPs`.
    """
    name = "auto_tuner.performance.name"
    label = keys.get(text, name, default=_STEP_TIME)
    is_step_time = label.replace("\\", "").rstrip(": ") == _STEP_TIME.replace("\\", "").rstrip(":")
    order = keys.get(one_of("ascend", "descend"), "auto_tuner.performance.order", default="ascend")
    if is_step_time and order == "ascend":
        return
    if reading.later.get("backend.kind", reading.values["backend.kind"]) == "native":
        reading.note(keys, name, "with our trainer, the shortest step wins")
        return
    label = re.sub(r"(?<!\\)\((?!\?)", "(?:", label)  # so that the figure is the only group that captures
    after_label = f"(?:{label}):* *"
    before_label = f"(?={_FIGURE} *(?:{label}))"
    pattern = f"(?i)(?:{after_label}|{before_label})({_FIGURE})"
    reading.put("backend.step_pattern", pattern, keys, name, "auto_tuner.performance.order")
    reading.assume("backend.step_unit", "lower" if order == "ascend" else "higher")
