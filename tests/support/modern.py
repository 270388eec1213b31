"""Small models that between them have every part, in combinations that no family has."""

_ROUTED = {"experts": 8, "top_k": 3, "ffn_hidden": 10}
MODERN = {
    "latent": _ROUTED
    | {"family": "deepseek_v3", "kv_heads": 4, "head_dim": 10, "rotary_head_dim": 4, "value_head_dim": 8}
    | {"kv_lora_rank": 7, "q_lora_rank": 9, "dense_ffn_hidden": 31, "expert_groups": 4, "top_groups": 2}
    | {"prediction_layers": 2, "balance_loss": 0.1, "balance_bias_rate": 0.01, "attention_scale": 0.5},
    "sinks": _ROUTED
    | {"family": "gpt_oss", "head_dim": 8, "window": 5, "shared_experts": 2, "shared_gate": True}
    | {"qk_norm": True, "qk_norm_over": "width", "norm_placement": "after", "unrotated_layers": [1]},
    "gemma": {"family": "gemma3", "window": 7, "full_attention_layers": "1::2", "prediction_layers": 1},
    "wide query": {"kv_heads": 4, "head_dim": 10, "rotary_head_dim": 4, "kv_lora_rank": 7, "qkv_bias": True}
    | {"window": 5, "attention_sinks": True, "norm_placement": "both"},
    # Both recurrent mixers. Their 12 heads divide among more ranks than their key heads do.
    "hybrid": _ROUTED
    | {"layer_types": ["gated_delta_net", "mamba2+none", "attention", "none+mlp", "mamba2"], "dense_layers": [0, 3]}
    | {"delta_heads": 12, "delta_key_heads": 2, "delta_key_dim": 5, "delta_value_dim": 3, "attention_gate": True}
    | {"mamba_heads": 12, "mamba_groups": 2, "mamba_head_dim": 3, "mamba_state_dim": 5, "mamba_bias": True}
    | {"activation": "squared_relu", "embedding_multiplier": 3, "residual_multiplier": 0.7, "logits_divisor": 2}
    | {"init_std": 0.2, "prediction_layers": 1},
}
