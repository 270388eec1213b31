"""How a module states what each dimension of a layout does to it.

`parallel` calls these hooks, and hands each one the services of the ranks. So the model itself knows nothing of ranks.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Protocol

import torch
from torch import Tensor, nn

from shardsmith.config.values import Fp8Recipe
from shardsmith.model.weights import RegionModule

if TYPE_CHECKING:
    from shardsmith.model.layers import Linear, Norm
    from shardsmith.model.transformer import EmbeddingTable


class TensorRanks(Protocol):
    """The tensor parallel ranks that this one is among."""

    size: int
    rank: int
    expert_parts: int  # how many of them split one expert; the others split the tokens

    def split_linear(self, linear: "Linear") -> nn.Module: ...

    def split_norm(self, norm: "Norm") -> nn.Module: ...

    def split_table(self, table: "EmbeddingTable") -> nn.Module: ...

    def enter(self, x: Tensor) -> Tensor:
        """Hand a tensor of the residual stream's rows to work of which each rank does a part, on all rows."""

    def total(self, x: Tensor) -> Tensor:
        """Add up the ranks' terms of a tensor that each will use for its own part of the work."""

    def summed(self, module: nn.Module, of_experts: bool = False) -> nn.Module:
        """Wrap a module that must see all rows, and of whose output each rank computes one term."""

    def counts_of_sequences(self, counts: Tensor, batch: int) -> Tensor:
        """Turn how often each run of tokens chose each expert into how often the run's whole sequence did.

        A run is a stretch of this rank's tokens that lies inside one of the micro batch's `batch` sequences. `counts`
        and the result are both (runs, experts).
        """


class ContextRanks(Protocol):
    """The context parallel ranks that this one is among. Each holds some positions of every sequence."""

    size: int
    rank: int
    attention: Callable[..., Tensor]  # takes the place of `model.kernels.attention.attention`

    def sum(self, x: Tensor) -> Tensor:
        """Add up a tensor that has no gradient."""

    def gather_sequences(self, x: Tensor) -> Tensor:
        """Turn (batch, this rank's positions, width) into (batch, all positions, width)."""

    def sum_and_scatter(self, x: Tensor) -> Tensor:
        """Add up the ranks' terms of (batch, all positions, width), and return this rank's positions."""

    def to_heads(self, x: Tensor) -> Tensor:
        """Turn (batch, this rank's positions, ranks, width) into (batch, all positions, width): this rank's share."""

    def to_positions(self, x: Tensor) -> Tensor:
        """Undo `to_heads`: turn (batch, all positions, width) into (batch, this rank's positions, ranks, width)."""


class StepRecord:
    """What the whole batch did in a step. It is the same on every rank."""

    def __init__(self, expert_counts: Tensor, skip: Tensor) -> None:
        self.expert_counts = expert_counts  # (layers, experts): how often each was chosen
        self.skip = skip  # a scalar, which is 1 if the step changes nothing

    @cached_property
    def underused_experts(self) -> Tensor:
        """A tensor of (layers, experts).

        It has 1 for an expert that was chosen less than the mean, -1 for one that was chosen more, and only zeros in a
        skipped step.
        """
        counts = self.expert_counts.round().long()  # whole numbers, so that every layout sees the same ties
        shortfall = counts.sum(1, keepdim=True) - counts * counts.shape[1]
        return shortfall.sign() * (1 - self.skip)


Wrapper = Callable[[nn.Module], nn.Module]


class PartModule(RegionModule):
    """A part of a layer, or a piece of one. A hook that returns a module returns the one that takes its place.

    The defaults suit a module that treats each token alone, and whose split matmuls are `Linear`s.

    The hooks are called in this order, each only if it applies: `end_layer` while the block is built, `split_tensors`,
    `split_context`, one of `recompute_core` and `save_results`, and `after_allocation`. `update_state` is called after
    every step.
    """

    can_round_to_fp8: ClassVar[bool] = False  # it multiplies by its own matrices, in the recipe that `fp8` names
    fp8: Fp8Recipe | None = None

    def split_tensors(self, ranks: TensorRanks) -> nn.Module:
        """Adapt to tensor parallelism. Its parameters have already been narrowed as their specs declare."""
        return self

    def split_context(self, ranks: ContextRanks) -> None:
        """Adapt to holding only some positions of each sequence."""

    def recompute_core(self, recomputed: Wrapper) -> nn.Module:
        """Adapt to `recompute: selective`, by wrapping whatever saves much and is cheap to repeat."""
        return self

    def save_results(self, splits_context: bool) -> nn.Module:
        """Adapt to recomputation by operator, by marking the calls whose results are worth keeping.

        Calls are marked with `saving_result` (`model/kernels/selective_checkpoint.py`). `splits_context` says whether
        context parallelism is on.
        """
        return self

    def end_layer(self) -> None:
        """Adapt to being the last branch of a layer, whose output is only added to the residual stream.

        Nothing in the layer's backward pass needs that output, so recomputation need not produce it again.
        """

    def after_allocation(self, device: torch.device) -> None:
        """Make the constant tensors that it needs on the device."""

    def update_state(self, step: StepRecord, layer: int) -> None:
        """Change the tensors that it declared as states, after the optimizer's update."""


def part_modules(model: nn.Module) -> Iterator[PartModule]:
    return (module for module in model.modules() if isinstance(module, PartModule))


def replace_part_modules(model: nn.Module, replacement: Callable[[PartModule], nn.Module]) -> None:
    """Put what a function returns in the place of each `PartModule`, beginning with the innermost."""
    for name, child in list(model.named_children()):
        replace_part_modules(child, replacement)
        if isinstance(child, PartModule):
            model.register_module(name, replacement(child))
