"""Phi-3 and Phi-4, which are Llama with fused matrices in their files, and with LongRoPE for long contexts."""

from shardsmith.config.families.common import (
    LLAMA_TENSORS,
    CannotSayError,
    Family,
    Json,
    ModelType,
    llama_like,
)

_KEYS = llama_like(positions=4096, kv_heads=None, norm_eps=1e-5) | {
    "window": ("sliding_window", None),
    "rotary_fraction": ("partial_rotary_factor", 1.0),
    "dropout": ("resid_pdrop", 0.0),
}
_TENSORS = {name: ours for name, ours in LLAMA_TENSORS.items() if not name.endswith("_proj")} | {
    "model.layers.{}.self_attn.qkv_proj": "attention.query attention.key attention.value",
    "model.layers.{}.self_attn.o_proj": "attention.out",
    "model.layers.{}.mlp.gate_up_proj": "mlp.gate mlp.up",
    "model.layers.{}.mlp.down_proj": "mlp.down",
}


def _complete(hf_config: Json) -> Json:
    """Fill in the original context, and read the first files' two other names for LongRoPE."""
    completed = {"original_max_position_embeddings": 4096} | hf_config
    for name in ("rope_scaling", "rope_parameters"):
        rope = hf_config.get(name) or {}
        if rope.get("rope_type", rope.get("type")) in ("su", "yarn"):
            completed[name] = rope | {"rope_type": "longrope"}
    return completed


def _read(hf_config: Json, model: Json) -> Json:
    """Refuse two rates of dropout, since our model has one for the embeddings and the branches."""
    if hf_config.get("embd_pdrop", 0.0) != model["dropout"]:
        raise ValueError("its embd_pdrop differs from its resid_pdrop, and our model has one rate for both")
    return {}


def _write(shape: Json) -> Json:
    scaling = shape["rotary_scaling"]
    if scaling and scaling["type"] != "longrope":
        raise CannotSayError(f"model.rotary_scaling.type = {scaling['type']}")
    return {"embd_pdrop": shape["dropout"]}


_TYPE = ModelType(
    name="phi3",
    architecture="Phi3ForCausalLM",
    keys=_KEYS,
    tensors=_TENSORS,
    complete=_complete,
    read=_read,
    write=_write,
)
FAMILIES = {"phi3": Family(preset={}, model_types=(_TYPE,))}
