"""DeepSeek-V3, the smaller GLM-4.7-Flash, and GLM-4.5, which has their experts under plain attention."""

import math
from typing import Any

from shardsmith.config.families.common import (
    BIASES,
    EXPERT_TENSORS,
    Family,
    Json,
    Keys,
    ModelType,
    llama_like,
    refuse_other_values,
    shared_tensors,
)

_EXPERTS: dict[str, Any] = {
    "top_k": 8,
    "router": "sigmoid",
    "balance_bias": True,
    "balance_loss": 0.0,
    "shared_experts": 1,
    "dense_layers": ":1",  # a Python slice of the layers: only the first has a plain MLP
    "routed_scale": 2.5,
}
_DEEPSEEK = _EXPERTS | {"experts": 256, "norm_eps": 1e-6, "head_dim": 192, "kv_lora_rank": 512, "q_lora_rank": 1536}
_GLM = _EXPERTS | {"experts": 160, "qkv_bias": True, "qk_norm": True, "rotary_fraction": 0.5, "rotary_base": 1e6}
_GLM_LITE = _EXPERTS | {
    "experts": 64,
    "top_k": 4,
    "routed_scale": 1.8,
    "head_dim": 256,
    "value_head_dim": 256,
    "kv_lora_rank": 512,
    "q_lora_rank": 768,
    "rotary_base": 1e6,
}


def _expert_keys(experts: int, width: int, dense_width: int, groups: int, top_groups: int, scale: float) -> Keys:
    """Return the keys of a config.json with DeepSeek's experts. The arguments are that model type's defaults."""
    return {
        "experts": ("n_routed_experts", experts),
        "top_k": ("num_experts_per_tok", 8),
        "ffn_hidden": ("moe_intermediate_size", width),
        "dense_ffn_hidden": ("intermediate_size", dense_width),
        "normalize_top_k": ("norm_topk_prob", True),
        "expert_groups": ("n_group", groups),
        "top_groups": ("topk_group", top_groups),
        "routed_scale": ("routed_scaling_factor", scale),
        "prediction_layers": ("num_nextn_predict_layers", 0),
    }


_DEEPSEEK_KEYS = (
    llama_like(positions=4096, kv_heads=None)
    | BIASES
    | _expert_keys(experts=256, width=2048, dense_width=18432, groups=8, top_groups=4, scale=2.5)
) | {
    "kv_lora_rank": ("kv_lora_rank", 512),
    "q_lora_rank": ("q_lora_rank", 1536),
    "rotary_head_dim": ("qk_rope_head_dim", 64),
    "value_head_dim": ("v_head_dim", 128),
    "rotary_interleaved": ("rope_interleave", True),
}
del _DEEPSEEK_KEYS["head_dim"]  # Hugging Face's head_dim is only the part that is rotated
_GLM_LITE_KEYS = (
    _DEEPSEEK_KEYS | _expert_keys(experts=64, width=1536, dense_width=10240, groups=1, top_groups=1, scale=1.8)
) | {
    "max_positions": ("max_position_embeddings", 202752),
    "norm_eps": ("rms_norm_eps", 1e-5),
    "top_k": ("num_experts_per_tok", 4),
    "q_lora_rank": ("q_lora_rank", 768),
    "value_head_dim": ("v_head_dim", 256),
}
_GLM_KEYS = (
    llama_like(positions=131072, kv_heads=8, norm_eps=1e-5)
    | _expert_keys(experts=128, width=1408, dense_width=10944, groups=1, top_groups=1, scale=1.0)
) | {
    "qkv_bias": ("attention_bias", False),
    "qk_norm": ("use_qk_norm", False),
    "rotary_fraction": ("partial_rotary_factor", 0.5),
}
_GLM_TENSORS = (EXPERT_TENSORS | shared_tensors("shared_experts")) | {
    "model.layers.{}.mlp.gate.e_score_correction_bias": "mlp.balance_bias",
    # The last four are in the layers for multi-token prediction, which are numbered on from the model's own.
    "model.layers.{}.enorm": "embedding_norm",
    "model.layers.{}.hnorm": "hidden_norm",
    "model.layers.{}.eh_proj": "merge",
    "model.layers.{}.shared_head.norm": "final_norm",
}
_DEEPSEEK_TENSORS = {name: ours for name, ours in _GLM_TENSORS.items() if not name.endswith("q_norm")} | {
    "model.layers.{}.self_attn.q_a_proj": "attention.query_down",
    "model.layers.{}.self_attn.q_a_layernorm": "attention.query_norm",
    "model.layers.{}.self_attn.q_b_proj": "attention.query_up",
    "model.layers.{}.self_attn.kv_a_proj_with_mqa": "attention.key_value_down",
    "model.layers.{}.self_attn.kv_a_layernorm": "attention.key_value_norm",
    "model.layers.{}.self_attn.kv_b_proj": "attention.key_value_up",
}


def _read_glm(hf_config: Json, model: Json, dense: int = 1) -> Json:
    """Read the dense layers, shared experts and prediction layers. `dense` is the default number of dense layers."""
    return {
        "dense_layers": list(range(min(hf_config.get("first_k_dense_replace", dense), model["layers"]))),
        "shared_experts": hf_config.get("n_shared_experts", 1),
        "prediction_layers": hf_config.get("num_mtp_layers", model["prediction_layers"]),
    }


def _write_glm(shape: Json) -> Json:
    return {
        "first_k_dense_replace": len(shape["dense_layers"]),
        "n_shared_experts": shape["shared_ffn_hidden"] // shape["ffn_hidden"],
        "intermediate_size": shape["dense_ffn_hidden"] or shape["ffn_hidden"],
    }


def _read_deepseek(hf_config: Json, model: Json) -> Json:
    """Read the heads' width and the scale of the scores, besides what GLM has.

    DeepSeek's scaling to a long context also sharpens the scores of the channels that are not rotated.
    """
    rope = hf_config.get("rope_scaling") or hf_config.get("rope_parameters") or {}
    head_dim = hf_config.get("qk_nope_head_dim", 128) + model["rotary_head_dim"]
    scale = None
    if rope.get("rope_type", rope.get("type", "default")) != "default" and rope.get("mscale_all_dim"):
        sharpening = 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(1, rope["factor"]))  # YaRN's, on queries and keys
        scale = sharpening**2 / head_dim**0.5
    return _read_glm(hf_config, model, dense=3) | {"head_dim": head_dim, "attention_scale": scale, "kv_heads": None}


def _write_deepseek(shape: Json) -> Json:
    """Write the keys that `_read_deepseek` reads, solving its formula for `mscale_all_dim`."""
    hf_config = _write_glm(shape) | {"qk_nope_head_dim": shape["head_dim"] - shape["rotary_head_dim"]}
    if shape["attention_scale"] and (factor := (shape["rotary_scaling"] or {}).get("factor", 1)) > 1:
        sharpening = (shape["attention_scale"] * shape["head_dim"] ** 0.5) ** 0.5
        hf_config["rope_scaling"] = {"mscale_all_dim": round((sharpening - 1) / (0.1 * math.log(factor)), 12)}
    return hf_config


def _read_glm_lite(hf_config: Json, model: Json) -> Json:
    """Read what DeepSeek has. This model type lists its dense layers, and without a list it has only the first."""
    mlp_types = hf_config.get("mlp_layer_types")
    if not mlp_types:
        refuse_other_values(hf_config, {"first_k_dense_replace": 1})
        mlp_types = ["dense"] + ["sparse"] * (model["layers"] - 1)
    dense_layers = [index for index in range(model["layers"]) if mlp_types[index] != "sparse"]
    return _read_deepseek({"qk_nope_head_dim": 192} | hf_config, model) | {"dense_layers": dense_layers}


def _write_glm_lite(shape: Json) -> Json:
    mlp_types = ["dense" if index in shape["dense_layers"] else "sparse" for index in range(shape["layers"])]
    return _write_deepseek(shape) | {"mlp_layer_types": mlp_types}


FAMILIES = {
    "deepseek_v3": Family(
        preset=_DEEPSEEK,
        model_types=(
            ModelType(
                name="deepseek_v3",
                architecture="DeepseekV3ForCausalLM",
                keys=_DEEPSEEK_KEYS,
                tensors=_DEEPSEEK_TENSORS,
                read=_read_deepseek,
                write=_write_deepseek,
            ),
        ),
    ),
    "glm4_moe": Family(
        preset=_GLM,
        model_types=(
            ModelType(
                name="glm4_moe",
                architecture="Glm4MoeForCausalLM",
                keys=_GLM_KEYS,
                tensors=_GLM_TENSORS,
                read=_read_glm,
                write=_write_glm,
            ),
        ),
    ),
    "glm4_moe_lite": Family(
        preset=_GLM_LITE,
        model_types=(
            ModelType(
                name="glm4_moe_lite",
                architecture="Glm4MoeLiteForCausalLM",
                keys=_GLM_LITE_KEYS,
                tensors=_DEEPSEEK_TENSORS,
                read=_read_glm_lite,
                write=_write_glm_lite,
            ),
        ),
    ),
}
