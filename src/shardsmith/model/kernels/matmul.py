"""Matmuls, in the type that the device multiplies fastest."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.devices.kernels import kernels_for, on_cpu


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """Return the type in which to multiply this tensor: its own, or fp32 on a CPU without 16-bit instructions.

    There, fp32 gives the same sums as the emulation of 16 bits does, three times sooner.
    """
    is_emulated = tensor.dtype in kernels_for(tensor).emulated_types
    return torch.float32 if is_emulated else tensor.dtype


def compiles_each_shape(tensor: Tensor) -> bool:
    """Tell whether a matmul of this tensor builds a kernel for every new shape.

    oneDNN does so for 16-bit matmuls on the CPU, and that takes longer than a small matmul.
    """
    return on_cpu(tensor) and matmul_dtype(tensor) != torch.float32


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in the operands' type, computed in their `matmul_dtype`."""
    dtype = matmul_dtype(left)
    if dtype == left.dtype:
        return left @ right
    product = left.to(dtype) @ right.to(dtype)
    return product.to(left.dtype)


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return `x @ weight.T + bias`, computed in x's `matmul_dtype`. Where autograd is recording, use `linear`."""
    dtype = matmul_dtype(x)
    if dtype == x.dtype:
        return functional.linear(x, weight, bias)
    result = functional.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))
    return result.to(x.dtype)


class _WidenedLinear(torch.autograd.Function):
    """A linear layer that multiplies in fp32 but saves its 16-bit operands. Autograd would save their fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return affine(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = matmul(grad, weight)
        grad_weight = matmul(grad.T, x)
        grad_bias = grad.sum(0) if ctx.needs_input_grad[2] else None
        return grad_x, grad_weight, grad_bias


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Apply a linear layer: x of (tokens, in) and a weight of (out, in) -> (tokens, out)."""
    if matmul_dtype(x) == x.dtype:
        return functional.linear(x, weight, bias)
    return _WidenedLinear.apply(x, weight, bias)
