"""Llama, and the families that differ little from it: Mistral, Mixtral and SmolLM3."""

from shardsmith.config.families.common import (
    BIASES,
    LLAMA_TENSORS,
    ROUTER,
    Family,
    Json,
    ModelType,
    llama_like,
    read_windows,
    write_windows,
)

_LLAMA_KEYS = llama_like(positions=2048, kv_heads=None) | BIASES | {"mlp_bias": ("mlp_bias", False)}
_MIXTRAL_KEYS = llama_like(positions=131072, kv_heads=8, norm_eps=1e-5) | ROUTER
_MIXTRAL_KEYS |= {"experts": ("num_local_experts", 8), "rotary_base": ("rope_theta", 1e6)}
_MIXTRAL_TENSORS = LLAMA_TENSORS | {
    "model.layers.{}.block_sparse_moe.gate": "mlp.router",
    "model.layers.{}.block_sparse_moe.experts.*.w1": "mlp.experts.*.gate",
    "model.layers.{}.block_sparse_moe.experts.*.w3": "mlp.experts.*.up",
    "model.layers.{}.block_sparse_moe.experts.*.w2": "mlp.experts.*.down",
}
_MIXTRAL_KEYS["window"] = ("sliding_window", None)
_MISTRAL_KEYS = llama_like(positions=131072, kv_heads=8) | {"window": ("sliding_window", 4096)}
_SMOLLM3_KEYS = _LLAMA_KEYS | llama_like(positions=32768, kv_heads=4)
_SMOLLM3_KEYS |= {"tied_embeddings": ("tie_word_embeddings", True), "rotary_base": ("rope_theta", 2e6)}


def _read_smollm3(hf_config: Json, model: Json) -> Json:
    """Read which layers get no rotary positions, and which have a window."""
    every = hf_config.get("no_rope_layer_interval", 4)
    layers = range(model["layers"])
    # Despite its name, `no_rope_layers` has a 1 for each layer that is rotated.
    rotates = hf_config.get("no_rope_layers") or [(index + 1) % every for index in layers]
    window = hf_config.get("sliding_window") if hf_config.get("use_sliding_window") else None
    unrotated = [index for index in layers if not rotates[index]]
    return {"unrotated_layers": unrotated} | read_windows(hf_config, model, window, lambda index: bool(rotates[index]))


def _write_smollm3(shape: Json) -> Json:
    rotates = [int(index not in shape["unrotated_layers"]) for index in range(shape["layers"])]
    return write_windows(shape) | {"no_rope_layers": rotates, "use_sliding_window": bool(shape["window"])}


FAMILIES = {
    "llama": Family(
        preset={},
        model_types=(
            ModelType(name="llama", architecture="LlamaForCausalLM", keys=_LLAMA_KEYS, tensors=LLAMA_TENSORS),
            ModelType(name="mistral", architecture="MistralForCausalLM", keys=_MISTRAL_KEYS, tensors=LLAMA_TENSORS),
        ),
    ),
    "mixtral": Family(
        preset={"rotary_base": 1e6, "experts": 8, "top_k": 2},
        model_types=(
            ModelType(name="mixtral", architecture="MixtralForCausalLM", keys=_MIXTRAL_KEYS, tensors=_MIXTRAL_TENSORS),
        ),
    ),
    "smollm3": Family(
        preset={"norm_eps": 1e-6, "rotary_base": 5e6, "tied_embeddings": True, "unrotated_layers": "3::4"},
        model_types=(
            ModelType(
                name="smollm3",
                architecture="SmolLM3ForCausalLM",
                keys=_SMOLLM3_KEYS,
                tensors=LLAMA_TENSORS,
                read=_read_smollm3,
                write=_write_smollm3,
            ),
        ),
    ),
}
