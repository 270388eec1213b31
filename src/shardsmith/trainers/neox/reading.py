"""From GPT-NeoX's files to native settings."""

import math
import re
from collections.abc import Mapping
from typing import Any

from shardsmith.config.imported import NOT_A_GPT
from shardsmith.config.values import MAX_LAYERS
from shardsmith.trainers.common import corpus
from shardsmith.trainers.common.hosts import read_sizes
from shardsmith.trainers.common.keys import (
    Keys,
    anything,
    count,
    natural,
    number,
    one_of,
    several,
    shares,
    switch,
    text,
    word,
)
from shardsmith.trainers.common.reading import Plain, Reading
from shardsmith.trainers.deepspeed import reading as deepspeed

SETTINGS = {
    "model.layers": Plain(count, "num_layers"),
    "model.hidden": Plain(count, "hidden_size"),
    "model.heads": Plain(count, "num_attention_heads"),
    "model.kv_heads": Plain(count, "num_kv_heads"),
    "model.parallel_residual": Plain(switch, "gpt_j_residual", False),
    "model.rotary_fraction": Plain(number, "rotary_pct", 1.0),
    "model.rotary_base": Plain(number, "rotary_emb_base", 10000.0),
    "model.qkv_bias": Plain(switch, "use_bias_in_attn_linear", True),
    "model.dropout": Plain(number, "hidden_dropout", 0.0),
    "model.attention_dropout": Plain(number, "attention_dropout", 0.0),
    "data.seq_len": Plain(count, "seq_length"),
    "data.split": Plain(shares, "split", [969.0, 30.0, 1.0]),
    "data.mask_eod_loss": Plain(switch, "eod_mask_loss", False),
    "train.steps": Plain(count, "train_iters"),
    "train.seed": Plain(natural, "seed", 1234),
    "optimizer.min_lr": Plain(number, "min_lr", 0.0),
    "optimizer.weight_decay": Plain(number, "weight_decay", 0.1),
    "run.save_every": Plain(natural, "checkpoint_factor save_interval"),
    "run.keep_last": Plain(count, "keep_last_n_checkpoints"),
    "run.stop_every": Plain(count, "exit_interval"),
}
_WANDB = {
    "run.wandb_project": Plain(text, "wandb_project", "neox"),
    "run.wandb_name": Plain(text, "wandb_run_name"),
    "run.wandb_entity": Plain(text, "wandb_team"),
}
_GATED = ("swiglu", "geglu", "reglu", "glu", "bilinear")
_LACKING = {
    """gpt_j_tied | use_qk_layernorm | mamba_.* | rwkv_.* | soft_prompt_tuning.*
    | opt_pos_emb_offset
    | use_mup | sparsity_config.* | gmlp_attn_dim""": "a part of the architecture that our model lacks",
    "te_fp8_mha": "our FP8 is in the matmuls with weights, and not in attention",
    "train_epochs | lr_decay_fraction": "a schedule that our trainer lacks",
    "(pos|neg)_.*_data_paths | .*_label_data_paths | .*_reward_data_paths": "our trainer only pretrains",
}
_NOT_HONOURED = {
    "save": "our trainer's checkpoints go under run.dir",
    "tensorboard_dir | use_comet": "our trainer's events go under run.dir",
    "(valid|test)_data_paths": "our trainer validates on a share of data.paths; see data.split",
    "z_loss": "NeoX applies it to reward models only; train.z_loss is for pretraining",
    "partition_activations | checkpoint_in_cpu": "our trainer keeps each input whole",
    "te_(mha|layernorm_mlp|columnparallel|rowparallel)": "our trainer has no Transformer Engine layers",
    "gas": "it never had any effect; see gradient_accumulation_steps",
    "launcher | deepspeed_slurm | deepspeed_mpi | include | exclude": "see the cluster section",
}
_IRRELEVANT = r"""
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
_OWN_NAMES = r"""
    (pipe|model)_parallel_size | (\w+_)?data_paths? | vocab_file | tokenizer_type | save | load | hostfile | num_gpus
    | num_nodes | global_num_gpus | precision | warmup | lr_decay_.* | checkpoint_.* | eval_i.* | pos_emb | norm
    | launcher
    | tensorboard_dir | use_wandb | attention_config | deepspeed_slurm | sequence_parallel
"""


def is_neox_key(name: str) -> bool:
    mapped = any(name in plain.names.split() for plain in SETTINGS.values())
    return mapped or bool(re.fullmatch(f"{_OWN_NAMES} | {_IRRELEVANT}", name, re.VERBOSE))


def keys_of(settings: Mapping[str, Any], origins: Mapping[str, str]) -> Keys:
    renamed = {"autotuning_config": "autotuning"}
    origins = {renamed.get(name, name): origin for name, origin in origins.items()}
    return deepspeed.as_keys({renamed.get(name, name): value for name, value in settings.items()}, origins)


def read_model(keys: Keys, reading: Reading) -> None:
    reading.take(keys, SETTINGS)
    _read_block(keys, reading)
    _read_mlp(keys, reading)
    _read_initialisation(keys, reading)
    reading.name_family()


def read(settings: Mapping[str, Any], origins: Mapping[str, str], reading: Reading) -> None:
    keys = keys_of(settings, origins)
    reading.assume("backend.kind", "neox")
    reading.assume("run.keep_last", None, even_none=True)
    read_model(keys, reading)
    _read_data(keys, reading)
    _read_training(keys, reading)
    _read_layout(keys, reading)
    if keys.is_on("use_wandb"):
        reading.take_if_usable(keys, _WANDB)
    reading.note_all(keys, _LACKING, changes_learning=True)
    reading.note_all(keys, _NOT_HONOURED)
    deepspeed.finish(keys, reading, _IRRELEVANT)


def _read_block(keys: Keys, reading: Reading) -> None:
    norm, positions = keys.get(word, "norm", default="layernorm"), keys.get(word, "pos_emb", default="learned")
    is_rms = norm.endswith("rmsnorm")
    if not is_rms and norm not in ("layernorm", "te_layernorm"):
        reading.lack(keys, "norm", "our model has LayerNorm and RMSNorm", "model.norm")
    if not is_rms and not keys.is_on("use_bias_in_norms", default=True):
        reading.lack(keys, "use_bias_in_norms", "our LayerNorm has a bias", "model.norm")
    reading.put("model.norm", "rms" if is_rms else "layer", keys, "norm")
    reading.take(
        keys,
        {"model.norm_eps": Plain(number, *(("rms_norm_epsilon", 1e-8) if is_rms else ("layernorm_epsilon", 1e-5)))},
    )
    if positions not in ("learned", "rotary"):
        reading.lack(keys, "pos_emb", "our model has learned or rotary positions", "model.positions")
    reading.put("model.positions", "learned" if positions == "learned" else "rotary", keys, "pos_emb")
    if positions == "learned" and (rows := keys.get(count, "max_position_embeddings")):
        wanted = (reading.final("data.seq_len") or 0) * ("data.seq_len" in reading.later)
        reading.put("model.max_positions", max(rows, wanted), keys, "max_position_embeddings")
    reading.assume("model.attention_out_bias", reading.values["model.qkv_bias"])
    reading.assume("model.tied_embeddings", not keys.is_on("no_weight_tying"))
    reading.assume("model.qk_norm", False)
    kinds = set(re.findall(r"[a-z_]+", str(keys.get(anything, "attention_config", default="global"))))
    reading.assume("backend.flash_attention", "flash" in kinds)
    if kinds & {"rwkv", "mamba", "gmlp", "amlp"}:
        reading.lack(keys, "attention_config", NOT_A_GPT)
        if (reading.final("model.hidden") or 0) % (reading.final("model.heads") or 1):  # its heads mean nothing
            reading.assume("model.head_dim", 64)
    elif kinds - {"global", "flash", "all"}:
        reading.lack(keys, "attention_config", "our model has full and sliding attention")
    if (before := keys.get(natural, name := "sliding_window_width")) is None:
        return
    if "flash" not in kinds:
        reading.note(keys, name, "as upstream, it counts only in layers with flash attention")
    elif kinds - {"flash", "all"}:
        reading.lack(
            keys,
            name,
            "it holds only in the flash layers; set model.window and model.full_attention_layers",
            "model.window",
        )
    else:
        reading.put("model.window", before + 1, keys, name)  # theirs does not count a query's own key


def _read_mlp(keys: Keys, reading: Reading) -> None:
    is_old_llama = keys.get(word, "mlp_type") == "llama"
    activation = keys.get(word, "activation", default="gelu")
    is_gated = is_old_llama or activation in _GATED
    if activation not in (("silu", "swish", "swiglu") if is_old_llama else ("gelu", "swiglu")):
        reading.lack(keys, "activation", "our model has GELU, SwiGLU, and GeGLU only with tanh", "model.activation")
    gelu = "gelu_tanh" if keys.is_on("bias_gelu_fusion") else "gelu"
    reading.assume("model.activation", "swiglu" if is_gated else gelu)

    stated, hidden = keys.get(count, "intermediate_size"), reading.final("model.hidden") or 0
    width = stated or int(keys.get(number, "expansion_factor", default=8 / 3 if is_old_llama else 4) * hidden)
    multiple = keys.get(count, "mlp_multiple_of", default=256 if is_old_llama and not stated else 1)
    width = -(-(width // 3 if is_gated and not is_old_llama else width) // multiple) * multiple
    reading.put("model.ffn_hidden", width or None, keys, "intermediate_size", "expansion_factor")
    if is_gated and not is_old_llama and width < 1.5 * hidden and "model.ffn_hidden" not in reading.later:
        reading.warn(
            f"NeoX gives a gated MLP a third of intermediate_size, here only {width:,}. "
            "If the file is from before September 2024, it meant all of it: set model.ffn_hidden."
        )

    experts = keys.get(natural, "moe_num_experts", "num_experts", default=1)
    has_biases = keys.is_on("use_bias_in_mlp", default=not is_old_llama)
    reading.assume("model.mlp_bias", has_biases and experts <= 1)
    reading.assume("model.experts", experts if experts > 1 else 0)
    reading.assume("model.top_k", keys.get(count, "moe_top_k", default=1) if experts > 1 else 0)
    if experts > 1:
        every, layers = keys.get(count, "moe_expert_interval", default=1), reading.final("model.layers") or 0
        reading.assume("model.dense_layers", [one for one in range(min(layers, MAX_LAYERS)) if one % every] or None)
        reading.lack(keys, "moe_num_experts", "NeoX routes tokens to its experts in another way than our model")
    keys.matching("moe_.* | expert_interval | use_tutel | create_moe_param_group | enable_expert_tensor_parallelism")


def deviations(hidden: int, layers: int, std: float) -> dict[str, float]:
    """Of each initialisation that is a normal distribution."""
    return {
        "normal": std,
        "scaled_normal": std / math.sqrt(2 * layers),
        "small_init": math.sqrt(2 / (5 * hidden)),
        "wang_init": 2 / layers / math.sqrt(hidden),
    }


def _read_initialisation(keys: Keys, reading: Reading) -> None:
    std = keys.get(number, "init_method_std", default=0.02)
    known = deviations(reading.final("model.hidden") or 1, reading.final("model.layers") or 1, std)
    methods = []
    for name, default in (("init_method", "normal"), ("output_layer_init_method", "scaled_normal")):
        if (method := keys.get(word, name, default=default)) not in known:
            reading.lack(keys, name, "an initialisation that our model lacks", "model.init_std")
        methods.append(method if method in known else default)
    reading.assume("model.init_std", known[methods[0]])
    reading.assume("model.residual_init_std", None if methods == ["normal", "scaled_normal"] else known[methods[1]])


def _read_data(keys: Keys, reading: Reading) -> None:
    kind = keys.get(word, "tokenizer_type")
    if kind == "hftokenizer" and not keys.find("vocab_file", "padded_vocab_size"):
        keys.values["tokenizer_type"] = "HFTokenizer, usually GPT-NeoX-20B's"
    corpus.read_vocabulary(keys, reading, "GPT2BPETokenizer")
    if name := keys.find("train_data_paths", "data_path"):
        weights = keys.get(several(number), "train_data_weights")
        paths = keys.get(several(text), name)
        is_by_size = keys.is_on("weight_by_num_documents")
        corpus.put_paths(keys, name, paths, None if is_by_size else weights or [1.0] * len(paths), reading)
        if name == "train_data_paths" and "data.paths" not in reading.later:
            reading.values["data.split"] = [1.0]
    for name, usual in (("train_impl", "normal"), ("dataset_impl", "gpt2"), ("pack_impl", "packed")):
        if keys.get(word, name, default=usual) != usual:
            reading.lack(keys, name, "our trainer pretrains on packed text")
    corpus.read_validation(keys, reading)
    corpus.read_starting_point(keys, reading)
    reading.assume("run.keep_steps", list(filter(None, keys.get(several(natural), "extra_save_iters", default=[]))))


def _read_training(keys: Keys, reading: Reading) -> None:
    if precision := keys.get(one_of("fp16", "bfloat16", "bf16", "fp32"), "precision"):
        reading.state("train.precision", precision.replace("float", "f"), keys.where("precision"))
    deepspeed.read_engine(keys, reading)
    reading.take(keys, {"train.clip_grad": Plain(number, "clip_grad")}, "yields")
    deepspeed.read_optimizer(keys, reading)
    reading.take(keys, {"optimizer.lr": Plain(number, "lr")}, "yields")
    reading.take(keys, deepspeed.OPTIMIZER)
    if (style := keys.get(word, "lr_decay_style", default="linear")) not in ("constant", "linear", "cosine"):
        reading.lack(keys, "lr_decay_style", "a schedule that our trainer lacks", "optimizer.schedule")
        style = "cosine"
    reading.put("optimizer.schedule", style, keys, "lr_decay_style")
    reading.take(keys, {"optimizer.decay_steps": Plain(count, "lr_decay_iters")})
    if not 0 <= (fraction := keys.get(number, "warmup", default=0.01)) <= 1:
        raise keys.blame("warmup", "should be a fraction of the run, and not a number of steps.")
    length = reading.final("optimizer.decay_steps") or reading.final("train.steps") or 0
    reading.put("optimizer.warmup_steps", round(fraction * length), keys, "warmup")


def _read_layout(keys: Keys, reading: Reading) -> None:
    reading.take(keys, {"layout.tp": Plain(count, "model_parallel_size", 1)})
    reading.put("layout.pp", keys.get(natural, "pipe_parallel_size") or 1, keys, "pipe_parallel_size")
    reading.assume("layout.sequence_parallel", keys.is_on("sequence_parallel") and reading.final("layout.tp") != 1)
    reading.assume("layout.recompute", "full" if keys.is_on("checkpoint_activations") else "none")
    reading.recompute_in("uniform", keys.get(count, "checkpoint_num_layers", default=1))
    reading.assume("layout.cp", 1)
    reading.assume("layout.ep", 1)
    reading.schedule_as("1f1b", 1)
    nodes, per_node = (max(0, int(keys.get(number, name, default=0))) or None for name in ("num_nodes", "num_gpus"))
    hosts = keys.get(text, "hostfile")
    if total := keys.get(count, "global_num_gpus"):
        per_node = per_node or (total // nodes if nodes else math.gcd(total, 8) if total > 8 else total)
        nodes, hosts = max(1, total // max(1, per_node)), None
    if name := keys.find("global_num_gpus", "num_gpus", "num_nodes", "hostfile"):
        read_sizes(reading, keys.where(name), hosts, nodes, per_node)
    reading.settle_batch()
