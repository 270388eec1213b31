"""Gemma 3's text model."""

from typing import Any

from shardsmith.config.families.common import (
    BIASES,
    LLAMA_TENSORS,
    Family,
    Json,
    ModelType,
    llama_like,
    read_windows,
    write_windows,
)

_PRESET: dict[str, Any] = {
    "activation": "geglu",
    "norm_placement": "both",
    "norm_eps": 1e-6,
    "rotary_base": 1e6,
    "window": 1024,
    "full_attention_layers": "5::6",  # a Python slice of the layers, counted from 0: layers 5, 11, 17 and so on
    "window_rotary_base": 1e4,
    "qk_norm": True,
    "zero_centered_norm": True,
    "scale_embeddings": True,
    "tied_embeddings": True,
}
# The config.json of a Gemma 3 model that also sees images leaves out every key that is at its default. So even the
# sizes need defaults here.
_KEYS = (llama_like(positions=131072, kv_heads=4, head_dim=256) | BIASES) | {
    "layers": ("num_hidden_layers", 26),
    "hidden": ("hidden_size", 2304),
    "heads": ("num_attention_heads", 8),
    "ffn_hidden": ("intermediate_size", 9216),
    "vocab": ("vocab_size", 262208),
    "tied_embeddings": ("tie_word_embeddings", True),
    "activation": ("hidden_activation", "gelu_pytorch_tanh"),
    "rotary_base": ("rope_theta", 1e6),
    "window_rotary_base": ("rope_local_base_freq", 1e4),
}
_TENSORS = LLAMA_TENSORS | {
    "model.layers.{}.post_attention_layernorm": "attention_out_norm",
    "model.layers.{}.pre_feedforward_layernorm": "mlp_norm",
    "model.layers.{}.post_feedforward_layernorm": "mlp_out_norm",
}


def _read(hf_config: Json, model: Json) -> Json:
    """Read the windows, and the scale of the attention scores.

    Gemma divides the scores by the root of `query_pre_attn_scalar`. Where that equals `head_dim`, it is our default.
    """
    every = hf_config.get("sliding_window_pattern", 6)
    divisor = hf_config.get("query_pre_attn_scalar", 256)
    windows = read_windows(
        hf_config, model, hf_config.get("sliding_window", 4096), lambda index: (index + 1) % every == 0
    )
    return windows | {"attention_scale": None if divisor == model["head_dim"] else divisor**-0.5}


def _write(shape: Json) -> Json:
    divisor = round(shape["attention_scale"] ** -2) if shape["attention_scale"] else shape["head_dim"]
    local_base = shape["window_rotary_base"] or shape["rotary_base"]
    return write_windows(shape) | {"query_pre_attn_scalar": divisor, "rope_local_base_freq": local_base}


FAMILIES = {
    "gemma3": Family(
        preset=_PRESET,
        model_types=(
            ModelType(
                name="gemma3_text",
                architecture="Gemma3ForCausalLM",
                keys=_KEYS,
                tensors=_TENSORS,
                read=_read,
                write=_write,
            ),
        ),
    )
}
