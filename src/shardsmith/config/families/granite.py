"""Granite 3, which is Llama with four multipliers, and Granite 4, which adds Mamba-2 and experts."""

from typing import Any

from shardsmith.config.families.common import (
    BIASES,
    LLAMA_TENSORS,
    ROUTER,
    CannotSayError,
    Family,
    Json,
    Keys,
    ModelType,
    llama_like,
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
from shardsmith.config.layer_types import ATTENTION, MAMBA2

# The published models' fourth multiplier is an `attention_scale` of 1 / `head_dim`, which no preset can hold.
_MULTIPLIERS: dict[str, Any] = {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "logits_divisor": 8.0}
_GRANITE = _MULTIPLIERS | {"tied_embeddings": True, "rotary_base": 1e7}
_HYBRID = _MULTIPLIERS | {
    "layer_types": (MAMBA2,) * 5 + (ATTENTION,) + (MAMBA2,) * 4,
    "tied_embeddings": True,
    "positions": "none",
    "mamba_groups": 1,
    "experts": 72,
    "top_k": 10,
    "shared_experts": 2,
}

_KEYS = (llama_like(positions=2048, kv_heads=None) | BIASES) | {
    "embedding_multiplier": ("embedding_multiplier", 1.0),
    "residual_multiplier": ("residual_multiplier", 1.0),
    "logits_divisor": ("logits_scaling", 1.0),
    "attention_scale": ("attention_multiplier", 1.0),
}
_HYBRID_KEYS = (_KEYS | ROUTER) | {"experts": ("num_local_experts", 8), "top_k": ("num_experts_per_tok", 2)}
_MAMBA_KEYS: Keys = {
    "mamba_heads": ("mamba_n_heads", 128),
    "mamba_head_dim": ("mamba_d_head", None),
    "mamba_state_dim": ("mamba_d_state", 256),
    "mamba_groups": ("mamba_n_groups", 1),
    "mamba_conv_kernel": ("mamba_d_conv", 4),
    "mamba_conv_bias": ("mamba_conv_bias", True),
    "mamba_bias": ("mamba_proj_bias", False),
}
# transformers 4 knows only the first two names, and 5 saves the others.
_LAYER_TYPES = {"mamba": MAMBA2, "attention": ATTENTION, "linear_attention": MAMBA2, "full_attention": ATTENTION}

_BESIDES_EXPERTS = {name: ours for name, ours in LLAMA_TENSORS.items() if ".mlp." not in name} | {
    "model.layers.{}.input_layernorm": MIXER_NORM,
    **mamba_tensors("model.layers.{}.mamba"),
    # In a model without experts, the shared one is the MLP.
    "model.layers.{}.shared_mlp.input_linear": "mlp.shared.gate mlp.shared.up | mlp.gate mlp.up",
    "model.layers.{}.shared_mlp.output_linear": "mlp.shared.down | mlp.down",
}
_PUBLISHED_EXPERTS = {
    "model.layers.{}.block_sparse_moe.router.layer": "mlp.router",
    "model.layers.{}.block_sparse_moe.input_linear.weight": "mlp.experts.*.gate mlp.experts.*.up",
    "model.layers.{}.block_sparse_moe.output_linear.weight": "mlp.experts.*.down",
}
_FUSED_EXPERTS = {
    "model.layers.{}.block_sparse_moe.router": "mlp.router",
    "model.layers.{}.block_sparse_moe.experts.gate_up_proj": "mlp.experts.*.gate mlp.experts.*.up",
    "model.layers.{}.block_sparse_moe.experts.down_proj": "mlp.experts.*.down",
}


def _write(shape: Json) -> Json:
    """Write the scale of the attention scores, whose default in Granite is 1."""
    return {"attention_multiplier": shape["attention_scale"] or shape["head_dim"] ** -0.5}


def _read_hybrid(hf_config: Json, model: Json) -> Json:
    """Read the layers' types, the positions, the shared expert, and a width of Mamba-2's heads that is left open."""
    require_silu(hf_config, "hidden_act")
    require_unlimited_steps(hf_config)
    hf_types = hf_config.get("layer_types") or hf_config.get("layers_block_type") or ["mamba"] * model["layers"]
    settings: Json = {
        "layer_types": read_layer_types(hf_types, _LAYER_TYPES, model["layers"]),
        "positions": "rotary" if hf_config.get("position_embedding_type") == "rope" else "none",
    }
    if MAMBA2 in settings["layer_types"] and hf_config.get("mamba_d_head", "auto") == "auto":
        mamba_width = hf_config.get("mamba_expand", 2) * model["hidden"]
        settings["mamba_head_dim"] = mamba_width // hf_config.get("mamba_n_heads", 128)

    shared_width = hf_config.get("shared_intermediate_size", 1024)
    if model["experts"]:
        return settings | {"shared_ffn_hidden": shared_width}
    return settings | {"experts": 0, "top_k": 0, "ffn_hidden": shared_width}


def _write_hybrid(shape: Json) -> Json:
    require_shared_expert(shape)
    hf_config = _write(shape) | {
        "layer_types": write_layer_types(shape, _LAYER_TYPES),
        "position_embedding_type": "rope" if shape["positions"] == "rotary" else "nope",
        "shared_intermediate_size": shape["shared_ffn_hidden"] or shape["ffn_hidden"],
    }
    if not shape["mamba_heads"]:  # transformers checks that they divide the width, even if no layer has them
        return hf_config | {"mamba_n_heads": 1}
    expansion, left_over = divmod(shape["mamba_heads"] * shape["mamba_head_dim"], shape["hidden"])
    if left_over:
        raise CannotSayError("a model.mamba_heads x model.mamba_head_dim that is no multiple of model.hidden")
    return hf_config | {"mamba_expand": expansion}


_GRANITE_TYPE = ModelType(
    name="granite",
    architecture="GraniteForCausalLM",
    keys=_KEYS | {"mlp_bias": ("mlp_bias", False)},
    tensors=LLAMA_TENSORS,
    write=_write,
)
_HYBRID_TYPE = ModelType(
    name="granitemoehybrid",
    architecture="GraniteMoeHybridForCausalLM",
    keys=_HYBRID_KEYS,
    recurrent_keys=_MAMBA_KEYS,
    tensors=_BESIDES_EXPERTS | _PUBLISHED_EXPERTS,
    fused_tensors=_BESIDES_EXPERTS | _FUSED_EXPERTS,
    read=_read_hybrid,
    write=_write_hybrid,
)
FAMILIES = {
    "granite": Family(preset=_GRANITE, model_types=(_GRANITE_TYPE,)),
    "granitemoehybrid": Family(preset=_HYBRID, model_types=(_HYBRID_TYPE,)),
}
