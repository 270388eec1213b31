"""A Hugging Face model's config.json, both ways. It is read here because transformers would import torch."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.config.families import FAMILIES
from shardsmith.config.model import ModelSettings, RotaryScaling
from shardsmith.config.settings import Config
from shardsmith.config.shape import Shape
from shardsmith.config.validation import Draft
from shardsmith.errors import InputError

Json = dict[str, Any]


class _Kind(NamedTuple):
    family: str
    architecture: str
    keys: dict[str, tuple[str, Any]]  # our key: their name, and their default where a file leaves it out


def _sizes(positions: int) -> dict[str, tuple[str, Any]]:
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


def _llama_like(
    positions: int, kv_heads: int | None, norm_eps: float = 1e-6, head_dim: int | None = None
) -> dict[str, tuple[str, Any]]:
    return _sizes(positions) | {
        "kv_heads": ("num_key_value_heads", kv_heads),
        "head_dim": ("head_dim", head_dim),
        "norm_eps": ("rms_norm_eps", norm_eps),
    }


_BIASES = dict.fromkeys(["qkv_bias", "attention_out_bias"], ("attention_bias", False))
_ROUTER = {"top_k": ("num_experts_per_tok", None), "balance_loss": ("router_aux_loss_coef", 0.001)}
_GPT2 = {
    "layers": ("n_layer", 12),
    "hidden": ("n_embd", 768),
    "heads": ("n_head", 12),
    "ffn_hidden": ("n_inner", None),
    "vocab": ("vocab_size", 50257),
    "max_positions": ("n_positions", 1024),
    "tied_embeddings": ("tie_word_embeddings", True),
    "dropout": ("resid_pdrop", 0.1),
    "attention_dropout": ("attn_pdrop", 0.1),
    "init_std": ("initializer_range", 0.02),
    "activation": ("activation_function", "gelu_new"),
    "norm_eps": ("layer_norm_epsilon", 1e-5),
}
_NEOX = _sizes(2048) | {
    "activation": ("hidden_act", "gelu"),
    "dropout": ("hidden_dropout", 0.0),
    "norm_eps": ("layer_norm_eps", 1e-5),
    "parallel_residual": ("use_parallel_residual", True),
    **dict.fromkeys(_BIASES, ("attention_bias", True)),
}
_MIXTRAL = _llama_like(131072, 8, 1e-5) | _ROUTER | {"experts": ("num_local_experts", 8)}
_QWEN3_MOE = (_llama_like(32768, 4) | _BIASES | _ROUTER) | {
    "experts": ("num_experts", 128),
    "ffn_hidden": ("moe_intermediate_size", 768),
    "normalize_top_k": ("norm_topk_prob", False),
}
KINDS = {  # by their model_type
    "gpt2": _Kind("gpt2", "GPT2LMHeadModel", _GPT2),
    "gpt_neox": _Kind("neox", "GPTNeoXForCausalLM", _NEOX),
    "llama": _Kind("llama", "LlamaForCausalLM", _llama_like(2048, None) | _BIASES | {"mlp_bias": ("mlp_bias", False)}),
    "mistral": _Kind("llama", "MistralForCausalLM", _llama_like(131072, 8)),
    "qwen2": _Kind("qwen2", "Qwen2ForCausalLM", _llama_like(32768, 32)),
    "qwen3": _Kind("qwen3", "Qwen3ForCausalLM", _llama_like(32768, 32, head_dim=128) | _BIASES),
    "mixtral": _Kind("mixtral", "MixtralForCausalLM", _MIXTRAL),
    "qwen3_moe": _Kind("qwen3_moe", "Qwen3MoeForCausalLM", _QWEN3_MOE),
}
_ACTIVATIONS = {
    "gelu": ["gelu"],
    "gelu_tanh": ["gelu_new", "gelu_fast", "gelu_pytorch_tanh"],
    "swiglu": ["silu", "swish"],
}
# The one value of each that our model has.
_ONLY: Json = {
    "quantization_config": None,
    "scale_attn_weights": True,
    "scale_attn_by_inverse_layer_idx": False,
    "add_cross_attention": False,
    "use_sliding_window": False,
    "router_jitter_noise": 0,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
}
_BAND = {"llama3": ("low_freq_factor", "high_freq_factor"), "yarn": ("beta_slow", "beta_fast")}
# With these, loaded weights still mean what they did, or are about to be trained until they do.
_FREE_TO_CHANGE = {
    *("family", "dropout", "attention_dropout", "balance_loss", "init_std", "residual_init_std"),
    *("rotary_base", "rotary_scaling", "max_positions", "from_hf", "load_weights"),
}


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    (disable_progress_bars if patterns == ["config.json"] else enable_progress_bars)()
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client and its HTTP library have many
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"model.from_hf = {name!r} is not a folder here, and cannot be fetched: {reason}") from None


def fetch_weights(name: str) -> Path:
    """A local folder with the model's config and weights."""
    if Path(name).is_dir():
        return Path(name).absolute()
    folder = _download(name, ["config.json", "model*.safetensors", "model.safetensors.index.json"])
    return folder if any(folder.glob("*.safetensors")) else _download(name, ["pytorch_model*.bin*"])


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


def with_pretrained_shape(draft: Draft) -> Draft:
    """Puts the settings of `model.from_hf` under the user's own. A run's resolved config has all, and needs no hub."""
    given = draft.values.get("model")
    if not isinstance(given, dict) or not isinstance(name := given.get("from_hf"), str):
        return draft
    if given.keys() >= ModelSettings.model_fields.keys():
        return draft
    data = draft.values.setdefault("data", {})
    folder = Path(name).expanduser()
    if folder.is_file():
        raise InputError(f"model.from_hf = {name!r} is a file. Name its folder.")
    path = (folder if folder.is_dir() else _download(name, ["config.json"])) / "config.json"
    try:
        found = _model_of(read_json(path), data.get("seq_len") if isinstance(data, dict) else None)
    except (ValueError, TypeError, KeyError, AttributeError, ZeroDivisionError) as error:
        raise InputError(f"model.from_hf = {name!r} cannot be used: {error} ({path}).") from None
    for key in sorted(found.keys() & given.keys() - _FREE_TO_CHANGE) if given.get("load_weights", True) else []:
        if given[key] not in (None, found[key]):
            raise InputError(
                f"{draft.origins.get(f'model.{key}', 'config')}: model.{key} = {given[key]} does not fit the weights "
                f"of {name}, which have {found[key]}. Remove it, or set model.load_weights=false."
            )
    draft.values["model"] = found | {key: v for key, v in given.items() if v is not None or key == "rotary_scaling"}
    if isinstance(data, dict):
        data.setdefault("tokenizer", name)
    draft.origins = {f"model.{key}": f"{name}/config.json" for key in found} | draft.origins
    return draft


def _model_of(theirs: Json, seq_len: Any = None) -> Json:
    """A value for every key of our `model` section that decides what the weights compute."""
    if (kind := KINDS.get(model_type := theirs.get("model_type", ""))) is None:
        raise ValueError(f"its model_type is {model_type!r}, and we read {', '.join(KINDS)}")
    for name, only in _ONLY.items():
        if theirs.get(name) not in (None, only):
            raise ValueError(f"it sets {name}, which our model lacks")
    window = theirs.get("sliding_window", 4096 * (model_type == "mistral"))
    if model_type in ("mistral", "mixtral") and window and isinstance(seq_len, int) and seq_len > window:
        raise ValueError(f"its attention has a window of {window}, which our model lacks. Keep data.seq_len within it")

    model = {key: field.default for key, field in ModelSettings.model_fields.items() if key not in _FREE_TO_CHANGE}
    model |= FAMILIES[kind.family] | {"family": kind.family}
    model |= {key: theirs.get(name, default) for key, (name, default) in kind.keys.items()}
    if "experts" in kind.keys:
        model["experts"] = theirs.get("num_local_experts", model["experts"])
    if model_type == "gpt2":
        model["ffn_hidden"] = model["ffn_hidden"] or 4 * model["hidden"]
    for key in ("layers", "hidden", "heads", "vocab", "ffn_hidden"):
        if not isinstance(model[key], int):
            raise ValueError(f"it gives no whole number for {kind.keys[key][0]}")
    model["kv_heads"] = model["kv_heads"] or model["heads"]
    model["head_dim"] = model["head_dim"] or model["hidden"] // model["heads"]
    activation = next((ours for ours, names in _ACTIVATIONS.items() if model["activation"] in names), None)
    if activation is None or (activation == "swiglu") == (kind.family in ("gpt2", "neox")):
        raise ValueError(f"our model lacks its activation, {model['activation']}")
    rotary = {} if model_type == "gpt2" else _rotary_of(theirs, model["max_positions"])
    return model | {"activation": activation} | rotary


def _rotary_of(theirs: Json, positions: int) -> Json:
    """transformers 5 gathers under `rope_parameters` what 4 spread over several keys."""
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    default_base = 1e6 if theirs["model_type"] == "mixtral" else 1e4
    found = {
        "rotary_base": rope.get("rope_theta", theirs.get("rope_theta", theirs.get("rotary_emb_base", default_base)))
    }
    if theirs["model_type"] == "gpt_neox":
        found["rotary_fraction"] = rope.get("partial_rotary_factor", theirs.get("rotary_pct", 0.25))
    if (style := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return found
    if style not in ("linear", "dynamic", *_BAND) or not rope.get("truncate", True) or rope.get("mscale_all_dim"):
        raise ValueError(f"our model lacks its kind of rotary scaling ({style})")
    scaling = {"type": style, "factor": rope.get("factor"), "attention_factor": rope.get("attention_factor")}
    if style != "linear":
        stated = rope.get("original_max_position_embeddings") if style in _BAND else None
        scaling["original_positions"] = stated or positions
    scaling |= {
        ours: rope.get(name) for ours, name in zip(["slow_turns", "fast_turns"], _BAND.get(style, ()), strict=False)
    }
    return found | {"rotary_scaling": {key: value for key, value in scaling.items() if value is not None}}


def _rope_scaling(scaling: RotaryScaling) -> Json:
    rope: Json = {"rope_type": scaling.type, "factor": scaling.factor}
    if scaling.type in _BAND:
        rope |= dict(zip(_BAND[scaling.type], scaling.band, strict=True))
        rope["original_max_position_embeddings"] = scaling.original_positions
    return rope | ({"attention_factor": scaling.attention_factor} if scaling.attention_factor else {})


def _written_as(model_type: str, shape: Shape) -> Json:
    """With transformers 4's keys, which 5 and other programs read as well."""
    kind, scaling = KINDS[model_type], shape.rotary_scaling
    values = shape.plain() | {"activation": _ACTIVATIONS[shape.activation][0]}
    values["max_positions"] = max(shape.max_positions, shape.seq_len)
    if scaling and scaling.type == "dynamic":  # which takes this key for the original context
        values["max_positions"] = scaling.original_positions
    theirs: Json = {"model_type": model_type, "architectures": [kind.architecture]}
    theirs |= {name: values[key] for key, (name, _) in kind.keys.items()}
    if model_type == "gpt2":
        return theirs | {"embd_pdrop": shape.dropout}
    if model_type == "gpt_neox":
        theirs |= {"rotary_emb_base": shape.rotary_base, "rotary_pct": shape.rotary_fraction}
    return theirs | {"rope_theta": shape.rotary_base, "rope_scaling": scaling and _rope_scaling(scaling)}


def config_json(config: Config) -> Json:
    """Of the model's own family if that computes the same, or else of another that does."""
    shape, misfits = Shape.of(config), []
    ours = {key: value for key, value in shape.plain().items() if key not in _FREE_TO_CHANGE}
    if shape.positions == "learned":
        del ours["rotary_fraction"]
    if not shape.experts:
        del ours["normalize_top_k"]
    for model_type in sorted(KINDS, key=lambda name: KINDS[name].family != config.model.family):
        try:
            read_back = _model_of(theirs := _written_as(model_type, shape))
        except ValueError:
            read_back = {"activation": None}
        if not (lost := [f"model.{key} = {v}" for key, v in ours.items() if read_back.get(key, v) != v]):
            if bool(shape.experts) == ("experts" in KINDS[model_type].keys):
                return theirs
            continue
        misfits.append(lost)
    raise InputError(
        f"transformers has no architecture with this model's options. Its {config.model.family} "
        f"cannot say: {', '.join(misfits[0])}."
    )
