"""Whether another trainer would build the config's model from what it is told."""

import logging
import math
from collections.abc import Callable
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.documents import nest
from shardsmith.config.effects import DETAIL, keys_with
from shardsmith.config.model import ModelSettings
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.trainers.common.reading import Reading

log = logging.getLogger(__name__)

_ANY_VOCAB = 1024


def comparable_model(shape: Shape) -> dict[str, Any]:
    """The settings that have an effect, each in one spelling."""
    values = shape.plain()
    values |= {"residual_init_std": shape.residual_std}
    if math.isclose(shape.attention_scale or 0, shape.head_dim**-0.5):
        values["attention_scale"] = None
    if shape.window_rotary_base == shape.rotary_base and not shape.rotary_scaling:
        values["window_rotary_base"] = None
    if shape.top_groups == shape.expert_groups:
        values |= {"top_groups": 1, "expert_groups": 1}
    if scaling := shape.rotary_scaling:
        magnitude = scaling.attention_factor or 1 + math.log(max(scaling.factor, 1)) / 10
        values["rotary_scaling"] |= {"fast_turns": scaling.band[1], "attention_factor": round(magnitude, 6)}
    unused = ["seq_len", "rotary_interleaved"]  # the order of the rotated channels does not change what is learned
    unused += ["balance_loss", "normalize_top_k"] * (not shape.experts)
    unused += ["max_positions"] * (shape.positions != "learned")
    return {key: value for key, value in values.items() if key not in unused}


def is_same(one: Any, other: Any) -> bool:
    are_floats = isinstance(one, float) and isinstance(other, float)
    return math.isclose(one, other, rel_tol=1e-6) if are_floats else bool(one == other)


def with_any_vocabulary(config: Config) -> Config:
    """For a check that comes before the tokenizer is read."""
    return config if config.model.vocab else config.updated(model={"vocab": _ANY_VOCAB})


def check_model(config: Config, trainer: str, read_back: Callable[[Reading], object]) -> None:
    """`read_back` reads the model from what the trainer would be given."""
    read_back(reading := Reading({"data.seq_len": config.data.seq_len}))
    if not all(f"model.{key}" in reading.values for key in ("layers", "hidden", "heads")):
        return  # only the trainer's own code knows its model
    ours = Shape.of(with_any_vocabulary(config))
    theirs = Shape.of_model(ModelSettings.model_validate(nest(reading.values)["model"]), ours.seq_len)
    wanted, built = comparable_model(ours), comparable_model(theirs.changed(vocab=ours.vocab))
    lost = {key: f"model.{key} = {value}" for key, value in wanted.items() if not is_same(value, built.get(key, value))}
    if parts := [setting for key, setting in lost.items() if key not in keys_with(DETAIL, ModelSettings)]:
        raise InputError(
            f"{trainer} cannot be told {', '.join(parts)}, so it would train another model. "
            "Change the model, or pass backend.kind=native, for Shardsmith's trainer."
        )
    if lost:
        log.warning("%s cannot be told %s, and goes by its own.", trainer, ", ".join(lost.values()))
