"""Runs in the user's Python, with torchtitan's arguments, and prints what their installation makes of them.

It imports nothing of Shardsmith's. A model is given as in `flavours.py`.
"""

import dataclasses
import json
import math
import sys
from importlib import import_module
from typing import Any

MARK = "shardsmith-probe: "
_PLAIN = {"router": "softmax", "routed_scale": 1.0, "swiglu_limit": 7.0}


def _without_plain(flavour: dict[str, Any]) -> dict[str, Any]:
    kept = ("has_pipeline", "normalize_top_k")
    return {key: value for key, value in flavour.items() if key in kept or (value and value != _PLAIN.get(key))}


def _llama_scaling(rope: Any) -> dict[str, Any]:
    scaling = {"factor": rope.scaling_factor, "original_positions": rope.original_max_position_embeddings}
    if rope.low_freq_factor == rope.high_freq_factor:
        return {"own_rotary_scaling": scaling}
    band = {"slow_turns": rope.low_freq_factor, "fast_turns": rope.high_freq_factor}
    return {"rotary_scaling": {"type": "llama3"} | scaling | band}


def _routing(router: Any, balance: float | None) -> dict[str, Any]:
    return {
        "experts": router.num_experts,
        "top_k": router.top_k,
        "normalize_top_k": router.route_norm,
        "router": router.score_func,
        "routed_scale": router.route_scale,
        "expert_groups": router.num_expert_groups,
        "top_groups": router.num_expert_groups and router.num_limited_groups,
        "balance_bias": bool(balance),
        "balance_bias_rate": balance,
    }


def _heads(attention: Any, hidden: int) -> dict[str, Any]:
    def has(name: str) -> Any:
        return getattr(attention, name, None)

    heads = {
        "heads": attention.n_heads,
        "kv_heads": has("n_kv_heads") or attention.n_heads,
        "head_dim": has("head_dim") or hidden // attention.n_heads,
        "qk_norm": bool(has("qk_norm")),
    }
    if not has("kv_lora_rank"):
        return heads
    return heads | {
        "head_dim": attention.qk_nope_head_dim + attention.qk_rope_head_dim,
        "kv_lora_rank": attention.kv_lora_rank,
        "q_lora_rank": attention.q_lora_rank,
        "rotary_head_dim": attention.qk_rope_head_dim,
        "value_head_dim": attention.v_head_dim,
    }


def _windows(sizes: list[int | None]) -> dict[str, Any]:
    full = [index for index, size in enumerate(sizes) if not size]
    return {"window": max(filter(None, sizes)), "full_attention_layers": full} if any(sizes) else {}


def _clamp(limit: float | None) -> dict[str, Any]:
    """gpt-oss's experts, which also have biases."""
    return {"activation": "clamped_swiglu", "swiglu_limit": limit, "mlp_bias": True} if limit else {}


def _yarn(args: Any) -> dict[str, Any]:
    """DeepSeek's, which sharpens all scores and holds only for long sequences, or else gpt-oss's."""
    yarn = {"type": "yarn", "factor": args.rope_factor, "original_positions": args.original_seq_len}
    if hasattr(args, "mscale"):
        yarn |= {"slow_turns": args.beta_slow, "fast_turns": args.beta_fast, "attention_factor": 1.0}
        head_dim = args.qk_nope_head_dim + args.qk_rope_head_dim
        scale = (1 + args.mscale * math.log(args.rope_factor) / 10) ** 2 / head_dim**0.5
        return {"long_context": {"rotary_scaling": yarn, "attention_scale": scale}}
    if hasattr(args, "ntk_alpha"):
        return {"rotary_scaling": yarn | {"slow_turns": args.ntk_alpha, "fast_turns": args.ntk_beta, "truncate": False}}
    return {"own_rotary_scaling": yarn}


def flavour_of_args(spec: Any, args: Any) -> dict[str, Any]:
    """0.2's. Widths follow from formulas of its own, so they are read off a model without storage."""
    with import_module("torch").device("meta"):
        model = spec.model_cls(args)
    has, blocks = vars(args).get, list(model.layers.values())
    routed = [block.moe for block in blocks if hasattr(block, "moe")]
    dense = next((block.feed_forward.w1.out_features for block in blocks if hasattr(block, "feed_forward")), None)
    flavour = _heads(args, args.dim) | {
        "layers": args.n_layers,
        "hidden": args.dim,
        "ffn_hidden": dense,
        "vocab": args.vocab_size,
        "norm_eps": args.norm_eps,
        "rotary_base": args.rope_theta,
        "tied_embeddings": has("enable_weight_tying"),
        "qkv_bias": getattr(getattr(blocks[0].attention, "wq", None), "bias", None) is not None,
        "attention_out_bias": blocks[0].attention.wo.bias is not None,
        "attention_sinks": hasattr(blocks[0].attention, "sinks"),
        "unrotated_layers": [at for at, one in enumerate(blocks) if not getattr(one.attention, "use_rope", True)],
        "chunk": has("every_n_layers_nope") and args.fixed_attn_block_size,
        "attention": args.attn_type,
        "masks_documents": args.attn_mask_type == "block_causal",
        "has_pipeline": bool(spec.pipelining_fn),
    }
    slides = [getattr(block, "use_sliding_attention", False) for block in blocks]
    flavour |= _windows([has("sliding_window_size") if one else None for one in slides]) | _clamp(has("swiglu_limit"))
    if has("rope_factor"):
        flavour |= _yarn(args)
    if has("rope_scaling_args"):
        flavour |= _llama_scaling(args.rope_scaling_args)
    if routed:
        flavour |= _routing(moe := args.moe_args, moe.load_balance_coeff) | {
            "ffn_hidden": has("moe_inter_dim") or routed[0].experts.w1.shape[1],
            "dense_ffn_hidden": dense,
            "dense_layers": [index for index, block in enumerate(blocks) if not hasattr(block, "moe")],
            "shared_experts": moe.num_shared_experts,
            "router_bias": moe.gate_bias,
            "scores_inputs": moe.score_before_experts,
        }
    return _without_plain(flavour)


def flavour_of_spec(spec: Any) -> dict[str, Any]:
    """0.3's, which describes each layer."""
    model, attention = spec.model, spec.model.layers[0].attention
    routed = [layer.moe for layer in model.layers if getattr(layer, "moe", None)]
    dense = [layer.feed_forward.w1.out_features for layer in model.layers if getattr(layer, "feed_forward", None)]
    flavour = _heads(attention, model.dim) | {
        "layers": len(model.layers),
        "hidden": model.dim,
        "ffn_hidden": dense and dense[0],
        "vocab": model.vocab_size,
        "norm_eps": model.norm.eps,
        "rotary_base": (rope := attention.rope).theta,
        "tied_embeddings": model.enable_weight_tying,
        "attention_out_bias": attention.wo.bias,
        "qkv_bias": attention.wo.bias,  # its one model with biases has them all
        "attention_sinks": "sinks" in (getattr(attention, "param_init", None) or {}),
        "attention": "varlen" if "Varlen" in type(attention.inner_attention).__qualname__ else "flex",
        "masks_documents": True,
        "fp8": {"Float8Linear": "rowwise", "MXFP8Linear": "mxfp8"}.get(type(attention.wo).__qualname__.split(".")[0]),
        "has_pipeline": bool(spec.pipelining_fn),
    }
    flavour |= _windows([getattr(layer.attention, "sliding_window_size", None) for layer in model.layers])
    if rope.scaling == "llama":
        flavour |= _llama_scaling(rope)
    elif rope.scaling != "none":
        flavour["own_rotary_scaling"] = {"factor": rope.rope_factor, "original_positions": rope.original_seq_len}
    if routed:
        experts, shared = routed[0].routed_experts.inner_experts, routed[0].shared_experts
        width = experts.hidden_dim
        flavour |= _clamp(getattr(experts, "swiglu_limit", None))
        flavour |= _routing(routed[0].router, routed[0].load_balance_coeff) | {
            "ffn_hidden": width,
            "dense_ffn_hidden": dense and dense[0],
            "dense_layers": [index for index, layer in enumerate(model.layers) if not getattr(layer, "moe", None)],
            "shared_experts": shared and shared.w1.out_features // width,
            "router_bias": routed[0].router.gate.bias,
        }
    return _without_plain(flavour)


def _plain(value: Any) -> Any:
    """As JSON holds it. A list of sections is numbered, as on the command line."""
    if dataclasses.is_dataclass(value):
        value = {one.name: getattr(value, one.name) for one in dataclasses.fields(value) if one.name != "model_spec"}
    if isinstance(value, list | tuple) and any(map(dataclasses.is_dataclass, value)):
        value = dict(enumerate(value))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value if isinstance(value, str | int | float) else type(value).__qualname__


def describe(args: list[str]) -> dict[str, Any]:
    config = import_module("torchtitan.config").ConfigManager().parse_args(args)
    if hasattr(config, "model_spec"):
        settings, kind = _plain(config), type(config.activation_checkpoint).__qualname__.partition(".")[0]
        mode = {"NoneType": "none", "FullAC": "full", "SelectiveAC": "selective"}.get(kind, "memory_budget")
        settings.setdefault("activation_checkpoint", {}).update(mode=mode, selective_ac_option="op")
        named = {"name": config.model_spec.name, "flavor": config.model_spec.flavor}
        return settings | {"model": named, "model_spec": flavour_of_spec(config.model_spec)}
    if config.experimental.custom_import:
        import_module(config.experimental.custom_import)
    spec = import_module("torchtitan.protocols.train_spec").get_train_spec(config.model.name)
    if config.model.flavor not in spec.model_args:
        sys.exit(f"{config.model.name} has no flavor {config.model.flavor}, only {', '.join(spec.model_args)}")
    (model_args := spec.model_args[config.model.flavor]).update_from_config(config)
    return {"model_spec": flavour_of_args(spec, model_args)}


if __name__ == "__main__":
    print(MARK + json.dumps(describe(sys.argv[1:])))
