"""Models with a real job's proportions, and few layers."""

SEQ_LEN = 2688  # no width of these models is a whole part of it
_SIZES = {"layers": 6, "hidden": 1536, "heads": 12, "vocab": 32003}
_ROUTED = {"experts": 16, "top_k": 4, "ffn_hidden": 576}
_CLASSIC = {
    "llama": {"kv_heads": 2, "ffn_hidden": 5120},
    "gpt2": {"dropout": 0.1},
    "neox": {},
    "qwen3": {"kv_heads": 4, "ffn_hidden": 4608, "tied_embeddings": True},
    "mixtral": {"kv_heads": 4, "ffn_hidden": 5120},
    "qwen3_moe": _ROUTED | {"kv_heads": 2},
}
_TODAYS = {
    "deepseek_v3": _ROUTED | {"dense_ffn_hidden": 5120, "expert_groups": 4, "top_groups": 2, "prediction_layers": 1},
    "gpt_oss": _ROUTED | {"kv_heads": 4},
    "gemma3": {"kv_heads": 4, "ffn_hidden": 5120, "full_attention_layers": "1::2"},
    "olmo3": {"ffn_hidden": 5120, "window": 512},
    "qwen2_moe": _ROUTED,
}
_GATED = {"kv_heads": 2, "ffn_hidden": 5120, "attention_gate": True, "qk_norm": True}
_ONE_BRANCH = {"kv_heads": 2, "ffn_hidden": 5120, "activation": "squared_relu", "positions": "none"}
_HYBRIDS = {
    "gated delta net": {"ffn_hidden": 5120, "layer_types": ["gated_delta_net"]},
    "mamba2": {"layer_types": ["mamba2+none"]},
    "delta hybrid": _GATED | {"layer_types": ["gated_delta_net", "gated_delta_net", "attention"]},
    "mamba hybrid": _ONE_BRANCH | {"layer_types": ["mamba2+none", "none+mlp", "attention+none"]},
}
HYBRIDS = {name: _SIZES | model for name, model in _HYBRIDS.items()}
CLASSIC = {family: _SIZES | {"family": family} | model for family, model in _CLASSIC.items()}
TODAYS = {family: _SIZES | {"family": family, "layers": 4} | model for family, model in _TODAYS.items()}


def job_of(family, *more):
    """Return the sources of a config for that family's model."""
    model = (CLASSIC | TODAYS | HYBRIDS)[family]
    return [{"model": model, "data": {"seq_len": SEQ_LEN}, "train": {"global_batch": 4}}, *more]
