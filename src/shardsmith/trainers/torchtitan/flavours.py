"""The stock models of torchtitan 0.2, which a config only names. A test holds this against the real package."""

import math
from typing import Any

# A flavour is torchtitan's word for one size of a model. Here it is a dict with these keys:
# - those of the native `model` section, and those of FEATURES;
# - `attention`, which names the kernel;
# - `masks_documents` and `has_pipeline`, which are switches;
# - `ties_micro_batch`: why a search must keep the job's micro batch, if it must;
# - `long_context`: more keys of the `model` section, which hold only where sequences are longer than the original
#   positions of its rotary scaling.
Flavour = dict[str, Any]

SIZES = ("layers", "hidden", "heads", "kv_heads", "head_dim", "ffn_hidden", "vocab")
# What a flavour may have that the `model` section cannot say, each in words for the user.
FEATURES = {
    "chunk": "attention within chunks",
    "own_balance_loss": "its own balancing loss",
    "own_linears": "linear layers of its own kind",
    "own_rotary_scaling": "its own scaling of rotary positions",
    "scores_inputs": "routing weights on the experts' inputs",
    "swiglu_limit": "a SwiGLU with another clamp than 7",
}
_DEBUG_VOCAB = 2048


def _base(
    *, layers: int, hidden: int, heads: int, kv_heads: int, head_dim: int, ffn_hidden: int, vocab: int
) -> Flavour:
    """Return a flavour of these sizes, with what most models have in common."""
    return {
        "layers": layers,
        "hidden": hidden,
        "heads": heads,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "ffn_hidden": ffn_hidden,
        "vocab": vocab,
        "norm_eps": 1e-5,
        "attention": "sdpa",
        "has_pipeline": True,
    }


def _routing(*, experts: int, top_k: int, normalizes: bool) -> Flavour:
    """Return the keys of a router. All of torchtitan's routers balance their experts with a bias."""
    return {
        "experts": experts,
        "top_k": top_k,
        "normalize_top_k": normalizes,
        "balance_bias": True,
        "balance_bias_rate": 1e-3,
    }


def _masked(flavour: Flavour, attention: str = "flex") -> Flavour:
    """Return the variant of a flavour whose attention stays within each document."""
    return flavour | {"attention": attention, "masks_documents": True}


def _llama3(*, head_dim: int = 128, vocab: int = 128256, **sizes: int) -> Flavour:
    """Return a Llama 3 of these sizes."""
    scaling = {"type": "llama3", "factor": 8.0, "original_positions": 8192, "slow_turns": 1.0, "fast_turns": 4.0}
    return _base(head_dim=head_dim, vocab=vocab, **sizes) | {"rotary_base": 5e5, "rotary_scaling": scaling}


def _qwen3(*, kv_heads: int = 8, vocab: int = 151936, **sizes: int) -> Flavour:
    """Return a dense Qwen3 of these sizes."""
    flavour = _base(kv_heads=kv_heads, head_dim=128, vocab=vocab, **sizes)
    return flavour | {"norm_eps": 1e-6, "rotary_base": 1e6, "qk_norm": True, "has_pipeline": False}


def _llama4(base: Flavour, *, experts: int, dense_ffn_hidden: int = 0, scales_rotary: bool = True) -> Flavour:
    """Return a Llama 4 with the sizes of `base`. With a `dense_ffn_hidden`, every other layer is dense."""
    flavour = base | _routing(experts=experts, top_k=1, normalizes=False)
    flavour |= {"rotary_base": 5e5, "shared_experts": 1, "router": "sigmoid", "scores_inputs": True}
    if dense_ffn_hidden:
        flavour["dense_layers"] = list(range(0, base["layers"], 2))
        flavour["dense_ffn_hidden"] = dense_ffn_hidden
    if scales_rotary:
        flavour["own_rotary_scaling"] = {"factor": 16.0, "original_positions": 8192}
    return flavour


def _irope(flavour: Flavour, chunk: int = 8192) -> Flavour:
    """Return a Llama 4's iRoPE variant: every fourth layer has no positions, and the others attend within chunks."""
    return _masked(flavour) | {"unrotated_layers": list(range(0, flavour["layers"], 4)), "chunk": chunk}


def _deepseek(*, heads: int, dense_ffn_hidden: int, mscale: float, **sizes: int) -> Flavour:
    """Return a DeepSeek-V3 of these sizes, without its router. `mscale` sets how much YaRN sharpens the scores."""
    head_dim = 192
    factor = 40
    yarn = {
        "type": "yarn",
        "factor": factor,
        "original_positions": 4096,
        "slow_turns": 1,
        "fast_turns": 32,
        "attention_factor": 1.0,
    }
    sharpening = 1 + mscale * math.log(factor) / 10  # of both the queries and the keys
    return _base(heads=heads, kv_heads=heads, head_dim=head_dim, **sizes) | {
        "rotary_base": 1e4,
        "kv_lora_rank": 512,
        "rotary_head_dim": 64,
        "value_head_dim": 128,
        "shared_experts": 2,
        "dense_layers": [0],
        "long_context": {"rotary_scaling": yarn, "attention_scale": sharpening**2 / head_dim**0.5},
        "dense_ffn_hidden": dense_ffn_hidden,
    }


def _gpt_oss(*, layers: int, hidden: int, experts: int) -> Flavour:
    """Return a gpt-oss of these sizes. Every other layer has a sliding window."""
    flavour = _base(layers=layers, hidden=hidden, heads=64, kv_heads=8, head_dim=64, ffn_hidden=2880, vocab=201088)
    flavour |= _routing(experts=experts, top_k=4, normalizes=True)
    yarn = {
        "type": "yarn",
        "factor": 32,
        "original_positions": 4096,
        "slow_turns": 1,
        "fast_turns": 32,
        "truncate": False,
    }
    return flavour | {
        "qkv_bias": True,
        "attention_out_bias": True,
        "mlp_bias": True,
        "router_bias": True,
        "attention_sinks": True,
        "rotary_base": 1.5e5,
        "rotary_scaling": yarn,
        "activation": "clamped_swiglu",
        "window": 128,
        "full_attention_layers": list(range(1, layers, 2)),
        "attention": "flex",
        "has_pipeline": False,
    }


_LLAMA3_DEBUG = _llama3(layers=6, hidden=256, heads=16, kv_heads=16, head_dim=16, ffn_hidden=768, vocab=_DEBUG_VOCAB)
_LLAMA3_8B = _llama3(layers=32, hidden=4096, heads=32, kv_heads=8, ffn_hidden=14336)

_TIED = {"tied_embeddings": True}
_QWEN3_ROUTING = _routing(experts=128, top_k=8, normalizes=True)
_QWEN3_DEBUG_MOE = _qwen3(layers=8, hidden=256, heads=16, ffn_hidden=768, vocab=_DEBUG_VOCAB)
_QWEN3_DEBUG_MOE |= _routing(experts=64, top_k=8, normalizes=True)
_QWEN3_235B = _qwen3(layers=94, hidden=4096, heads=64, kv_heads=4, ffn_hidden=1536)
_QWEN3_235B |= _QWEN3_ROUTING | {"rotary_base": 5e6}

_LLAMA4_DEBUG_SIZES = _base(
    layers=6, hidden=256, heads=16, kv_heads=16, head_dim=16, ffn_hidden=512, vocab=_DEBUG_VOCAB
)
_LLAMA4_17B_SIZES = _base(layers=48, hidden=5120, heads=40, kv_heads=8, head_dim=128, ffn_hidden=8192, vocab=202048)
_LLAMA4_DEBUG = _llama4(_LLAMA4_DEBUG_SIZES, experts=8, dense_ffn_hidden=768)
_SCOUT = _llama4(_LLAMA4_17B_SIZES, experts=16)
_MAVERICK = _llama4(_LLAMA4_17B_SIZES, experts=128, dense_ffn_hidden=16384, scales_rotary=False)

_DEEPSEEK_DEBUG = _deepseek(
    layers=6, hidden=256, heads=16, ffn_hidden=256, dense_ffn_hidden=1024, vocab=_DEBUG_VOCAB, mscale=0.7
) | _routing(experts=8, top_k=3, normalizes=False)
_DEEPSEEK_16B = _masked(
    _deepseek(layers=27, hidden=2048, heads=16, ffn_hidden=1408, dense_ffn_hidden=10944, vocab=102400, mscale=0.7)
    | _routing(experts=64, top_k=6, normalizes=False)
)
_DEEPSEEK_236B = _masked(
    _deepseek(layers=60, hidden=5120, heads=128, ffn_hidden=1536, dense_ffn_hidden=12288, vocab=102400, mscale=1.0)
    | _routing(experts=160, top_k=6, normalizes=False)
)
_DEEPSEEK_236B |= {"q_lora_rank": 1536, "expert_groups": 8, "top_groups": 3, "routed_scale": 16.0}
_DEEPSEEK_671B = _masked(
    _deepseek(layers=61, hidden=7168, heads=128, ffn_hidden=2048, dense_ffn_hidden=18432, vocab=129280, mscale=1.0)
    | _routing(experts=256, top_k=8, normalizes=True)
)
_DEEPSEEK_671B |= {
    "q_lora_rank": 1536,
    "expert_groups": 8,
    "top_groups": 4,
    "routed_scale": 2.5,
    "router": "sigmoid",
    "shared_experts": 1,
    "dense_layers": [0, 1, 2],
}

# By `model.name`, and then by `model.flavor`.
FLAVOURS: dict[str, dict[str, Flavour]] = {
    "llama3": {
        "debugmodel": _LLAMA3_DEBUG,
        "debugmodel_flex_attn": _masked(_LLAMA3_DEBUG),
        "debugmodel_varlen_attn": _masked(_LLAMA3_DEBUG, "varlen"),
        "8B": _LLAMA3_8B,
        "8B_flex": _masked(_LLAMA3_8B),
        "8B_varlen": _masked(_LLAMA3_8B, "varlen"),
        "70B": _llama3(layers=80, hidden=8192, heads=64, kv_heads=8, ffn_hidden=28672),
        "405B": _llama3(layers=126, hidden=16384, heads=128, kv_heads=8, ffn_hidden=53248),
    },
    "qwen3": {
        "debugmodel": _qwen3(layers=8, hidden=256, heads=16, ffn_hidden=3072, vocab=_DEBUG_VOCAB) | _TIED,
        "0.6B": _qwen3(layers=28, hidden=1024, heads=16, ffn_hidden=3072) | _TIED,
        "1.7B": _qwen3(layers=28, hidden=2048, heads=16, ffn_hidden=6144) | _TIED,
        "4B": _qwen3(layers=36, hidden=2560, heads=32, ffn_hidden=9728) | _TIED,
        "8B": _qwen3(layers=36, hidden=4096, heads=32, ffn_hidden=12288),
        "14B": _qwen3(layers=40, hidden=5120, heads=40, ffn_hidden=17408),
        "32B": _qwen3(layers=64, hidden=5120, heads=64, ffn_hidden=25600),
        "debugmodel_moe": _QWEN3_DEBUG_MOE,
        "30B-A3B": _qwen3(layers=48, hidden=2048, heads=32, kv_heads=4, ffn_hidden=768) | _QWEN3_ROUTING,
        "235B-A22B": _QWEN3_235B,
    },
    "llama4": {
        "debugmodel": _LLAMA4_DEBUG,
        "17bx16e": _SCOUT,
        "17bx128e": _MAVERICK,
        "debugmodel_irope": _irope(_LLAMA4_DEBUG, chunk=256),
        "17bx16e_irope": _irope(_SCOUT),
        "17bx128e_irope": _irope(_MAVERICK),
    },
    "deepseek_v3": {
        "debugmodel": _DEEPSEEK_DEBUG,
        "debugmodel_flex_attn": _masked(_DEEPSEEK_DEBUG),
        "16B": _DEEPSEEK_16B,
        "236B": _DEEPSEEK_236B,
        "671B": _DEEPSEEK_671B,
    },
    "gpt_oss": {
        "debugmodel": _gpt_oss(layers=4, hidden=256, experts=8),
        "20b": _gpt_oss(layers=24, hidden=2880, experts=32),
        "120b": _gpt_oss(layers=36, hidden=2880, experts=128),
    },
}
# The stock models that later releases have added. Their jobs are asked of the installation, so only logs need these.
LATER_FLAVOURS: dict[str, dict[str, Flavour]] = {
    "llama3": {
        "1B": _llama3(layers=16, hidden=2048, heads=32, kv_heads=8, head_dim=64, ffn_hidden=8192) | _TIED,
        "3B": _llama3(layers=28, hidden=3072, heads=24, kv_heads=8, ffn_hidden=8192) | _TIED,
    },
}
