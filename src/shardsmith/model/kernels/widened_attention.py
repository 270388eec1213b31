"""PyTorch's flash attention on fp32 copies, for long sequences on a CPU that lacks 16-bit instructions.

The copies last only for the call: what is saved for the backward pass stays in 16 bits.
"""

from typing import Any

import torch
from torch import Tensor

from shardsmith.model.kernels.compiling import opaque


def _widened(x: Tensor) -> Tensor:
    """Copy an operand into fp32, in the kernel's order: (batch, seq, heads, dim) -> (batch, heads, seq, dim)."""
    return x.to(torch.float32, memory_format=torch.contiguous_format).transpose(1, 2)


def _narrowed(x: Tensor, like: Tensor) -> Tensor:
    """Copy a result of the kernel back into the type and the order of `like`. This undoes `_widened`."""
    return like.new_empty(like.shape).copy_(x.transpose(1, 2))


def _fake_forward(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    return [query.new_empty(query.shape), query.new_empty(query.shape[:3], dtype=torch.float32)]


@opaque(like=_fake_forward)
def _widened_flash_forward(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    """Return the output, and each query's log-sum-exp of its scores as (batch, seq, heads) in fp32."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    output, log_sums = flash(_widened(query), _widened(key), _widened(value), is_causal=True)
    return [_narrowed(output, like=query), log_sums.transpose(1, 2).contiguous()]


def _fake_backward(grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Tensor) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (query, key, value)]


@opaque(like=_fake_backward)
def _widened_flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, output: Tensor, log_sums: Tensor
) -> list[Tensor]:
    """Return the gradients of the query, the key and the value."""
    flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    # The fp32 copies have no names, so that they are freed before the gradients are narrowed.
    grad_query, grad_key, grad_value = flash_backward(
        _widened(grad),
        _widened(query),
        _widened(key),
        _widened(value),
        _widened(output),
        log_sums.transpose(1, 2),
        dropout_p=0.0,
        is_causal=True,
    )
    return [_narrowed(grad_query, like=query), _narrowed(grad_key, like=key), _narrowed(grad_value, like=value)]


class _WidenedFlash(torch.autograd.Function):
    """Causal flash attention that computes in fp32 and saves its 16-bit operands."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, log_sums = _widened_flash_forward(query, key, value)
        ctx.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(_widened_flash_backward(grad, *ctx.saved_tensors))


def widened_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend causally over (batch, seq, heads, dim), with no mask or dropout, and values as wide as the keys."""
    return _WidenedFlash.apply(query, key, value)
