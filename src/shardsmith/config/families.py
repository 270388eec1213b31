"""A model family is a preset of the one block's options. Any of them can be set under `model` as well."""

from typing import Any

_GPT2: dict[str, Any] = {
    "norm": "layer",
    "norm_eps": 1e-5,
    "activation": "gelu_tanh",
    "positions": "learned",
    "qkv_bias": True,
    "attention_out_bias": True,
    "mlp_bias": True,
    "tied_embeddings": True,
}
_QWEN: dict[str, Any] = {"norm_eps": 1e-6, "rotary_base": 1e6}

# Each entry lists its differences from Llama, whose options are the defaults of `ModelSettings`.
FAMILIES: dict[str, dict[str, Any]] = {
    "gpt2": _GPT2,
    "neox": _GPT2
    | {
        "activation": "gelu",
        "positions": "rotary",
        "rotary_fraction": 0.25,
        "parallel_residual": True,
        "tied_embeddings": False,
    },
    "llama": {},
    "qwen2": _QWEN | {"qkv_bias": True},
    "qwen3": _QWEN | {"qk_norm": True},
    "mixtral": {"rotary_base": 1e6, "experts": 8, "top_k": 2},
    "qwen3_moe": _QWEN | {"qk_norm": True, "experts": 128, "top_k": 8},
}
