"""Megatron's flags for attention, both ways: latent attention, yarn, windows, sinks and layers without rotation."""

import math
import re
from typing import Any

from shardsmith.architecture.attention import LATENT_NORM
from shardsmith.architecture.shape import Shape
from shardsmith.trainers.common.keys import Keys, count, number, one_of, several, text, word
from shardsmith.trainers.common.reading import Groups, Plain, Reading, untold
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.patterns import as_pattern, as_period, num_layers, read_pattern

_LATENT = {
    "model.kv_lora_rank": Plain(count, "kv_lora_rank", 32),
    "model.q_lora_rank": Plain(count, "q_lora_rank"),
    "model.rotary_head_dim": Plain(count, "qk_pos_emb_head_dim", 64),
    "model.value_head_dim": Plain(count, "v_head_dim", 128),
}
_YARN = {  # of plain attention. Latent attention has a flag of its own for the first, and none for the others
    "original_positions": Plain(count, "yarn_original_max_position_embeddings", 4096),
    "slow_turns": Plain(number, "yarn_beta_slow", 1.0),
    "fast_turns": Plain(number, "yarn_beta_fast", 32.0),
}
_LATENT_YARN = {"original_positions": Plain(count, "original_max_position_embeddings", 4096)}
_UNROUNDED = "no_yarn_correction_range_round_to_int"


def read_attention(keys: Keys, reading: Reading, edition: Edition) -> None:
    is_latent = keys.is_on("multi_latent_attention")
    factor = keys.get(number, "rotary_scaling_factor", default=1.0)
    # As upstream, which lengthens queries and keys by the first over the second.
    magnitude, sharpening = (
        1 + keys.get(number, name, default=default) * math.log(max(factor, 1)) / 10
        for name, default in (("mscale", 1.0), ("mscale_all_dim", 0.0))
    )
    if sharpening <= 0:
        raise keys.blame("mscale_all_dim", "should not be negative.")
    is_yarn = keys.get(one_of("rope", "yarn"), "rope_type", default="yarn") == "yarn"
    if is_latent:
        _read_latent(keys, reading)
        if edition.norms_plain_queries and keys.is_on("qk_layernorm") and "q_lora_rank" not in keys:
            reading.note(keys, "qk_layernorm", "without --q-lora-rank, ours has no further norm before the queries")
        if sharpening != 1:
            scale = sharpening**2 / (reading.final("model.head_dim") or 1) ** 0.5
            reading.put("model.attention_scale", scale, keys, "mscale_all_dim")
    else:
        is_yarn = keys.get(word, "position_embedding_type") == "yarn"
        _read_unrotated(keys, reading)
    if is_yarn and factor != 1:
        scaling = {"type": "yarn", "factor": factor, "attention_factor": magnitude / sharpening}
        for key, (kind, name, default) in (_LATENT_YARN if is_latent else _YARN).items():
            scaling[key] = keys.get(kind, name, default=default)
        scaling["truncate"] = is_latent or not keys.is_on(_UNROUNDED)
        for key, value in scaling.items():
            reading.assume(f"model.rotary_scaling.{key}", value)
    _read_window(keys, reading)
    softmax = keys.get(one_of("vanilla", "off_by_one", "learnable"), "softmax_type")
    reading.put("model.attention_sinks", softmax == "learnable", keys, "softmax_type")
    if softmax == "off_by_one":
        reading.lack(keys, "softmax_type", "our attention sinks are learned", "model.attention_sinks")
    # Those that upstream ignores as well.
    keys.find(*(plain.name for plain in (_LATENT | _LATENT_YARN).values()), "qk_head_dim", "no_rope_freq")
    keys.matching("(no_)?yarn_(original_max_position_embeddings|beta_(fast|slow)|correction_range_round_to_int)")


def _read_latent(keys: Keys, reading: Reading) -> None:
    values = reading.values
    reading.take(keys, _LATENT)
    if not values["model.qk_norm"]:
        reading.lack(keys, "multi_latent_attention", "ours always has the latent norms of --qk-layernorm")
    elif keys.get(number, "attention_latent_norm_epsilon", default=values["model.norm_eps"]) != LATENT_NORM.eps:
        reading.note(keys, "qk_layernorm", f"our latent norms always have an epsilon of {LATENT_NORM.eps}")
    if values["model.positions"] == "learned":
        reason = "without it, Megatron adds learned positions to latent attention's rotary ones"
        reading.lack(keys, "position_embedding_type", reason, "model.positions")
    if values["model.rotary_fraction"] != 1:
        reading.lack(keys, "rotary_percent", "our latent attention rotates all of rotary_head_dim")
    head_dim = keys.get(count, "qk_head_dim", default=128) + (reading.final("model.rotary_head_dim") or 0)
    own = {"head_dim": head_dim, "kv_heads": None, "positions": "rotary", "rotary_fraction": 1.0}
    values |= {f"model.{key}": value for key, value in (own | {"qk_norm": False, "qkv_bias": False}).items()}


def _read_unrotated(keys: Keys, reading: Reading) -> None:
    if name := keys.find("no_rope_freq"):
        skips = read_pattern(keys, name, num_layers(reading), lambda index, every: (index + 1) % every == 0)
        reading.put("model.unrotated_layers", [index for index, one in enumerate(skips) if one], keys, name)


def _keys_before(value: Any) -> int:
    """Of `127,0`, the keys before and after a query's own. -1 is all."""
    if not (found := re.fullmatch(r"\(?(-1|\d{1,9})[, ]+(-1|0)\)?", " ".join(several(text)(value)))):
        raise ValueError("like 127,0: the keys before a query's own, and none after it")
    return int(found[1])


def _read_window(keys: Keys, reading: Reading) -> None:
    before, name = keys.get(_keys_before, "window_size", default=-1), keys.find("window_attn_skip_freq")
    if before < 0:
        return
    reading.put("model.window", before + 1, keys, "window_size")
    if name:
        slides = read_pattern(keys, name, num_layers(reading), lambda index, every: (index + 1) % every != 0)
        reading.put("model.full_attention_layers", [index for index, one in enumerate(slides) if not one], keys, name)


def has_yarn_positions(shape: Shape) -> bool:
    """Whether `--position-embedding-type yarn` is to be written, which Megatron refuses with multi-token prediction."""
    is_yarn = shape.rotary_scaling is not None and shape.rotary_scaling.type == "yarn"
    return is_yarn and not shape.kv_lora_rank and not shape.prediction_layers


def _scale_flags(shape: Shape) -> dict[str, Any]:
    """Latent attention's default is yarn, which with a factor of 1 is no scaling."""
    names = [plain.name for plain in (*_YARN.values(), *_LATENT_YARN.values())]
    flags: dict[str, Any] = dict.fromkeys([*names, _UNROUNDED, "rope_type", "rotary_scaling_factor"])
    flags |= {"mscale": None, "mscale_all_dim": None}
    scaling, is_latent = shape.rotary_scaling, bool(shape.kv_lora_rank)
    if not scaling or scaling.type != "yarn" or scaling.factor <= 1 or not (is_latent or has_yarn_positions(shape)):
        return flags
    unit, sharpening = math.log(scaling.factor) / 10, 1.0
    if is_latent and shape.attention_scale:
        sharpening = (shape.attention_scale * shape.head_dim**0.5) ** 0.5
        flags["mscale_all_dim"] = round((sharpening - 1) / unit, 12)
    flags["mscale"] = round(((scaling.attention_factor or 1 + unit) * sharpening - 1) / unit, 12)
    ours = dict(zip(_YARN, (scaling.original_positions, *scaling.band), strict=True))
    for key, plain in (_LATENT_YARN if is_latent else _YARN).items():
        flags[plain.name] = None if ours[key] == plain.default else ours[key]
    return flags | {"rotary_scaling_factor": scaling.factor, _UNROUNDED: not is_latent and not scaling.truncate}


def _plain_query_flags(shape: Shape, given: dict[str, Any], edition: Edition) -> dict[str, Any]:
    is_the_jobs_own = "multi_latent_attention" in given and "q_lora_rank" not in given
    if not shape.kv_lora_rank or shape.q_lora_rank or is_the_jobs_own or not edition.norms_plain_queries:
        return {}
    problem = "cannot be told to Megatron, whose latent attention then has a further norm before the queries. Set it."
    return untold("model.q_lora_rank", None, problem)


def attention_groups(shape: Shape, given: dict[str, Any], edition: Edition) -> Groups:
    def chosen(layers: tuple[int, ...], mark: int) -> int | str | None:
        return (as_period(layers, shape.layers) or as_pattern(layers, shape.layers, mark)) if layers else None

    latent = {plain.name: getattr(shape, key.removeprefix("model.")) for key, plain in _LATENT.items()}
    latent |= {"multi_latent_attention": True, "qk_head_dim": shape.head_dim - shape.rotary_head_dim}
    return {
        "latent attention": latent if shape.kv_lora_rank else dict.fromkeys(latent),
        "plain queries": _plain_query_flags(shape, given, edition),
        "scale": _scale_flags(shape),
        "window": {
            "window_size": shape.window and f"{shape.window - 1},0",
            "window_attn_skip_freq": chosen(shape.full_attention_layers, 0),
        },
        "unrotated": {"no_rope_freq": None if shape.kv_lora_rank else chosen(shape.unrotated_layers, 1)},
        "sinks": {"softmax_type": "learnable" if shape.attention_sinks else None},
    }
