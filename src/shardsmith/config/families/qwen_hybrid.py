"""Qwen3-Next and Qwen3.5, in which three layers of four have a gated delta net, and the fourth has gated attention."""

from typing import Any

from shardsmith.config.families.common import (
    BIASES,
    LLAMA_TENSORS,
    ROUTER,
    Family,
    Json,
    Keys,
    ModelType,
    llama_like,
    refuse_other_values,
)
from shardsmith.config.families.hybrid import (
    MIXER_NORM,
    read_layer_types,
    require_shared_expert,
    require_silu,
    write_layer_types,
)
from shardsmith.config.families.qwen import SHARED_EXPERT_TENSORS, read_dense_layers, write_dense_layers
from shardsmith.config.layer_types import ATTENTION, GATED_DELTA_NET

_DENSE: dict[str, Any] = {
    "layer_types": (GATED_DELTA_NET, GATED_DELTA_NET, GATED_DELTA_NET, ATTENTION),
    "attention_gate": True,
    "qk_norm": True,
    "zero_centered_norm": True,
    "norm_eps": 1e-6,
    "rotary_base": 1e7,
    "rotary_fraction": 0.25,
}
_SPARSE = _DENSE | {"shared_experts": 1, "shared_gate": True}

_LAYER_TYPES = {"linear_attention": GATED_DELTA_NET, "full_attention": ATTENTION}
_DELTA_KEYS: Keys = {
    "delta_heads": ("linear_num_value_heads", 32),
    "delta_key_heads": ("linear_num_key_heads", 16),
    "delta_key_dim": ("linear_key_head_dim", 128),
    "delta_value_dim": ("linear_value_head_dim", 128),
    "delta_conv_kernel": ("linear_conv_kernel_dim", 4),
}


def _keys(kv_heads: int) -> Keys:
    """Return the keys that all three model types have. `kv_heads` is that type's default."""
    usual = llama_like(positions=32768, kv_heads=kv_heads, head_dim=256)
    return usual | BIASES | {"rotary_fraction": ("partial_rotary_factor", 0.25)}


def _expert_keys(experts: int, top_k: int) -> Keys:
    """Return the keys of a model type with experts. The arguments are that type's defaults."""
    return ROUTER | {
        "experts": ("num_experts", experts),
        "top_k": ("num_experts_per_tok", top_k),
        "ffn_hidden": ("moe_intermediate_size", 512),
        "shared_ffn_hidden": ("shared_expert_intermediate_size", 512),
    }


_NEXT_KEYS = (_keys(kv_heads=2) | _expert_keys(experts=512, top_k=10)) | {
    "dense_ffn_hidden": ("intermediate_size", 5632),
    "normalize_top_k": ("norm_topk_prob", True),
}

_QUERY = "model.layers.{}.self_attn.q_proj"
_DELTA = "model.layers.{}.linear_attn"
_MIXER_TENSORS = {
    "model.layers.{}.input_layernorm": MIXER_NORM,
    _QUERY: "attention.query attention.gate",
    f"{_DELTA}.conv1d": "mixer.query_conv mixer.key_conv mixer.value_conv",
    f"{_DELTA}.dt_bias": "mixer.step_bias",
    f"{_DELTA}.A_log": "mixer.log_rate",
    f"{_DELTA}.norm": "mixer.norm",
    f"{_DELTA}.out_proj": "mixer.out",
}
# The two generations differ in how they cut up the delta net's input projection.
_NEXT_PROJECTIONS = {
    f"{_DELTA}.in_proj_qkvz": "mixer.query mixer.key mixer.value mixer.gate",
    f"{_DELTA}.in_proj_ba": "mixer.beta mixer.step",
}
_QWEN3_5_PROJECTIONS = {
    f"{_DELTA}.in_proj_qkv": "mixer.query mixer.key mixer.value",
    f"{_DELTA}.in_proj_z": "mixer.gate",
    f"{_DELTA}.in_proj_b": "mixer.beta",
    f"{_DELTA}.in_proj_a": "mixer.step",
}


def _read(hf_config: Json, model: Json) -> Json:
    """Read the layers' types. A file that does not list them has attention in every `full_attention_interval`."""
    refuse_other_values(hf_config, {"attn_output_gate": True, "use_sliding_window": False})
    require_silu(hf_config, "hidden_act")
    require_silu(hf_config, "output_gate_type")
    layers = model["layers"]
    every = hf_config.get("full_attention_interval", 4)
    by_interval = ["linear_attention" if (index + 1) % every else "full_attention" for index in range(layers)]
    return {"layer_types": read_layer_types(hf_config.get("layer_types") or by_interval, _LAYER_TYPES, layers)}


def _write(shape: Json) -> Json:
    require_shared_expert(shape)
    return {"layer_types": write_layer_types(shape, _LAYER_TYPES)}


def _read_next(hf_config: Json, model: Json) -> Json:
    """Read Qwen3-Next's types of layers, and which of them have a plain MLP."""
    if not model["experts"]:
        return _read(hf_config, model) | {"dense_layers": list(range(model["layers"]))}
    return _read(hf_config, model) | read_dense_layers(hf_config, model)


def _write_next(shape: Json) -> Json:
    return _write(shape) | write_dense_layers(shape)


def _read_qwen3_5_moe(hf_config: Json, model: Json) -> Json:
    """Read the layers' types. In this model type every layer has experts, whose weights sum to 1."""
    refuse_other_values(hf_config, {"mlp_only_layers": [], "decoder_sparse_step": 1, "norm_topk_prob": True})
    if not model["experts"]:
        raise ValueError("its num_experts is 0")
    return _read(hf_config, model)


_QWEN3_NEXT = ModelType(
    name="qwen3_next",
    architecture="Qwen3NextForCausalLM",
    keys=_NEXT_KEYS,
    recurrent_keys=_DELTA_KEYS,
    tensors=SHARED_EXPERT_TENSORS | _MIXER_TENSORS | _NEXT_PROJECTIONS,
    blocks={_QUERY: "heads"} | dict.fromkeys(_NEXT_PROJECTIONS, "delta_key_heads"),
    read=_read_next,
    write=_write_next,
)
_QWEN3_5 = ModelType(
    name="qwen3_5_text",
    architecture="Qwen3_5ForCausalLM",
    keys=_keys(kv_heads=4),
    recurrent_keys=_DELTA_KEYS,
    tensors=LLAMA_TENSORS | _MIXER_TENSORS | _QWEN3_5_PROJECTIONS,
    blocks={_QUERY: "heads"},
    read=_read,
    write=_write,
)
_QWEN3_5_MOE = ModelType(
    name="qwen3_5_moe_text",
    architecture="Qwen3_5MoeForCausalLM",
    keys=_keys(kv_heads=2) | _expert_keys(experts=256, top_k=8),
    recurrent_keys=_DELTA_KEYS,
    tensors=SHARED_EXPERT_TENSORS | _MIXER_TENSORS | _QWEN3_5_PROJECTIONS,
    blocks={_QUERY: "heads"},
    read=_read_qwen3_5_moe,
    write=_write,
)
FAMILIES = {
    "qwen3_next": Family(preset=_SPARSE | {"experts": 512, "top_k": 10}, model_types=(_QWEN3_NEXT,)),
    "qwen3_5": Family(preset=_DENSE, model_types=(_QWEN3_5,)),
    "qwen3_5_moe": Family(preset=_SPARSE | {"experts": 256, "top_k": 8}, model_types=(_QWEN3_5_MOE,)),
}
