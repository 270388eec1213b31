"""PyTorch's flash attention on fp32 copies, for long sequences on a CPU that lacks 16-bit instructions.

The copies last only for the call: what is kept for the backward pass stays in 16 bits.
"""

from typing import Any

import torch
from torch import Tensor

from shardsmith.model.kernels.compiling import opaque


def _widened(x: Tensor) -> Tensor:
    """(batch, seq, heads, dim) -> (batch, heads, seq, dim), in fp32."""
    return x.to(torch.float32, memory_format=torch.contiguous_format).transpose(1, 2)


def _narrowed(x: Tensor, like: Tensor) -> Tensor:
    return like.new_empty(like.shape).copy_(x.transpose(1, 2))


def _log_sums(query: Tensor) -> Tensor:
    return query.new_empty(query.shape[:3], dtype=torch.float32)


@opaque(like=lambda query, *_: [query.new_empty(query.shape), _log_sums(query)])
def _widened_flash_forward(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    mixed, log_sums = flash(*map(_widened, (query, key, value)), is_causal=True)
    return [_narrowed(mixed, query), log_sums.transpose(1, 2).contiguous()]


@opaque(like=lambda _, *saved: [x.new_empty(x.shape) for x in saved[:3]])
def _widened_flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, mixed: Tensor, log_sums: Tensor
) -> list[Tensor]:
    flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    operands = map(_widened, (grad, query, key, value, mixed))
    grads = flash(*operands, log_sums.transpose(1, 2), dropout_p=0.0, is_causal=True)
    return [_narrowed(its_grad, x) for its_grad, x in zip(grads, (query, key, value), strict=True)]


class _WidenedFlash(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mixed, log_sums = _widened_flash_forward(query, key, value)
        ctx.save_for_backward(query, key, value, mixed, log_sums)
        return mixed

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(_widened_flash_backward(grad, *ctx.saved_tensors))


def widened_flash_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Attend causally over (batch, seq, heads, dim), with no mask or dropout, and values as wide as the keys."""
    return _WidenedFlash.apply(query, key, value)
