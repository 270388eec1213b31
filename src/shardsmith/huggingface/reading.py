"""From a config.json to our `model` section."""

import math
from pathlib import Path

from shardsmith.architecture.parts import GATED
from shardsmith.config.families import FAMILIES, find_model_type
from shardsmith.config.families.common import Json, ModelType, read_keys, refuse_other_values
from shardsmith.config.fine_tuning import ADAPTER_FILE, ONLY_AN_ADAPTER
from shardsmith.config.layer_types import GATED_DELTA_NET, MAMBA2, names_in
from shardsmith.config.model import LAYER_LISTS, ModelSettings
from shardsmith.config.settings import describe_setting
from shardsmith.config.validation import Draft
from shardsmith.config.values import MAX_LAYERS
from shardsmith.errors import InputError
from shardsmith.huggingface.hub import download, read_json
from shardsmith.huggingface.kinds import ACTIVATIONS, BAND, FREE_TO_CHANGE, ONLY, text_model

ROTARY_KEYS = ("rotary_base", "rotary_fraction", "rotary_scaling")
# What `model_of` raises for a config.json that is faulty, or of a model that we lack.
MISREADINGS = (ValueError, TypeError, KeyError, AttributeError, IndexError, ZeroDivisionError)
# The `model` section of the config that a run stores has these keys, whichever release wrote it. Nobody types them
# all, so a section that has them all is taken to be complete.
_IN_EVERY_RESOLVED = {"family", "layers", "hidden", "heads", "head_dim", "vocab", "norm", "activation", "qk_norm"}
_IN_EVERY_RESOLVED |= {"residual_init_std", "rotary_scaling", "parallel_residual", "load_weights"}
# For these, null turns a part off. For the others it stands for the default, which is the file's value.
_OFF_WHEN_NULL = {"rotary_scaling", "window", "window_rotary_base", "attention_scale", "kv_lora_rank", "q_lora_rank"}
_OFF_WHEN_NULL |= set(LAYER_LISTS)


def _at_depth(chosen: list[int], layers: int, depth: int) -> list[int]:
    """Carry a choice among `layers` layers over to a model of `depth` layers. A pattern that repeats goes on.

    From 4 layers to 8, the choice [1, 3] becomes [1, 3, 5, 7], while [0] does not repeat and stays [0].
    """
    is_in = [index in chosen for index in range(layers)]
    period = next((step for step in range(1, layers // 2 + 1) if is_in[step:] == is_in[:-step]), None)
    return [index for index in range(depth) if (index % period if period else index) in chosen]


def published_model(name: str, is_scaled: bool = True) -> Json:
    """Return the `model` section for a Hugging Face name or folder.

    `is_scaled` is False if the user has set `model.rotary_scaling` to null. `attention_scale` is then read as if the
    file had no rotary scaling. The result's own `rotary_scaling` is left for the caller to override.
    """
    folder = Path(name).expanduser()
    if folder.is_file():
        raise InputError(f"model.from_hf = {name!r} is a file. Name its folder.")
    try:
        path = (folder if folder.is_dir() else download(name, ["config.json"])) / "config.json"
    except InputError as error:
        raise InputError(f"model.from_hf = {error}") from None
    if not path.exists() and _has_adapter(name, folder):
        raise InputError(f"model.from_hf = {name!r} {ONLY_AN_ADAPTER}")
    try:
        hf_config = read_json(path)
        published = model_of(hf_config)
        if not is_scaled:  # DeepSeek's also scales the scores
            unscaled = hf_config | dict.fromkeys(["rope_scaling", "rope_parameters"])
            published["attention_scale"] = model_of(unscaled)["attention_scale"]
    except MISREADINGS as error:
        raise InputError(f"model.from_hf = {name!r} cannot be used: {error} ({path}).") from None
    return published


def _has_adapter(name: str, folder: Path) -> bool:
    """Tell whether a folder, or else the hub's model of this name, has a PEFT adapter."""
    if not folder.is_dir():
        folder = download(name, [ADAPTER_FILE])
    return (folder / ADAPTER_FILE).is_file()


def _check_fits_weights(name: str, published: Json, stated: Json, origins: dict[str, str]) -> None:
    """Refuse a setting of the user's with which the published weights could not be loaded."""
    for key in sorted(published.keys() & stated.keys() - FREE_TO_CHANGE):
        if key == "vocab" and isinstance(stated[key], int) and stated[key] > published[key]:
            continue  # the weights get new rows
        if stated[key] != published[key] and (stated[key], published[key]) != (None, []):
            problem = f"does not fit the weights of {name}, which have {published[key]}."
            remedy = "Remove it, or set model.load_weights=false."
            raise InputError(describe_setting(f"model.{key}", stated[key], origins, f"{problem} {remedy}"))


def with_pretrained_shape(draft: Draft) -> Draft:
    """Put the settings of `model.from_hf` under the user's own.

    A run's resolved config has them all already, and needs no hub.
    """
    stated = draft.values.get("model")
    if not isinstance(stated, dict) or not isinstance(name := stated.get("from_hf"), str):
        return draft
    if stated.keys() >= _IN_EVERY_RESOLVED:
        return draft
    data = draft.values.setdefault("data", {})
    published = published_model(name, is_scaled=stated.get("rotary_scaling", True) is not None)
    stated = {key: value for key, value in stated.items() if value is not None or key in _OFF_WHEN_NULL}
    if stated.get("load_weights", True):
        _check_fits_weights(name, published, stated, draft.origins)
    if isinstance(depth := stated.get("layers"), int) and depth <= MAX_LAYERS:
        published |= {key: _at_depth(published[key], published["layers"], depth) for key in LAYER_LISTS}
        published["layer_types"] = published["layer_types"][:depth]  # a deeper model repeats them
    draft.values["model"] = published | stated
    if isinstance(data, dict):
        data.setdefault("tokenizer", name)
    draft.origins = {f"model.{key}": f"{name}/config.json" for key in published} | draft.origins
    return draft


def model_of(hf_config: Json) -> Json:
    """Read from a config.json a value for every key of our `model` section that decides what the weights compute."""
    hf_config = text_model(hf_config)
    family, model_type = find_model_type(hf_config.get("model_type", ""), hf_config.keys())
    hf_config = model_type.complete(hf_config)
    refuse_other_values(hf_config, ONLY)

    model = _family_defaults(family)
    is_gated = model["activation"] in GATED
    model |= _mapped_keys(hf_config, model_type)
    _check_sizes(model, model_type)
    family_settings = model_type.read(hf_config, model)
    if names_in(family_settings.get("layer_types", [])) & {GATED_DELTA_NET, MAMBA2}:
        model |= read_keys(hf_config, model_type.recurrent_keys)
    model |= family_settings
    # A file of a family with experts may have no layer with any, and is then a dense model.
    if len(model["dense_layers"]) == model["layers"]:
        model |= {"experts": 0, "top_k": 0, "ffn_hidden": model["dense_ffn_hidden"], "dense_layers": []}
    model["kv_heads"] = model["kv_heads"] or model["heads"]
    model["head_dim"] = model["head_dim"] or model["hidden"] // model["heads"]
    if "activation" in model_type.keys:
        model["activation"] = _activation_of(model["activation"], is_gated)
    if "rotary_base" in model_type.keys:
        model |= _rotary_of(hf_config, model, model_type)
    return model


def _family_defaults(family: str) -> Json:
    """Return a family's preset, over the defaults of the keys that pretrained weights fix."""
    model = {key: field.default for key, field in ModelSettings.model_fields.items() if key not in FREE_TO_CHANGE}
    model |= FAMILIES[family].preset | {"family": family}
    return {key: list(value) if isinstance(value, tuple) else value for key, value in model.items()}


def _mapped_keys(hf_config: Json, model_type: ModelType) -> Json:
    """Read the settings that have a key of their own in a config.json."""
    model = read_keys(hf_config, model_type.keys)
    if "experts" in model_type.keys:
        model["experts"] = hf_config.get("num_local_experts", model["experts"])
    if model_type.name == "gpt2":
        model["ffn_hidden"] = model["ffn_hidden"] or 4 * model["hidden"]
    return model


def _check_sizes(model: Json, model_type: ModelType) -> None:
    for key in ("layers", "hidden", "heads", "vocab", "ffn_hidden"):
        if not isinstance(model[key], int):
            raise ValueError(f"it gives no whole number for {model_type.keys[key][0]}")


def _activation_of(hf_name: str, is_gated: bool) -> str:
    """Return our name for an activation. Hugging Face's name does not tell whether the MLP has a gate."""
    for activation, hf_names in ACTIVATIONS.items():
        if hf_name in hf_names and (activation in GATED) == is_gated:
            return activation
    raise ValueError(f"our model lacks its activation, {hf_name}")


def _rotary_of(hf_config: Json, model: Json, model_type: ModelType) -> Json:
    """Read the rotary settings. transformers 5 gathers under `rope_parameters` what 4 spread over several keys."""
    parameters = hf_config.get("rope_parameters") or {}
    rope = hf_config.get("rope_scaling") or {}
    window_rope = parameters.get("sliding_attention")
    if window_rope:
        rope = (parameters.get("full_attention") or {}) | rope
    elif not rope:
        rope = parameters

    positions = model["max_positions"]
    has_fraction = "rotary_fraction" in model_type.keys
    rotary = {"rotary_base": rope.get("rope_theta", model["rotary_base"])}
    if window_rope:
        rotary["window_rotary_base"] = _window_base(window_rope, rope, model)
    if has_fraction:
        rotary["rotary_fraction"] = rope.get("partial_rotary_factor", model["rotary_fraction"])
    style = rope.get("rope_type", rope.get("type", "default"))
    query_growth = rope.get("llama_4_scaling_beta") if model_type.grows_queries else None
    if query_growth and style != "yarn":
        raise ValueError("it sets llama_4_scaling_beta, which our model has only with yarn")
    if style == "default":
        return rotary
    is_partial = not has_fraction and (hf_config | rope).get("partial_rotary_factor") not in (None, 1)
    if style not in ("linear", "dynamic", "longrope", *BAND) or is_partial:
        raise ValueError(f"our model lacks its kind of rotary scaling ({style})")
    scaling = _scaling_of(hf_config, rope, style, positions)
    if query_growth:
        scaling["query_growth"] = query_growth
    return rotary | {"rotary_scaling": scaling}


def _window_base(window_rope: Json, rope: Json, model: Json) -> float | None:
    """Return the rotary base of the layers with a window, or None if they are scaled as the other layers are."""
    if window_rope.get("rope_type", "default") == "default":
        return window_rope.get("rope_theta", model.get("window_rotary_base"))
    if window_rope != rope:
        raise ValueError("our model lacks a rotary scaling of their own for the layers with a window")
    return None


def _scaling_of(hf_config: Json, rope: Json, style: str, positions: int) -> Json:
    """Read `model.rotary_scaling`, leaving out the keys that have their defaults."""
    scaling: Json = {"type": style, "factor": rope.get("factor")}
    if style in ("longrope", *BAND):
        name = "original_max_position_embeddings"
        scaling["original_positions"] = hf_config.get(name, rope.get(name)) or positions
    elif style == "dynamic":
        scaling["original_positions"] = positions
    if style in ("yarn", "longrope"):
        scaling["factor"] = rope.get("factor") or positions / scaling["original_positions"]
    if style == "longrope":
        scaling |= _longrope_of(rope)
    if style == "yarn":
        scaling["attention_factor"] = _yarn_attention_factor(rope, scaling["factor"])
    if style in BAND:
        slow_name, fast_name = BAND[style]
        scaling["slow_turns"] = rope.get(slow_name)
        scaling["fast_turns"] = rope.get(fast_name)
    scaling = {key: value for key, value in scaling.items() if value}
    if not rope.get("truncate", True):
        scaling["truncate"] = False
    return scaling


def _longrope_of(rope: Json) -> Json:
    """Read the keys that LongRoPE adds to `model.rotary_scaling`."""
    for name in ("short_factor", "long_factor"):
        if not rope.get(name):
            raise ValueError(f"its rotary scaling is longrope, and has no {name}")
    return {
        "short_factors": rope["short_factor"],
        "long_factors": rope["long_factor"],
        "attention_factor": rope.get("attention_factor"),
    }


def _yarn_attention_factor(rope: Json, factor: float) -> float | None:
    """Return YaRN's factor on queries and keys: as stated, or as the ratio of DeepSeek's two scales, or else None."""
    weights = [rope[key] for key in ("mscale", "mscale_all_dim") if rope.get(key)]
    scales = [1 + 0.1 * weight * math.log(max(1, factor)) for weight in weights]
    if rope.get("attention_factor"):
        return rope["attention_factor"]
    return scales[0] / scales[1] if len(scales) == 2 else None
