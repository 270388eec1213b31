"""The flags that turn a Megatron job into a trial."""

import re
from pathlib import Path
from typing import Any

from shardsmith.config.settings import Config
from shardsmith.trainers.common.launch import DATA_INDICES, TRIAL_SCALE_POWER, trial_length
from shardsmith.trainers.megatron.arguments import Flags
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.schedule import no_lengths

# Flags with which Megatron would resume, stop early, upload, or write outside the trial's folder.
_NOT_IN_TRIALS = re.compile(
    r"""save.* | load | finetune | pretrained_checkpoint | ckpt_(convert|pg_tensors_cache)_.*
    | non_persistent_.* | async_save | moe_use_upcycling
    | step_batch_size_schedule | lr_wsd_.* | .*_to_skip | exit_.* | kill_switch_file
    | .*(tensorboard|wandb|mlflow|comet).* | (enable_)?one_logger.* | otel_.* | run_workload_inspector_server
    | enable_ft_package | calc_ft_timeouts | ft_.* | inprocess_.* | adlr_autoresume.*
    | (rl_)?profile.* | (use_)?pytorch_profiler.* | record_memory_history | memory_snapshot_path | trace_dir
    | log_progress | .*_log_dir | config_logger_dir | logits_save_.* | moe_routing_trace_.* | rl_rollout_bank_.*
    | dump_param_to_param_group_map | result_rejected_tracker_filename
    | dataloader_(fast_cache_load|defer_npy_index_mmap) | no_shared_fs""",
    re.VERBOSE,
)
# Flags for files that a trial writes too, into its own folder.
_MOVED_INTO_TRIALS = ("flight_recorder_dump_path", "triton_autotune_record_path")
# With --use-checkpoint-args, the checkpoint says what the model is, so a trial has to load its weights.
_FOR_CHECKPOINT_ARGS = ("load", "pretrained_checkpoint")


def trial_flags(config: Config, job_flags: Flags, edition: Edition, folder: Path) -> dict[str, Any]:
    """Return the changes that make a job a short trial, which writes only into `folder`."""
    steps = trial_length(config)
    flags = no_lengths() | {name: None for name in job_flags if _NOT_IN_TRIALS.fullmatch(name)}
    flags |= {
        "train_iters": steps,
        "global_batch_size": config.train.global_batch,
        "lr_decay_style": "constant",
        "log_interval": 1,
        "eval_iters": 0,
        "eval_interval": steps,
    }
    flags |= {name: folder / name for name in _MOVED_INTO_TRIALS if name in job_flags}
    flags["data_cache_path"] = folder / DATA_INDICES  # a trial's length is in their names, so it needs its own
    if "object_storage_cache_path" in job_flags:
        flags["object_storage_cache_path"] = folder / DATA_INDICES / "objects"
    if edition.has_one_logger:
        flags["no_one_logger"] = True
    if "use_checkpoint_args" in job_flags:
        flags |= {name: job_flags.get(name) for name in _FOR_CHECKPOINT_ARGS} | {"finetune": True}
    if config.train.precision == "fp16":
        flags["initial_loss_scale"] = min(config.train.loss_scale, 2**TRIAL_SCALE_POWER)
    if config.data.synthetic and config.model.vocab:
        flags |= {name: None for name in job_flags if re.search("tokenizer|(vocab|merge|special_tokens)_file", name)}
        flags |= {"tokenizer_type": "NullTokenizer", "vocab_size": config.model.vocab - edition.null_tokens}
    return flags
