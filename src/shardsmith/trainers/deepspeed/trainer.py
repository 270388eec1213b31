"""An unmodified script that takes a DeepSpeed JSON."""

import hashlib
import os
import re
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardsmith.architecture.holds import Hold, as_they_are
from shardsmith.config.documents import with_changes
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten
from shardsmith.files import write_atomically
from shardsmith.planner.machine import this_cpu
from shardsmith.trainers.common import batch_probe
from shardsmith.trainers.common.flags import deepspeed_flag, parse_flags, value_of, with_value
from shardsmith.trainers.common.holding import Checkpoint, job_path
from shardsmith.trainers.common.keys import normal
from shardsmith.trainers.common.launch import TRIAL_SCALE_POWER, Launch, script_of
from shardsmith.trainers.common.logs import Step, deepspeed_step
from shardsmith.trainers.common.offloading import Offloads
from shardsmith.trainers.common.script_flags import kept_to_the_trial
from shardsmith.trainers.common.trainer import FEW_LEVERS, Dialect, Trainer, without
from shardsmith.trainers.common.writing import json_text
from shardsmith.trainers.deepspeed.autotuning import ACCUMULATION, MICRO_BATCH, arg_mappings
from shardsmith.trainers.deepspeed.checkpoints import engine_checkpoint, find_scripts_checkpoint
from shardsmith.trainers.deepspeed.dialect import DEEPSPEED_JSON
from shardsmith.trainers.deepspeed.ties import EXPERTS, engine_ties

_BATCH_FLAGS = {
    MICRO_BATCH: re.compile(
        r"(train_)?(per_(device|gpu)_|micro_|local_)(train_)?batch(_size)?(_per_gpu)?|batch_size_per_(device|gpu)"
    ),
    ACCUMULATION: re.compile(r"grad(ient)?_accum(ulation)?(_steps)?"),
}
_PREPARES_IMPORTS = re.compile(r"environ(\[[^]]*\]\s*=[^=]|\.(setdefault|update))|putenv|sys\.path|load_dotenv")
OPTIMAL_JSON = "ds_config_optimal.json"
_BUILDS_EXPERTS = re.compile(rb"deepspeed\.moe(\.| import )layer")
_MONITORS = ("tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler", "nebula")
_CLUSTERS = "data_efficiency.data_sampling.curriculum_learning.data_cluster_path"


def _swap_paths(settings: dict[str, Any], folder: Path) -> dict[str, str]:
    """By path in the JSON, a folder of the trial's own on the NVMe drive. Its time depends on that drive."""
    name = "shardsmith-" + hashlib.sha256(bytes(folder)).hexdigest()[:12]
    paths = {key: value for key, value in flatten(settings).items() if key.endswith(".nvme_path") and value}
    return {key: str(Path(path, name)) for key, path in paths.items()}


def swap_folders(config: AnyConfig, settings: dict[str, Any], folder: Path) -> tuple[Path, ...]:
    """Those that `for_trials` gives the trial in `folder`, which are to be deleted after it."""
    return tuple(job_path(config, path) for path in _swap_paths(settings, folder).values())


def for_trials(settings: dict[str, Any], folder: Path) -> dict[str, Any]:
    """DeepSpeed's JSON for the trial in `folder`: it reports to no monitor, and leaves the job's own files alone."""
    changes: dict[str, Any] = dict.fromkeys(_MONITORS)
    changes |= _swap_paths(settings, folder)
    if _CLUSTERS in flatten(settings):
        changes[_CLUSTERS] = str(folder / "data_clusters")
    if isinstance(fp16 := settings.get("fp16"), dict):
        power = fp16.get("initial_scale_power")
        changes["fp16.initial_scale_power"] = min(power if isinstance(power, int) else 16, TRIAL_SCALE_POWER)
    return with_changes(settings, changes)


def _cpu_environment(config: AnyConfig) -> dict[str, str]:
    """Left alone, every rank would start a thread for each core."""
    per_node = config.cluster.devices_per_node or 1
    share = str(max(1, this_cpu().number // per_node))
    threads = config.backend.env.get("OMP_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS") or share
    return {"DS_ACCELERATOR": "cpu", "LOCAL_SIZE": str(per_node), "OMP_NUM_THREADS": threads}


def _batch_flags(config: AnyConfig) -> list[tuple[str, str]]:
    """(Path in the JSON, flag). Those that the JSON maps, and those whose names leave no doubt."""
    args, mapped = config.backend.args, arg_mappings(config.backend.settings)
    flags = [flag for flag in parse_flags(args) if value_of(args, flag) and flag not in map(normal, mapped.values())]
    return [*mapped.items(), *((path, f) for path, name in _BATCH_FLAGS.items() for f in flags if name.fullmatch(f))]


class DeepSpeed(Trainer):
    kind, name, traits = "deepspeed", "your DeepSpeed script", "deepspeed"
    runs_our_model = False
    batch_remedy = (
        " If the script takes its batch from a flag, name that in the JSON, as in "
        '"autotuning": {"arg_mappings": {"train_micro_batch_size_per_gpu": "--batch_size"}}.'
    )

    offered = without(FEW_LEVERS, "offload")

    def variant(self, config: AnyConfig, dialect: Dialect | None = None) -> Trainer:
        (narrowed := DeepSpeed()).offloads = Offloads(config)
        return narrowed

    def fixed_keys(self, config: AnyConfig) -> list[str]:
        return [key for key in KEYS if key not in ("dp", "micro_batch", "zero", "offload")]

    def ties(self, config: AnyConfig) -> Iterator[Hold]:
        """The script's own loss cannot be seen, and is taken to treat each sample by itself."""
        own = Layout.of(config)
        script = script_of(config)
        if script.is_file() and _BUILDS_EXPERTS.search(script.read_bytes()):
            yield Hold(as_they_are(own, "micro_batch"), EXPERTS)
        yield from engine_ties(config, own, splits_tensors=False)

    def find_checkpoint(self, config: AnyConfig) -> Checkpoint | None:
        return find_scripts_checkpoint(config)

    def checkpoint_of(self, config: AnyConfig, layout: Layout) -> Checkpoint:
        return engine_checkpoint(layout.settings(), [])

    def read_step(self, line: str) -> Step | None:
        return deepspeed_step(line)

    def launch(
        self, config: AnyConfig, layout: Layout, folder: Path, is_trial: bool, name: str = "ds_config.json"
    ) -> Launch:
        settings, wrapper = DEEPSPEED_JSON.settings(config, layout), None
        args, scratch = kept_to_the_trial(config, folder) if is_trial else (config.backend.args, [])
        if is_trial:
            scratch += swap_folders(config, settings, folder)
            settings = for_trials(settings, folder) | {"wall_clock_breakdown": True, "steps_per_print": 1}
            write_atomically(wrapper := folder / "batch_probe.py", Path(batch_probe.__file__).read_text())
        write_atomically(folder / name, json_text(settings))
        args = with_value(args, deepspeed_flag(args) or "--deepspeed_config", folder / name)
        flat = flatten(settings)
        for path, flag in _batch_flags(config):
            args = with_value(args, flag, flat[path]) if path in flat else args
        script = script_of(config)
        takes_rank = script.is_file() and bool(re.search(rb"--local[_-]rank", script.read_bytes()))
        env = _cpu_environment(config) if config.cluster.device == "cpu" else {}
        return Launch([str(script), *args], env, "deepspeed", takes_rank, wrapper, tuple(scratch))

    def modules_to_preload(self, config: AnyConfig) -> list[str]:
        """Imports take longer than a trial's steps, so they are done once where that cannot change the script."""
        backend, script = config.backend, script_of(config)
        source = script.read_text(errors="replace")
        has_own_surroundings = (
            backend.python or backend.setup or "PYTHONPATH" in backend.env or config.cluster.is_remote
        )
        has_own_libraries = any((script.parent / name).exists() for name in ("deepspeed", "torch"))
        if has_own_surroundings or has_own_libraries or _PREPARES_IMPORTS.search(source):
            return []
        if not re.search(r"(import|from) deepspeed", source) or not find_spec("deepspeed"):
            return []
        # On an accelerator, importing DeepSpeed may start the driver, which does not survive a fork.
        return ["torch._dynamo", *["deepspeed.ops:__compatible_ops__"] * (config.cluster.device == "cpu")]

    def write_optimal(self, best: AnyConfig, layout: Layout, folder: Path) -> Launch | None:
        return self.launch(best, layout, folder, is_trial=False, name=OPTIMAL_JSON)
