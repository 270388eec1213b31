"""A layer: some branches, each of which reads the residual stream and adds to it."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from shardsmith.architecture.specs import (
    ByOperator,
    Cost,
    Load,
    Matmul,
    NormSpec,
    Part,
    Role,
    Tensors,
    TensorSpec,
    linear_tensors,
    within,
)

if TYPE_CHECKING:
    from shardsmith.architecture.attention import AttentionSpec

# A layer of multi-token prediction normalises the two inputs that it merges, and its output.
MTP_NORMS = ("embedding_norm", "hidden_norm", "final_norm")

# How often the forward pass reads or writes a tensor of the residual stream's size.
_NORM_PASSES = 2
_BRANCH_PASSES = 5  # its norm, and the sum of its output with the stream
_DROPOUT_PASSES = 1.5


class Branch(NamedTuple):
    """A part in its place in a layer."""

    name: str  # with which its tensors' names begin
    part: Part
    is_mixer: bool

    @property
    def role(self) -> Role:
        return "mixer" if self.is_mixer else "mlp"


@dataclass(frozen=True)
class LayerSpec:
    """One layer of the model. Its other fields mean what they do in `Shape`."""

    branches: tuple[Branch, ...]
    hidden: int
    norms: NormSpec
    norm_placement: str  # where each branch has its norms: "before" it, "after" it, or "both"
    dropout: float
    parallel_residual: bool
    residual_multiplier: float
    is_mtp: bool = False  # in multi-token prediction, it first merges a later token's embedding into the stream
    init_std: float = 0.0  # of that merge

    @cached_property
    def tensors(self) -> Tensors:
        """All of its tensors, by their names inside the layer."""
        tensors: Tensors = {}
        for name, part, _ in self.branches:
            if self.norm_placement != "after":
                tensors |= self.norms.tensors(f"{name}_norm", self.hidden)
            tensors |= within(name, part.tensors)
            if self.norm_placement != "before":
                tensors |= self.norms.tensors(f"{name}_out_norm", self.hidden)
        if self.is_mtp:
            tensors |= linear_tensors("merge", TensorSpec((self.hidden, 2 * self.hidden), self.init_std))
            for name in MTP_NORMS:
                tensors |= self.norms.tensors(name, self.hidden)
        return tensors

    @cached_property
    def tensor_counts(self) -> Counter[TensorSpec]:
        """How many tensors it has of each kind. Hundreds of experts are only a few entries here."""
        return Counter(self.tensors.values())

    @cached_property
    def softmax_attention(self) -> "AttentionSpec | None":
        """The attention of its mixer, if it has one."""
        return next(filter(None, (branch.part.softmax_attention for branch in self.branches)), None)

    @property
    def routes_tokens(self) -> bool:
        return any(branch.part.routes_tokens for branch in self.branches)

    def costs(self, load: Load) -> tuple[Cost, ...]:
        """Return the cost of the layer's own work, and then those of its branches in order."""
        of_branches = [cost._replace(role=branch.role) for branch in self.branches for cost in branch.part.costs(load)]
        return self._own_cost(load), *of_branches

    def _own_cost(self, load: Load) -> Cost:
        """Count the norms, the dropout and the residual sums, in tensors of the residual stream's size."""
        num_branches = len(self.branches)
        output_norms = num_branches if self.norm_placement == "both" else 0  # beyond the one that each branch has
        further_norms = output_norms + (len(MTP_NORMS) if self.is_mtp else 0)

        passes: float = num_branches * _BRANCH_PASSES + further_norms * _NORM_PASSES
        if self.dropout:
            passes += num_branches * _DROPOUT_PASSES

        # This counts the tensors of `Cost.operand_bytes`. They are the outputs of the norms before the branches, except
        # where a router keeps an fp32 copy in place of one.
        operands = 0
        if self.norm_placement != "after":
            operands = num_branches - 1 if self.routes_tokens else num_branches

        merge = Matmul(load.stream_rows(self.hidden), width_in=2 * self.hidden, width_out=self.hidden)
        return Cost(
            matmuls=(merge,) if self.is_mtp else (),
            traffic_bytes=load.stream_bytes * passes,
            saved_bytes=self._saved_bytes(load, further_norms),
            checkpointed_bytes=self._checkpointed_bytes(load),
            operand_bytes=operands * load.stream_bytes,
        )

    def _saved_bytes(self, load: Load, further_norms: int) -> float:
        """Count the norms' inputs and outputs and dropout's masks, which the layer saves outside its parts.

        `further_norms` is the number of norms beyond the one that each branch has. Each saves one more tensor.
        """
        num_branches = len(self.branches)
        norm_inputs = 1 if self.parallel_residual else num_branches
        norm_outputs = num_branches

        dropout_masks = num_branches if self.dropout else 0  # of a byte for each element
        if self.dropout and load.is_compiled:  # the compiler draws again those that no norm's input depends on
            dropout_masks = 0 if self.parallel_residual else num_branches - 1
        saved_bytes = load.stream_bytes * (norm_inputs + norm_outputs + dropout_masks / load.element_bytes)

        further = further_norms
        if self.is_mtp:
            further += 2  # the merge's input, which is twice as wide
        if load.is_compiled and self.norm_placement == "both":
            further -= num_branches - 1  # the compiler makes the stream between two branches again
        return saved_bytes + load.stream_bytes * further

    def _checkpointed_bytes(self, load: Load) -> ByOperator:
        """Recomputation by operator saves the layer's input, and the branches' outputs as far as a norm needs them."""
        input_bytes = load.stream_bytes * (2 if self.is_mtp else 1)
        outputs = 0 if self.parallel_residual else len(self.branches) - 1
        if self.is_mtp or self.norm_placement != "before":
            outputs += 1  # the last branch's
        if self.is_mtp:
            outputs += 1  # the merge's
        with_outputs = input_bytes + outputs * load.stream_bytes
        return ByOperator(pointwise=with_outputs, mlp=with_outputs, matmuls=input_bytes)

    @property
    def core_flops(self) -> int:
        """The FLOPs of one token's forward pass in matmuls that have no weights."""
        return sum(branch.part.core_flops for branch in self.branches)

    @cached_property
    def flops(self) -> int:
        """The FLOPs of one token's forward pass. A multiply-add is 2; norms, softmax and the router are left out."""
        matmuls = (matmul for cost in self.costs(Load()) for matmul in cost.matmuls)
        return round(sum(2 * one.rows * one.width_in * one.width_out for one in matmuls)) + self.core_flops
