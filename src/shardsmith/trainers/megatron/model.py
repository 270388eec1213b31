"""The model that Megatron's flags describe."""

import re
from pathlib import Path

from shardsmith.config.families.gpt_oss import SWIGLU_LIMIT
from shardsmith.config.imported import NOT_A_GPT, Unhonoured
from shardsmith.trainers.common.keys import Keys, count, natural, number, word
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.megatron.attention import read_attention
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.experts import read_experts

# With --quick-geglu, these make gpt-oss's activation.
CLAMPED = {"activation_func_clamp_value": SWIGLU_LIMIT, "glu_linear_offset": 1.0}
_OTHER_SCRIPTS = re.compile("(?:^|_)(bert|t5|ict|retro|mamba|hybrid|vlm|vision|vit|llava|mimo|qwen2.*vl)(?![a-z])")
_OTHER_MODELS = "hybrid_(layer|override)_pattern | is_hybrid_model | decoder_num_layers | bert_no_binary_head"


def _read_kind(keys: Keys, reading: Reading) -> None:
    script = str(reading.later.get("backend.entrypoint") or reading.values.get("backend.entrypoint"))
    if found := _OTHER_SCRIPTS.search(Path(script).stem):
        reading.imported.unhonoured.append(Unhonoured(found[1], Path(script).name, NOT_A_GPT, True))
    reading.note_all(keys, {_OTHER_MODELS: NOT_A_GPT}, changes_learning=True)


def read_model(keys: Keys, reading: Reading, edition: Edition) -> None:
    _read_kind(keys, reading)
    is_grouped = keys.is_on("group_query_attention")
    if keys.find("num_query_groups") and not is_grouped:
        reading.note(keys, "num_query_groups", "as upstream, it counts only with group_query_attention")
    groups = keys.get(count, "num_query_groups", default=1) if is_grouped else keys.get(count, "num_key_value_heads")
    reading.put("model.kv_heads", groups, keys, "num_query_groups", "num_key_value_heads")

    _read_activation(keys, reading)
    norm = keys.get(word, "normalization", default="rmsnorm" if keys.is_on("apply_layernorm_rms") else "layernorm")
    if norm not in ("layernorm", "rmsnorm"):
        raise keys.blame("normalization", "should be LayerNorm or RMSNorm.")
    reading.assume("model.norm", norm.removesuffix("norm"))
    is_centered = keys.is_on("apply_layernorm_1p") and (norm == "layernorm" or not edition.is_deepspeeds)
    reading.put("model.zero_centered_norm", is_centered, keys, "apply_layernorm_1p")
    if norm == "layernorm" and reading.values["model.qk_norm"]:
        reading.lack(keys, "qk_layernorm", "our model's query and key norm is always RMSNorm")

    has_biases = not keys.is_on("disable_bias_linear")
    reading.assume("model.qkv_bias", keys.is_on("add_qkv_bias", "add_bias_linear_qkv") or has_biases)
    reading.assume("model.attention_out_bias", has_biases)
    reading.assume("model.tied_embeddings", not keys.is_on("untie_embeddings_and_output_weights"))
    reading.assume("model.parallel_residual", False)
    _read_positions(keys, reading)
    read_attention(keys, reading, edition)
    _read_prediction(keys, reading)
    has_experts = read_experts(keys, reading, edition, has_biases)
    reading.assume("model.mlp_bias", has_biases)
    names = ["moe_ffn_hidden_size"] * has_experts + ["ffn_hidden_size"]
    reading.put("model.ffn_hidden", keys.get(count, *names, default=_default_width(keys, reading)), keys, *names)
    if reading.values.get("model.dense_layers"):
        reading.assume(
            "model.dense_ffn_hidden", keys.get(count, "ffn_hidden_size", default=_default_width(keys, reading))
        )
    reading.name_family()


def _read_activation(keys: Keys, reading: Reading) -> None:
    is_exact = keys.is_on("no_bias_gelu_fusion") or keys.is_on("disable_bias_linear")  # the fused kernel uses tanh
    gelu = "gelu_tanh" if keys.is_on("openai_gelu") or not is_exact else "gelu"
    activation = "swiglu" if keys.is_on("swiglu") else gelu
    if keys.is_on("quick_geglu"):
        activation = "clamped_swiglu"
        if {name: keys.get(number, name) for name in CLAMPED} != CLAMPED:
            reading.lack(keys, "quick_geglu", "ours has a clamp of 7 and an offset of 1", "model.activation")
    reading.assume("model.activation", activation)


def _read_prediction(keys: Keys, reading: Reading) -> None:
    layers, weight = keys.get(natural, "mtp_num_layers"), keys.get(number, "mtp_loss_scaling_factor", default=0.1)
    if layers:
        reading.put("model.prediction_layers", layers, keys, "mtp_num_layers")
        reading.put("model.prediction_loss", weight, keys, "mtp_loss_scaling_factor")
        if reading.values.get("model.full_attention_layers") or reading.values.get("model.unrotated_layers"):
            reading.lack(keys, "mtp_num_layers", "ours attend as the last layer does, and Megatron's need not")


def _default_width(keys: Keys, reading: Reading) -> int | None:
    multiple, factor = keys.get(count, "multiple_of"), keys.get(number, "hidden_dim_multiplier", default=1)
    if (hidden := reading.final("model.hidden")) is None or not keys.is_on("swiglu"):
        return hidden and 4 * hidden
    if multiple:
        return -(-int(factor * (8 * hidden // 3)) // multiple) * multiple
    return max(64, 8 * hidden // 3 // 64 * 64)


def _read_positions(keys: Keys, reading: Reading) -> None:
    is_rotary = keys.is_on("use_rotary_position_embeddings")
    kind = "rope" if is_rotary else keys.get(word, "position_embedding_type", default="learned_absolute")
    if keys.is_on("no_position_embedding") and kind == "learned_absolute":
        reading.lack(keys, "no_position_embedding", "our model needs learned or rotary positions", "model.positions")
    if keys.find("position_embedding_type") and kind not in ("rope", "rotary", "yarn", "learned_absolute", "absolute"):
        reading.lack(keys, "position_embedding_type", "our model has learned or rotary positions", "model.positions")
    reading.assume("model.positions", "learned" if kind.endswith("absolute") else "rotary")
    if kind.endswith("absolute"):
        rows, wanted = keys.get(count, "max_position_embeddings"), reading.final("data.seq_len")
        is_outgrown = rows and wanted and "data.seq_len" in reading.later and wanted > rows
        reading.put("model.max_positions", wanted if is_outgrown else rows, keys, "max_position_embeddings")
