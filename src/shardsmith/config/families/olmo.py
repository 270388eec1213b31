"""OLMo 2, OLMo 3, which adds windows, and OLMoE, which has experts."""

from typing import Any

from shardsmith.config.families.common import (
    BIASES,
    EXPERT_TENSORS,
    LLAMA_TENSORS,
    Family,
    Json,
    ModelType,
    llama_like,
    read_windows,
    refuse_other_values,
    write_windows,
)

_OLMO2: dict[str, Any] = {
    "norm_placement": "after",
    "qk_norm": True,
    "qk_norm_over": "width",
    "norm_eps": 1e-6,
    "rotary_base": 5e5,
}
# "3::4" is a Python slice of the layers, counted from 0: every fourth layer sees all keys.
_OLMO3 = _OLMO2 | {"window": 4096, "full_attention_layers": "3::4", "window_rotary_base": 5e5}
_OLMO2_KEYS = llama_like(positions=2048, kv_heads=None, norm_eps=1e-5) | BIASES
_OLMO3_KEYS = _OLMO2_KEYS | {"rotary_base": ("rope_theta", 5e5)}
_TENSORS = LLAMA_TENSORS | {
    "model.layers.{}.post_attention_layernorm": "attention_out_norm",
    "model.layers.{}.post_feedforward_layernorm": "mlp_out_norm",
}

_OLMOE = {"qk_norm": True, "qk_norm_over": "width", "experts": 64, "top_k": 8, "normalize_top_k": False}
_OLMOE_KEYS = (llama_like(positions=4096, kv_heads=None, norm_eps=1e-5) | BIASES) | {
    "experts": ("num_experts", 64),
    "top_k": ("num_experts_per_tok", 8),
    "normalize_top_k": ("norm_topk_prob", False),
    "balance_loss": ("router_aux_loss_coef", 0.01),
}
del _OLMOE_KEYS["head_dim"]  # transformers' norm of the queries is always as wide as the residual stream


def _read(hf_config: Json, model: Json) -> Json:
    """Read OLMo 3's windows. Layers with a window have the same rotary base as the others, but no scaling."""
    windows = read_windows(hf_config, model, hf_config.get("sliding_window", 4096), lambda index: index % 4 == 3)
    return windows | {"window_rotary_base": model["rotary_base"]}


def _write(shape: Json) -> Json:
    bases = {"full": shape["rotary_base"], "sliding": shape["window_rotary_base"] or shape["rotary_base"]}
    by_layer_type = {f"{span}_attention": {"rope_type": "default", "rope_theta": base} for span, base in bases.items()}
    return write_windows(shape) | {"rope_parameters": by_layer_type}


def _read_olmoe(hf_config: Json, model: Json) -> Json:
    """Refuse what OLMoE's files may ask for, and our model lacks."""
    refuse_other_values(hf_config, {"clip_qkv": None, "sliding_window": None})
    if not model["experts"]:
        raise ValueError("its num_experts is 0")
    return {}


FAMILIES = {
    "olmo2": Family(
        preset=_OLMO2,
        model_types=(ModelType(name="olmo2", architecture="Olmo2ForCausalLM", keys=_OLMO2_KEYS, tensors=_TENSORS),),
    ),
    "olmo3": Family(
        preset=_OLMO3,
        model_types=(
            ModelType(
                name="olmo3",
                architecture="Olmo3ForCausalLM",
                keys=_OLMO3_KEYS,
                tensors=_TENSORS,
                read=_read,
                write=_write,
            ),
        ),
    ),
    "olmoe": Family(
        preset=_OLMOE,
        model_types=(
            ModelType(
                name="olmoe",
                architecture="OlmoeForCausalLM",
                keys=_OLMOE_KEYS,
                tensors=EXPERT_TENSORS,
                read=_read_olmoe,
            ),
        ),
    ),
}
