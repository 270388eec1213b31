"""Qwen 2 and 3, dense and with experts."""

from typing import Any

from shardsmith.config.families.common import (
    BIASES,
    EXPERT_TENSORS,
    LLAMA_TENSORS,
    ROUTER,
    Family,
    Json,
    ModelType,
    llama_like,
    read_windows,
    shared_tensors,
    write_windows,
)

_QWEN: dict[str, Any] = {"norm_eps": 1e-6, "rotary_base": 1e6}
_QWEN3_KEYS = llama_like(positions=32768, kv_heads=32, head_dim=128) | BIASES
_QWEN3_MOE_KEYS = (llama_like(positions=32768, kv_heads=4) | BIASES | ROUTER) | {
    "experts": ("num_experts", 128),
    "ffn_hidden": ("moe_intermediate_size", 768),
    "dense_ffn_hidden": ("intermediate_size", 6144),
    "normalize_top_k": ("norm_topk_prob", False),
}
_QWEN2_MOE_KEYS = (llama_like(positions=32768, kv_heads=16) | ROUTER) | {
    "experts": ("num_experts", 60),
    "top_k": ("num_experts_per_tok", 4),
    "ffn_hidden": ("moe_intermediate_size", 1408),
    "dense_ffn_hidden": ("intermediate_size", 5632),
    "shared_ffn_hidden": ("shared_expert_intermediate_size", 5632),
    "normalize_top_k": ("norm_topk_prob", False),
    "qkv_bias": ("qkv_bias", True),
}
SHARED_EXPERT_TENSORS = EXPERT_TENSORS | shared_tensors("shared_expert")
SHARED_EXPERT_TENSORS["model.layers.{}.mlp.shared_expert_gate"] = "mlp.shared_gate"
_QWEN2_MOE = {
    "qkv_bias": True,
    "experts": 60,
    "top_k": 4,
    "normalize_top_k": False,
    "shared_experts": 4,
    "shared_gate": True,
}


def _window(hf_config: Json) -> int | None:
    return hf_config.get("sliding_window", 4096) if hf_config.get("use_sliding_window") else None


def _read(hf_config: Json, model: Json) -> Json:
    """Read a dense model's windows. Despite its name, `max_window_layers` counts the first layers, which have none."""
    return read_windows(
        hf_config, model, _window(hf_config), lambda index: index < hf_config.get("max_window_layers", 28)
    )


def _write(shape: Json) -> Json:
    if not shape["window"]:
        return {}
    return write_windows(shape) | {"use_sliding_window": True}


def read_dense_layers(hf_config: Json, model: Json) -> Json:
    """Read which layers have a plain MLP: those listed, and those between every `decoder_sparse_step`."""
    listed = hf_config.get("mlp_only_layers") or []
    every = hf_config.get("decoder_sparse_step", 1)
    return {"dense_layers": [index for index in range(model["layers"]) if index in listed or (index + 1) % every]}


def _read_qwen2_moe(hf_config: Json, model: Json) -> Json:
    """Read the dense layers and the windows. Here the even layers below `max_window_layers` have a window."""
    last = hf_config.get("max_window_layers", 28)
    windows = read_windows(hf_config, model, _window(hf_config), lambda index: index % 2 == 1 or index >= last)
    return windows | read_dense_layers(hf_config, model)


def _read_qwen3_moe(hf_config: Json, model: Json) -> Json:
    """Read the dense layers and the window, which here is on every layer or on none."""
    return {"window": _window(hf_config)} | read_dense_layers(hf_config, model)


def write_dense_layers(shape: Json) -> Json:
    """Write which layers have a plain MLP, and its width."""
    width = shape["dense_ffn_hidden"] or shape["ffn_hidden"]
    return {"mlp_only_layers": shape["dense_layers"], "intermediate_size": width}


def _write_moe(shape: Json) -> Json:
    return _write(shape) | write_dense_layers(shape)


FAMILIES = {
    "qwen2": Family(
        preset=_QWEN | {"qkv_bias": True},
        model_types=(
            ModelType(
                name="qwen2",
                architecture="Qwen2ForCausalLM",
                keys=llama_like(positions=32768, kv_heads=32),
                tensors=LLAMA_TENSORS,
                read=_read,
                write=_write,
            ),
        ),
    ),
    "qwen3": Family(
        preset=_QWEN | {"qk_norm": True},
        model_types=(
            ModelType(
                name="qwen3",
                architecture="Qwen3ForCausalLM",
                keys=_QWEN3_KEYS,
                tensors=LLAMA_TENSORS,
                read=_read,
                write=_write,
            ),
        ),
    ),
    "qwen2_moe": Family(
        preset=_QWEN | _QWEN2_MOE,
        model_types=(
            ModelType(
                name="qwen2_moe",
                architecture="Qwen2MoeForCausalLM",
                keys=_QWEN2_MOE_KEYS,
                tensors=SHARED_EXPERT_TENSORS,
                read=_read_qwen2_moe,
                write=_write_moe,
            ),
        ),
    ),
    "qwen3_moe": Family(
        preset=_QWEN | {"qk_norm": True, "experts": 128, "top_k": 8},
        model_types=(
            ModelType(
                name="qwen3_moe",
                architecture="Qwen3MoeForCausalLM",
                keys=_QWEN3_MOE_KEYS,
                tensors=EXPERT_TENSORS,
                read=_read_qwen3_moe,
                write=_write_moe,
            ),
        ),
    ),
}
