"""torchtitan's keys, under 0.2's names: their defaults, 0.3's names for them, and those without a native meaning."""

import re
from typing import Any

from shardsmith.trainers.common.keys import count, natural, number
from shardsmith.trainers.common.reading import Plain

REPLICATE, SHARD = "parallelism.data_parallel_replicate_degree", "parallelism.data_parallel_shard_degree"
RESHARD, EXPERT_TP = "parallelism.fsdp_reshard_after_forward", "parallelism.expert_tensor_parallel_degree"
SEQUENCE_PARALLEL = "parallelism.enable_sequence_parallel"
PIPELINE = "parallelism.pipeline_parallel_"
SCHEDULE, PIPELINE_BATCH, STAGE_LAYERS = (PIPELINE + end for end in ("schedule", "microbatch_size", "layers_per_stage"))
END_WEIGHTS = tuple(f"{PIPELINE}{end}_stage_less_layers" for end in ("first", "last"))
OWN_STAGES, OWN_SCHEDULE = "parallelism.module_fqns_per_model_part", PIPELINE + "schedule_csv"
LOCAL_BATCH, GLOBAL_BATCH = "training.local_batch_size", "training.global_batch_size"
RECOMPUTE, RECOMPUTE_OPTION = "activation_checkpoint.mode", "activation_checkpoint.selective_ac_option"
ASYNC_TP = ("parallelism.enable_async_tensor_parallel", "compile.enable_async_tensor_parallel")
PRECISION, CONFIG_FILE = "training.mixed_precision_param", "job.config_file"

DEGREES = {
    f"layout.{key}": Plain(count, f"parallelism.{word}_parallel_degree", 1)
    for key, word in {"tp": "tensor", "pp": "pipeline", "cp": "context", "ep": "expert"}.items()
}
SETTINGS = {
    "data.seq_len": Plain(count, "training.seq_len", 2048),
    "train.steps": Plain(count, "training.steps", 10000),
    "train.seed": Plain(natural, "debug.seed"),
    "optimizer.lr": Plain(number, "optimizer.lr", 8e-4),
    "optimizer.eps": Plain(number, "optimizer.eps", 1e-8),
    "optimizer.weight_decay": Plain(number, "optimizer.weight_decay", 0.1),
    "optimizer.decay_steps": Plain(count, "lr_scheduler.total_steps"),
}
# The first name for each of our schedules is the one that is written.
SCHEDULES = {
    "1F1B": "1f1b",
    "GPipe": "gpipe",
    "Interleaved1F1B": "interleaved",
    "InterleavedZeroBubble": "zero_bubble",
    "LoopedBFS": "interleaved",
    "ZBVZeroBubble": "zero_bubble",
    "DualPipeV": "zero_bubble",
}
DEFAULTS: dict[str, Any] = {plain.name: plain.default for plain in (DEGREES | SETTINGS).values()} | {
    "model.name": "llama3",
    "model.flavor": "debugmodel",
    "model.hf_assets_path": "./tests/assets/tokenizer",
    "training.dataset": "c4_test",
    "training.max_norm": 1.0,
    "training.dtype": "float32",
    "optimizer.name": "AdamW",
    "optimizer.beta1": 0.9,
    "optimizer.beta2": 0.95,
    "lr_scheduler.warmup_steps": 200,
    "lr_scheduler.decay_type": "linear",
    "lr_scheduler.min_lr_factor": 0.0,
    "checkpoint.interval": 500,
    "checkpoint.keep_latest_k": 10,
    "validation.freq": 10,
    "validation.steps": -1,
    "metrics.log_freq": 10,
    "comm.mode": "default",
    "comm.save_traces_folder": "comm_traces",
    REPLICATE: 1,
    SHARD: -1,
    RESHARD: "default",
    EXPERT_TP: 1,
    SEQUENCE_PARALLEL: True,
    SCHEDULE: "1F1B",
    PIPELINE_BATCH: 1,
    OWN_SCHEDULE: "",
    **dict.fromkeys(END_WEIGHTS, 1),
    LOCAL_BATCH: 8,
    GLOBAL_BATCH: -1,
    RECOMPUTE: "selective",
    RECOMPUTE_OPTION: "2",
    PRECISION: "bfloat16",
}

_GROUP = "optimizer.param_groups.0.optimizer_"
RENAMED = {  # the starts of keys in 0.2, and in 0.3
    "model.hf_assets_path": "hf_assets_path",
    "job.dump_folder": "dump_folder",
    "job.save_config_file": "debug.save_config_file",
    "training.dataset": "dataloader.dataset",
    "profiling.": "profiler.",
    "validation.": "validator.",
    "optimizer.name": _GROUP + "name",
    **{f"optimizer.{name}": f"{_GROUP}kwargs.{name}" for name in ("lr", "eps", "weight_decay", "betas")},
}

LACKING = {
    r"optimizer\.early_step_in_backward": "our trainer updates after clipping the whole gradient",
    r"optimizer\.param_groups\.[1-9]\d*\.pattern": "our trainer has one group of parameters",
    r"checkpoint\.initial_load_path": "our trainer takes another's weights only by way of model.from_hf",
    r"checkpoint\.(create_seed_checkpoint|initial_load_in_hf)": "our trainer starts from model.from_hf, or at random",
    r"debug\.moe_force_load_balance": "our trainer routes by the scores",
    r"fault_tolerance\.enable": "our trainer restarts from a checkpoint, with all its replicas",
    r"override\.imports": "our trainer cannot run that code",
}
NOT_HONOURED = {
    r"training\.enable_cpu_offload": "it moves the weights too, which neither our trainer nor the plan does",
    r"parallelism\.disable_loss_parallel": "with tp, our trainer always splits the loss",
    r"job\.custom_config_module | experimental\.custom_.*": "our trainer does not run that code",
    r"debug\.deterministic": "our trainer has no such switch",
    r"metrics\.enable_wandb": "set run.wandb_project",
    r"profiling\.enable_(profiling|memory_snapshot)": "set run.profile_steps",
    r"checkpoint\.(load_only|enable_first_step_checkpoint|last_save_in_hf|exclude_from_loading)": (
        "our trainer saves and loads by its `run` section"
    ),
    r"validation\.(dataloader\.)?dataset_path": "our trainer validates on a share of its data; see data.split",
}
IRRELEVANT = r"""module | config | job\.(config_file|dump_folder|description|print_config|save_config_file)
    | (profiling|metrics|comm|quantize|fault_tolerance|memory_estimation|checkpoint|validation|compile|loss)\..*
    | (training\.)?dataloader\.(num_workers|persistent_workers|pin_memory|prefetch_factor|infinite)
    | training\.(gc_freq|gc_debug|mixed_precision_reduce|disable_cuda_graphs|enable_cpu_offload)
    | model\.(print_after_conversion|converters) | optimizer\.(implementation|param_groups\..*|early_step_in_backward)
    | activation_checkpoint\.(\w*force_recompute\w*|early_stop|\w*memory_budget\w*|preserve_rng_state|determinism_check
        |debug|selective_ac_option)
    | parallelism\.(context_parallel_(load_balancer|rotate_method|ptrr_mask_key)|expert_parallel_comm_backend
        |pipeline_parallel_expert_parallel_overlap|enable_async_tensor_parallel|enable_fsdp_symm_mem|spmd_backend)
    | debug\.(deterministic_warn_only|print_config|spmd_typechecking|detect_anomaly|enable_structured_logging)"""


def is_its_key(key: str) -> bool:
    """Tell whether a dotted key marks a job as torchtitan's. Other tools have `training` and `model` sections too."""
    is_in_its_section = key.startswith(("job.", "parallelism.", "training.", "model.flavor"))
    is_known = key in DEFAULTS or bool(re.fullmatch(IRRELEVANT, key, re.VERBOSE))
    return is_in_its_section and is_known
