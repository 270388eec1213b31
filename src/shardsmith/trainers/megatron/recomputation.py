"""Megatron's flags for recomputation, both ways."""

from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.keys import Keys, count, one_of, several, word
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.megatron.arguments import Flags, as_keys, has_unfused_attention
from shardsmith.trainers.megatron.precision import has_delayed_scaling

MODULE_LEVELS = ("pointwise", "mlp")  # the values of `layout.recompute` that Megatron is told as a list of modules
_MODULES = "recompute_modules"
_MOE_LAYER = "moe_layer_recompute"


def level_of(keys: Keys) -> str:
    """Return the value of `layout.recompute` that is nearest to what the flags recompute.

    Megatron's `selective` recomputes a list of modules. That is read as "selective" if it has only the attention's
    core, as "mlp" if it has whole MLPs or experts, and as "pointwise" if it has anything else, such as norms.
    """
    is_full = keys.is_on("checkpoint_activations") or "activations_checkpoint_method" in keys
    level = keys.get(one_of("full", "selective"), "recompute_granularity", default="full" if is_full else "none")
    if keys.is_on("recompute_activations"):
        level = "selective"
    modules = set()
    if keys.find(_MODULES) and keys.values[_MODULES] is not True and level == "selective":
        modules = set(keys.get(several(word), _MODULES))
    if (keys.is_on(_MOE_LAYER) and level != "full") or modules & {"mlp", "moe", "shared_experts"}:
        return "mlp"
    return "pointwise" if modules - {"core_attn"} else str(level)


def job_recompute_level(job_flags: Flags) -> str:
    """Return the value of `layout.recompute` with which the job's own flags run it."""
    return level_of(as_keys(job_flags))


def granularity_of(layout: Layout) -> str | None:
    """Return the value of `--recompute-granularity` for a layout."""
    if layout.recompute == "none":
        return None
    return "full" if layout.recompute == "full" else "selective"


def read_recomputation(keys: Keys, reading: Reading) -> None:
    """Read what is recomputed, and in which groups of layers."""
    method = keys.get(one_of("uniform", "block"), "recompute_method", "activations_checkpoint_method")
    reading.assume("layout.recompute", level_of(keys))
    layers = keys.get(count, "recompute_num_layers", "checkpoint_num_layers", "activations_checkpoint_num_layers")
    reading.recompute_in(method or "uniform", layers or 1)


def modules_for(level: str, shape: Shape, job_flags: Flags) -> list[str]:
    """List the modules whose recomputation saves memory in this job, for one of `MODULE_LEVELS`."""
    may_discard_outputs = not has_delayed_scaling(job_flags)
    is_mlp = level == "mlp"
    has_experts = bool(shape.experts)
    is_latent = bool(shape.kv_lora_rank)
    # Transformer Engine fuses a norm with the matmul after it, where there is just one.
    has_unfused_norms = has_experts or is_latent or job_flags.get("transformer_impl") == "local"
    saves_memory = {
        "layernorm": may_discard_outputs and has_unfused_norms,
        "mla_up_proj": is_latent,
        "moe_act": may_discard_outputs and has_experts and not is_mlp and "moe_grouped_gemm" in job_flags,
        "mlp": is_mlp and (not has_experts or bool(shape.dense_layers)),
        "moe": is_mlp and has_experts,
    }
    modules = [name for name, saves in saves_memory.items() if saves]
    if modules and has_unfused_attention(job_flags):
        return ["core_attn", *modules]
    return modules


def recompute_flags(layout: Layout, shape: Shape, job_flags: Flags) -> dict[str, Any]:
    """Return the flags for a layout's recomputation. At the job's own level, its own list of modules stays."""
    level = layout.recompute
    is_job_level = level == job_recompute_level(job_flags)
    if is_job_level and level in MODULE_LEVELS:
        return {}
    is_full = level == "full"
    flags: dict[str, Any] = {
        "recompute_activations": None,
        "activations_checkpoint_method": None,
        "activations_checkpoint_num_layers": None,
        "recompute_granularity": granularity_of(layout),
        "recompute_method": layout.recompute_method if is_full else None,
        "recompute_num_layers": layout.recompute_layers if is_full else None,
        "checkpoint_activations": None,
        "checkpoint_num_layers": None,
    }
    if not is_job_level:
        flags[_MODULES] = modules_for(level, shape, job_flags) if level in MODULE_LEVELS else None
        flags[_MOE_LAYER] = None
    return flags
