"""Megatron's flags for scaling rotary positions, both ways: YaRN, linear scaling and Llama 3's."""

import math
from typing import Any, NamedTuple

from shardsmith.architecture.shape import Shape
from shardsmith.config.model import RotaryScaling
from shardsmith.trainers.common.keys import Keys, number
from shardsmith.trainers.common.reading import Reading, untold
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.plain_flags import LATENT_YARN, YARN

_UNROUNDED = "no_yarn_correction_range_round_to_int"
_LLAMA3 = {"type": "llama3", "original_positions": 8192}  # what --use-rope-scaling fixes
LLAMA3_FACTOR = 8.0  # the default of --rope-scaling-factor
_MSCALE_DIGITS = 12  # rounding to these hides the error of inverting Megatron's formula


class YarnScales(NamedTuple):
    """YaRN's factor, and Megatron's two multipliers. It lengthens queries and keys by the first over the second."""

    factor: float
    magnitude: float  # from --mscale
    sharpening: float  # from --mscale-all-dim; latent attention multiplies its scale by the square of this


def read_yarn_scales(keys: Keys) -> YarnScales:
    """Work out YaRN's multipliers as Megatron does: each is 1 + mscale x ln(factor) / 10."""
    factor = keys.get(number, "rotary_scaling_factor", default=1.0)
    log_factor = math.log(max(factor, 1))
    magnitude = 1 + keys.get(number, "mscale", default=1.0) * log_factor / 10
    sharpening = 1 + keys.get(number, "mscale_all_dim", default=0.0) * log_factor / 10
    if sharpening <= 0:
        raise keys.blame("mscale_all_dim", "should not be negative.")
    return YarnScales(factor=factor, magnitude=magnitude, sharpening=sharpening)


def read_yarn(keys: Keys, reading: Reading, scales: YarnScales, is_latent: bool) -> None:
    """Read `model.rotary_scaling` for a job that uses YaRN."""
    scaling = {"type": "yarn", "factor": scales.factor, "attention_factor": scales.magnitude / scales.sharpening}
    section = LATENT_YARN if is_latent else YARN
    for flag in section:
        scaling[flag.field] = flag.get(keys)
    scaling["truncate"] = is_latent or not keys.is_on(_UNROUNDED)
    _assume_scaling(reading, scaling)


def ignore_unused_yarn_flags(keys: Keys) -> None:
    """Account for the flags of a kind of YaRN that the job does not use, which Megatron ignores as well."""
    keys.find(*(flag.name for flag in LATENT_YARN))
    names = [*(flag.name for flag in YARN), _UNROUNDED.removeprefix("no_")]
    keys.matching(f"(no_)?({'|'.join(names)})")


def read_rope_scaling(keys: Keys, reading: Reading) -> None:
    """Read linear or Llama 3's scaling, which Megatron ignores with latent attention and with YaRN."""
    scaling = {}
    llama3_factor = keys.get(number, "rope_scaling_factor", default=LLAMA3_FACTOR)
    if keys.is_on("use_rope_scaling"):
        scaling = _LLAMA3 | {"factor": llama3_factor}
    elif linear_factor := keys.get(number, "rotary_seq_len_interpolation_factor"):
        scaling = {"type": "linear", "factor": linear_factor}
    if not keys.is_on("multi_latent_attention") and keys.values.get("position_embedding_type") != "yarn":
        _assume_scaling(reading, scaling)


def _assume_scaling(reading: Reading, scaling: dict[str, Any]) -> None:
    for field, value in scaling.items():
        reading.assume(f"model.rotary_scaling.{field}", value)


def has_yarn_positions(shape: Shape) -> bool:
    """Tell whether to write `--position-embedding-type yarn`, which Megatron refuses with multi-token prediction."""
    is_yarn = shape.rotary_scaling is not None and shape.rotary_scaling.type == "yarn"
    return is_yarn and not shape.kv_lora_rank and not shape.prediction_layers


def yarn_flags(shape: Shape) -> dict[str, Any]:
    """Return the flags for YaRN. Latent attention uses YaRN by default, which with a factor of 1 is no scaling."""
    names = [flag.name for flag in (*YARN, *LATENT_YARN)]
    names += [_UNROUNDED, "rope_type", "rotary_scaling_factor", "mscale", "mscale_all_dim"]
    flags: dict[str, Any] = dict.fromkeys(names)
    scaling = shape.rotary_scaling
    is_latent = bool(shape.kv_lora_rank)
    if not scaling or scaling.type != "yarn" or scaling.factor <= 1 or not (is_latent or has_yarn_positions(shape)):
        return flags

    flags |= _mscale_flags(shape, scaling)
    slow_turns, fast_turns = scaling.band
    values = dict(scaling) | {"slow_turns": slow_turns, "fast_turns": fast_turns}
    section = LATENT_YARN if is_latent else YARN
    for flag in section:
        if values[flag.field] != flag.default:
            flags[flag.name] = values[flag.field]
    flags["rotary_scaling_factor"] = scaling.factor
    flags[_UNROUNDED] = not is_latent and not scaling.truncate
    return flags


def _mscale_flags(shape: Shape, scaling: RotaryScaling) -> dict[str, float]:
    """Return the two mscales from which `read_yarn_scales` gives the model's multipliers."""
    flags = {}
    growth_per_mscale = math.log(scaling.factor) / 10
    sharpening = 1.0
    if shape.kv_lora_rank and shape.attention_scale:
        sharpening = (shape.attention_scale * shape.head_dim**0.5) ** 0.5
        flags["mscale_all_dim"] = round((sharpening - 1) / growth_per_mscale, _MSCALE_DIGITS)
    attention_factor = scaling.attention_factor or 1 + growth_per_mscale
    magnitude = attention_factor * sharpening
    flags["mscale"] = round((magnitude - 1) / growth_per_mscale, _MSCALE_DIGITS)
    return flags


def rope_scaling_flags(scaling: RotaryScaling | None, edition: Edition) -> dict[str, Any]:
    """Return the flags for linear and Llama 3's scaling."""
    flags: dict[str, Any] = dict.fromkeys(
        ["use_rope_scaling", "rope_scaling_factor", "rotary_seq_len_interpolation_factor"]
    )
    if scaling and scaling.type == "linear":
        if not float(scaling.factor).is_integer():
            problem = "cannot be told to Megatron, whose linear scaling takes a whole number."
            return untold("model.rotary_scaling.factor", scaling.factor, problem)
        flags["rotary_seq_len_interpolation_factor"] = int(scaling.factor)
    if scaling and scaling.type == "llama3":
        if scaling.factor != LLAMA3_FACTOR and not edition.heeds_rope_factor and not edition.is_deepspeed:
            problem = "cannot be told to this Megatron, which scales by 8 whatever --rope-scaling-factor says."
            return untold("model.rotary_scaling.factor", scaling.factor, f"{problem} megatron-core 0.21 heeds it.")
        flags["use_rope_scaling"] = True
        flags["rope_scaling_factor"] = scaling.factor
    return flags
