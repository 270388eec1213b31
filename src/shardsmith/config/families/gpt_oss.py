"""OpenAI's gpt-oss: experts with a clamped activation, attention sinks, and a window on every other layer."""

from typing import Any

from shardsmith.config.families.common import (
    BIASES,
    FUSED_EXPERTS,
    LLAMA_TENSORS,
    ROUTER,
    Family,
    Json,
    ModelType,
    llama_like,
    read_windows,
    write_windows,
)

# The constants of the clamped activation.
SWIGLU_LIMIT = 7.0
SWIGLU_SLOPE = 1.702

_PRESET: dict[str, Any] = {
    "experts": 128,
    "top_k": 4,
    "activation": "clamped_swiglu",
    "head_dim": 64,
    "window": 128,
    "full_attention_layers": "1::2",  # a Python slice of the layers, counted from 0: layers 1, 3, 5 and so on
    "rotary_base": 150000.0,
    "attention_sinks": True,
    "qkv_bias": True,
    "attention_out_bias": True,
    "mlp_bias": True,
    "router_bias": True,
}
_KEYS = (llama_like(positions=131072, kv_heads=8, norm_eps=1e-5, head_dim=64) | ROUTER) | {
    "experts": ("num_local_experts", 128),
    "top_k": ("num_experts_per_tok", 4),
    "rotary_base": ("rope_theta", 150000.0),
    **dict.fromkeys(BIASES, ("attention_bias", True)),
}
del _KEYS["activation"]  # it is always the preset's, whatever a file's `hidden_act` says
_TENSORS = (LLAMA_TENSORS | FUSED_EXPERTS) | {
    "model.layers.{}.mlp.router": "mlp.router",
    "model.layers.{}.self_attn.sinks": "attention.sinks",
}


def _read(hf_config: Json, model: Json) -> Json:
    """Read the windows, and refuse other constants for the activation than ours."""
    for name, only in (("swiglu_limit", SWIGLU_LIMIT), ("swiglu_alpha", SWIGLU_SLOPE)):
        if hf_config.get(name, only) != only:
            raise ValueError(f"it sets {name}, which in our model is always {only}")
    return read_windows(hf_config, model, hf_config.get("sliding_window", 128), lambda index: index % 2 == 1)


def _write(shape: Json) -> Json:
    """Write the windows. A model without rotary scaling must say so, since the default of gpt-oss is yarn."""
    hf_config = write_windows(shape)
    if not shape["rotary_scaling"]:
        hf_config["rope_parameters"] = {"rope_type": "default", "rope_theta": shape["rotary_base"]}
    return hf_config


_TYPE = ModelType(
    name="gpt_oss",
    architecture="GptOssForCausalLM",
    keys=_KEYS,
    tensors=_TENSORS,
    read=_read,
    write=_write,
    interleaves_experts=True,
)
FAMILIES = {"gpt_oss": Family(preset=_PRESET, model_types=(_TYPE,))}
