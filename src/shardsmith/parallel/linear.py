"""A linear layer as tensor parallelism, FP8 and the zero-bubble schedule need it."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardsmith.config.values import Fp8Recipe
from shardsmith.model.hooks import PartModule
from shardsmith.model.kernels import fp8
from shardsmith.model.kernels.compiling import only_after
from shardsmith.model.kernels.matmul import affine, matmul
from shardsmith.model.layers import Linear, SavedResult
from shardsmith.parallel.collectives import Group, all_gather, all_reduce, sum_parts, wait
from shardsmith.parallel.overlapping import gather_and_multiply, multiply_and_scatter


class _Options(NamedTuple):
    group: Group | None  # with one, the weight has some of the outputs, or with `splits_inputs` some of the inputs
    splits_inputs: bool
    scattered: bool  # the ranks have their own tokens on the side that the weight does not split
    may_fuse: bool  # `layout.async_tp`
    fp8: Fp8Recipe | None


def _weight_gradient(grad: Tensor, x: Tensor, recipe: Fp8Recipe | None) -> Tensor:
    return fp8.weight_gradient(grad, x, recipe) if recipe else matmul(grad.T, x)


def _output(x: Tensor, weight: Tensor, bias: Tensor | None, options: _Options) -> Tensor:
    """Compute the forward pass, with the collective that the split needs.

    A weight that has some of the inputs gives one term of the output, so the ranks sum theirs afterwards. A weight that
    has some of the outputs needs all tokens, so scattered ones are gathered first. The bias is added after any sum, so
    that it counts once.
    """
    group, splits_inputs, scattered, may_fuse, recipe = options
    fp8_matmul = partial(fp8.output, weight=weight, name=recipe) if recipe else None
    if group and scattered and splits_inputs:
        y = multiply_and_scatter(x, weight.T, group, fp8_matmul, may_fuse)
    elif group and scattered:
        _, y = gather_and_multiply(x, weight.T, group, fp8_matmul, may_fuse)
    elif group and splits_inputs:
        y = wait(all_reduce(fp8_matmul(x) if fp8_matmul is not None else affine(x, weight, None), group))
    elif fp8_matmul is not None:
        y = fp8_matmul(x)
    else:
        return affine(x, weight, bias)
    return y if bias is None else y + bias


class _SplitLinear(torch.autograd.Function):
    """A linear layer whose communication overlaps its matmuls.

    Where the outputs are split, the sum of the input's gradient travels while the weight's gradient is computed.

    A scattered input is saved as it came, and gathered again, which the compiler must neither merge with the first
    gather nor move into the forward pass.
    With taps, the weight's gradient is not computed: its two operands leave as the taps' gradients.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: _Options,
        input_tap: Tensor | None,
        output_tap: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.options = options
        ctx.has_bias = bias is not None
        ctx.defers = input_tap is not None
        return _output(x, weight, bias, options)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        group, splits_inputs, scattered, may_fuse, recipe = ctx.options
        fp8_matmul = partial(fp8.input_gradient, weight=weight, name=recipe) if recipe else None
        grad_bias = grad.sum(0) if ctx.has_bias else None

        whole_x = x
        grad_x = None
        if group and scattered and splits_inputs:
            # The forward pass scattered the output, so its gradient is gathered.
            grad, grad_x = gather_and_multiply(grad, weight, group, fp8_matmul, may_fuse)
        elif group and scattered and ctx.defers:
            # No weight gradient is computed now for the sum to hide behind, so it overlaps with its own matmul.
            grad_x = multiply_and_scatter(grad, weight, group, fp8_matmul, may_fuse)
        elif group and not splits_inputs:
            # Each rank has a term of the input's gradient. Their sum starts here, and is waited for at the end.
            gathering = all_gather(only_after(x, grad), group) if scattered else None
            summing = sum_parts(fp8_matmul(grad) if fp8_matmul is not None else matmul(grad, weight), group, scattered)
            if gathering is not None:
                whole_x = wait(gathering)
        else:
            # Nothing has to travel: there is no group, or this rank has the whole gradient of the output.
            grad_x = fp8_matmul(grad) if fp8_matmul is not None else matmul(grad, weight)

        grad_weight = None if ctx.defers else _weight_gradient(grad, whole_x, recipe)
        tapped = (x.view_as(x), grad) if ctx.defers else (None, None)
        if grad_x is None:
            grad_x = wait(summing)
        return grad_x, grad_weight, grad_bias, None, *tapped


class SplitLinear(PartModule):
    """Takes the place of a `Linear`, whose regions may have been narrowed to this rank's outputs or inputs.

    With no `group` it is not split at all, and serves only FP8 or deferred weight gradients. `scattered` is
    `layout.sequence_parallel`, and `may_fuse` is `layout.async_tp`.
    """

    can_round_to_fp8 = True
    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self, linear: Linear, group: Group | None = None, scattered: bool = False, may_fuse: bool = False
    ) -> None:
        super().__init__()
        self.group = group
        self.scattered = scattered
        self.may_fuse = may_fuse
        self.splits_inputs = group is not None and linear.weight_spec.split == 1
        self.priority = linear.priority
        self.taps: tuple[Tensor, ...] = ()  # see `parallel/deferring.py`
        for attribute in ("weight", "bias"):
            self.declare(attribute, linear.regions.get(attribute, []))

    def forward(self, x: Tensor) -> Tensor:
        options = _Options(
            group=self.group,
            splits_inputs=self.splits_inputs,
            scattered=self.scattered,
            may_fuse=self.may_fuse,
            fp8=self.fp8,
        )
        if self.taps:
            return _SplitLinear.apply(x, self.weight.detach(), self.bias, options, *self.taps)
        return _SplitLinear.apply(x, self.weight, self.bias, options, None, None)

    def save_results(self, splits_context: bool) -> nn.Module:
        return SavedResult(self, self.priority)

    def operand_shapes(self, stream_rows: int) -> list[tuple[int, int]]:
        """Return the shapes of the input as it is saved, and of the output before any sum over ranks.

        These are the shapes of the two taps. `stream_rows` is the number of tokens in the block's input on this rank.
        """
        all_rows = stream_rows
        if self.group and self.scattered:
            all_rows *= self.group.size
        width_out, width_in = self.weight.shape
        return [(all_rows if self.splits_inputs else stream_rows, width_in), (all_rows, width_out)]

    def weight_gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        """Compute the weight's gradient from the operands that the taps have received."""
        if self.group and len(x) < len(grad):  # x was saved scattered
            x = wait(all_gather(x, self.group))
        return _weight_gradient(grad, x, self.fp8)
