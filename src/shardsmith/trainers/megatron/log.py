"""A Megatron log as a config: its table of arguments as flags, and the step time that it measured.

At its start, Megatron prints every parsed argument as a row, such as `num_layers ....... 32`. A row is that name and
its value. Rows are turned back into the flags that would have produced them, and those are read as any script's are.
"""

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
from shardsmith.trainers.megatron import plain_flags, stacks
from shardsmith.trainers.megatron.experts import EXPERT_TP
from shardsmith.trainers.megatron.precision import MOMENTS
from shardsmith.trainers.megatron.traits import TRAIT_FLAGS

_START = "------------------------ arguments -"
_END = "-------------------- end of arguments -"
_HEAD_BYTES = 2**24  # in which the table must begin; many ranks' warnings may come first
_LINE_CHARACTERS = 2**16  # a longer line is read in pieces
_ROW = re.compile(r"  (\w+) \.* (.*)")  # after any launcher's prefix
_STEP = re.compile(rb"elapsed time per iteration \(ms\): \d+\.\d+ \|")
_OTHER_MODEL = re.compile(r"building (?:a )?(BERT|T5|VIT|multimodal) model \.\.\.")
_USUAL_DEVICES_PER_NODE = 8
JOIN_LOGS = "Megatron's first rank prints the table and its last rank the steps, so join their logs into one file."

# The table has hundreds of defaults, and what Megatron derived. These are the rows that a flag of their name sets,
# besides those that `plain_flags.py` lists.
_AS_NAMED = """ffn_hidden_size group_query_attention num_query_groups num_key_value_heads swiglu openai_gelu
    normalization add_qkv_bias untie_embeddings_and_output_weights position_embedding_type max_position_embeddings
    use_rotary_position_embeddings use_rope_scaling rotary_seq_len_interpolation_factor num_experts
    multi_latent_attention hybrid_override_pattern hybrid_layer_pattern window_size decoder_num_layers squared_relu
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
    use_flash_attn fp8_param_gather optimizer_cpu_offload overlap_moe_expert_parallel_comm
    experimental_attention_variant"""
# Rows whose defaults mean nothing unless another row is set, by that row.
_ONLY_WITH = {
    "num_experts": """moe_ffn_hidden_size moe_router_topk topk moe_layer_freq expert_interval moe_aux_loss_coeff
        moe_loss_coeff moe_router_pre_softmax moe_router_score_function moe_router_load_balancing_type
        moe_z_loss_coeff moe_expert_capacity_factor disable_moe_token_dropping moe_router_num_groups
        moe_router_group_topk expert_tensor_parallel_size enable_expert_tensor_parallelism""",
    plain_flags.WITH_STACK: "spec is_hybrid_model hybrid_attention_ratio hybrid_mlp_ratio mtp_hybrid_override_pattern",
    plain_flags.WITH_DELTA_NET: "linear_attention_freq",
    "fp8_format": "fp8_recipe first_last_layers_bf16",
    "use_precision_aware_optimizer": "exp_avg_dtype exp_avg_sq_dtype",
    "optimizer_cpu_offload": "optimizer_offload_fraction",
    plain_flags.WITH_MUON: "muon_scale_mode muon_extra_scale_factor muon_tp_mode muon_scalar_optimizer",
    plain_flags.WITH_SOPHIA: "sophiag_beta1 sophiag_beta2",
    "recompute_granularity": "recompute_modules",
    "mtp_num_layers": "mtp_use_repeated_layer",
    "window_size": "window_attn_skip_freq",
    "quick_geglu": "glu_linear_offset",
    plain_flags.YARN_POSITIONS: "rotary_scaling_factor mscale mscale_all_dim",
    "use_megatron_fsdp": "data_parallel_sharding_strategy ckpt_format",
    "use_custom_fsdp": "data_parallel_sharding_strategy",
    "multi_latent_attention": """qk_head_dim rope_type rotary_scaling_factor mscale mscale_all_dim
        attention_latent_norm_epsilon""",
    "deepspeed": "zero_stage no_pipeline_parallel",
    "use_rope_scaling": "rope_scaling_factor",
    "lr_wsd_decay_iters": "lr_wsd_decay_style",
}
# Rows that a flag turns off, with that flag.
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
_DTYPES = {"torch.float32": "fp32", "torch.bfloat16": "bf16", "torch.float16": "fp16", "torch.uint8": "fp8"}


class Log(NamedTuple):
    """What a log says of its job: a command that would run it, and how fast it ran."""

    command: Command
    step_seconds: list[float]  # of each interval but the first, at the full batch

    @property
    def median_seconds(self) -> float | None:
        """The median time of a step, or None if the log has timed none."""
        return statistics.median(self.step_seconds) if self.step_seconds else None


def is_log(path: Path) -> bool:
    """Tell whether a file is a Megatron log, by a table of arguments or a timed step near its start."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return _START.encode() in head or bool(_STEP.search(head))


def last_start(path: Path) -> int:
    """Return the byte at which a log's last table of arguments begins, or 0 if it has none."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return max(0, content.rfind(_START.encode()))


def read_log(path: Path) -> Log:
    """Read a log's last whole table and the steps after it, since a job that was restarted may have been changed."""
    table: dict[str, Any] = {}
    open_table: dict[str, Any] | None = None  # whose end has not come yet
    step_seconds: list[float] = []
    for line in _lines(path):
        if _START in line:
            open_table = {}
        elif _END in line and open_table:
            table = open_table
            open_table = None
            step_seconds = []
        elif open_table is not None:
            if row := _ROW.search(line):
                open_table[row[1]] = _parse_value(row[2].strip())
        else:
            _read_later_line(line, table, step_seconds, path)

    world_size = str(table.get("world_size"))
    if not world_size.isdecimal():
        raise InputError(f"{path} is a log with no whole table of Megatron's arguments and world_size. {JOIN_LOGS}")
    words = with_flags([*_launcher_for(int(world_size)), "pretrain_gpt.py"], _flags_of(table))
    command = command_of(words, str(path))._replace(entrypoint=None)  # a log names no script
    return Log(command=command, step_seconds=step_seconds[1:])


def _lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        while line := file.readline(_LINE_CHARACTERS):
            yield line.rstrip("\n")


def _parse_value(printed: str) -> Any:
    """Parse a row's value into None, a truth value, a word, or a list of words."""
    if re.fullmatch(r"[\[(].*[\])]", printed):
        return re.findall(r"[^\s,'\"]+", printed[1:-1]) or None
    return {"None": None, "True": True, "False": False}.get(printed, printed)


def _read_later_line(line: str, table: dict[str, Any], step_seconds: list[float], path: Path) -> None:
    """Add what a line outside the table says to the table, or to the times of steps at the full batch."""
    if vocabulary := re.search(r"padded vocab \(size: (\d+)\)", line):
        table["vocab_size"] = table.get("vocab_size") or vocabulary[1]
    elif stage := re.search(r"zero_optimization_stage \.+ (\d)", line):
        table["zero_stage"] = stage[1]  # the JSON's, which wins over the flag
    elif other := _OTHER_MODEL.search(line):
        raise InputError(
            f"{path} is the log of a {other[1]} model, and only a GPT's or a hybrid's is read as a config."
        )
    elif "elapsed" in line and (step := megatron_step(line)) and step.is_update:
        batch = re.search(r"global.batch.size[:=] *(\d+)", line)
        if not batch or batch[1] == table.get("global_batch_size"):
            step_seconds.append(step.figure)


def _launcher_for(devices: int) -> list[str]:
    """Return a launch line for this many devices. A log does not say how they were spread over nodes."""
    fits_one_node = devices <= _USUAL_DEVICES_PER_NODE
    per_node = max(1, devices) if fits_one_node else math.gcd(devices, _USUAL_DEVICES_PER_NODE)
    return ["torchrun", "--nnodes", str(devices // per_node), "--nproc_per_node", str(per_node)]


def _flags_of(table: dict[str, Any]) -> dict[str, Any]:
    """Return the flags that would make Megatron print this table."""
    renamed = dict(_RENAMED)
    if "deepspeed" not in table:
        renamed["layernorm_epsilon"] = "norm_epsilon"
    rows = {renamed.get(name, name): value for name, value in table.items()}
    if rows.get("num_experts") == ["1"]:  # DeepSpeed's dense model
        rows["num_experts"] = None

    names = _meaningful_rows(rows)
    flags = {name: value for name, value in rows.items() if name in names and not name.startswith("encoder_")}
    flags |= {flag: rows.get(name) is False for name, flag in _WHEN_FALSE.items()}
    if not flags.get("num_layers_per_virtual_pipeline_stage") and not flags.get("pipeline_model_parallel_layout"):
        flags["num_virtual_stages_per_pipeline_rank"] = rows.get("virtual_pipeline_model_parallel_size")
    flags |= _respelled_values(flags)
    return flags | dict.fromkeys(_derived_rows(flags))


def _meaningful_rows(rows: dict[str, Any]) -> set[str]:
    """Return the names of the rows that stand for a flag which has an effect in this job."""
    set_rows = {name for name, value in rows.items() if value}
    if rows.get("position_embedding_type") == "yarn":
        set_rows.add(plain_flags.YARN_POSITIONS)
    if rows.get("optimizer") in ("muon", "dist_muon"):
        set_rows.add(plain_flags.WITH_MUON)
    if rows.get("optimizer") == "sophiag":
        set_rows.add(plain_flags.WITH_SOPHIA)
    if set_rows & {stacks.PATTERN, stacks.OLD_PATTERN} or "stack_spec" in str(rows.get("spec")):
        set_rows.add(plain_flags.WITH_STACK)
    if "experimental_attention_variant" in set_rows or "G" in str(rows.get(stacks.PATTERN)):
        set_rows.add(plain_flags.WITH_DELTA_NET)
    names = plain_flags.logged_names(set_rows)
    names.update(_AS_NAMED.split(), _RENAMED.values(), TRAIT_FLAGS.split())
    for condition, dependents in _ONLY_WITH.items():
        if condition in set_rows:
            names.update(dependents.split())
    return names


def _respelled_values(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the values that a flag takes in another spelling than the table prints."""
    respelled = {name: _DTYPES.get(str(flags.get(name)), flags.get(name)) for name in MOMENTS}
    for name in ("moe_layer_freq", "window_attn_skip_freq", "no_rope_freq", "linear_attention_freq"):
        if isinstance(flags.get(name), list):
            respelled[name] = f"[{','.join(flags[name])}]"
    if isinstance(flags.get("window_size"), list):
        respelled["window_size"] = ",".join(flags["window_size"])
    return respelled


def _derived_rows(flags: dict[str, Any]) -> list[str]:
    """List the rows that Megatron filled in by itself, and that are therefore not to be given as flags."""
    is_derived = {
        EXPERT_TP: flags.get(EXPERT_TP) == flags.get("tensor_model_parallel_size"),
        "num_query_groups": not flags.get("group_query_attention"),
        "use_custom_fsdp": flags.get("use_megatron_fsdp"),  # which also sets the row of its former name
        stacks.OLD_PATTERN: flags.get(stacks.PATTERN),  # to which it is forwarded
        "num_virtual_stages_per_pipeline_rank": flags.get(stacks.PATTERN),
        "train_iters": flags.get("train_samples"),
        "lr_warmup_iters": flags.get("lr_warmup_iters") == "0",
        "lr_warmup_samples": flags.get("lr_warmup_samples") == "0",
    }
    return [name for name, holds in is_derived.items() if holds]
