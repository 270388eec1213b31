"""Megatron's flags for the model, both ways. Attention, experts and hybrids have modules of their own."""

import re
from pathlib import Path
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.families.gpt_oss import SWIGLU_LIMIT
from shardsmith.config.imported import NOT_A_GPT, Unhonoured
from shardsmith.trainers.common.keys import Keys, count, number, word
from shardsmith.trainers.common.reading import Groups, Reading, untold
from shardsmith.trainers.megatron.arguments import Flags
from shardsmith.trainers.megatron.attention import attention_groups, read_attention
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.experts import expert_groups, read_experts
from shardsmith.trainers.megatron.hybrids import is_stack_script, read_mixers, read_stack, read_stack_prediction
from shardsmith.trainers.megatron.plain_flags import MULTI_TOKEN_PREDICTION
from shardsmith.trainers.megatron.rotary import has_yarn_positions
from shardsmith.trainers.megatron.stacks import Stack

# With --quick-geglu, these make gpt-oss's activation.
_CLAMPED = {"activation_func_clamp_value": SWIGLU_LIMIT, "glu_linear_offset": 1.0}
_OTHER_SCRIPTS = re.compile("(?:^|_)(bert|t5|ict|retro|mamba|hybrid|vlm|vision|vit|llava|mimo|qwen2.*vl)(?![a-z])")
_OTHER_MODELS = "is_hybrid_model | decoder_num_layers | bert_no_binary_head | moe_latent_size"
_POSITION_TYPES = ("rope", "rotary", "yarn", "learned_absolute", "absolute", "none")
_SWIGLU_MULTIPLE = 64  # to which Megatron rounds down the default width of a SwiGLU


def read_model(keys: Keys, reading: Reading, edition: Edition) -> None:
    """Read the model's settings. Its plain flags, such as its sizes, must have been read."""
    stack = read_stack(keys, reading, edition)
    _note_other_models(keys, reading, stack)
    _read_kv_heads(keys, reading)
    _read_activation(keys, reading)
    _read_norm(keys, reading, edition)

    has_biases = not keys.is_on("disable_bias_linear")
    reading.assume("model.qkv_bias", keys.is_on("add_qkv_bias", "add_bias_linear_qkv") or has_biases)
    reading.assume("model.attention_out_bias", has_biases)
    reading.assume("model.tied_embeddings", not keys.is_on("untie_embeddings_and_output_weights"))
    reading.assume("model.parallel_residual", False)

    _read_positions(keys, reading, edition)
    read_attention(keys, reading, edition)
    read_mixers(keys, reading, stack)
    _read_multi_token_prediction(keys, reading, stack)
    has_experts = read_experts(keys, reading, edition, has_biases, stack)
    reading.assume("model.mlp_bias", has_biases)
    _read_widths(keys, reading, has_experts)
    reading.name_family()


def _note_other_models(keys: Keys, reading: Reading, stack: Stack | None) -> None:
    """Note it if the script's name or its flags show that the model is neither a GPT nor this stack."""
    script = Path(str(reading.later.get("backend.entrypoint") or reading.values.get("backend.entrypoint")))
    other = _OTHER_SCRIPTS.search(script.stem)
    if other and not (stack and is_stack_script(other[1])):
        item = Unhonoured(key=other[1], value=script.name, reason=NOT_A_GPT, changes_learning=True)
        reading.imported.unhonoured.append(item)
    reading.note_all(keys, {_OTHER_MODELS: NOT_A_GPT}, changes_learning=True)


def _read_kv_heads(keys: Keys, reading: Reading) -> None:
    """Read the number of key and value heads, from Megatron-LM's query groups or Megatron-DeepSpeed's own flag."""
    is_grouped = keys.is_on("group_query_attention")
    if keys.find("num_query_groups") and not is_grouped:
        reading.note(keys, "num_query_groups", "as upstream, it counts only with group_query_attention")
    kv_heads = keys.get(count, "num_query_groups", default=1) if is_grouped else keys.get(count, "num_key_value_heads")
    reading.put("model.kv_heads", kv_heads, keys, "num_query_groups", "num_key_value_heads")


def _read_activation(keys: Keys, reading: Reading) -> None:
    """Read the MLP's activation. The kernel that fuses GELU with the bias uses the tanh form."""
    is_unfused = keys.is_on("no_bias_gelu_fusion") or keys.is_on("disable_bias_linear")
    activation = "gelu_tanh" if keys.is_on("openai_gelu") or not is_unfused else "gelu"
    if keys.is_on("swiglu"):
        activation = "swiglu"
    if keys.is_on("squared_relu"):
        if activation == "swiglu":
            raise keys.blame("squared_relu", "cannot go with --swiglu. Remove one.")
        activation = "squared_relu"
    if keys.is_on("quick_geglu"):
        activation = "clamped_swiglu"
        if {name: keys.get(number, name) for name in _CLAMPED} != _CLAMPED:
            reading.lack(keys, "quick_geglu", "ours has a clamp of 7 and an offset of 1", "model.activation")
    reading.assume("model.activation", activation)


def _read_norm(keys: Keys, reading: Reading, edition: Edition) -> None:
    """Read the kind of norm, and whether its gain is centred on zero, which Megatron-DeepSpeed's RMSNorm never is."""
    default = "rmsnorm" if keys.is_on("apply_layernorm_rms") else "layernorm"
    norm = keys.get(word, "normalization", default=default)
    if norm not in ("layernorm", "rmsnorm"):
        raise keys.blame("normalization", "should be LayerNorm or RMSNorm.")
    reading.assume("model.norm", norm.removesuffix("norm"))
    is_centered = keys.is_on("apply_layernorm_1p") and (norm == "layernorm" or not edition.is_deepspeed)
    reading.put("model.zero_centered_norm", is_centered, keys, "apply_layernorm_1p")
    if norm == "layernorm" and reading.values["model.qk_norm"]:
        reading.lack(keys, "qk_layernorm", "our model's query and key norm is always RMSNorm")


def _read_positions(keys: Keys, reading: Reading, edition: Edition) -> None:
    """Read whether positions are learned, rotary or absent, and how many are learned."""
    if keys.is_on("use_rotary_position_embeddings"):
        position_type = "rope"
    else:
        position_type = keys.get(word, "position_embedding_type", default="learned_absolute")
    if keys.is_on("no_position_embedding") and position_type == "learned_absolute":
        position_type = "none"
        if not edition.is_deepspeed:
            reading.warn(
                "Megatron-LM takes --no-position-embedding only with rope. Use --position-embedding-type none."
            )
    if keys.find("position_embedding_type") and position_type not in _POSITION_TYPES:
        reading.lack(keys, "position_embedding_type", "ours are learned or rotary, or none", "model.positions")

    if position_type == "none":
        reading.assume("model.positions", "none")
    is_learned = position_type.endswith("absolute")
    reading.assume("model.positions", "learned" if is_learned else "rotary")
    if is_learned:
        max_positions = keys.get(count, "max_position_embeddings")
        seq_len = reading.final("data.seq_len")
        if max_positions and seq_len and "data.seq_len" in reading.later:  # they grow with an overriding length
            max_positions = max(max_positions, seq_len)
        reading.put("model.max_positions", max_positions, keys, "max_position_embeddings")


def _read_multi_token_prediction(keys: Keys, reading: Reading, stack: Stack | None) -> None:
    """Read the settings of multi-token prediction, which count only if it has layers."""
    values = {flag.setting: flag.get(keys) for flag in MULTI_TOKEN_PREDICTION}
    if stack:
        values["model.prediction_layers"] = read_stack_prediction(keys, reading, stack)
    if not values["model.prediction_layers"]:
        return
    for flag in MULTI_TOKEN_PREDICTION:
        flag.put(values[flag.setting], keys, reading)
    if reading.values.get("model.full_attention_layers") or reading.values.get("model.unrotated_layers"):
        name = MULTI_TOKEN_PREDICTION["model.prediction_layers"].name
        reading.lack(keys, name, "ours attend as the last layer does, and Megatron's need not")


def _read_widths(keys: Keys, reading: Reading, has_experts: bool) -> None:
    """Read the width of an MLP or an expert, and of the dense layers that a model with experts may have."""
    names = ["moe_ffn_hidden_size", "ffn_hidden_size"] if has_experts else ["ffn_hidden_size"]
    default = _default_width(keys, reading)
    reading.put("model.ffn_hidden", keys.get(count, *names, default=default), keys, *names)
    if reading.values.get("model.dense_layers"):
        reading.assume("model.dense_ffn_hidden", keys.get(count, "ffn_hidden_size", default=default))


def _default_width(keys: Keys, reading: Reading) -> int | None:
    """Return the MLP's width where no flag gives it: 4 x hidden, or about two thirds of that for SwiGLU."""
    multiple = keys.get(count, "multiple_of")
    multiplier = keys.get(number, "hidden_dim_multiplier", default=1)
    hidden = reading.final("model.hidden")
    if hidden is None:
        return None
    if not keys.is_on("swiglu"):
        return 4 * hidden
    width = 8 * hidden // 3
    if multiple:  # rounded up
        return (int(multiplier * width) + multiple - 1) // multiple * multiple
    return max(_SWIGLU_MULTIPLE, width // _SWIGLU_MULTIPLE * _SWIGLU_MULTIPLE)


def model_groups(shape: Shape, job_flags: Flags, edition: Edition) -> Groups:
    """Return the model's flags other than its plain sizes, in groups that change together."""
    norm = {"rms": "RMSNorm", "layer": "LayerNorm"}[shape.norm]
    is_clamped = shape.activation == "clamped_swiglu"
    clamp = {"quick_geglu": True} | _CLAMPED
    layers_attend_alike = not shape.full_attention_layers and not shape.unrotated_layers
    can_predict = bool(shape.prediction_layers) and layers_attend_alike
    # Megatron refuses the kernel that fuses the bias for any activation but GELU and the gated ones.
    has_unfused_bias = shape.activation == "squared_relu" and shape.attention_out_bias
    return {
        **expert_groups(shape, job_flags, edition),
        **attention_groups(shape, job_flags, edition),
        "tanh": _tanh_flags(shape, job_flags, edition),
        "prediction": MULTI_TOKEN_PREDICTION.write(shape, applies=can_predict),
        "clamp": clamp if is_clamped else dict.fromkeys(clamp),
        "norm's gain": {"apply_layernorm_1p": shape.zero_centered_norm},
        "heads": _kv_head_flags(shape, edition),
        "block": {
            "swiglu": shape.gated and not is_clamped,
            "squared_relu": shape.activation == "squared_relu",
            "no_bias_gelu_fusion": shape.activation == "gelu" or has_unfused_bias,
            "disable_bias_linear": not shape.attention_out_bias,
            "add_qkv_bias": shape.qkv_bias and not shape.attention_out_bias,
        },
        "norm": {"normalization": norm.lower() if edition.is_deepspeed else norm},
        "tying": {"untie_embeddings_and_output_weights": not shape.tied_embeddings},
        "positions": _position_flags(shape, edition),
    }


def _tanh_flags(shape: Shape, job_flags: Flags, edition: Edition) -> dict[str, Any]:
    """Return the flag for GELU's tanh form in a model without biases.

    Megatron Core has that form only in the kernel that also adds the bias, and ignores `--openai-gelu`.
    """
    if shape.activation != "gelu_tanh" or shape.attention_out_bias:
        return {"openai_gelu": False}
    if edition.is_deepspeed or "openai_gelu" in job_flags:
        return {"openai_gelu": True}
    problem = "cannot be told to Megatron for a model without biases. Set it to gelu, or add the biases."
    return untold("model.activation", shape.activation, problem)


def _kv_head_flags(shape: Shape, edition: Edition) -> dict[str, Any]:
    kv_heads = shape.kv_heads if shape.kv_heads != shape.heads else None
    if edition.is_deepspeed:
        return {"num_key_value_heads": kv_heads}
    return {"group_query_attention": bool(kv_heads), "num_query_groups": kv_heads, "num_key_value_heads": None}


def _position_flags(shape: Shape, edition: Edition) -> dict[str, Any]:
    is_rotary = shape.positions == "rotary"
    is_yarn = has_yarn_positions(shape)
    position_type = None
    if is_yarn:
        position_type = "yarn"
    elif is_rotary and not edition.is_deepspeed:
        position_type = "rope"
    elif shape.positions == "none" and not edition.is_deepspeed:
        position_type = "none"
    is_none_by_switch = shape.positions == "none" and edition.is_deepspeed
    return {
        "position_embedding_type": position_type,
        "use_rotary_position_embeddings": is_rotary and edition.is_deepspeed,
        "no_position_embedding": (is_rotary and not is_yarn) or is_none_by_switch,
        "max_position_embeddings": max(shape.max_positions, shape.seq_len),
    }
