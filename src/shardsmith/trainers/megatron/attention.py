"""Megatron's flags for attention, both ways: latent attention, windows, sinks and layers without rotation."""

import re
from typing import Any

from shardsmith.architecture.attention import LATENT_NORM
from shardsmith.architecture.shape import Shape
from shardsmith.trainers.common.keys import Keys, count, number, one_of, several, text, word
from shardsmith.trainers.common.reading import Groups, Reading, untold
from shardsmith.trainers.megatron import rotary
from shardsmith.trainers.megatron.arguments import Flags
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.patterns import as_pattern, as_period, num_layers, read_pattern
from shardsmith.trainers.megatron.plain_flags import LATENT_ATTENTION


def read_attention(keys: Keys, reading: Reading, edition: Edition) -> None:
    """Read the model's kind of attention, with its YaRN scaling, window and sinks."""
    is_latent = keys.is_on("multi_latent_attention")
    scales = rotary.read_yarn_scales(keys)
    latent_rope_type = keys.get(one_of("rope", "yarn"), "rope_type", default="yarn")
    if is_latent:
        is_yarn = latent_rope_type == "yarn"
        _read_latent(keys, reading, edition)
        if scales.sharpening != 1:
            scale = scales.sharpening**2 / (reading.final("model.head_dim") or 1) ** 0.5
            reading.put("model.attention_scale", scale, keys, "mscale_all_dim")
    else:
        is_yarn = keys.get(word, "position_embedding_type") == "yarn"
        _read_unrotated_layers(keys, reading)
    if is_yarn and scales.factor != 1:
        rotary.read_yarn(keys, reading, scales, is_latent)
    _read_window(keys, reading)
    _read_sinks(keys, reading)

    # Megatron too ignores the flags of the kind of attention that the job does not use.
    keys.find(*(flag.name for flag in LATENT_ATTENTION), "qk_head_dim", "no_rope_freq")
    rotary.ignore_unused_yarn_flags(keys)


def _read_latent(keys: Keys, reading: Reading, edition: Edition) -> None:
    """Read latent attention, which replaces some of what the flags for plain attention have said."""
    values = reading.values
    reading.take(keys, LATENT_ATTENTION.table)
    if not values["model.qk_norm"]:
        reading.lack(keys, "multi_latent_attention", "ours always has the latent norms of --qk-layernorm")
    elif keys.get(number, "attention_latent_norm_epsilon", default=values["model.norm_eps"]) != LATENT_NORM.eps:
        reading.note(keys, "qk_layernorm", f"our latent norms always have an epsilon of {LATENT_NORM.eps}")
    if values["model.positions"] == "learned":
        reason = "without it, Megatron adds learned positions to latent attention's rotary ones"
        reading.lack(keys, "position_embedding_type", reason, "model.positions")
    if values["model.rotary_fraction"] != 1:
        reading.lack(keys, "rotary_percent", "our latent attention rotates all of rotary_head_dim")

    unrotated_dim = keys.get(count, "qk_head_dim", default=128)
    rotated_dim = reading.final("model.rotary_head_dim") or 0
    values |= {
        "model.head_dim": unrotated_dim + rotated_dim,
        "model.kv_heads": None,
        "model.positions": "rotary",
        "model.rotary_fraction": 1.0,
        "model.qk_norm": False,
        "model.qkv_bias": False,
    }
    if edition.norms_plain_queries and keys.is_on("qk_layernorm") and "q_lora_rank" not in keys:
        reading.note(keys, "qk_layernorm", "without --q-lora-rank, ours has no further norm before the queries")


def _read_unrotated_layers(keys: Keys, reading: Reading) -> None:
    """Read the layers without rotary positions. `--no-rope-freq 4` means the last of every four layers."""
    if name := keys.find("no_rope_freq"):
        marks = read_pattern(keys, name, num_layers(reading), lambda index, period: (index + 1) % period == 0)
        unrotated = [index for index, is_unrotated in enumerate(marks) if is_unrotated]
        reading.put("model.unrotated_layers", unrotated, keys, name)


def _keys_before(value: Any) -> int:
    """Parse a window such as `127,0`, the keys before and after a query's own, into the first number. -1 is all."""
    window = re.fullmatch(r"\(?(-1|\d{1,9})[, ]+(-1|0)\)?", " ".join(several(text)(value)))
    if not window:
        raise ValueError("like 127,0: the keys before a query's own, and none after it")
    return int(window[1])


def _read_window(keys: Keys, reading: Reading) -> None:
    """Read the sliding window, which for us includes the query's own key, and the layers that have none."""
    keys_before = keys.get(_keys_before, "window_size", default=-1)
    name = keys.find("window_attn_skip_freq")
    if keys_before < 0:
        return
    reading.put("model.window", keys_before + 1, keys, "window_size")
    if name:
        marks = read_pattern(keys, name, num_layers(reading), lambda index, period: (index + 1) % period != 0)
        full_layers = [index for index, has_window in enumerate(marks) if not has_window]
        reading.put("model.full_attention_layers", full_layers, keys, name)


def _read_sinks(keys: Keys, reading: Reading) -> None:
    softmax = keys.get(one_of("vanilla", "off_by_one", "learnable"), "softmax_type")
    reading.put("model.attention_sinks", softmax == "learnable", keys, "softmax_type")
    if softmax == "off_by_one":
        reading.lack(keys, "softmax_type", "our attention sinks are learned", "model.attention_sinks")


def _latent_flags(shape: Shape) -> dict[str, Any]:
    """Return the flags for latent attention, or for a model without it, the changes that remove them."""
    flags = LATENT_ATTENTION.write(shape)
    flags["multi_latent_attention"] = True
    flags["qk_head_dim"] = shape.head_dim - shape.rotary_head_dim
    return flags if shape.kv_lora_rank else dict.fromkeys(flags)


def _plain_query_flags(shape: Shape, job_flags: Flags, edition: Edition) -> dict[str, Any]:
    """Refuse latent attention with uncompressed queries where Megatron would add a norm that the job lacked."""
    job_has_plain_queries = "multi_latent_attention" in job_flags and "q_lora_rank" not in job_flags
    if not shape.kv_lora_rank or shape.q_lora_rank or job_has_plain_queries or not edition.norms_plain_queries:
        return {}
    problem = "cannot be told to Megatron, whose latent attention then has a further norm before the queries. Set it."
    return untold("model.q_lora_rank", None, problem)


def _layer_choice(chosen: tuple[int, ...], layers: int, mark: int) -> int | str | None:
    """Spell a choice of layers as a period if it has one, and otherwise as a list with `mark` for the chosen.

    Of 8 layers, the layers (3, 7) give the period 4, and the layers (0, 1) with a `mark` of 1 give `[1]*2+[0]*6`. The
    result is None if no layer is chosen.
    """
    if not chosen:
        return None
    return as_period(chosen, layers) or as_pattern(chosen, layers, mark)


def attention_groups(shape: Shape, job_flags: Flags, edition: Edition) -> Groups:
    """Return the flags for the model's attention, in groups that change together."""
    unrotated_layers = () if shape.kv_lora_rank else shape.unrotated_layers
    return {
        "latent attention": _latent_flags(shape),
        "plain queries": _plain_query_flags(shape, job_flags, edition),
        "scale": rotary.yarn_flags(shape),
        "window": {
            "window_size": f"{shape.window - 1},0" if shape.window else shape.window,
            "window_attn_skip_freq": _layer_choice(shape.full_attention_layers, shape.layers, mark=0),
        },
        "unrotated": {"no_rope_freq": _layer_choice(unrotated_layers, shape.layers, mark=1)},
        "sinks": {"softmax_type": "learnable" if shape.attention_sinks else None},
    }
