"""From a config.json to our `model` section."""

import math
from pathlib import Path

from shardsmith.architecture.parts import GATED
from shardsmith.config.families import FAMILIES, find_model_type
from shardsmith.config.families.common import Json
from shardsmith.config.model import LAYER_LISTS, ModelSettings
from shardsmith.config.settings import describe_setting
from shardsmith.config.validation import Draft
from shardsmith.config.values import MAX_LAYERS
from shardsmith.errors import InputError
from shardsmith.huggingface.hub import download, read_json
from shardsmith.huggingface.kinds import ACTIVATIONS, BAND, FREE_TO_CHANGE, ONLY, text_model

ROTARY_KEYS = ("rotary_base", "rotary_fraction", "rotary_scaling")
# A run's own config has these, whichever release wrote it. Nobody types them all.
_IN_EVERY_RESOLVED = {"family", "layers", "hidden", "heads", "head_dim", "vocab", "norm", "activation", "qk_norm"}
_IN_EVERY_RESOLVED |= {"residual_init_std", "rotary_scaling", "parallel_residual", "load_weights"}
# For these, null turns a part off. For the others it stands for the default, which is the file's value.
_OFF_WHEN_NULL = {"rotary_scaling", "window", "window_rotary_base", "attention_scale", "kv_lora_rank", "q_lora_rank"}
_OFF_WHEN_NULL |= set(LAYER_LISTS)


def _at_depth(chosen: list[int], layers: int, depth: int) -> list[int]:
    """Those layers, in a model of another depth. A pattern that repeats goes on."""
    is_in = [index in chosen for index in range(layers)]
    period = next((step for step in range(1, layers // 2 + 1) if is_in[step:] == is_in[:-step]), None)
    return [index for index in range(depth) if (index % period if period else index) in chosen]


def published_model(name: str, is_scaled: bool = True) -> Json:
    """Return the `model` section for a Hugging Face name or folder. `is_scaled` says if its rotary scaling stays."""
    folder = Path(name).expanduser()
    if folder.is_file():
        raise InputError(f"model.from_hf = {name!r} is a file. Name its folder.")
    try:
        path = (folder if folder.is_dir() else download(name, ["config.json"])) / "config.json"
    except InputError as error:
        raise InputError(f"model.from_hf = {error}") from None
    try:
        found = model_of(theirs := read_json(path))
        if not is_scaled:  # DeepSeek's also scales the scores
            unscaled = theirs | dict.fromkeys(["rope_scaling", "rope_parameters"])
            found["attention_scale"] = model_of(unscaled)["attention_scale"]
    except (ValueError, TypeError, KeyError, AttributeError, IndexError, ZeroDivisionError) as error:
        raise InputError(f"model.from_hf = {name!r} cannot be used: {error} ({path}).") from None
    return found


def with_pretrained_shape(draft: Draft) -> Draft:
    """Puts the settings of `model.from_hf` under the user's own. A run's resolved config has all, and needs no hub."""
    given = draft.values.get("model")
    if not isinstance(given, dict) or not isinstance(name := given.get("from_hf"), str):
        return draft
    if given.keys() >= _IN_EVERY_RESOLVED:
        return draft
    data = draft.values.setdefault("data", {})
    found = published_model(name, is_scaled=given.get("rotary_scaling", True) is not None)
    given = {key: value for key, value in given.items() if value is not None or key in _OFF_WHEN_NULL}
    for key in sorted(found.keys() & given.keys() - FREE_TO_CHANGE) if given.get("load_weights", True) else []:
        if given[key] != found[key] and (given[key], found[key]) != (None, []):
            problem = f"does not fit the weights of {name}, which have {found[key]}."
            remedy = "Remove it, or set model.load_weights=false."
            raise InputError(describe_setting(f"model.{key}", given[key], draft.origins, f"{problem} {remedy}"))
    if isinstance(depth := given.get("layers"), int) and depth <= MAX_LAYERS:
        found |= {key: _at_depth(found[key], found["layers"], depth) for key in LAYER_LISTS}
    draft.values["model"] = found | given
    if isinstance(data, dict):
        data.setdefault("tokenizer", name)
    draft.origins = {f"model.{key}": f"{name}/config.json" for key in found} | draft.origins
    return draft


def model_of(theirs: Json) -> Json:
    """A value for every key of our `model` section that decides what the weights compute."""
    family, kind = find_model_type((theirs := text_model(theirs)).get("model_type", ""))
    for name, only in ONLY.items():
        if theirs.get(name) not in (None, only):
            raise ValueError(f"it sets {name}, which our model lacks")

    model = {key: field.default for key, field in ModelSettings.model_fields.items() if key not in FREE_TO_CHANGE}
    model = {key: [] if value == () else value for key, value in model.items()}
    model |= FAMILIES[family].preset | {"family": family}
    is_gated = model["activation"] in GATED
    model |= {key: theirs.get(name, default) for key, (name, default) in kind.keys.items()}
    if "experts" in kind.keys:
        model["experts"] = theirs.get("num_local_experts", model["experts"])
    if kind.name == "gpt2":
        model["ffn_hidden"] = model["ffn_hidden"] or 4 * model["hidden"]
    for key in ("layers", "hidden", "heads", "vocab", "ffn_hidden"):
        if not isinstance(model[key], int):
            raise ValueError(f"it gives no whole number for {kind.keys[key][0]}")
    model |= kind.read(theirs, model)
    if len(model["dense_layers"]) == model["layers"]:
        model |= {"experts": 0, "top_k": 0, "ffn_hidden": model["dense_ffn_hidden"], "dense_layers": []}
    model["kv_heads"] = model["kv_heads"] or model["heads"]
    model["head_dim"] = model["head_dim"] or model["hidden"] // model["heads"]
    if "activation" in kind.keys:
        named = [ours for ours, names in ACTIVATIONS.items() if model["activation"] in names]
        if not (fitting := [ours for ours in named if (ours in GATED) == is_gated]):
            raise ValueError(f"our model lacks its activation, {model['activation']}")
        model["activation"] = fitting[0]
    rotary = _rotary_of(theirs, model, "rotary_fraction" in kind.keys) if "rotary_base" in kind.keys else {}
    return model | rotary


def _rotary_of(theirs: Json, model: Json, has_fraction: bool) -> Json:
    """As transformers 5 gathers under `rope_parameters` what 4 spread over several keys."""
    by_kind, rope = theirs.get("rope_parameters") or {}, theirs.get("rope_scaling") or {}
    in_window = by_kind.get("sliding_attention")
    rope = (by_kind.get("full_attention") or {}) | rope if in_window else rope or by_kind
    positions, found = model["max_positions"], {"rotary_base": rope.get("rope_theta", model["rotary_base"])}
    if in_window and in_window.get("rope_type", "default") == "default":
        found["window_rotary_base"] = in_window.get("rope_theta", model.get("window_rotary_base"))
    elif in_window and in_window != rope:
        raise ValueError("our model lacks a rotary scaling of their own for the layers with a window")
    elif in_window:
        found["window_rotary_base"] = None
    if has_fraction:
        found["rotary_fraction"] = rope.get("partial_rotary_factor", model["rotary_fraction"])
    if (style := rope.get("rope_type", rope.get("type", "default"))) == "default":
        return found
    is_partial = not has_fraction and (theirs | rope).get("partial_rotary_factor") not in (None, 1)
    if style not in ("linear", "dynamic", *BAND) or is_partial:
        raise ValueError(f"our model lacks its kind of rotary scaling ({style})")
    scaling = {"type": style, "factor": rope.get("factor")}
    if style != "linear":
        stated = theirs.get(name := "original_max_position_embeddings", rope.get(name)) if style in BAND else None
        scaling["original_positions"] = stated or positions
    if style == "yarn":
        factor = scaling["factor"] = rope.get("factor") or positions / scaling["original_positions"]
        scales = [
            1 + 0.1 * rope[key] * math.log(max(1, factor)) for key in ("mscale", "mscale_all_dim") if rope.get(key)
        ]
        scaling["attention_factor"] = rope.get("attention_factor") or (scales[0] / scales[1] if scales[1:] else None)
    scaling |= dict(zip(["slow_turns", "fast_turns"], map(rope.get, BAND.get(style, ())), strict=False))
    scaling = {key: value for key, value in scaling.items() if value}
    return found | {"rotary_scaling": scaling | ({} if rope.get("truncate", True) else {"truncate": False})}
