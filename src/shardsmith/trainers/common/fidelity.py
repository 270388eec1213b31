"""Whether another trainer would build the config's model from what it is told."""

import logging
import math
from collections.abc import Callable
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.documents import nest
from shardsmith.config.effects import DETAIL, keys_with
from shardsmith.config.layer_types import MLP, LayerType
from shardsmith.config.model import ModelSettings
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.trainers.common.reading import Reading

log = logging.getLogger(__name__)

_PLACEHOLDER_VOCAB = 1024
_RELATIVE_TOLERANCE = 1e-6  # for a float that has been written as text and read back


def comparable_model(shape: Shape) -> dict[str, Any]:
    """Return the model's settings that have an effect, each in one spelling, so that equal models compare equal."""
    values = shape.plain()
    values["residual_init_std"] = shape.residual_std
    if math.isclose(shape.attention_scale or 0, shape.head_dim**-0.5):
        values["attention_scale"] = None
    if shape.window_rotary_base == shape.rotary_base and not shape.rotary_scaling:
        values["window_rotary_base"] = None
    if shape.top_groups == shape.expert_groups:  # choosing among all groups is the same as having one
        values |= {"top_groups": 1, "expert_groups": 1}
    if shape.layer_types:  # a layer without an MLP is no denser for being listed
        dense_layers = [index for index in shape.dense_layers if LayerType.parse(shape.layer_types[index]).mlp == MLP]
        values |= {"dense_layers": dense_layers, "dense_ffn_hidden": shape.dense_ffn_hidden if dense_layers else None}
    if scaling := shape.rotary_scaling:
        # YaRN scales attention by 0.1 * ln(factor) + 1, unless the config gives a factor of its own.
        yarn_default = 1 + math.log(max(scaling.factor, 1)) / 10
        attention_factor = scaling.attention_factor or yarn_default
        values["rotary_scaling"] |= {"fast_turns": scaling.band[1], "attention_factor": round(attention_factor, 6)}

    idle_keys = ["seq_len", "rotary_interleaved"]  # the order of the rotated channels does not change what is learned
    if not shape.experts:
        idle_keys += ["balance_loss", "normalize_top_k"]
    if shape.positions != "learned":
        idle_keys.append("max_positions")
    return {key: value for key, value in values.items() if key not in idle_keys}


def is_same(first: Any, second: Any) -> bool:
    """Return whether two values of a setting are equal, allowing for the rounding of floats."""
    if isinstance(first, float) and isinstance(second, float):
        return math.isclose(first, second, rel_tol=_RELATIVE_TOLERANCE)
    return bool(first == second)


def with_any_vocabulary(config: Config) -> Config:
    """Give a config without a vocabulary a placeholder, for a check that comes before the tokenizer is read."""
    return config if config.model.vocab else config.updated(model={"vocab": _PLACEHOLDER_VOCAB})


def check_model(config: Config, trainer: str, read_back: Callable[[Reading], object]) -> None:
    """Refuse a model that the trainer of this name would build otherwise. A difference in a detail is only a warning.

    `read_back` fills a `Reading` with the model that it finds in what the trainer would be given.
    """
    reading = Reading({"data.seq_len": config.data.seq_len})
    read_back(reading)
    if not all(f"model.{key}" in reading.values for key in ("layers", "hidden", "heads")):
        return  # only the trainer's own code knows its model
    wanted_shape = Shape.of(with_any_vocabulary(config))
    told_model = ModelSettings.model_validate(nest(reading.values)["model"])
    built_shape = Shape.of_model(told_model, wanted_shape.seq_len).changed(vocab=wanted_shape.vocab)
    wanted = comparable_model(wanted_shape)
    built = comparable_model(built_shape)
    lost = {key: f"model.{key} = {value}" for key, value in wanted.items() if not is_same(value, built.get(key, value))}
    detail_keys = keys_with(DETAIL, ModelSettings)
    scaling = wanted_shape.rotary_scaling
    if scaling and (scaling.type == "longrope" or scaling.query_growth):  # no other trainer has anything like them
        detail_keys.remove("rotary_scaling")
    if essential := [setting for key, setting in lost.items() if key not in detail_keys]:
        raise InputError(
            f"{trainer} cannot be told {', '.join(essential)}, so it would train another model. "
            "Change the model, or pass backend.kind=native, for Shardsmith's trainer."
        )
    if lost:
        log.warning("%s cannot be told %s, and goes by its own.", trainer, ", ".join(lost.values()))
