"""The keys of DeepSpeed's JSON, as dotted paths.

A key that maps to one native setting is spelled only here, for both reading and writing. The tables at the end
account for the keys that have no native meaning. Their patterns are verbose regular expressions.
"""

from shardsmith.trainers.common.keys import count, natural, number, one_of, several
from shardsmith.trainers.common.reading import PlainKey

# Plain keys, by the native key that means the same. The defaults are DeepSpeed's.
SETTINGS = {
    "train.global_batch": PlainKey(count, "train_batch_size"),
    "train.clip_grad": PlainKey(number, "gradient_clipping", default=1.0),
    "train.loss_scale_window": PlainKey(count, "fp16.loss_scale_window", default=1000),
}
OPTIMIZER = {
    "optimizer.lr": PlainKey(number, "optimizer.params.lr", default=1e-3),
    "optimizer.betas": PlainKey(several(number, exactly=2), "optimizer.params.betas", default=[0.9, 0.999]),
    "optimizer.eps": PlainKey(number, "optimizer.params.eps", default=1e-8),
    "optimizer.weight_decay": PlainKey(number, "optimizer.params.weight_decay", default=0.0),
}
SCHEDULER = {
    "optimizer.warmup_steps": PlainKey(natural, "scheduler.params.warmup_num_steps", default=1000),
    "optimizer.warmup_style": PlainKey(one_of("log", "linear"), "scheduler.params.warmup_type", default="log"),
    "optimizer.decay_steps": PlainKey(count, "scheduler.params.total_num_steps"),
}

# Keys whose values are converted, or may be lists of values to search.
MICRO_BATCH = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
STAGE = "zero_optimization.stage"
FP16_ENABLED = "fp16.enabled"
BF16_ENABLED = "bf16.enabled"
SCALE_POWER = "fp16.initial_scale_power"  # the first loss scale is 2 to this power
DEFAULT_SCALE_POWER = 16
OPTIMIZER_TYPE = "optimizer.type"
SCHEDULER_TYPE = "scheduler.type"

# DeepSpeed's scheduler for each native schedule.
SCHEDULER_TYPES = {"constant": "WarmupLR", "linear": "WarmupDecayLR", "cosine": "WarmupCosineLR"}
# The constant and linear schedulers take learning rates.
WARMUP_MIN_LR = "scheduler.params.warmup_min_lr"
WARMUP_MAX_LR = "scheduler.params.warmup_max_lr"
# The cosine scheduler takes fractions of the peak rate.
COSINE_RATIOS = {
    "optimizer.warmup_lr": PlainKey(number, "scheduler.params.warmup_min_ratio", default=0.0),
    "optimizer.min_lr": PlainKey(number, "scheduler.params.cos_min_ratio", default=1e-4),
}

# The top-level keys that mark a file as DeepSpeed's.
TOP_LEVEL = r"""
    train_(batch_size|micro_batch_size_per_gpu) | gradient_(accumulation_steps|clipping|predivide_factor) | optimizer
    | scheduler | fp16 | bf16 | bfloat16 | amp | zero_.* | autotuning | activation_checkpointing | steps_per_print
    | wall_clock_breakdown | prescale_gradients | flops_profiler | data_types | communication_data_type
"""
# Keys that change what is learned and that our trainer lacks, each with the reason that the user is given.
LACKING = {
    r"(curriculum_learning|data_efficiency|progressive_layer_drop)\.enabled": "a schedule that our trainer lacks",
    r"(compression_training|quantize_training)\..*enabled | sparse_attention\.mode": "a method that our trainer lacks",
    r"optimizer\.params\.amsgrad": "our trainer has plain AdamW",
}
# Keys that our trainer does not honour, but that leave what is learned as it is.
NOT_HONOURED = {
    r"fp16\.loss_scale": "our trainer's loss scale is always dynamic",
    r"bf16\.bf16_(optimizer_states|master_weights_and_grads)": "it is planned in fp32; see optimizer.state_precision",
    r"zero_optimization\.(cpu_offload_params?|offload_param\.device)": "our trainer offloads only the optimizer",
    r"zero_optimization\.(zero_hpz_partition_size|mics_shard_size|zero_quantized_.*)": "see layout.shard_size",
    r"activation_checkpointing\.(partition_activations|cpu_checkpointing)": "our trainer keeps each input whole",
    r"(tensorboard|wandb|csv_monitor|comet)\.enabled": "see run.tensorboard and run.wandb_project",
    r"(amp|torch_autocast)\.enabled": "our trainer goes by train.precision",
    r"tensor_parallel\.autotp_size | sequence_parallel_size": "see layout.tp and layout.cp",
}
# Keys that are passed over in silence, unless they were read or match a table above.
IRRELEVANT = r"""
    (zero_optimization|fp16|bf16|bfloat16|amp|torch_autocast|activation_checkpointing|flops_profiler|tensorboard|wandb
    |csv_monitor|comet|comms_logger|aio|checkpoint|data_types|elasticity|compile|timers|pipeline|tensor_parallel|nebula
    |hybrid_engine|eigenvalue|curriculum_learning|data_efficiency|progressive_layer_drop|compression_training
    |quantize_training|sparse_attention|optimizer|scheduler)(\..*)?
    | steps_per_print | wall_clock_breakdown | dump_state | memory_breakdown | prescale_gradients | sparse_gradients
    | gradient_predivide_factor | .*communication_data_type | zero_allow_untested_optimizer
    | zero_force_ds_cpu_optimizer
    | disable_allgather | fp32_allreduce | dataloader_drop_last | use_data_before_expert_parallel_? | graph_harvesting
    | _.* | comment
"""
