"""The keys of GPT-NeoX's files, besides those of DeepSpeed's JSON.

A key that maps to one native setting is spelled only here, for both reading and writing. The tables at the end
account for the keys that have no native meaning. Their patterns are verbose regular expressions.
"""

import re

from shardsmith.trainers.common.keys import count, natural, number, shares, switch, text
from shardsmith.trainers.common.reading import PlainKey

# Plain keys, by the native key that means the same. The defaults are NeoX's.
SETTINGS = {
    "model.layers": PlainKey(count, "num_layers"),
    "model.hidden": PlainKey(count, "hidden_size"),
    "model.heads": PlainKey(count, "num_attention_heads"),
    "model.kv_heads": PlainKey(count, "num_kv_heads"),
    "model.parallel_residual": PlainKey(switch, "gpt_j_residual", default=False),
    "model.rotary_fraction": PlainKey(number, "rotary_pct", default=1.0),
    "model.rotary_base": PlainKey(number, "rotary_emb_base", default=10000.0),
    "model.qkv_bias": PlainKey(switch, "use_bias_in_attn_linear", default=True),
    "model.dropout": PlainKey(number, "hidden_dropout", default=0.0),
    "model.attention_dropout": PlainKey(number, "attention_dropout", default=0.0),
    "data.seq_len": PlainKey(count, "seq_length"),
    "data.split": PlainKey(shares, "split", default=[969.0, 30.0, 1.0]),
    "data.mask_eod_loss": PlainKey(switch, "eod_mask_loss", default=False),
    "train.steps": PlainKey(count, "train_iters"),
    "train.seed": PlainKey(natural, "seed", default=1234),
    "optimizer.min_lr": PlainKey(number, "min_lr", default=0.0),
    "optimizer.weight_decay": PlainKey(number, "weight_decay", default=0.1),
    "run.save_every": PlainKey(natural, "checkpoint_factor save_interval"),
    "run.keep_last": PlainKey(count, "keep_last_n_checkpoints"),
    "run.stop_every": PlainKey(count, "exit_interval"),
}
# These count only with `use_wandb`.
WANDB = {
    "run.wandb_project": PlainKey(text, "wandb_project", default="neox"),
    "run.wandb_name": PlainKey(text, "wandb_run_name"),
    "run.wandb_entity": PlainKey(text, "wandb_team"),
}
# Each value of `model.norm` has its own key for `model.norm_eps`.
NORM_EPS = {
    "rms": PlainKey(number, "rms_norm_epsilon", default=1e-8),
    "layer": PlainKey(number, "layernorm_epsilon", default=1e-5),
}
DECAY_STEPS = PlainKey(count, "lr_decay_iters")
TP = PlainKey(count, "model_parallel_size", default=1)

# Keys that map to one setting, but whose values are converted or depend on other keys.
NORM = "norm"
POSITIONS = "pos_emb"
MAX_POSITIONS = "max_position_embeddings"
UNTIED_EMBEDDINGS = "no_weight_tying"
WINDOW = "sliding_window_width"
MLP_BIAS = "use_bias_in_mlp"
EXPERTS = "moe_num_experts"
TOP_K = "moe_top_k"
SCHEDULE = "lr_decay_style"
WARMUP_FRACTION = "warmup"
KEEP_STEPS = "extra_save_iters"
PP = "pipe_parallel_size"
SEQUENCE_PARALLEL = "sequence_parallel"
RECOMPUTE = "checkpoint_activations"
RECOMPUTE_LAYERS = "checkpoint_num_layers"
NODES = "num_nodes"
DEVICES_PER_NODE = "num_gpus"

# Keys that change what is learned and that our trainer lacks, each with the reason that the user is given.
LACKING = {
    """gpt_j_tied | use_qk_layernorm | mamba_.* | rwkv_.* | soft_prompt_tuning.*
    | opt_pos_emb_offset
    | use_mup | sparsity_config.* | gmlp_attn_dim""": "a part of the architecture that our model lacks",
    "te_fp8_mha": "our FP8 is in the matmuls with weights, and not in attention",
    "train_epochs | lr_decay_fraction": "a schedule that our trainer lacks",
    "(pos|neg)_.*_data_paths | .*_label_data_paths | .*_reward_data_paths": "our trainer only pretrains",
}
# Keys that our trainer does not honour, but that leave what is learned as it is.
NOT_HONOURED = {
    "save": "our trainer's checkpoints go under run.dir",
    "tensorboard_dir | use_comet": "our trainer's events go under run.dir",
    "(valid|test)_data_paths": "our trainer validates on a share of data.paths; see data.split",
    "z_loss": "NeoX applies it to reward models only; train.z_loss is for pretraining",
    "partition_activations | checkpoint_in_cpu": "our trainer keeps each input whole",
    "te_(mha|layernorm_mlp|columnparallel|rowparallel)": "our trainer has no Transformer Engine layers",
    "gas": "it never had any effect; see gradient_accumulation_steps",
    "launcher | deepspeed_slurm | deepspeed_mpi | include | exclude": "see the cluster section",
}
# Keys that are passed over in silence, unless they were read or match a table above.
IRRELEVANT = r"""
    .*_fusion | log_.* | wandb.* | comet.* | profile.* | memory_profiling.* | gradient_noise_scale.* | git_hash | te_.*
    | distributed_backend | output_layer_parallelism | data_impl | num_workers | mmap_warmup | use_shared_fs
    | merge_file
    | make_vocab_size_divisible_by | max_position_embeddings | synchronize_each_layer | contiguous_checkpointing
    | deepspeed(_activation_checkpointing)? | checkpoint_(validation_with_forward_pass|scale) | no_(save|load)_.*
    | (valid|test)_data_weights | weight_by_num_documents | weighted_sampler_alpha | no_ssh_check | master_(addr|port)
    | account | force_multi | detect_nvlink_pairs | local_rank | rank | world_size | lazy_mpu_init | config_files
    | (use_checkpoint|override)_lr_scheduler | attention_softmax_in_fp32 | apply_query_key_layer_scaling | hysteresis
    | fp16_lm_cross_entropy | use_cpu_initialization | pipe_partition_method | is_pipe_parallel | .*norm_epsilon
    | rotary_save_freqs_buffer | use_bnb_optimizer | s3_.* | adlr_.* | onnx_safe | (min|dynamic)?_?loss_scale(_window)?
    | text_gen_type | temperature | top_[pk] | maximum_tokens | num_samples | sample_(in|out)put_file | recompute
    | prompt_end | return_logits | eval_(results_prefix|tasks) | char_level_ppl | use_bias_in_norms | allow_chopped
    | deepspeed_extra_args.* | user_script | use_flashattn_swiglu | rpe_.* | optimizer_type | iteration
"""
# Further keys that mark a file as NeoX's.
_MARKING_KEYS = r"""
    (pipe|model)_parallel_size | (\w+_)?data_paths? | vocab_file | tokenizer_type | save | load | hostfile | num_gpus
    | num_nodes | global_num_gpus | precision | warmup | lr_decay_.* | checkpoint_.* | eval_i.* | pos_emb | norm
    | launcher
    | tensorboard_dir | use_wandb | attention_config | deepspeed_slurm | sequence_parallel
"""


def is_neox_key(name: str) -> bool:
    """Tell whether a file's top-level key counts towards recognising the file as NeoX's."""
    is_plain = any(name in plain.names.split() for plain in SETTINGS.values())
    return is_plain or bool(re.fullmatch(f"{_MARKING_KEYS} | {IRRELEVANT}", name, re.VERBOSE))
