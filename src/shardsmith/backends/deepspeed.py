"""An unmodified script that takes a DeepSpeed JSON."""

import os
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from shardsmith.backends.launch import TRIAL_SCALE_POWER, Launch, script_of
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten
from shardsmith.dialects.deepspeed.autotuning import arg_mappings
from shardsmith.dialects.documents import with_changes
from shardsmith.dialects.exporting import deepspeed_json, json_text
from shardsmith.dialects.flags import deepspeed_flag, parse_flags, value_of, with_value
from shardsmith.files import write_atomically
from shardsmith.planner.machine import this_cpu

_WRITES_THERE = re.compile(
    r"(\w+_)?(out(put)?|save|ckpt|checkpoints?|log(ging)?|tensorboard)(_(dir|path|folder|root))?"
)
_PREPARES_IMPORTS = re.compile(r"environ(\[[^]]*\]\s*=[^=]|\.(setdefault|update))|putenv|sys\.path|load_dotenv")
_MONITORS = ("tensorboard", "wandb", "csv_monitor", "comet", "flops_profiler")


def for_trials(settings: dict[str, Any]) -> dict[str, Any]:
    changes: dict[str, Any] = dict.fromkeys(_MONITORS)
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


def launch(config: AnyConfig, layout: Layout, folder: Path, is_trial: bool, name: str = "ds_config.json") -> Launch:
    settings, args = deepspeed_json(config, layout), config.backend.args
    if is_trial:
        settings = for_trials(settings) | {"wall_clock_breakdown": True, "steps_per_print": 1}
        for flag in parse_flags(args):
            if flag.startswith("resume"):
                args = with_value(args, flag, None)
            elif _WRITES_THERE.fullmatch(flag) and "load" not in flag and value_of(args, flag):
                args = with_value(args, flag, folder / flag)
    write_atomically(folder / name, json_text(settings))
    args = with_value(args, deepspeed_flag(args) or "--deepspeed_config", folder / name)
    flat = flatten(settings)
    for path, flag in arg_mappings(config.backend.settings).items():
        args = with_value(args, flag, flat[path]) if path in flat else args
    script = script_of(config)
    takes_rank = script.is_file() and bool(re.search(rb"--local[_-]rank", script.read_bytes()))
    return Launch(
        [str(script), *args],
        _cpu_environment(config) if config.cluster.device == "cpu" else {},
        "deepspeed",
        takes_rank,
    )


def modules_to_preload(config: AnyConfig) -> list[str]:
    """Imports take longer than a trial's steps, so they are done once where that cannot change the script."""
    backend, script = config.backend, script_of(config)
    source = script.read_text(errors="replace")
    has_own_surroundings = backend.python or backend.setup or "PYTHONPATH" in backend.env or config.cluster.is_remote
    has_own_libraries = any((script.parent / name).exists() for name in ("deepspeed", "torch"))
    if has_own_surroundings or has_own_libraries or _PREPARES_IMPORTS.search(source):
        return []
    if not re.search(r"(import|from) deepspeed", source) or not find_spec("deepspeed"):
        return []
    # On an accelerator, importing DeepSpeed may start the driver, which does not survive a fork.
    return ["torch._dynamo", *["deepspeed.ops:__compatible_ops__"] * (config.cluster.device == "cpu")]
