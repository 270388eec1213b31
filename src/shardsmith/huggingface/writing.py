"""From our model to a config.json that computes the same."""

from shardsmith.architecture.shape import Shape
from shardsmith.config.families import FAMILIES
from shardsmith.config.families.common import Json, ModelType
from shardsmith.config.model import ModelSettings, RotaryScaling
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.huggingface.kinds import ACTIVATIONS, BAND, FREE_TO_CHANGE
from shardsmith.huggingface.reading import model_of


def _rope_scaling(scaling: RotaryScaling) -> Json:
    rope: Json = {"rope_type": scaling.type, "factor": scaling.factor}
    if scaling.type in BAND:
        rope |= dict(zip(BAND[scaling.type], scaling.band, strict=True))
        rope["original_max_position_embeddings"] = scaling.original_positions
    rope |= {} if scaling.truncate else {"truncate": False}
    return rope | ({"attention_factor": scaling.attention_factor} if scaling.attention_factor else {})


def _written_as(kind: ModelType, shape: Shape) -> Json:
    """With transformers 4's keys, which 5 and other programs read as well."""
    scaling = shape.rotary_scaling
    values = shape.plain() | {"activation": ACTIVATIONS.get(shape.activation, [None])[0]}
    values["max_positions"] = max(shape.max_positions, shape.seq_len)
    if scaling and scaling.type == "dynamic":  # which takes this key for the original context
        values["max_positions"] = scaling.original_positions
    theirs: Json = {"model_type": kind.name, "architectures": [kind.architecture]}
    theirs |= {name: values[key] for key, (name, _) in kind.keys.items()}
    if kind.name == "gpt2":
        return theirs | {"embd_pdrop": shape.dropout}
    own = kind.write(values)
    rope = scaling and _rope_scaling(scaling) | own.get("rope_scaling", {})
    return theirs | own | {"rope_theta": shape.rotary_base, "rope_scaling": rope}


def _computed(shape: Shape) -> Json:
    """What decides its logits, in one form where there are several."""
    values = {key: value for key, value in shape.plain().items() if key not in FREE_TO_CHANGE}
    values |= {"window": shape.window, "attention_scale": float(f"{shape.attention_scale or shape.head_dim**-0.5:.9g}")}
    in_window = (
        (shape.window_rotary_base, None) if shape.window_rotary_base else (shape.rotary_base, shape.rotary_scaling)
    )
    values["window_rotary_base"] = shape.window and (in_window[0], bool(in_window[1]))
    unused = ["rotary_fraction"] * (shape.positions == "learned") + ["normalize_top_k"] * (not shape.experts)
    return {key: value for key, value in values.items() if key not in unused}


def config_json(config: Config) -> Json:
    """Of the model's own family if that computes the same, or else of another that does."""
    ours, misfits = _computed(shape := Shape.of(config)), []
    own = FAMILIES[config.model.family]
    others = [one for one in FAMILIES.values() if one is not own]
    for kind in (kind for family in [own, *others] for kind in family.model_types):
        try:
            read_back = _computed(
                Shape.of_model(ModelSettings(**model_of(theirs := _written_as(kind, shape))), shape.seq_len)
            )
        except (ValueError, TypeError):
            continue
        if not (lost := [key for key, value in ours.items() if read_back.get(key) != value]):
            return theirs
        misfits.append([f"model.{key} = {getattr(shape, key)}" for key in lost])
    raise InputError(
        f"transformers has no architecture with this model's options. Its {config.model.family} "
        f"cannot say: {', '.join(misfits[0]) if misfits else 'its layers'}."
    )
