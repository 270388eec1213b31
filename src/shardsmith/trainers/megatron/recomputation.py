"""Megatron's flags for recomputation, both ways."""

from collections.abc import Mapping
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.keys import Keys, count, one_of, several, word
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.megatron.precision import has_delayed_scaling

BY_MODULE = ("pointwise", "mlp")
_MODULES, _MOE = "recompute_modules", "moe_layer_recompute"


def level_of(keys: Keys) -> str:
    """Our nearest."""
    is_full = keys.is_on("checkpoint_activations") or "activations_checkpoint_method" in keys
    level = keys.get(one_of("full", "selective"), "recompute_granularity", default="full" if is_full else "none")
    level = "selective" if keys.is_on("recompute_activations") else level
    is_listed = keys.find(_MODULES) and keys.values[_MODULES] is not True and level == "selective"
    modules = {*keys.get(several(word), _MODULES)} if is_listed else set()
    if (keys.is_on(_MOE) and level != "full") or modules & {"mlp", "moe", "shared_experts"}:
        return "mlp"
    return "pointwise" if modules - {"core_attn"} else str(level)


def own_level(given: Mapping[str, Any]) -> str:
    return level_of(Keys(given, "backend.args", as_flags=True))


def read_recomputation(keys: Keys, reading: Reading) -> None:
    method = keys.get(one_of("uniform", "block"), "recompute_method", "activations_checkpoint_method")
    reading.assume("layout.recompute", level_of(keys))
    layers = keys.get(count, "recompute_num_layers", "checkpoint_num_layers", "activations_checkpoint_num_layers")
    reading.recompute_in(method or "uniform", layers or 1)


def modules_for(level: str, shape: Shape, given: Mapping[str, Any]) -> list[str]:
    """Those that save something. Transformer Engine fuses a norm with the matmul after it, where that is one."""
    may_discard, is_local = not has_delayed_scaling(given), given.get("transformer_impl") == "local"
    is_mlp, is_routed = level == "mlp", bool(shape.experts)
    wanted = {
        "layernorm": may_discard and (is_routed or bool(shape.kv_lora_rank) or is_local),
        "mla_up_proj": bool(shape.kv_lora_rank),
        "moe_act": may_discard and is_routed and not is_mlp and "moe_grouped_gemm" in given,
        "mlp": is_mlp and (not is_routed or bool(shape.dense_layers)),
        "moe": is_mlp and is_routed,
    }
    modules = [name for name, is_wanted in wanted.items() if is_wanted]
    keeps_probabilities = is_local or given.get("attention_backend") == "unfused"
    return ["core_attn"] * bool(modules and keeps_probabilities) + modules


def recompute_flags(layout: Layout, shape: Shape, given: Mapping[str, Any]) -> dict[str, Any]:
    """The user's own modules stay at their own level."""
    level, is_full, is_own = layout.recompute, layout.recompute == "full", layout.recompute == own_level(given)
    if is_own and level in BY_MODULE:
        return {}
    flags: dict[str, Any] = dict.fromkeys(
        ["recompute_activations", "activations_checkpoint_method", "activations_checkpoint_num_layers"]
    )
    flags |= {
        "recompute_granularity": None if level == "none" else "full" if is_full else "selective",
        "recompute_method": layout.recompute_method if is_full else None,
        "recompute_num_layers": layout.recompute_layers if is_full else None,
        **dict.fromkeys(["checkpoint_activations", "checkpoint_num_layers"]),
    }
    modules = modules_for(level, shape, given) if level in BY_MODULE else None
    return flags if is_own else flags | {_MODULES: modules, _MOE: None}
