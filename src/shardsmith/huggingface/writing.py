"""From our model to a config.json that computes the same."""

from shardsmith.architecture.shape import Shape
from shardsmith.config.families import FAMILIES
from shardsmith.config.families.common import CannotSayError, Json, ModelType, write_keys
from shardsmith.config.model import ModelSettings, RotaryScaling
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.huggingface.kinds import ACTIVATIONS, BAND, FREE_TO_CHANGE
from shardsmith.huggingface.reading import model_of


def _rope_scaling(scaling: RotaryScaling) -> Json:
    """Write `model.rotary_scaling` as a config.json's `rope_scaling`."""
    rope: Json = {"rope_type": scaling.type, "factor": scaling.factor}
    if scaling.type in BAND:
        rope |= dict(zip(BAND[scaling.type], scaling.band, strict=True))
        rope["original_max_position_embeddings"] = scaling.original_positions
    if not scaling.truncate:
        rope["truncate"] = False
    if scaling.attention_factor:
        rope["attention_factor"] = scaling.attention_factor
    return rope


def _longrope_keys(scaling: RotaryScaling, max_positions: int) -> Json:
    """Write the keys of a config.json that hold LongRoPE.

    Phi-3 in transformers 4 takes only three keys in `rope_scaling`, so the factor is the ratio of the two contexts.
    """
    assert scaling.original_positions is not None
    max_positions = max(max_positions, round(scaling.factor * scaling.original_positions))
    rope: Json = {
        "type": "longrope",
        "short_factor": list(scaling.short_factors),
        "long_factor": list(scaling.long_factors),
    }
    if max_positions / scaling.original_positions != scaling.factor:
        rope["factor"] = scaling.factor
    if scaling.attention_factor:
        rope["attention_factor"] = scaling.attention_factor
    return {
        "rope_scaling": rope,
        "max_position_embeddings": max_positions,
        "original_max_position_embeddings": scaling.original_positions,
    }


def _written_as(model_type: ModelType, shape: Shape) -> Json:
    """Write a config.json of this model type, with transformers 4's keys, which 5 and other programs read as well."""
    scaling = shape.rotary_scaling
    values: Json = shape.plain() | {"activation": ACTIVATIONS.get(shape.activation, [None])[0]}
    values["max_positions"] = max(shape.max_positions, shape.seq_len)
    if scaling and scaling.type == "dynamic":  # which takes this key for the original context
        values["max_positions"] = scaling.original_positions
    hf_config: Json = {"model_type": model_type.name, "architectures": [model_type.architecture]}
    hf_config["pad_token_id"] = None  # some types' default is an id of their own vocabulary
    hf_config |= write_keys(values, model_type.keys)
    if shape.delta_heads or shape.mamba_heads:
        hf_config |= write_keys(values, model_type.recurrent_keys)
    if model_type.name == "gpt2":
        return hf_config | {"embd_pdrop": shape.dropout}
    family_keys = model_type.write(values)
    hf_config |= family_keys | {"rope_theta": shape.rotary_base, "rope_scaling": None}
    if scaling is None:
        if shape.positions == "none":  # transformers warns of this key in a model without rotary positions
            del hf_config["rope_scaling"]
        return hf_config
    if scaling.type == "longrope":
        hf_config |= _longrope_keys(scaling, values["max_positions"])
    else:
        hf_config["rope_scaling"] = _rope_scaling(scaling)
    hf_config["rope_scaling"] |= family_keys.get("rope_scaling", {})
    return hf_config


def _computed(shape: Shape) -> Json:
    """Return the settings that decide a model's logits, so that a model can be compared with what is read back.

    Settings that compute the same are given one form: an `attention_scale` of None becomes its default's value, for
    example. That scale is also rounded, since a family's keys may hold it by way of a square or a logarithm.
    """
    values = {key: value for key, value in shape.plain().items() if key not in FREE_TO_CHANGE}
    values["window"] = shape.window
    attention_scale = shape.attention_scale or shape.head_dim**-0.5
    values["attention_scale"] = float(f"{attention_scale:.9g}")
    # For the layers with a window: their base, and whether they are scaled.
    if not shape.window:
        values["window_rotary_base"] = shape.window
    elif shape.window_rotary_base:
        values["window_rotary_base"] = (shape.window_rotary_base, False)
    else:
        values["window_rotary_base"] = (shape.rotary_base, bool(shape.rotary_scaling))
    # Every model type with rotary positions holds the rest of their scaling.
    values["rotary_scaling"] = shape.rotary_scaling.query_growth if shape.rotary_scaling else 0.0
    if shape.positions != "rotary":
        values.pop("rotary_fraction", None)
    if not shape.experts:
        values.pop("normalize_top_k", None)
    return values


def config_json(config: Config) -> Json:
    """Write a config.json that computes the same as the model: of its own family if possible, or else of another.

    Each candidate is read back, and compared with the model.
    """
    shape = Shape.of(config)
    wanted = _computed(shape)
    own_family = FAMILIES[config.model.family]
    other_families = [family for family in FAMILIES.values() if family is not own_family]
    model_types = [model_type for family in [own_family, *other_families] for model_type in family.model_types]
    misfits = []
    with_its_layers = {}  # by the name of each model type that has these layer types, the keys that it loses
    for model_type in model_types:
        try:
            hf_config = _written_as(model_type, shape)
            settings = ModelSettings(**model_of(hf_config))
            read_back = _computed(Shape.of_model(settings, shape.seq_len))
        except CannotSayError as error:
            if model_type in own_family.model_types:
                misfits.append([str(error)])
            continue
        except (ValueError, TypeError):
            continue
        lost = [key for key, value in wanted.items() if read_back.get(key) != value]
        if not lost:
            return hf_config
        misfits.append([f"model.{key} = {getattr(shape, key)}" for key in lost])
        if shape.layer_types and "layer_types" not in lost:
            with_its_layers[model_type.name] = misfits[-1]
    message = (
        f"transformers has no architecture with this model's options. Its {config.model.family} "
        f"cannot say: {', '.join(misfits[0]) if misfits else 'its layers'}."
    )
    if with_its_layers and not any(model_type.name in with_its_layers for model_type in own_family.model_types):
        nearest = min(with_its_layers, key=lambda name: len(with_its_layers[name]))
        message += f" Its {nearest} has such layers, but cannot say: {', '.join(with_its_layers[nearest])}."
    raise InputError(message)
