"""Nemotron-H and Nemotron 3. Each layer has one branch: Mamba-2, attention, an MLP, or experts."""

from typing import Any

from shardsmith.config.families.common import (
    CannotSayError,
    Family,
    Json,
    Keys,
    ModelType,
    read_keys,
    refuse_other_values,
    sizes,
    write_keys,
)
from shardsmith.config.families.hybrid import (
    MIXER_NORM,
    mamba_tensors,
    read_layer_types,
    require_shared_expert,
    require_silu,
    require_unlimited_steps,
    write_layer_types,
)

# The letters of `hybrid_override_pattern`. "-" has a plain MLP, and "E" has experts.
_LAYER_TYPES = {"M": "mamba2+none", "*": "attention+none", "-": "none+mlp", "E": "none+mlp"}
# transformers 5 lists words in place of those letters, and has had two words for each mixer.
_LETTERS = {"linear_attention": "M", "mamba": "M", "full_attention": "*", "attention": "*", "mlp": "-", "moe": "E"}
# Older files' keys: the keys that transformers reads them as.
_ALIASES = {
    "mamba_n_groups": "n_groups",
    "mamba_d_conv": "conv_kernel",
    "mamba_dt_limit": "time_step_limit",
    "mamba_conv_bias": "use_conv_bias",
    "num_local_experts": "n_routed_experts",
}

_PRESET: dict[str, Any] = {
    "layer_types": tuple(_LAYER_TYPES[letter] for letter in "MEMEM*E"),
    "positions": "none",
    "activation": "squared_relu",
    "experts": 128,
    "top_k": 6,
    "router": "sigmoid",
    "balance_bias": True,
    "balance_loss": 0.0,
    "routed_scale": 2.5,
    "shared_experts": 2,
}
_KEYS = sizes(positions=4096) | {
    "ffn_hidden": ("intermediate_size", 21504),
    "kv_heads": ("num_key_value_heads", 8),
    "head_dim": ("head_dim", 128),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
    "activation": ("mlp_hidden_act", "relu2"),
    "mlp_bias": ("mlp_bias", False),
}
_MAMBA_KEYS: Keys = {
    "mamba_heads": ("mamba_num_heads", 128),
    "mamba_head_dim": ("mamba_head_dim", 64),
    "mamba_state_dim": ("ssm_state_size", 128),
    "mamba_groups": ("n_groups", 8),
    "mamba_conv_kernel": ("conv_kernel", 4),
    "mamba_conv_bias": ("use_conv_bias", True),
    "mamba_bias": ("use_bias", False),
}
_EXPERT_KEYS: Keys = {
    "experts": ("n_routed_experts", 8),
    "top_k": ("num_experts_per_tok", 2),
    "ffn_hidden": ("moe_intermediate_size", 7688),
    "shared_ffn_hidden": ("moe_shared_expert_intermediate_size", 7688),
    "normalize_top_k": ("norm_topk_prob", True),
    "expert_groups": ("n_group", 1),
    "top_groups": ("topk_group", 1),
    "routed_scale": ("routed_scaling_factor", 1.0),
}
_ONLY = {"moe_latent_size": None, "sliding_window": None, "attention_bias": False, "hidden_dropout": 0}

_BRANCH = "backbone.layers.{}.mixer"  # whatever the layer's branch is
_BESIDES_EXPERTS = {
    "backbone.embeddings": "embedding",
    "backbone.norm_f": "final_norm",
    "lm_head": "output",
    "backbone.layers.{}.norm": f"{MIXER_NORM} | mlp_norm",
    **mamba_tensors(_BRANCH),
    **{f"{_BRANCH}.{part[0]}_proj": f"attention.{part}" for part in ("query", "key", "value", "out")},
    **{f"{_BRANCH}.{part}_proj": f"mlp.{part}" for part in ("up", "down")},
    **{f"{_BRANCH}.shared_experts.{part}_proj": f"mlp.shared.{part}" for part in ("up", "down")},
    f"{_BRANCH}.gate": "mlp.router",
    f"{_BRANCH}.gate.e_score_correction_bias": "mlp.balance_bias",
}
_EXPERTS = {f"{_BRANCH}.experts.*.{part}_proj": f"mlp.experts.*.{part}" for part in ("up", "down")}
_FUSED_EXPERTS = {f"{_BRANCH}.experts.{part}_proj": f"mlp.experts.*.{part}" for part in ("up", "down")}


def _complete(hf_config: Json) -> Json:
    """Give the layers as a list of letters, whose length is the depth, and older keys under today's names."""
    renamed = {name: hf_config[alias] for alias, name in _ALIASES.items() if alias in hf_config}
    if words := hf_config.get("layers_block_type") or hf_config.get("layer_types"):
        letters = [_LETTERS.get(word, word) for word in words]
    else:
        letters = list(hf_config.get("hybrid_override_pattern", "ME*-"))
    return hf_config | renamed | {"hybrid_override_pattern": letters, "num_hidden_layers": len(letters)}


def _read(hf_config: Json, model: Json) -> Json:
    """Read the layers' types, and the experts if a layer has them."""
    refuse_other_values(hf_config, _ONLY)
    require_silu(hf_config, "mamba_hidden_act")
    require_unlimited_steps(hf_config)
    letters = hf_config["hybrid_override_pattern"]
    settings: Json = {"layer_types": read_layer_types(letters, _LAYER_TYPES, model["layers"])}
    if "E" not in letters:
        return settings | {"experts": 0, "top_k": 0}

    if model["mlp_bias"]:
        raise ValueError("it sets mlp_bias, and our model lacks biases in the shared experts alone")
    if dense_layers := [index for index, letter in enumerate(letters) if letter == "-"]:
        settings |= {"dense_layers": dense_layers, "dense_ffn_hidden": model["ffn_hidden"]}
    return settings | read_keys(hf_config, _EXPERT_KEYS)


def _write(shape: Json) -> Json:
    require_shared_expert(shape)
    if shape["tied_embeddings"]:  # transformers' class has its own output layer, whatever the file says
        raise CannotSayError("model.tied_embeddings = True")
    letters = write_layer_types(shape, _LAYER_TYPES)
    if not shape["experts"]:
        return {"hybrid_override_pattern": "".join(letters)}
    for index, letter in enumerate(letters):
        if letter == "-" and index not in shape["dense_layers"]:
            letters[index] = "E"
    return write_keys(shape, _EXPERT_KEYS) | {
        "hybrid_override_pattern": "".join(letters),
        "intermediate_size": shape["dense_ffn_hidden"] or shape["ffn_hidden"],
        "n_shared_experts": 1,
    }


_TYPE = ModelType(
    name="nemotron_h",
    architecture="NemotronHForCausalLM",
    keys=_KEYS,
    recurrent_keys=_MAMBA_KEYS,
    tensors=_BESIDES_EXPERTS | _EXPERTS,
    fused_tensors=_BESIDES_EXPERTS | _FUSED_EXPERTS,
    complete=_complete,
    read=_read,
    write=_write,
)
FAMILIES = {"nemotron_h": Family(preset=_PRESET, model_types=(_TYPE,))}
