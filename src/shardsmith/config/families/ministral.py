"""Ministral 3, which is Mistral with queries that grow beyond the original context."""

from shardsmith.config.families.common import (
    LLAMA_TENSORS,
    CannotSayError,
    Family,
    Json,
    ModelType,
    llama_like,
)

_KEYS = llama_like(positions=262144, kv_heads=8, norm_eps=1e-5, head_dim=128) | {"window": ("sliding_window", None)}
_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e6,
    "factor": 16.0,
    "original_max_position_embeddings": 16384,
    "attention_factor": 1.0,
    "llama_4_scaling_beta": 0.1,
}


def _complete(hf_config: Json) -> Json:
    """Fill in the rotary scaling that transformers gives a file that states none."""
    if hf_config.get("rope_scaling") or hf_config.get("rope_parameters"):
        return hf_config
    return hf_config | {"rope_parameters": _DEFAULT_ROPE}


def _write(shape: Json) -> Json:
    """Write the queries' growth. transformers needs YaRN's keys here, so no scaling is written as a factor of 1."""
    scaling = shape["rotary_scaling"]
    if not scaling:
        unscaled = {
            "rope_theta": shape["rotary_base"],
            "factor": 1.0,
            "original_max_position_embeddings": shape["max_positions"],
            "llama_4_scaling_beta": 0.0,
        }
        return {"rope_parameters": _DEFAULT_ROPE | unscaled}
    if scaling["type"] != "yarn":
        raise CannotSayError(f"model.rotary_scaling.type = {scaling['type']}")
    return {"rope_scaling": {"llama_4_scaling_beta": scaling.get("query_growth", 0.0)}}


_TYPE = ModelType(
    name="ministral3",
    architecture="Ministral3ForCausalLM",
    keys=_KEYS,
    tensors=LLAMA_TENSORS,
    complete=_complete,
    write=_write,
    grows_queries=True,
)
FAMILIES = {"ministral3": Family(preset={"rotary_base": 1e6}, model_types=(_TYPE,))}
