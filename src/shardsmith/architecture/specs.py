"""What a layer and its parts state about themselves. The model, its sharding, the counts and the planner read it."""

from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from shardsmith.config.model import RotaryScaling


class TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    std: float = 0.0  # of the initial values
    mean: float = 0.0
    split: int | None = None  # the dim that tp splits; with None, every rank holds a copy
    max_parts: int | None = None  # it divides tp or is a multiple of it. With more ranks, neighbours hold copies
    is_partial: bool = False  # a copy that works between split matmuls, so each rank has a term of its gradient
    is_expert: bool = False  # ep deals it to one rank
    is_table: bool = False  # each row stands for a choice, as in a router
    is_state: bool = False  # no parameter: it has no gradient, and each rank with its layer holds all of it, in fp32

    def num_parts(self, tp: int) -> int:
        return 1 if self.split is None else min(tp, self.max_parts or tp)

    @property
    def is_linear_map(self) -> bool:
        """From features to features. In a layer, these are the tensors that Muon updates."""
        return len(self.shape) == 2 and min(self.shape) > 1 and not self.is_table


Tensors = dict[str, TensorSpec]  # by name


def within(prefix: str, tensors: Tensors) -> Tensors:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def linear_tensors(name: str, weight: TensorSpec, has_bias: bool = False) -> Tensors:
    """`weight` is (out, in). Where its inputs are split, the bias is added after the sum over ranks."""
    bias = weight._replace(shape=weight.shape[:1], std=0.0, mean=0.0, split=0 if weight.split == 0 else None)
    return within(name, {"weight": weight, "bias": bias} if has_bias else {"weight": weight})


class NormSpec(NamedTuple):
    kind: str  # as in `model.norm`
    eps: float
    offset: float = 0.0  # the gain is this plus the weight

    def tensors(self, name: str, width: int, **placing: Any) -> Tensors:
        weight = TensorSpec((width,), mean=1.0 - self.offset, **placing)
        return linear_tensors(name, weight, has_bias=self.kind == "layer")


class RotarySpec(NamedTuple):
    base: float
    dim: int  # the channels that turn
    width: int  # of the tables: those, and then channels that stay
    scaling: RotaryScaling | None
    seq_len: int


class Load(NamedTuple):
    """One micro batch on one rank. The defaults are one token on one device."""

    tokens: float = 1
    stream: float = 0  # bytes that pass between layers
    element: int = 2  # bytes
    tp: int = 1
    ep: int = 1
    expert_tp: int = 1  # the ranks that split one expert; tp's others split the tokens
    is_compiled: bool = False
    fuses_gate: bool = False
    widens: bool = False  # 16-bit matmuls run on fp32 copies
    by_module: bool = False  # Transformer Engine's kernels, and its modules as the levels of recomputation
    ep_nodes: int = 1  # that tokens are relayed to; with 1, they go straight to their experts
    pads_values: bool = True  # of latent attention, to the width of its keys

    def stream_rows(self, hidden: int) -> float:
        """The tokens that a matmul sees which tp does not split."""
        return self.stream / hidden / self.element or self.tokens


class Matmul(NamedTuple):
    rows: float  # of all groups together
    width_in: float
    width_out: float
    groups: float = 1  # weights of this shape, in one launch


class ByOperator(NamedTuple):
    """A figure for each level of recomputation by operator."""

    pointwise: float = 0
    mlp: float = 0
    matmuls: float = 0


class Cost(NamedTuple):
    """Of a `Load`'s forward pass; all but the matmuls in bytes. Attention's kernel is left to the planner."""

    matmuls: tuple[Matmul, ...]  # in order
    traffic: float  # read and written by fully fused pointwise kernels
    kept: float  # for the backward pass, besides the part's input
    scratch: float = 0  # the most that the backward pass adds
    deferred: float = 0  # the matmuls' inputs and output gradients, which zero_bubble keeps for the weight gradients
    routed: float = 0  # sent to experts
    results: ByOperator = ByOperator()  # kept in place of all that, where the rest is computed again
    operands: float = 0  # of `kept`: pointwise results that only a weight's gradient reads, and FP8 rounds first
    relayed: float = 0  # sent to the experts' nodes, where `routed` then travels inside them


class Part(ABC):
    """A branch of a layer, as a frozen dataclass. `model.transformer.MODULES` names the module that computes it."""

    @property
    @abstractmethod
    def tensors(self) -> Tensors: ...

    @abstractmethod
    def cost(self, load: Load) -> Cost: ...

    def costs(self, load: Load) -> tuple[Cost, ...]:
        """One for each branch of its own that tp splits."""
        return (self.cost(load),)

    @property
    def core_flops(self) -> int:
        """Forward, per token, in matmuls that have no weights."""
        return 0


@dataclass(frozen=True)
class LayerSpec:
    """Two parts, each of which reads the stream and adds to it."""

    attention: Part
    mlp: Part
    hidden: int
    norms: NormSpec
    norm_placement: str
    dropout: float
    parallel_residual: bool
    looks_ahead: bool = False  # in multi-token prediction: it first merges a later token's embedding into the stream
    init_std: float = 0.0  # of that merge

    @cached_property
    def tensors(self) -> Tensors:
        tensors: Tensors = {}
        for name, part in (("attention", self.attention), ("mlp", self.mlp)):
            if self.norm_placement != "after":
                tensors |= self.norms.tensors(f"{name}_norm", self.hidden)
            tensors |= within(name, part.tensors)
            if self.norm_placement != "before":
                tensors |= self.norms.tensors(f"{name}_out_norm", self.hidden)
        if self.looks_ahead:
            tensors |= linear_tensors("merge", TensorSpec((self.hidden, 2 * self.hidden), self.init_std))
            for name in ("embedding_norm", "hidden_norm", "final_norm"):
                tensors |= self.norms.tensors(name, self.hidden)
        return tensors

    @cached_property
    def tensor_counts(self) -> Counter[TensorSpec]:
        """Hundreds of experts are a few entries here."""
        return Counter(self.tensors.values())

    def costs(self, load: Load) -> tuple[Cost, ...]:
        # Each norm's input and output, and a byte for each element that dropout saw. Compiled, it draws some anew.
        masks = bool(self.dropout) * ((0 if self.parallel_residual else 1) if load.is_compiled else 2)
        kept = load.stream * ((3 if self.parallel_residual else 4) + masks / load.element)
        further_norms = 2 * (self.norm_placement == "both") + 3 * self.looks_ahead
        kept += load.stream * (
            further_norms + 2 * self.looks_ahead - load.is_compiled * (self.norm_placement == "both")
        )
        merge = Matmul(load.stream_rows(self.hidden), 2 * self.hidden, self.hidden)
        own = Cost((merge,) * self.looks_ahead, load.stream * ((13 if self.dropout else 10) + 2 * further_norms), kept)
        # The input, and the branches' results as far as a norm needs them.
        is_last_needed = self.looks_ahead or self.norm_placement != "before"
        branches = (not self.parallel_residual) + is_last_needed + self.looks_ahead
        given = load.stream * (1 + self.looks_ahead)
        parts = *self.attention.costs(load), *self.mlp.costs(load)
        normed = (1 + (not any(part.routed for part in parts))) * (self.norm_placement != "after")
        results = ByOperator(both := given + branches * load.stream, both, given)
        return own._replace(results=results, operands=normed * load.stream), *parts

    @property
    def core_flops(self) -> int:
        return self.attention.core_flops + self.mlp.core_flops

    @cached_property
    def flops(self) -> int:
        """Forward, per token. A multiply-add counts as 2; norms, softmax and the router are left out."""
        matmuls = (matmul for cost in self.costs(Load()) for matmul in cost.matmuls)
        return round(sum(2 * one.rows * one.width_in * one.width_out for one in matmuls)) + self.core_flops
