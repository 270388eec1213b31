"""GPT-NeoX. Its own launcher, deepy.py, turns the file into what the ranks read."""

import re
from pathlib import Path

from shardsmith.backends import deepspeed
from shardsmith.backends.launch import Launch, python_of, script_of, trial_length
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.config.validation import with_shape
from shardsmith.dialects.exporting import neox_settings, yaml_text
from shardsmith.files import write_atomically
from shardsmith.launch.programs import free_port

_NOT_IN_TRIALS = re.compile(
    r"""save | load | finetune | iteration | checkpoint_factor | save_interval | extra_save_iters
    | keep_last_n_checkpoints
    | s3_.* | tensorboard_dir | log_dir | .*(wandb|comet).* | exit_interval | train_epochs | profile.*
    | memory_profiling.*
    | hostfile | launcher | deepspeed_(slurm|mpi) | include | exclude | num_nodes | global_num_gpus | master_addr""",
    re.VERBOSE,
)


def deepy_of(config: AnyConfig) -> Path:
    return script_of(config).with_name("deepy.py")


def launch(config: AnyConfig, layout: Layout, folder: Path, is_trial: bool) -> Launch:
    settings = neox_settings(with_shape(config), layout)
    if is_trial:
        steps = trial_length(config)
        settings = {name: v for name, v in deepspeed.for_trials(settings).items() if not _NOT_IN_TRIALS.fullmatch(name)}
        settings |= {"train_iters": steps, "log_interval": 1, "eval_interval": steps + 1}
        settings |= {"num_gpus": config.num_devices, "master_port": free_port()}
    write_atomically(path := folder / "neox.yml", yaml_text(settings))
    script = script_of(config).with_name("train.py") if script_of(config) == deepy_of(config) else script_of(config)
    return Launch([python_of(config), str(deepy_of(config)), str(script), str(path), *config.backend.args], {})
