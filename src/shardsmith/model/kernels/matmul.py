"""Matmuls, in the type that the device multiplies fastest."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.devices.kernels import kernels_for, on_cpu


def matmul_dtype(tensor: Tensor) -> torch.dtype:
    """A CPU without 16-bit instructions gets fp32: the same sums as its emulation gives, three times sooner."""
    widen = tensor.dtype in kernels_for(tensor).emulated_types
    return torch.float32 if widen else tensor.dtype


def compiles_each_shape(tensor: Tensor) -> bool:
    """oneDNN builds a kernel for every new shape of a 16-bit matmul, which takes longer than a small matmul."""
    return on_cpu(tensor) and matmul_dtype(tensor) != torch.float32


def matmul(left: Tensor, right: Tensor) -> Tensor:
    dtype = matmul_dtype(left)
    return left @ right if dtype == left.dtype else (left.to(dtype) @ right.to(dtype)).to(left.dtype)


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = matmul_dtype(x)
    if dtype == x.dtype:
        return functional.linear(x, weight, bias)
    return functional.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)).to(x.dtype)


class _WidenedLinear(torch.autograd.Function):
    """Saves the 16-bit operands, where autograd would save their fp32 copies."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return affine(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        return matmul(grad, weight), matmul(grad.T, x), grad.sum(0) if ctx.needs_input_grad[2] else None


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """x: (tokens, in); weight: (out, in)."""
    if matmul_dtype(x) == x.dtype:
        return functional.linear(x, weight, bias)
    return _WidenedLinear.apply(x, weight, bias)
