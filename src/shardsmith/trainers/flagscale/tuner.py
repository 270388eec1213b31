"""FlagScale's `auto_tuner` block."""

import re
from typing import Any

from shardsmith.config.native import COMMAND_LINE
from shardsmith.config.values import nearest
from shardsmith.errors import InputError
from shardsmith.trainers.common.keys import Keys, Kind, count, natural, number, one_of, several, switch, text
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.megatron.recomputation import BY_MODULE

# In the order of history.csv, with the native key where there is one of the same meaning.
DIMENSIONS: dict[str, tuple[Kind, str | None]] = {
    "data_parallel_size": (count, "dp"),
    "use_distributed_optimizer": (switch, None),
    "tensor_model_parallel_size": (count, "tp"),
    "sequence_parallel": (switch, "sequence_parallel"),
    "pipeline_model_parallel_size": (count, "pp"),
    "num_layers_per_virtual_pipeline_stage": (natural, None),
    "use_recompute": (switch, None),
    "recompute_method": (one_of("uniform", "block"), "recompute_method"),
    "recompute_granularity": (one_of("full", "selective"), None),
    "recompute_num_layers": (count, "recompute_layers"),
    "micro_batch_size": (count, "micro_batch"),
    "context_parallel_size": (count, "cp"),
    "expert_model_parallel_size": (count, "ep"),
}
_OTHER_KEYS = (
    *("algo.name", "algo.priority", "performance.name", "performance.order", "memory_model.model_name"),
    *("memory_model.gpu_memory", "memory_model.gpu_utilization", "control.max_time_per_task", "control.train_iters"),
    *("control.max_time", "control.interval", "control.run_best", "cards", "nnodes", "nproc_per_node"),
)
_STEP_TIME = r"elapsed time per iteration \(ms\):"
_PREFIX = "auto_tuner."


def _block(experiment: Keys) -> Keys:
    """From either position."""
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    for path in experiment.matching(r"(experiment\.)?auto_tuner\..*"):
        name, value = path.removeprefix("experiment."), experiment.values[path]
        if values.get(name, value) != value and experiment.origin(path) == origins[name]:
            raise InputError(f"{origins[name]}: {name} and experiment.{name} differ. Remove one.")
        if origins.get(name) != COMMAND_LINE:
            values[name], origins[name] = value, experiment.origin(path)
    keys, known = Keys(values, origins), [*(f"space.{name}" for name in DIMENSIONS), *_OTHER_KEYS]
    for name in values:
        if (short := name.removeprefix(_PREFIX)) not in known and not short.startswith(("platform.", "args_mapping.")):
            raise keys.blame(name, f"is not a setting. Did you mean {_PREFIX}{nearest(short, known)}?")
    return keys


def read_tuner(experiment: Keys, reading: Reading) -> None:
    keys = _block(experiment)
    reading.imported.runs_best = keys.is_on("auto_tuner.control.run_best", default=True)
    if not keys.values and reading.imported.action != "auto_tune":
        return
    _read_space(keys, reading)
    _read_metric(keys, reading)
    if keys.get(one_of("grid", "guided"), name := "auto_tuner.algo.name"):
        reading.put("tune.strategy", keys.values[name].lower(), keys, name)
    priority = keys.get(one_of("memory", "performance"), "auto_tuner.algo.priority")
    reading.assume("tune.grid_order", "memory" if priority == "memory" else "speed")
    reading.assume("tune.max_seconds", keys.get(number, "auto_tuner.control.max_time"), even_none=True)
    reading.assume("tune.trial_seconds", keys.get(number, "auto_tuner.control.max_time_per_task", default=300.0))
    reading.assume("tune.trial_steps", max(1, keys.get(count, "auto_tuner.control.train_iters", default=5) - 1))
    if megabytes := keys.get(number, name := "auto_tuner.memory_model.gpu_memory"):
        reading.put("cluster.memory_limit_gib", megabytes / 1024, keys, name)
    reasons = {
        r".*\.gpu_utilization": "a layout that uses little memory may still be the fastest, so none is dropped for it",
        r".*\.platform\..*": "one vendor's cluster; see the cluster section",
    }
    reading.note_all(keys, reasons)
    for name in keys.matching(r".*\.args_mapping\..*"):
        if keys.values[name] != name.rpartition(".")[2]:
            reading.note(keys, name, "the layout is written under Megatron's own names")


def _read_space(keys: Keys, reading: Reading) -> None:
    space = {}
    for dimension, (kind, key) in DIMENSIONS.items():
        if keys.values.get(name := f"{_PREFIX}space.{dimension}", "auto") not in ("auto", ["auto"]):
            space[dimension] = list(dict.fromkeys(keys.get(several(kind), name)))
            if not space[dimension]:
                raise keys.blame(name, "should have at least one value, or be auto.")
            if key:
                reading.put(f"tune.space.{key}", space[dimension], keys, name)
    reading.assume("tune.space.zero", sorted(map(int, space.get("use_distributed_optimizer", [False, True]))))
    reading.assume("tune.space.schedule", ["1f1b", "interleaved"])
    uses, kinds = space.get("use_recompute", [False, True]), space.get("recompute_granularity", ["selective", "full"])
    if (own := reading.values["layout.recompute"]) in BY_MODULE:  # its `selective` keeps the job's modules
        kinds = [own if kind == "selective" else kind for kind in kinds]
    # It has no dimension for these.
    reading.assume("tune.space.offload", [reading.later.get("layout.offload") or reading.values["layout.offload"]])
    if reading.final("model.experts"):
        reading.assume("tune.space.expert_tp", [reading.final("layout.expert_tp")])
    reading.assume("tune.space.recompute", ["none"] * (False in uses) + kinds * (True in uses))
    if (chunks := space.get("num_layers_per_virtual_pipeline_stage")) == [1]:
        chunks = [0, 1]
        reading.remark(
            "num_layers_per_virtual_pipeline_stage: [1] meant no interleaving until June 2024, and has meant one layer "
            "per stage since. Both are tried."
        )
    reading.assume("tune.space.stage_layers", chunks)


def _read_metric(keys: Keys, reading: Reading) -> None:
    label = keys.get(text, name := "auto_tuner.performance.name", default=_STEP_TIME)
    is_time = label.replace("\\", "").rstrip(": ") == _STEP_TIME.replace("\\", "").rstrip(":")
    order = keys.get(one_of("ascend", "descend"), "auto_tuner.performance.order", default="ascend")
    if is_time and order == "ascend":
        return
    if reading.later.get("backend.kind", reading.values["backend.kind"]) == "native":
        reading.note(keys, name, "with our trainer, the shortest step wins")
        return
    label, figure = re.sub(r"(?<!\\)\((?!\?)", "(?:", label), r"\d+(?:\.\d*)?"
    pattern = f"(?i)(?:(?:{label}):* *|(?={figure} *(?:{label})))({figure})"
    reading.put("backend.step_pattern", pattern, keys, name, "auto_tuner.performance.order")
    reading.assume("backend.step_unit", "lower" if order == "ascend" else "higher")
