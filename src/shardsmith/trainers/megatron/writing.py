"""From native settings to Megatron's flags. None and False stand for a flag that must not be there."""

from collections.abc import Sequence
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.huggingface.hub import tokenizer_for_others
from shardsmith.trainers.common.corpus import validation_keys
from shardsmith.trainers.common.fidelity import with_any_vocabulary
from shardsmith.trainers.common.flags import parse_flags
from shardsmith.trainers.common.offloading import changed_offload
from shardsmith.trainers.common.reading import Groups, plain_values, spelled_as, untold
from shardsmith.trainers.megatron import tables
from shardsmith.trainers.megatron.attention import attention_groups, has_yarn_positions
from shardsmith.trainers.megatron.constraints import fsdp_stage, scheduled_batches, unsuited_flags
from shardsmith.trainers.megatron.documents import document_groups, has_null_tokenizer
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.experts import expert_groups, expert_tp_flags
from shardsmith.trainers.megatron.model import CLAMPED
from shardsmith.trainers.megatron.operations import operation_groups
from shardsmith.trainers.megatron.precision import offload_flags, precision_groups
from shardsmith.trainers.megatron.recomputation import recompute_flags
from shardsmith.trainers.megatron.schedule import BATCH_SCHEDULE, batch_schedule_for, rampup_in, schedule_flags
from shardsmith.trainers.megatron.stages import Placer

_IN_DEEPSPEED = {
    "norm_epsilon": "layernorm_epsilon",
    "rotary_base": "rotary_position_embeddings_theta",
    "context_parallel_size": "ds_sequence_parallel_size",
    "expert_model_parallel_size": "moe_expert_parallel_size",
}


def _plain(key: str, value: Any, given: dict[str, Any], edition: Edition) -> dict[str, Any]:
    plain = (tables.SETTINGS | tables.SIZES)[key]
    name = spelled_as(plain, given, _IN_DEEPSPEED.get(plain.name) if edition.is_deepspeeds else None)
    return {name: None if value == plain.default and name not in given else value}


def layout_flags(
    config: Config, layout: Layout, args: Sequence[str], settings: dict[str, Any], edition: Edition
) -> dict[str, Any]:
    """`args` have the config's other settings, and `settings` are DeepSpeed's JSON."""
    given, shape = parse_flags(args), Shape.of(with_any_vocabulary(config))
    flags = batch_flags(config, given, edition)
    for key in ("micro_batch", "tp", "pp", "cp", "ep"):
        flags |= _plain(f"layout.{key}", getattr(layout, key), given, edition)
    if (placing := Placer(given, edition).flags(layout, shape)) is None:
        raise InputError(f"This Megatron cannot be told the stages of {layout}.")
    flags |= placing | {"sequence_parallel": layout.sequence_parallel} | expert_tp_flags(layout, shape, given, edition)
    flags |= recompute_flags(layout, shape, given) | ({} if edition.is_deepspeeds else offload_flags(layout))
    if "deepspeed" in given:
        flags |= _engine_flags(config, layout, given, settings)
    elif fsdp_stage(given) is None:
        flags["use_distributed_optimizer"] = layout.zero > 0
    return flags | dict.fromkeys(unsuited_flags(given, layout, config.train.global_batch))


def _engine_flags(config: Config, layout: Layout, given: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
    is_full, is_rotary = layout.recompute == "full", config.model.positions == "rotary"
    needs_plain_engine = layout.zero >= 2 or layout.cp > 1 or is_rotary or bool(config.model.experts)
    is_offloaded = changed_offload(config, layout, settings)
    return {
        "zero_stage": layout.zero,
        "no_pipeline_parallel": layout.pp == 1 and (needs_plain_engine or "no_pipeline_parallel" in given),
        "enable_zbh1_pipeline": layout.schedule == "zero_bubble",
        "checkpoint_activations": is_full,
        "checkpoint_num_layers": layout.recompute_layers if is_full else None,
        "deepspeed_activation_checkpointing": is_full and "deepspeed_activation_checkpointing" in given,
        "recompute_granularity": "selective" if layout.recompute == "selective" else None,
        "create_moe_param_group": bool(config.model.experts and layout.zero) or "create_moe_param_group" in given,
    } | ({} if is_offloaded is None else {"cpu_optimizer": is_offloaded})


def batch_flags(config: Config, given: dict[str, Any], edition: Edition) -> dict[str, Any]:
    """Megatron refuses a global batch beside a schedule that ends in one."""
    train = config.train
    has_its_rampup = train.rampup_batch in (None, rampup_in(given.get(BATCH_SCHEDULE), config.data.seq_len))
    if scheduled_batches(given)[-1:] == [train.global_batch] and has_its_rampup:
        return {}
    if schedule := batch_schedule_for(config, given, edition):
        return {"global_batch_size": None, BATCH_SCHEDULE: schedule}
    return _plain("train.global_batch", train.global_batch, given, edition) | {BATCH_SCHEDULE: None}


def setting_groups(config: Config, args: Sequence[str], edition: Edition) -> Groups:
    """All but the layout."""
    given, shape, data = parse_flags(args), Shape.of(config), config.data
    values = plain_values(config, shape, tables.SETTINGS)
    values["model.head_dim"] = None if shape.head_dim * shape.heads == shape.hidden else shape.head_dim
    if shape.kv_lora_rank:  # with which --qk-layernorm means the latent norms
        values |= {"model.head_dim": None, "model.qk_norm": True}
    values["data.trust_remote_code"] = data.trust_remote_code or None
    values["run.save_every"] = config.run.save_every or None
    if config.train.precision != "fp16":
        values["train.loss_scale"] = values["train.loss_scale_window"] = None
    groups = {key: _plain(key, value, given, edition) for key, value in values.items()}
    weighted = [word for pair in zip(data.weights or [], data.paths, strict=False) for word in pair]
    sources = dict.fromkeys(
        ["train_data_path", "valid_data_path", "test_data_path", "data_file_list", "data_args_path"]
    )
    groups["paths"] = sources | {"data_path": None if data.synthetic else weighted or data.paths or None}
    groups |= document_groups(config, given, edition)
    groups["precision"] = {name: config.train.precision == name for name in ("fp16", "bf16")}
    groups |= operation_groups(config, given, edition) | precision_groups(config, given, edition)
    groups["validation"] = validation_keys(config)
    groups |= _model_groups(config, shape, given, edition) | {"schedule": schedule_flags(config, given, edition)}
    if data.merge_file:
        files = {"vocab_file": data.tokenizer, "merge_file": data.merge_file}
        groups["tokenizer"] = {"tokenizer_type": "GPT2BPETokenizer", "tokenizer_model": None} | files
    if "tokenizer_type" in given and data.tokenizer == "bytes":  # which is only our default
        del groups["tokenizer"]
    if not data.paths and not data.synthetic:
        del groups["paths"]
    return groups


def _tanh_flags(shape: Shape, given: dict[str, Any], edition: Edition) -> dict[str, Any]:
    """Megatron Core has GELU's tanh form only in the kernel that also adds the bias, and ignores `--openai-gelu`."""
    if shape.activation != "gelu_tanh" or shape.attention_out_bias:
        return {"openai_gelu": False}
    if edition.is_deepspeeds or "openai_gelu" in given:
        return {"openai_gelu": True}
    problem = "cannot be told to Megatron for a model without biases. Set it to gelu, or add the biases."
    return untold("model.activation", shape.activation, problem)


def _model_groups(config: Config, shape: Shape, given: dict[str, Any], edition: Edition) -> Groups:
    on_deepspeed = edition.is_deepspeeds
    is_rotary, groups = shape.positions == "rotary", shape.kv_heads if shape.kv_heads != shape.heads else None
    norm = {"rms": "RMSNorm", "layer": "LayerNorm"}[shape.norm]
    is_named = config.data.tokenizer != "bytes"
    is_null = has_null_tokenizer(config, given)
    is_clamped, is_yarn = shape.activation == "clamped_swiglu", has_yarn_positions(shape)
    predicts = shape.prediction_layers and not shape.full_attention_layers and not shape.unrotated_layers
    return {
        **expert_groups(shape, given, edition),
        **attention_groups(shape, given, edition),
        "tanh": _tanh_flags(shape, given, edition),
        "prediction": {
            "mtp_num_layers": shape.prediction_layers if predicts else None,
            "mtp_loss_scaling_factor": shape.prediction_loss if predicts else None,
        },
        "clamp": {"quick_geglu": True} | CLAMPED if is_clamped else dict.fromkeys(["quick_geglu", *CLAMPED]),
        "norm's gain": {"apply_layernorm_1p": shape.zero_centered_norm},
        "heads": {"num_key_value_heads": groups}
        if on_deepspeed
        else {"group_query_attention": bool(groups), "num_query_groups": groups, "num_key_value_heads": None},
        "block": {
            "swiglu": shape.gated and not is_clamped,
            "no_bias_gelu_fusion": shape.activation == "gelu",
            "disable_bias_linear": not shape.attention_out_bias,
            "add_qkv_bias": shape.qkv_bias and not shape.attention_out_bias,
        },
        "norm": {"normalization": norm.lower() if on_deepspeed else norm},
        "tying": {"untie_embeddings_and_output_weights": not shape.tied_embeddings},
        "positions": {
            "position_embedding_type": "yarn" if is_yarn else "rope" if is_rotary and not on_deepspeed else None,
            "use_rotary_position_embeddings": is_rotary and on_deepspeed,
            "no_position_embedding": is_rotary and not is_yarn,
            "max_position_embeddings": max(shape.max_positions, shape.seq_len),
        },
        "vocabulary": {"vocab_size": shape.vocab - edition.null_tokens * is_null},
        "tokenizer": {
            "tokenizer_type": ("HFTokenizer" if on_deepspeed else "HuggingFaceTokenizer")
            if is_named
            else "NullTokenizer",
            "tokenizer_model": tokenizer_for_others(config.data.tokenizer) if is_named else None,
        },
    }
