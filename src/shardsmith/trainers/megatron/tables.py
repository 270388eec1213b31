"""Lists of Megatron's flags: those that are mapped, that only some Megatrons take, that we lack, and that we ignore.

The mapped ones come from `plain_flags.py`. Patterns are verbose regular expressions over `snake_case` names.
"""

from shardsmith.trainers.megatron import plain_flags
from shardsmith.trainers.megatron.plain_flags import Support, only_in

# The plain flags that any job may have, by native setting.
SETTINGS = plain_flags.MODEL.table | plain_flags.TRAINING.table
SIZES = plain_flags.BATCH.table | plain_flags.LAYOUT.table
OPERATIONS = plain_flags.OPERATIONS.table

# Flags that few other programs have, by which a command is recognised as Megatron's.
DISTINCTIVE = {
    *("num_attention_heads", "ffn_hidden_size", "max_position_embeddings", "seq_length", "tokenizer_type"),
    *("micro_batch_size", "global_batch_size", "train_iters", "train_samples", "lr_decay_style", "mock_data"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"),
    *("use_distributed_optimizer", "use_checkpoint_args", "use_mcore_models", "transformer_impl"),
}


def _once_each(*names: str) -> tuple[str, ...]:
    """Return the names without repeats, each at its first place."""
    return tuple(dict.fromkeys(names))


# Flags that we write and that some Megatrons lack, in the order in which messages name them. Each list ends with the
# plain flags of all sections that have no earlier place.
NOT_IN_DEEPSPEED = _once_each(
    "add_qkv_bias",
    *only_in(Support.MEGATRON_LM, plain_flags.MODEL),
    "use_rope_scaling",
    "rotary_seq_len_interpolation_factor",
    "lr_wsd_decay_style",
    *only_in(Support.MEGATRON_LM, plain_flags.WARMUP, plain_flags.OPERATIONS, plain_flags.TRAINING),
    "muon_scale_mode",
    "multi_latent_attention",
    "window_size",
    "softmax_type",
    "no_rope_freq",
    "rotary_scaling_factor",
    "quick_geglu",
    *only_in(Support.MEGATRON_LM, *plain_flags.SECTIONS),
)
ONLY_IN_ALCF_FORK = _once_each(
    *only_in(Support.ALCF, plain_flags.SOPHIA),
    "train_range_to_skip",
    *only_in(Support.ALCF, *plain_flags.SECTIONS),
)

# Flags that would change what our trainer learns, by pattern, with the reason.
LACKING = {
    """activation_func_clamp_value | glu_linear_offset
    | mtp_.* | num_mtp_.* | hybrid_.* | mamba_.* | is_hybrid_model | spec | decoder_num_layers
    | apply_residual_connection_post_layernorm | rope_scaling.*
    | qk_layernorm_hidden_dim | qk_l2_norm | embed_layernorm | glu_activation
    | moe_z_loss_coeff | moe_input_jitter_eps | moe_(expert_)?capacity_factor | mlp_type""": (
        "a part of the architecture that our model lacks"
    ),
    "init_method_(xavier_uniform|std_scaled_.*) | apply_init_customized | mup.* | embedding_init_method_std": (
        "an initialisation that our model lacks"
    ),
    """(start|end)_weight_decay | decoupled_(min_)?lr | step_batch_size_schedule | curriculum_.* | data_efficiency_.*
    | random_ltd | iterations_to_skip
    | skip_(samples|iters)_range""": "a schedule that our trainer lacks",
    "fp4_(format|param_gather) | compression_training": "our trainer computes in 8 bits or more",
    "first_last_layers_bf16 | no_fp8_wgrad": "our FP8 is in all of the blocks' matmuls",
    "use_(mp_args_from_)?checkpoint_args": "the settings in Megatron's checkpoints are not read",
    "pretrained_checkpoint": "our trainer takes Megatron's checkpoints only by way of model.from_hf",
}
# Flags that our trainer ignores without learning anything else, by pattern, with the reason.
NOT_HONOURED = {
    "save": "our trainer's checkpoints go under run.dir",
    "tensorboard_dir": "our trainer's events go under run.dir",
    "exit_on_missing_checkpoint": "our trainer starts afresh where run.dir has no checkpoint",
    "(valid|test)_data_path | extra_valid_.*": "our trainer validates on a share of data.paths; see data.split",
    "loss_scale": "our trainer's loss scale is always dynamic",
    "rotary_interleaved(_patch)?": "our model pairs rotary channels the other way, which learns the same",
    """cpu_offloading.*
    | partition_activations | checkpoint_in_cpu | distribute_(saved|checkpointed)_activations | enable_hetero
    | num_distributed_optimizer_instances | recompute_.*_per_stage.* | ulysses_sp_parallel_size | use_dualpipev
    | schedules_method""": ("a way of placing work or memory that neither our trainer nor the planner has"),
}
# Flags that no native setting depends on, and that are not worth a remark.
IRRELEVANT = r"""
    log_.* | .*_log_.* | logging_level | tensorboard_.* | wandb_.* | timing_.* | (no_)?profile.* | use_pytorch_profiler
    | .*straggler.* | (no_)?one_logger.* | app_tag_.* | record_memory_history | memory_snapshot_path | auto_tune
    | .*_fusion | .*_fused_.* | fused_.* | use_flash_attn.* | attention_backend | transformer_impl | use_mcore_models
    | use_legacy_models | no_persist_layer_norm | .*cuda_graph.* | cross_entropy_.* | deterministic_mode | te_.*
    | .*overlap.* | tp_comm_.* | ddp_.* | DDP_impl | no_align_.* | delay_.* | defer_embedding.* | wgrad_.*
    | cp_comm_type | hierarchical_context_parallel_sizes | microbatch_group_size_.* | .*fsdp.* | eval_.*_batch_size
    | .*async_tensor_model_parallel_allreduce | no_scatter_gather_tensors_in_pipeline | use_ring_exchange_p2p
    | .*contiguous_.* | synchronize_each_layer | scattered_embeddings | split_transformers | use_tp_pp_dp_mapping
    | attention_softmax_in_fp32 | accumulate_allreduce_grads_in_fp32 | .*query_key_layer_scaling | grad_reduce_in_bf16
    | fp32_residual_connection | fp32_allreduce | fp16_lm_cross_entropy | .*_in_fp32 | .*_dtype | min_loss_scale
    | hysteresis | fp8_.* | calculate_per_token_loss | .*check_for_.* | rerun_mode | .*manual_gc.* | empty_unused_.*
    | distributed_(backend|timeout.*) | local_rank | rank | world_size | master_(addr|port) | nccl_.* | device_type
    | use_cpu_initialization | no_initialization | lazy_mpu_init | no_shared_fs | hetero_.*
    | num_workers | data_(impl|cache_path) | dataloader_type | .*mmap.* | num_dataset_builder_threads | no_data_sharding
    | no_create_attention_mask_in_dataloader | lazy_loader | use_pin_memory | .*_in_corpus | multiprocessing_context
    | .*tokenizer.* | merge_file | special_tokens_file | vocab_extra_ids | make_vocab_size_divisible_by | tiktoken_.*
    | exit_signal.* | max_position_embeddings | no_(save|load)_.* | .*ckpt_.*
    | async_save | non_persistent_.* | save_.* | .*_opt_param_scheduler | .*_lr_scheduler | universal_checkpoint
    | adlr_.* | deepspeed(_config|_mpi|_activation_checkpointing)? | no_pipeline_parallel | zero_.* | remote_device
    | enable_zbh1_exact_semantics | create_moe_param_group | moe_(grouped_gemm|token_dispatcher_type|permute.*)
    | moe_(per_layer_logging|enable_deepep|use_legacy.*|shared_expert_overlap|min_capacity)
    | moe_eval_capacity_factor | use_tutel | sgd_momentum | onnx_safe | .*_for_cpu_offload | no_pin_cpu_.*
    | .*mxfp8_param_ag | keep_fp8_transpose_cache.* | moe_router_padding_for_.* | num_layers_at_(start|end)_in_bf16
    | enable_experimental | disable_gloo_process_groups
"""
