"""A Megatron log as a config: its table of arguments as flags, and the step time that it measured."""

import math
import mmap
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.errors import InputError
from shardsmith.trainers.common.command import Command, command_of
from shardsmith.trainers.common.flags import with_flags
from shardsmith.trainers.common.logs import megatron_step
from shardsmith.trainers.megatron import tables
from shardsmith.trainers.megatron.experts import EXPERT_TP
from shardsmith.trainers.megatron.precision import MOMENTS
from shardsmith.trainers.megatron.traits import TRAIT_FLAGS

_START, _END = "------------------------ arguments -", "-------------------- end of arguments -"
_HEAD_BYTES = 2**24  # in which the table must begin; many ranks' warnings may come first
_LINE_CHARACTERS = 2**16
_ROW = re.compile(r"  (\w+) \.* (.*)")  # after any launcher's prefix
_STEP = re.compile(rb"elapsed time per iteration \(ms\): \d+\.\d+ \|")
_OTHER_MODEL = re.compile(r"building (?:a )?(BERT|T5|VIT|Mamba|multimodal) model \.\.\.")
_USUAL_DEVICES = 8
JOIN_LOGS = "Megatron's first rank prints the table and its last rank the steps, so join their logs into one file."

# The table has hundreds of defaults, and what Megatron derived. These are the rows that a flag of their name sets.
_AS_NAMED = {name for plain in (tables.SETTINGS | tables.SIZES).values() for name in plain.names.split()} | set(
    """ffn_hidden_size group_query_attention num_query_groups num_key_value_heads swiglu openai_gelu squared_relu
    normalization add_qkv_bias untie_embeddings_and_output_weights position_embedding_type max_position_embeddings
    use_rotary_position_embeddings use_rope_scaling rotary_seq_len_interpolation_factor num_experts
    multi_latent_attention mtp_num_layers hybrid_override_pattern hybrid_layer_pattern window_size decoder_num_layers
    fp16 bf16 optimizer adam_beta1 adam_beta2 train_iters train_samples train_tokens rampup_batch_size lr_decay_style
    lr_decay_iters lr_decay_samples lr_warmup_iters lr_warmup_samples lr_warmup_fraction lr_wsd_decay_iters
    eval_iters eval_interval data_path train_data_path tokenizer_type tokenizer_model vocab_file merge_file vocab_size
    reset_attention_mask reset_position_ids sequence_parallel num_layers_per_virtual_pipeline_stage
    apply_layernorm_1p apply_residual_connection_post_layernorm quick_geglu qk_l2_norm use_precision_aware_optimizer
    decoder_first_pipeline_num_layers decoder_last_pipeline_num_layers pipeline_model_parallel_layout
    account_for_embedding_in_pipeline_split account_for_loss_in_pipeline_split use_distributed_optimizer
    use_megatron_fsdp use_custom_fsdp use_torch_fsdp2 recompute_granularity recompute_method
    recompute_num_layers checkpoint_activations checkpoint_num_layers deepspeed enable_zbh1_pipeline transformer_impl
    no_rope_freq softmax_type activation_func_clamp_value
    standalone_embedding_stage moe_layer_recompute dataloader_inter_document_masking null_tokenizer_eod_id
    use_flash_attn fp8_param_gather optimizer_cpu_offload overlap_moe_expert_parallel_comm""".split()  # noqa: SIM905
)
# Rows whose defaults mean nothing unless another is set.
_ONLY_WITH = {
    "num_experts": """moe_ffn_hidden_size moe_router_topk topk moe_layer_freq expert_interval moe_aux_loss_coeff
        moe_loss_coeff moe_router_pre_softmax moe_router_score_function moe_shared_expert_intermediate_size
        moe_router_load_balancing_type moe_z_loss_coeff moe_expert_capacity_factor disable_moe_token_dropping
        moe_shared_expert_gate moe_router_num_groups moe_router_group_topk moe_router_topk_scaling_factor
        moe_router_enable_expert_bias expert_tensor_parallel_size enable_expert_tensor_parallelism""",
    "fp8_format": "fp8_recipe first_last_layers_bf16",
    "use_precision_aware_optimizer": "exp_avg_dtype exp_avg_sq_dtype",
    "optimizer_cpu_offload": "optimizer_offload_fraction",
    "recompute_granularity": "recompute_modules",
    "moe_router_enable_expert_bias": "moe_router_bias_update_rate",
    "mtp_num_layers": "mtp_loss_scaling_factor mtp_use_repeated_layer",
    "window_size": "window_attn_skip_freq",
    "quick_geglu": "glu_linear_offset",
    "yarn": """rotary_scaling_factor mscale mscale_all_dim yarn_original_max_position_embeddings yarn_beta_fast
        yarn_beta_slow""",
    "use_megatron_fsdp": "data_parallel_sharding_strategy ckpt_format",
    "use_custom_fsdp": "data_parallel_sharding_strategy",
    "multi_latent_attention": """q_lora_rank kv_lora_rank qk_head_dim qk_pos_emb_head_dim v_head_dim rope_type
        rotary_scaling_factor mscale mscale_all_dim original_max_position_embeddings attention_latent_norm_epsilon""",
    "deepspeed": "zero_stage no_pipeline_parallel",
    "use_rope_scaling": "rope_scaling_factor",
    "lr_wsd_decay_iters": "lr_wsd_decay_style",
}
_WHEN_FALSE = {
    "add_bias_linear": "disable_bias_linear",
    "bias_gelu_fusion": "no_bias_gelu_fusion",
    "gradient_accumulation_fusion": "no_gradient_accumulation_fusion",
    "yarn_correction_range_round_to_int": "no_yarn_correction_range_round_to_int",
    "torch_fsdp2_reshard_after_forward": "torch_fsdp2_no_reshard_after_forward",
}
# Rows that a flag of another name sets.
_RENAMED = {
    "fp8": "fp8_format",
    "layernorm_zero_centered_gamma": "apply_layernorm_1p",
    "rope_theta": "rotary_position_embeddings_theta",
}
_TYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.uint8": "fp8"}


class Log(NamedTuple):
    command: Command
    step_seconds: list[float]  # of each interval but the first, at the full batch

    @property
    def median_seconds(self) -> float | None:
        return statistics.median(self.step_seconds) if self.step_seconds else None


def is_log(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return _START.encode() in head or bool(_STEP.search(head))


def last_start(path: Path) -> int:
    """The byte at which its last table begins."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return max(0, content.rfind(_START.encode()))


def _value(text: str) -> Any:
    if re.fullmatch(r"[\[(].*[\])]", text):
        return re.findall(r"[^\s,'\"]+", text[1:-1]) or None
    return {"None": None, "True": True, "False": False}.get(text, text)


def _flags(table: dict[str, Any]) -> dict[str, Any]:
    if table.get("num_experts") == ["1"]:  # DeepSpeed's dense model
        table["num_experts"] = None
    renamed = _RENAMED | ({} if "deepspeed" in table else {"layernorm_epsilon": "norm_epsilon"})
    table = {renamed.get(name, name): value for name, value in table.items()}
    table["yarn"] = table.get("position_embedding_type") == "yarn"
    names = _AS_NAMED.union(
        _RENAMED.values(), TRAIT_FLAGS.split(), *(rows.split() for name, rows in _ONLY_WITH.items() if table.get(name))
    )
    flags = {name: value for name, value in table.items() if name in names and not name.startswith("encoder_")}
    flags |= {flag: table.get(name) is False for name, flag in _WHEN_FALSE.items()}
    if not flags.get("num_layers_per_virtual_pipeline_stage") and not flags.get("pipeline_model_parallel_layout"):
        flags["num_virtual_stages_per_pipeline_rank"] = table.get("virtual_pipeline_model_parallel_size")
    for name in ("moe_layer_freq", "window_attn_skip_freq", "no_rope_freq", "window_size"):
        if isinstance(items := flags.get(name), list):
            flags[name] = ",".join(items) if name == "window_size" else f"[{','.join(items)}]"
    flags |= {name: _TYPES.get(str(flags.get(name)), flags.get(name)) for name in MOMENTS}
    if flags.get(EXPERT_TP) == flags.get("tensor_model_parallel_size"):  # which it fills in
        flags[EXPERT_TP] = None
    if not flags.get("group_query_attention"):
        flags["num_query_groups"] = None
    if flags.get("use_megatron_fsdp"):  # which also sets the row of its former name
        flags["use_custom_fsdp"] = None
    if flags.get("train_samples"):
        flags["train_iters"] = None
    return flags | {name: None for name in ("lr_warmup_iters", "lr_warmup_samples") if flags.get(name) == "0"}


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(_LINE_CHARACTERS):
            yield line.rstrip("\n")


def read_log(path: Path) -> Log:
    """Of its last whole table, since a job that was restarted may have been changed."""
    table: dict[str, Any] = {}
    unfinished: dict[str, Any] | None = None
    seconds: list[float] = []
    for line in _lines(path):
        if _START in line:
            unfinished = {}
        elif _END in line and unfinished:
            table, unfinished, seconds = unfinished, None, []
        elif unfinished is not None:
            unfinished |= {row[1]: _value(row[2].strip()) for row in [_ROW.search(line)] if row}
        elif padded := re.search(r"padded vocab \(size: (\d+)\)", line):
            table["vocab_size"] = table.get("vocab_size") or padded[1]
        elif stage := re.search(r"zero_optimization_stage \.+ (\d)", line):
            table["zero_stage"] = stage[1]  # the JSON's, which wins over the flag
        elif other := _OTHER_MODEL.search(line):
            raise InputError(f"{path} is the log of a {other[1]} model, and only a GPT's is read as a config.")
        elif "elapsed" in line and (step := megatron_step(line)) and step.is_update:
            batch = re.search(r"global.batch.size[:=] *(\d+)", line)
            seconds += [step.figure] * (not batch or batch[1] == table.get("global_batch_size"))
    if not (devices := str(table.get("world_size"))).isdecimal():
        raise InputError(f"{path} is a log with no whole table of Megatron's arguments and world_size. {JOIN_LOGS}")
    per_node = math.gcd(int(devices), _USUAL_DEVICES) if int(devices) > _USUAL_DEVICES else max(1, int(devices))
    launcher = ["torchrun", "--nnodes", str(int(devices) // per_node), "--nproc_per_node", str(per_node)]
    command = command_of(with_flags([*launcher, "pretrain_gpt.py"], _flags(table)), str(path))
    return Log(command._replace(entrypoint=None), seconds[1:])
