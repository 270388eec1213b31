"""What a family states, and what most of their Hugging Face files share."""

from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]
Keys = dict[str, tuple[str, Any]]  # our key: its name in a config.json, and their default where a file leaves it out


class ModelType(NamedTuple):
    """How Hugging Face's files hold a family."""

    name: str
    architecture: str
    keys: Keys
    # Theirs: ours, stacked. `{}` is a layer's number, and `*` an expert's; where theirs lacks it, it holds all experts.
    tensors: dict[str, str]
    # For what `keys` cannot say: (their config, our settings so far) to more of ours, and our shape to more of theirs.
    read: Callable[[Json, Json], Json] = lambda theirs, model: {}
    write: Callable[[Json], Json] = lambda shape: {}
    is_transposed: bool = False  # a layer's matrices are (in, out)
    stacks_by_head: bool = False  # and not all queries, then all keys, then all values
    interleaves_experts: bool = False  # their matrices are (in, out), and the gate's channels alternate with the others


class Family(NamedTuple):
    preset: dict[str, Any]  # its differences from Llama, whose options are the defaults of `ModelSettings`
    model_types: tuple[ModelType, ...] = ()


def sizes(positions: int) -> Keys:
    return {
        "layers": ("num_hidden_layers", None),
        "hidden": ("hidden_size", None),
        "heads": ("num_attention_heads", None),
        "ffn_hidden": ("intermediate_size", None),
        "vocab": ("vocab_size", None),
        "max_positions": ("max_position_embeddings", positions),
        "tied_embeddings": ("tie_word_embeddings", False),
        "attention_dropout": ("attention_dropout", 0.0),
        "init_std": ("initializer_range", 0.02),
        "activation": ("hidden_act", "silu"),
    }


def llama_like(positions: int, kv_heads: int | None, norm_eps: float = 1e-6, head_dim: int | None = None) -> Keys:
    return sizes(positions) | {
        "kv_heads": ("num_key_value_heads", kv_heads),
        "head_dim": ("head_dim", head_dim),
        "norm_eps": ("rms_norm_eps", norm_eps),
        "rotary_base": ("rope_theta", 1e4),
    }


BIASES = dict.fromkeys(["qkv_bias", "attention_out_bias"], ("attention_bias", False))
ROUTER = {"top_k": ("num_experts_per_tok", None), "balance_loss": ("router_aux_loss_coef", 0.001)}

LLAMA_TENSORS = {
    "model.embed_tokens": "embedding",
    "model.norm": "final_norm",
    "lm_head": "output",
    "model.layers.{}.input_layernorm": "attention_norm",
    "model.layers.{}.post_attention_layernorm": "mlp_norm",
    **{f"model.layers.{{}}.self_attn.{part[0]}_proj": f"attention.{part}" for part in ("query", "key", "value", "out")},
    **{f"model.layers.{{}}.self_attn.{part[0]}_norm": f"attention.{part}_norm" for part in ("query", "key")},
    **{f"model.layers.{{}}.mlp.{part}_proj": f"mlp.{part}" for part in ("gate", "up", "down")},
}
EXPERT_TENSORS = LLAMA_TENSORS | {
    "model.layers.{}.mlp.gate": "mlp.router",
    **{f"model.layers.{{}}.mlp.experts.*.{part}_proj": f"mlp.experts.*.{part}" for part in ("gate", "up", "down")},
}
# As transformers 5 holds any family's experts, and may save them.
FUSED_EXPERTS = {
    "model.layers.{}.mlp.experts.gate_up_proj": "mlp.experts.*.gate mlp.experts.*.up",
    "model.layers.{}.mlp.experts.down_proj": "mlp.experts.*.down",
}


def shared_tensors(name: str) -> dict[str, str]:
    return {f"model.layers.{{}}.mlp.{name}.{part}_proj": f"mlp.shared.{part}" for part in ("gate", "up", "down")}


def read_windows(theirs: Json, model: Json, window: int | None, is_full: Callable[[int], bool]) -> Json:
    """`is_full` is for a file that does not list its layers' types."""
    kinds, layers = theirs.get("layer_types"), range(model["layers"])
    if strange := set(kinds or []) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"our model lacks its {min(strange)} layers")
    full = [index for index in layers if (kinds[index] == "full_attention" if kinds else is_full(index))]
    return {"window": window, "full_attention_layers": full} if window and len(full) < len(layers) else {"window": None}


def write_windows(shape: Json) -> Json:
    is_full = [not shape["window"] or index in shape["full_attention_layers"] for index in range(shape["layers"])]
    kinds = ["full_attention" if one else "sliding_attention" for one in is_full]
    return {"layer_types": kinds} | ({"sliding_window": shape["window"]} if shape["window"] else {})
