"""Megatron's hybrid stack, the model of `pretrain_hybrid.py` and `pretrain_mamba.py`, and the pattern that spells it.

Each of a stack's layers has one branch, and one symbol in the pattern. In `M-M*|M-ME/*E`, a `|` ends a pipeline stage,
and each `/` begins a depth of multi-token prediction. Older releases have no `|`, and may give ratios for a pattern.
"""

import re
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from shardsmith.architecture.shape import Shape
from shardsmith.config.values import MAX_LAYERS
from shardsmith.trainers.common.keys import Keys, count, number, text
from shardsmith.trainers.megatron.editions import Edition

PATTERN = "hybrid_layer_pattern"
OLD_PATTERN = "hybrid_override_pattern"
RATIOS = ("hybrid_attention_ratio", "hybrid_mlp_ratio")
PREDICTION_PATTERN = "mtp_hybrid_override_pattern"  # of one depth, before patterns had `/`
STOCK_SPECS = ("hybrid_stack_spec", "mamba_stack_spec")  # the last word of `--spec`

MAMBA = "M"
ATTENTION = "*"
DENSE_MLP = "-"
EXPERTS = "E"
LAYER_TYPES = {
    MAMBA: "mamba2+none",
    "G": "gated_delta_net+none",
    ATTENTION: "attention+none",
    DENSE_MLP: "none+mlp",
    EXPERTS: "none+mlp",
}
_SYMBOLS = {layer_type: symbol for symbol, layer_type in LAYER_TYPES.items() if symbol != EXPERTS}


class Stack(NamedTuple):
    """The layers that a job's flags give its stack."""

    flag: str  # that gives them
    stages: tuple[str, ...]  # the symbols between the `|`
    depths: tuple[str, ...] = ()  # the symbols after each `/`

    @property
    def symbols(self) -> str:
        """The symbol of each layer, without those of multi-token prediction."""
        return "".join(self.stages)

    @property
    def known_symbols(self) -> str:
        """The same, with attention in place of each layer that our model lacks."""
        return "".join(symbol if symbol in LAYER_TYPES else ATTENTION for symbol in self.symbols)

    @property
    def split(self) -> tuple[int, ...] | None:
        """The number of layers in each stage, or None if the pattern has no `|`."""
        return tuple(map(len, self.stages)) if len(self.stages) > 1 else None


def _pattern(value: Any) -> str:
    pattern: str = text(value)
    if not re.fullmatch(r"\|*[A-Z*+-][A-Z*+|-]*(/[A-Z*+-]+)*", pattern):
        raise ValueError("a symbol for each layer, as in M-M*-, with | between stages and / before a prediction depth")
    if len(pattern.partition("/")[0].replace("|", "")) > MAX_LAYERS:
        raise ValueError(f"a pattern of at most {MAX_LAYERS:,} layers")
    return pattern


def patterned_stack(keys: Keys) -> Stack | None:
    """Return the stack that a job's pattern spells, or None if it has no pattern."""
    flag = keys.find(PATTERN, OLD_PATTERN)
    if flag is None:
        return None
    layers, *depths = keys.get(_pattern, flag).split("/")
    return Stack(flag=flag, stages=tuple(layers.split("|")), depths=tuple(depths))


def has_stock_spec(keys: Keys) -> bool:
    """Tell whether `--spec` names Megatron's own layers for a stack."""
    spec = keys.values.get("spec")
    return isinstance(spec, list) and spec[-1] in STOCK_SPECS


def stack_of(keys: Keys, layers: int | None = None) -> Stack | None:
    """Return a job's stack, or None if its model is not one. Ratios are of `layers`, or else of the job's own."""
    attention_ratio, mlp_ratio = (keys.get(number, name, default=0.0) for name in RATIOS)
    if stack := patterned_stack(keys):
        return stack
    if not (attention_ratio or mlp_ratio or has_stock_spec(keys)):
        return None
    flag = keys.find(*RATIOS) or "spec"
    if min(attention_ratio, mlp_ratio) < 0 or attention_ratio + mlp_ratio > 1:
        raise keys.blame(flag, "and the other ratio should be shares of the layers, which add up to 1 at most.")
    num_layers = min(layers or keys.get(count, "num_layers", default=1), MAX_LAYERS)
    return Stack(flag=flag, stages=(_from_ratios(num_layers, attention_ratio, mlp_ratio),))


def _from_ratios(layers: int, attention_ratio: float, mlp_ratio: float) -> str:
    """Place the layers as Megatron does: attention evenly among Mamba layers, and then MLPs among those left."""
    num_attentions = round(layers * attention_ratio)
    num_mlps = round(layers * mlp_ratio)
    symbols = _spread(MAMBA * layers, ATTENTION, gap=(layers - num_attentions) / (num_attentions + 1))
    if num_mlps:
        symbols = _spread(symbols, DENSE_MLP, gap=(layers - num_attentions - num_mlps) / num_mlps)
    return symbols


def _spread(symbols: str, new_symbol: str, gap: float) -> str:
    """Replace one Mamba layer after every `gap` others, to the nearest layer."""
    result = list(symbols)
    until_next = gap
    for index in (index for index, symbol in enumerate(symbols) if symbol == MAMBA):
        is_due = until_next < 0.5
        if is_due:
            result[index] = new_symbol
        until_next += gap if is_due else -1
    return "".join(result)


@lru_cache(maxsize=64)
def symbols_of(shape: Shape) -> str | None:
    """Spell a model's layers as a stack's, or return None if some layer has no symbol."""
    if not shape.layer_types or not _SYMBOLS.keys() >= set(shape.layer_types):
        return None
    layers = zip(shape.layer_types, shape.layer_specs, strict=True)
    return "".join(EXPERTS if layer.routes_tokens else _SYMBOLS[layer_type] for layer_type, layer in layers)


def is_for_new_release(job_stack: Stack | None, edition: Edition) -> bool:
    """Tell whether a stack's Megatron is known to take `|` and to recompute whole layers.

    A job in the older flags may run on either kind of release, so it is held to what both do.
    """
    has_new_flags = job_stack is None or job_stack.flag == PATTERN or job_stack.split is not None
    return edition.has_layer_patterns and has_new_flags


def pattern_flags(
    shape: Shape, split: tuple[int, ...] | None, job_keys: Keys, job_stack: Stack | None, edition: Edition
) -> dict[str, Any]:
    """Return the pattern for a model that is a stack, cut into these stages, under the job's own spelling."""
    symbols = symbols_of(shape) or ""
    depth = symbols[-1]
    if job_stack and job_stack.known_symbols == symbols:  # which keeps the layers that our model lacks
        symbols = job_stack.symbols
    if job_stack and job_stack.depths:
        depth = job_stack.depths[0]
    edges = [0, *accumulate(split or [len(symbols)])]
    pattern = "|".join(symbols[start:end] for start, end in pairwise(edges))
    if PREDICTION_PATTERN not in job_keys:
        pattern += f"/{depth}" * shape.prediction_layers

    is_new = job_stack.flag == PATTERN if job_stack else edition.has_layer_patterns
    return dict.fromkeys(RATIOS) | {PATTERN if is_new else OLD_PATTERN: pattern}
