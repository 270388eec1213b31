"""Megatron's flags for recurrent layers, both ways, and its rules for their layouts.

Megatron has two kinds of hybrid. A *stack* has layers of one branch, in the order of a pattern (`stacks.py`). A GPT may
instead have the gated delta net in place of some layers' attention.
"""

import re
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.architecture.specs import Violation
from shardsmith.config.imported import NOT_A_GPT
from shardsmith.config.layer_types import GATED_DELTA_NET, MAMBA2, LayerType, names_in
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.keys import Keys, count, natural, text, word
from shardsmith.trainers.common.reading import Groups, Reading, untold
from shardsmith.trainers.megatron import stacks
from shardsmith.trainers.megatron.arguments import Flags, as_keys
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.patterns import as_pattern, as_period, num_layers, read_pattern
from shardsmith.trainers.megatron.plain_flags import DELTA_NET, MAMBA
from shardsmith.trainers.megatron.stacks import Stack

VARIANT = "experimental_attention_variant"
DELTA_VARIANTS = ("gated_delta_net", "gdn")  # every release that has it takes the first
STACK_SCRIPT = "pretrain_hybrid.py"
_STACK_SCRIPTS = re.compile("(?:^|_)(mamba|hybrid)(?![a-z])")
_SPEC = ["megatron.core.models.hybrid.hybrid_layer_specs", "hybrid_stack_spec"]
_OLD_SPEC = ["megatron.core.models.mamba.mamba_layer_specs", "mamba_stack_spec"]
_DELTA_LAYERS = "linear_attention_freq"
_DELTA_LAYER = str(LayerType(mixer=GATED_DELTA_NET))
_USUAL_LAYER = str(LayerType())
_KERNEL_CHOICES = "(mamba|gdn)_kernel_backend | disable_mamba_mem_eff_path | mamba_.*_dtype | linear_cp_(mode|layout)"
_MAMBA_EXPANSION = 2  # of the model's width, which the heads have together by default
_MAMBA_NORM_EPS = 1e-5  # whatever --norm-epsilon is


def is_stack_script(script: object) -> bool:
    """Tell whether a script's name says that it trains a stack."""
    return bool(_STACK_SCRIPTS.search(Path(str(script)).stem))


def read_stack(keys: Keys, reading: Reading, edition: Edition) -> Stack | None:
    """Read the layers of a job whose model is a stack. Return the stack as it stands after the overrides, or None."""
    stack = stacks.stack_of(keys, reading.final("model.layers"))
    if stack is None:
        return None
    if stack.flag in (stacks.PATTERN, stacks.OLD_PATTERN):  # as upstream, it wins over --num-layers
        reading.state("model.layers", len(stack.symbols), keys.where(stack.flag), "wins")
    if lacking := sorted(set(stack.symbols) - stacks.LAYER_TYPES.keys()):
        reading.lack(keys, stack.flag, NOT_A_GPT)
        reading.warn(f"{keys.where(stack.flag)} has layers that our model lacks: {', '.join(lacking)}.")
    if stacks.has_stock_spec(keys):
        keys.find("spec")
    elif "spec" in keys:  # which may give any symbol another meaning
        reading.lack(keys, "spec", NOT_A_GPT)

    layers = num_layers(reading)
    symbols = "".join(islice(cycle(stack.known_symbols), layers))
    reading.put("model.layer_types", [stacks.LAYER_TYPES[symbol] for symbol in symbols], keys, stack.flag)
    # Megatron counts one branch to a layer for the initial weights, once it knows that the model is a hybrid.
    if keys.is_on("is_hybrid_model") or stacks.is_for_new_release(stack, edition):
        init_std = reading.later.get("model.init_std", reading.values["model.init_std"])
        if isinstance(init_std, int | float):  # validation will name any other
            reading.assume("model.residual_init_std", init_std / layers**0.5)
    return stack._replace(stages=(symbols,))


def read_stack_prediction(keys: Keys, reading: Reading, stack: Stack) -> int:
    """Return the depths of a stack's multi-token prediction, and note it if they are not as ours."""
    name = stack.flag
    depths = stack.depths
    stated_depths = keys.get(natural, "mtp_num_layers", default=0)
    if keys.find(stacks.PREDICTION_PATTERN) and not depths:
        name = stacks.PREDICTION_PATTERN
        depths = (keys.get(text, name),) * stated_depths
    if set(depths) - {stack.symbols[-1]}:
        reading.lack(keys, name, f"each of our prediction depths is one layer like the last, and not {depths[0]}")
    if stated_depths and not depths:
        reading.lack(keys, "mtp_num_layers", "the pattern names no layers for it, after a /")
    return len(depths)


def read_mixers(keys: Keys, reading: Reading, stack: Stack | None) -> None:
    """Read a GPT's layers with the gated delta net, and the sizes of any recurrent layers.

    The activation and the norm must have been read.
    """
    variant = keys.get(word, VARIANT)
    if variant and variant not in DELTA_VARIANTS:
        reading.lack(keys, VARIANT, "of these variants, our model has only the gated delta net")
    if stack is None and variant in (*DELTA_VARIANTS, "gdn2"):
        _read_delta_layers(keys, reading)

    mixers = names_in(reading.values.get("model.layer_types", ()))
    if MAMBA2 in mixers:
        _read_mamba(keys, reading)
    if GATED_DELTA_NET in mixers:
        DELTA_NET.read(keys, reading)
        if (reading.values["model.activation"], reading.values["model.norm"]) != ("swiglu", "rms"):
            reason = "our gated delta net always has SiLU and RMSNorm, and Megatron's has the model's own"
            reading.lack(keys, stack.flag if stack else VARIANT, reason)

    # Megatron too ignores the sizes of a mixer that the job does not have.
    for flag in (*MAMBA, *DELTA_NET):
        keys.find(flag.name)
    keys.find(_DELTA_LAYERS)
    keys.matching(_KERNEL_CHOICES)


def _read_delta_layers(keys: Keys, reading: Reading) -> None:
    """Read which of a GPT's layers are recurrent. `--linear-attention-freq 4` means all but the last of every four."""
    if not keys.find(_DELTA_LAYERS):
        raise keys.blame(VARIANT, "needs --linear-attention-freq, to say which layers have it.")
    marks = read_pattern(keys, _DELTA_LAYERS, num_layers(reading), lambda index, period: (index + 1) % period != 0)
    layer_types = [_DELTA_LAYER if is_recurrent else _USUAL_LAYER for is_recurrent in marks]
    reading.put("model.layer_types", layer_types, keys, _DELTA_LAYERS)


def _read_mamba(keys: Keys, reading: Reading) -> None:
    MAMBA.read(keys, reading)
    head_dim = reading.final("model.mamba_head_dim")
    hidden = reading.final("model.hidden")
    if head_dim and hidden and keys.get(count, "mamba_num_heads") is None:
        reading.assume("model.mamba_heads", _MAMBA_EXPANSION * hidden // head_dim)
    if reading.values["model.norm_eps"] != _MAMBA_NORM_EPS:
        reading.note(keys, "norm_epsilon", f"ours also holds inside Mamba layers, where Megatron has {_MAMBA_NORM_EPS}")


def hybrid_groups(shape: Shape, job_flags: Flags, edition: Edition, script: str | None) -> Groups:
    """Return the flags for the kinds of layers and the recurrent ones' sizes. `script` is the job's, if it has one."""
    mixers = names_in(shape.layer_types)
    delta_flags = DELTA_NET.write(shape, applies=GATED_DELTA_NET in mixers)
    if GATED_DELTA_NET in mixers and (shape.activation, shape.norm) != ("swiglu", "rms"):
        problem = "Its gated delta net takes the model's activation and norm, so they must be swiglu and rms."
        delta_flags |= _refusal(shape, problem)
    return {
        "layer types": _layer_flags(shape, job_flags, edition, script),
        "mamba": MAMBA.write(shape, applies=MAMBA2 in mixers),
        "delta net": delta_flags,
    }


def _refusal(shape: Shape, problem: str) -> dict[str, Any]:
    return untold("model.layer_types", shape.layer_types, f"cannot be told to this Megatron job. {problem}")


def _layer_flags(shape: Shape, job_flags: Flags, edition: Edition, script: str | None) -> dict[str, Any]:
    """Return the flags that say what each layer is, or a refusal if the job's script cannot build those layers."""
    keys = as_keys(job_flags)
    job_stack = stacks.stack_of(keys)
    is_stack = stacks.symbols_of(shape) is not None
    if shape.layer_types and edition.is_deepspeed:
        return _refusal(shape, "Megatron-DeepSpeed has no hybrids.")
    if not is_stack and (job_stack or set(shape.layer_types) - {_DELTA_LAYER, _USUAL_LAYER}):
        return _refusal(
            shape,
            f"In {STACK_SCRIPT} every layer has one branch, as mamba2+none or none+mlp. In pretrain_gpt.py every "
            "layer is attention or gated_delta_net, with an MLP.",
        )
    if not is_stack:
        return _delta_layer_flags(shape, job_flags)

    is_new_job = not script and not job_flags and edition.has_layer_patterns
    if not (job_stack or is_new_job or is_stack_script(script)):
        return _refusal(shape, f"Layers of one branch need {STACK_SCRIPT}, or pretrain_mamba.py.")
    if shape.layer_types[0] == stacks.LAYER_TYPES[stacks.DENSE_MLP] and not shape.layer_specs[0].routes_tokens:
        return _refusal(shape, "Its parser would take a pattern that begins with an MLP's - for a flag.")
    split = job_stack.split if job_stack and len(job_stack.symbols) == shape.layers else None
    flags = stacks.pattern_flags(shape, split, keys, job_stack, edition)
    if "spec" not in job_flags:
        flags["spec"] = _SPEC if edition.has_layer_patterns else _OLD_SPEC
    return flags


def _delta_layer_flags(shape: Shape, job_flags: Flags) -> dict[str, Any]:
    """Return the flags that give some of a GPT's layers the gated delta net, or that give it to none."""
    if not shape.layer_types:
        return dict.fromkeys([VARIANT, _DELTA_LAYERS]) if _DELTA_LAYERS in job_flags else {}
    attending = tuple(index for index, layer_type in enumerate(shape.layer_types) if layer_type == _USUAL_LAYER)
    period = as_period(attending, shape.layers) if attending else None
    return {VARIANT: DELTA_VARIANTS[0], _DELTA_LAYERS: period or as_pattern(attending, shape.layers, mark=0)}


def mixer_violations(name: str, layout: Layout, shape: Shape, edition: Edition) -> Iterator[Violation]:
    """Yield the rules that tp and cp break in Megatron's recurrent layers, which copy fewer key heads than ours."""
    if groups := shape.mamba_groups:
        groups_per_rank, left_over = divmod(groups, layout.tp)
        if left_over:
            yield Violation("tp", f"in {name}, tp must divide model.mamba_groups = {groups}")
        elif groups_per_rank % layout.cp and layout.cp % groups_per_rank:
            yield Violation(
                "cp", f"in {name}, cp must divide a rank's {groups_per_rank} Mamba groups, or be a multiple"
            )
    if key_heads := shape.delta_key_heads:
        if key_heads % layout.tp:
            yield Violation("tp", f"in {name}, tp must divide model.delta_key_heads = {key_heads}")
        elif layout.cp > 1 and not edition.has_delta_net_cp:
            yield Violation("cp", f"this {name} has no cp for the gated delta net")
        elif key_heads % (layout.tp * layout.cp):
            yield Violation("cp", f"in {name}, tp x cp must divide model.delta_key_heads = {key_heads}")


def recompute_violations(name: str, layout: Layout, shape: Shape, is_new_release: bool) -> Iterator[Violation]:
    """Yield a rule if Megatron would take the layout's recomputation, and leave a hybrid's layers out of it."""
    if layout.recompute == "selective" and (shape.mamba_groups or shape.delta_key_heads):
        yield Violation("recompute", f"in {name}, selective leaves recurrent layers as they are")
    if layout.recompute == "full" and not is_new_release and stacks.symbols_of(shape):
        yield Violation("recompute", f"{name} recomputes a hybrid's whole layers only since --hybrid-layer-pattern")
