"""The stock models of torchtitan 0.2, which a config only names. A test holds this against the real package."""

import math
from typing import Any

# Keys of the `model` section; of FEATURES; `attention`, its kernel; `masks_documents`; `has_pipeline`; and
# `long_context`, more of the first, which hold where sequences are longer than its scaling's original positions.
Flavour = dict[str, Any]

SIZES = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab")
FEATURES = {  # that the `model` section cannot say
    "chunk": "attention within chunks",
    "own_rotary_scaling": "its own scaling of rotary positions",
    "scores_inputs": "routing weights on the experts' inputs",
    "swiglu_limit": "a SwiGLU with another clamp than 7",
}


def _sized(*sizes: int, **more: Any) -> Flavour:
    plain = {"norm_eps": 1e-5, "attention": "sdpa", "has_pipeline": True}
    return dict(zip(SIZES, sizes, strict=True)) | plain | more


def _routed(experts: int, top_k: int, normalizes: bool) -> Flavour:
    balancing = {"balance_bias": True, "balance_bias_rate": 1e-3}
    return {"experts": experts, "top_k": top_k, "normalize_top_k": normalizes} | balancing


def _masked(flavour: Flavour, attention: str = "flex") -> Flavour:
    return flavour | {"attention": attention, "masks_documents": True}


def _llama3(*sizes: int) -> Flavour:
    scaling = {"type": "llama3", "factor": 8.0, "original_positions": 8192, "slow_turns": 1.0, "fast_turns": 4.0}
    return _sized(*sizes, rotary_base=5e5, rotary_scaling=scaling)


def _qwen3(layers: int, hidden: int, heads: int, ffn_hidden: int, **more: Any) -> Flavour:
    own = {"norm_eps": 1e-6, "rotary_base": 1e6, "qk_norm": True, "has_pipeline": False}
    return _sized(layers, hidden, heads, 8, 128, ffn_hidden, 151936) | own | more


def _llama4(*sizes: int, experts: int, dense: int = 0, is_scaled: bool = True) -> Flavour:
    own = {"rotary_base": 5e5, "shared_experts": 1, "router": "sigmoid", "scores_inputs": True}
    own |= {"dense_layers": list(range(0, sizes[0], 2)), "dense_ffn_hidden": dense} if dense else {}
    own |= {"own_rotary_scaling": {"factor": 16.0, "original_positions": 8192}} if is_scaled else {}
    return _sized(*sizes) | _routed(experts, 1, False) | own


def _irope(flavour: Flavour, chunk: int = 8192) -> Flavour:
    return _masked(flavour) | {"unrotated_layers": list(range(0, flavour["layers"], 4)), "chunk": chunk}


def _deepseek(layers: int, hidden: int, heads: int, ffn_hidden: int, vocab: int, mscale: float, **more: Any) -> Flavour:
    yarn = {"type": "yarn", "factor": 40, "original_positions": 4096, "slow_turns": 1, "fast_turns": 32}
    scale = (1 + mscale * math.log(40) / 10) ** 2 / 192**0.5
    own = {"rotary_base": 1e4, "kv_lora_rank": 512, "rotary_head_dim": 64, "value_head_dim": 128}
    own |= {"shared_experts": 2}
    rest = {
        "dense_layers": [0],
        "long_context": {"rotary_scaling": yarn | {"attention_factor": 1.0}, "attention_scale": scale},
    }
    return _sized(layers, hidden, heads, heads, 192, ffn_hidden, vocab) | own | rest | more


def _gpt_oss(layers: int, hidden: int, experts: int) -> Flavour:
    yarn = {"type": "yarn", "factor": 32, "original_positions": 4096, "slow_turns": 1, "fast_turns": 32}
    own: Flavour = dict.fromkeys(["qkv_bias", "attention_out_bias", "mlp_bias", "router_bias", "attention_sinks"], True)
    own |= {"rotary_base": 1.5e5, "rotary_scaling": yarn | {"truncate": False}, "activation": "clamped_swiglu"}
    own |= {
        "window": 128,
        "full_attention_layers": list(range(1, layers, 2)),
        "attention": "flex",
        "has_pipeline": False,
    }
    return _sized(layers, hidden, 64, 8, 64, 2880, 201088) | _routed(experts, 4, True) | own


_LLAMA_DEBUG, _LLAMA_8B = _llama3(6, 256, 16, 16, 16, 768, 2048), _llama3(32, 4096, 32, 8, 128, 14336, 128256)
_LLAMA4_DEBUG = _llama4(6, 256, 16, 16, 16, 512, 2048, experts=8, dense=768)
_SCOUT = _llama4(48, 5120, 40, 8, 128, 8192, 202048, experts=16)
_MAVERICK = _llama4(48, 5120, 40, 8, 128, 8192, 202048, experts=128, dense=16384, is_scaled=False)
_DEEPSEEK_DEBUG = _deepseek(6, 256, 16, 256, 2048, 0.7, dense_ffn_hidden=1024, **_routed(8, 3, False))

FLAVOURS: dict[str, dict[str, Flavour]] = {
    "llama3": {
        "debugmodel": _LLAMA_DEBUG,
        "debugmodel_flex_attn": _masked(_LLAMA_DEBUG),
        "debugmodel_varlen_attn": _masked(_LLAMA_DEBUG, "varlen"),
        "8B": _LLAMA_8B,
        "8B_flex": _masked(_LLAMA_8B),
        "8B_varlen": _masked(_LLAMA_8B, "varlen"),
        "70B": _llama3(80, 8192, 64, 8, 128, 28672, 128256),
        "405B": _llama3(126, 16384, 128, 8, 128, 53248, 128256),
    },
    "qwen3": {
        "debugmodel": _qwen3(8, 256, 16, 3072, vocab=2048, tied_embeddings=True),
        "0.6B": _qwen3(28, 1024, 16, 3072, tied_embeddings=True),
        "1.7B": _qwen3(28, 2048, 16, 6144, tied_embeddings=True),
        "4B": _qwen3(36, 2560, 32, 9728, tied_embeddings=True),
        "8B": _qwen3(36, 4096, 32, 12288),
        "14B": _qwen3(40, 5120, 40, 17408),
        "32B": _qwen3(64, 5120, 64, 25600),
        "debugmodel_moe": _qwen3(8, 256, 16, 768, vocab=2048, **_routed(64, 8, True)),
        "30B-A3B": _qwen3(48, 2048, 32, 768, kv_heads=4, **_routed(128, 8, True)),
        "235B-A22B": _qwen3(94, 4096, 64, 1536, kv_heads=4, rotary_base=5e6, **_routed(128, 8, True)),
    },
    "llama4": {
        "debugmodel": _LLAMA4_DEBUG,
        "17bx16e": _SCOUT,
        "17bx128e": _MAVERICK,
        "debugmodel_irope": _irope(_LLAMA4_DEBUG, 256),
        "17bx16e_irope": _irope(_SCOUT),
        "17bx128e_irope": _irope(_MAVERICK),
    },
    "deepseek_v3": {
        "debugmodel": _DEEPSEEK_DEBUG,
        "debugmodel_flex_attn": _masked(_DEEPSEEK_DEBUG),
        "16B": _masked(_deepseek(27, 2048, 16, 1408, 102400, 0.7, dense_ffn_hidden=10944, **_routed(64, 6, False))),
        "236B": _masked(_deepseek(60, 5120, 128, 1536, 102400, 1.0, dense_ffn_hidden=12288, **_routed(160, 6, False)))
        | {"q_lora_rank": 1536, "expert_groups": 8, "top_groups": 3, "routed_scale": 16.0},
        "671B": _masked(_deepseek(61, 7168, 128, 2048, 129280, 1.0, dense_ffn_hidden=18432, **_routed(256, 8, True)))
        | {"q_lora_rank": 1536, "expert_groups": 8, "top_groups": 4, "routed_scale": 2.5, "router": "sigmoid"}
        | {"shared_experts": 1, "dense_layers": [0, 1, 2]},
    },
    "gpt_oss": {"debugmodel": _gpt_oss(4, 256, 8), "20b": _gpt_oss(24, 2880, 32), "120b": _gpt_oss(36, 2880, 128)},
}
