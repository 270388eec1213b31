"""The flags that need no more than a line each. Patterns are verbose regular expressions over `snake_case` names."""

from shardsmith.trainers.common.keys import count, natural, number, shares, switch, text
from shardsmith.trainers.common.reading import Plain

SETTINGS = {
    "model.layers": Plain(count, "num_layers encoder_num_layers"),
    "model.hidden": Plain(count, "hidden_size"),
    "model.heads": Plain(count, "num_attention_heads"),
    "model.head_dim": Plain(count, "kv_channels"),
    "model.norm_eps": Plain(number, "norm_epsilon layernorm_epsilon", 1e-5),
    "model.rotary_base": Plain(number, "rotary_base rotary_position_embeddings_theta rope_theta", 10000.0),
    "model.rotary_fraction": Plain(number, "rotary_percent", 1.0),
    "model.init_std": Plain(number, "init_method_std", 0.02),
    "model.dropout": Plain(number, "hidden_dropout", 0.1),
    "model.attention_dropout": Plain(number, "attention_dropout", 0.1),
    "model.qk_norm": Plain(switch, "qk_layernorm", False),
    "data.seq_len": Plain(count, "seq_length encoder_seq_length"),
    "data.split": Plain(shares, "split", [969.0, 30.0, 1.0]),
    "data.mask_eod_loss": Plain(switch, "eod_mask_loss", False),
    "data.synthetic": Plain(switch, "mock_data"),
    "train.seed": Plain(natural, "seed", 1234),
    "train.clip_grad": Plain(number, "clip_grad", 1.0),
    "train.loss_scale": Plain(number, "initial_loss_scale", 2.0**32),
    "train.loss_scale_window": Plain(count, "loss_scale_window", 1000),
    "optimizer.lr": Plain(number, "lr"),
    "optimizer.min_lr": Plain(number, "min_lr", 0.0),
    "optimizer.eps": Plain(number, "adam_eps", 1e-8),
    "optimizer.weight_decay": Plain(number, "weight_decay", 0.01),
    "run.save_every": Plain(natural, "save_interval"),
    "data.trust_remote_code": Plain(switch, "trust_remote_code"),
}
OPERATIONS = {
    "run.kill_switch": Plain(text, "kill_switch_file"),
    "run.stop_every": Plain(count, "exit_interval"),
    "run.stop_after_minutes": Plain(count, "exit_duration_in_mins"),
    "run.wandb_project": Plain(text, "wandb_project"),
    "run.wandb_name": Plain(text, "wandb_exp_name"),
    "run.wandb_entity": Plain(text, "wandb_entity"),
    "run.wandb_dir": Plain(text, "wandb_save_dir"),
}
SIZES = {
    "train.global_batch": Plain(count, "global_batch_size"),
    "layout.micro_batch": Plain(count, "micro_batch_size batch_size"),
    "layout.tp": Plain(count, "tensor_model_parallel_size model_parallel_size", 1),
    "layout.pp": Plain(count, "pipeline_model_parallel_size", 1),
    "layout.cp": Plain(count, "context_parallel_size ds_sequence_parallel_size", 1),
    "layout.ep": Plain(count, "expert_model_parallel_size moe_expert_parallel_size", 1),
}
# Flags that few other programs have.
TELLING = {
    *("num_attention_heads", "ffn_hidden_size", "max_position_embeddings", "seq_length", "tokenizer_type"),
    *("micro_batch_size", "global_batch_size", "train_iters", "train_samples", "lr_decay_style", "mock_data"),
    *("tensor_model_parallel_size", "pipeline_model_parallel_size", "expert_model_parallel_size"),
    *("use_distributed_optimizer", "use_checkpoint_args", "use_mcore_models", "transformer_impl"),
}
# Of the flags that we write.
NOT_IN_DEEPSPEEDS: tuple[str, ...] = (
    "add_qkv_bias",
    "qk_layernorm",
    "use_rope_scaling",
    "rotary_seq_len_interpolation_factor",
)
NOT_IN_DEEPSPEEDS += ("lr_wsd_decay_style", "lr_warmup_init", "wandb_entity", "mock_data", "muon_scale_mode")
NOT_IN_DEEPSPEEDS += ("multi_latent_attention", "window_size", "softmax_type", "no_rope_freq")
NOT_IN_DEEPSPEEDS += ("rotary_scaling_factor", "quick_geglu", "mtp_num_layers")
ONLY_IN_ALCFS = ("sophiag_rho", "train_range_to_skip", "kill_switch_file")

LACKING = {
    """squared_relu | activation_func_clamp_value | glu_linear_offset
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
"""
