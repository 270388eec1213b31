"""What a family states, and what most of their Hugging Face files share."""

from collections.abc import Callable
from typing import Any, NamedTuple

Json = dict[str, Any]
Keys = dict[str, tuple[str, Any]]  # our key: its name in a config.json, and their default where a file leaves it out


class CannotSayError(ValueError):
    """A model type has no way to hold one of a model's settings. The message is that setting."""


class ModelType(NamedTuple):
    """How Hugging Face's files hold a family."""

    name: str  # the config.json's `model_type`, such as "llama"
    architecture: str  # the class in its `architectures`, such as "LlamaForCausalLM"
    keys: Keys
    # A tensor's name in the files: the names of our tensors that it stacks, with spaces between. `{}` is a layer's
    # number, and `*` an expert's. Where only our names have a `*`, the file's tensor holds all experts. Where ours
    # depend on the kind of layer, the alternatives have ` | ` between them.
    tensors: dict[str, str]
    # For settings that are not simply one key under another name. `read` takes a config.json and the `model` section
    # that the preset and `keys` have given, and returns more settings. `write` takes our `Shape` as a dict, which is
    # the `model` section with every default worked out, and returns more keys of the config.json.
    read: Callable[[Json, Json], Json] = lambda hf_config, model: {}
    write: Callable[[Json], Json] = lambda shape: {}
    is_transposed: bool = False  # the files' matrices inside a layer are (in, out), where ours are (out, in)
    # The files' tensors that stack ours head by head, each with the setting that counts those heads. Such a tensor has
    # the first head's query, key and value, say, and then the second head's. Any other has all queries, then all keys.
    blocks: dict[str, str] = {}  # noqa: RUF012
    # The experts' matrices are (in, out), and the channels of `gate` alternate with those of `up`.
    interleaves_experts: bool = False
    # Replaces `tensors` for files with the experts as transformers 5 holds them, if `FUSED_EXPERTS` does not fit.
    fused_tensors: dict[str, str] | None = None
    recurrent_keys: Keys = {}  # noqa: RUF012  # more `keys`, which count only if a layer is recurrent
    # Rewrites a config.json before anything is read, with the defaults and the older names that transformers knows.
    complete: Callable[[Json], Json] = lambda hf_config: hf_config
    grows_queries: bool = False  # transformers honours `llama_4_scaling_beta` for this type

    @property
    def has_prediction_layers(self) -> bool:
        """Whether the files have a place for multi-token prediction, whose layers alone have a `merge` tensor."""
        return "merge" in self.tensors.values()


class Family(NamedTuple):
    """A model family: a preset of the `model` section, and the ways in which Hugging Face's files hold it."""

    preset: dict[str, Any]  # its differences from Llama, whose options are the defaults of `ModelSettings`
    model_types: tuple[ModelType, ...] = ()


def read_keys(hf_config: Json, keys: Keys) -> Json:
    """Read the settings that have a key of their own in a config.json."""
    return {key: hf_config.get(name, default) for key, (name, default) in keys.items()}


def write_keys(shape: Json, keys: Keys) -> Json:
    """Write the settings that have a key of their own in a config.json."""
    return {name: shape[key] for key, (name, _) in keys.items()}


def refuse_other_values(hf_config: Json, only: Json) -> None:
    """Refuse a config.json that gives one of these keys another value. It may leave them out, or give null."""
    for name, value in only.items():
        if hf_config.get(name) not in (None, value):
            raise ValueError(f"it sets {name} to {hf_config[name]}, which our model lacks")


def sizes(positions: int) -> Keys:
    """Return the keys that nearly every config.json has. `positions` is the default context length."""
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
    """Return the keys of a config.json like Llama's. The arguments are that model type's defaults."""
    return sizes(positions) | {
        "kv_heads": ("num_key_value_heads", kv_heads),
        "head_dim": ("head_dim", head_dim),
        "norm_eps": ("rms_norm_eps", norm_eps),
        "rotary_base": ("rope_theta", 1e4),
    }


# More `Keys` that families share. Hugging Face's one `attention_bias` stands for two settings of ours.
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
    """Return the names of the shared experts' tensors, for files that call that module `name`."""
    return {f"model.layers.{{}}.mlp.{name}.{part}_proj": f"mlp.shared.{part}" for part in ("gate", "up", "down")}


def read_windows(hf_config: Json, model: Json, window: int | None, is_full: Callable[[int], bool]) -> Json:
    """Read `window` and `full_attention_layers`. `is_full` decides for a file that does not list its layers' types."""
    layer_types = hf_config.get("layer_types")
    layers = range(model["layers"])
    if unknown := set(layer_types or []) - {"full_attention", "sliding_attention"}:
        raise ValueError(f"our model lacks its {min(unknown)} layers")
    if layer_types:
        full_layers = [index for index in layers if layer_types[index] == "full_attention"]
    else:
        full_layers = [index for index in layers if is_full(index)]
    if window and len(full_layers) < len(layers):
        return {"window": window, "full_attention_layers": full_layers}
    return {"window": None}


def write_windows(shape: Json) -> Json:
    """Write a config.json's `layer_types`, and its `sliding_window` if the model has one."""
    layer_types = []
    for index in range(shape["layers"]):
        is_full = not shape["window"] or index in shape["full_attention_layers"]
        layer_types.append("full_attention" if is_full else "sliding_attention")
    if shape["window"]:
        return {"layer_types": layer_types, "sliding_window": shape["window"]}
    return {"layer_types": layer_types}
