"""A linear layer as tensor parallelism, FP8 and the zero-bubble schedule need it."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardsmith.config.values import Fp8Recipe
from shardsmith.model.kernels import fp8
from shardsmith.model.kernels.compiling import only_after
from shardsmith.model.kernels.matmul import affine, matmul
from shardsmith.model.layers import Linear
from shardsmith.model.weights import Weighted
from shardsmith.parallel.collectives import Group, all_gather, all_reduce, sum_parts, wait
from shardsmith.parallel.overlapping import gather_and_multiply, multiply_and_scatter


class _Manner(NamedTuple):
    group: Group | None  # with one, the weight is some of the outputs' rows, or with `splits_inputs` of the inputs'
    splits_inputs: bool
    scattered: bool  # the ranks have their own tokens on the side that the weight does not split
    may_fuse: bool  # `layout.async_tp`
    fp8: Fp8Recipe | None


def _weight_gradient(grad: Tensor, x: Tensor, recipe: Fp8Recipe | None) -> Tensor:
    return fp8.weight_gradient(grad, x, recipe) if recipe else matmul(grad.T, x)


def _output(x: Tensor, weight: Tensor, bias: Tensor | None, manner: _Manner) -> Tensor:
    group, splits_inputs, scattered, may_fuse, recipe = manner
    rounding = partial(fp8.output, weight=weight, name=recipe) if recipe else None
    if group and scattered and splits_inputs:
        y = multiply_and_scatter(x, weight.T, group, rounding, may_fuse)
    elif group and scattered:
        _, y = gather_and_multiply(x, weight.T, group, rounding, may_fuse)
    elif group and splits_inputs:
        y = wait(all_reduce(rounding(x) if rounding is not None else affine(x, weight, None), group))
    elif rounding is not None:
        y = rounding(x)
    else:
        return affine(x, weight, bias)
    return y if bias is None else y + bias


class _SplitLinear(torch.autograd.Function):
    """Where the outputs are split, the sum of the input's gradient travels while the weight's gradient is computed.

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
        manner: _Manner,
        input_tap: Tensor | None,
        output_tap: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.manner, ctx.has_bias, ctx.defers = manner, bias is not None, input_tap is not None
        return _output(x, weight, bias, manner)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (group, splits_inputs, scattered, may_fuse, recipe) = ctx.saved_tensors, ctx.manner
        rounding = partial(fp8.input_gradient, weight=weight, name=recipe) if recipe else None
        grad_bias, whole_x = grad.sum(0) if ctx.has_bias else None, x
        if group and scattered and splits_inputs:
            grad, grad_x = gather_and_multiply(grad, weight, group, rounding, may_fuse)
        elif group and scattered and ctx.defers:
            grad_x = multiply_and_scatter(grad, weight, group, rounding, may_fuse)
        elif group and not splits_inputs:
            gathering = all_gather(only_after(x, grad), group) if scattered else None
            summing = sum_parts(rounding(grad) if rounding is not None else matmul(grad, weight), group, scattered)
            whole_x, grad_x = x if gathering is None else wait(gathering), None
        else:
            grad_x = rounding(grad) if rounding is not None else matmul(grad, weight)
        grad_weight = None if ctx.defers else _weight_gradient(grad, whole_x, recipe)
        operands = (x.view_as(x), grad) if ctx.defers else (None, None)
        return wait(summing) if grad_x is None else grad_x, grad_weight, grad_bias, None, *operands


class SplitLinear(Weighted):
    """Takes the place of a `Linear` whose regions have been narrowed to this rank's part of its outputs or inputs."""

    weight: nn.Parameter
    bias: nn.Parameter | None

    def __init__(
        self, linear: Linear, group: Group | None = None, scattered: bool = False, may_fuse: bool = False
    ) -> None:
        super().__init__()
        self.group, self.scattered, self.may_fuse = group, scattered, may_fuse
        self.splits_inputs = group is not None and linear.regions["weight"][0].spec.split == 1
        self.fp8: Fp8Recipe | None = None
        self.taps: tuple[Tensor, ...] = ()  # see `parallel/deferring.py`
        for attribute in ("weight", "bias"):
            self.declare(attribute, linear.regions.get(attribute, []))

    def forward(self, x: Tensor) -> Tensor:
        weight, taps = (self.weight.detach(), self.taps) if self.taps else (self.weight, (None, None))
        manner = _Manner(self.group, self.splits_inputs, self.scattered, self.may_fuse, self.fp8)
        return _SplitLinear.apply(x, weight, self.bias, manner, *taps)

    def operand_shapes(self, stream_rows: int) -> list[tuple[int, int]]:
        """Of the input as it is saved, and of the output before any sum over ranks."""
        rows = stream_rows * (self.group.size if self.group and self.scattered else 1)
        width_out, width_in = self.weight.shape
        return [(rows if self.splits_inputs else stream_rows, width_in), (rows, width_out)]

    def weight_gradient(self, x: Tensor, grad: Tensor) -> Tensor:
        """From what the taps have received."""
        whole_x = wait(all_gather(x, self.group)) if self.group and len(x) < len(grad) else x
        return _weight_gradient(grad, whole_x, self.fp8)
