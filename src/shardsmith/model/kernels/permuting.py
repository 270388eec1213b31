"""Putting rows in the order of their experts, and back.

Both passes only gather. Autograd's own backward pass of a gather adds into zeros, which on an accelerator takes atomics
and so does not repeat its rounding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


def inverse_permutation(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


def sorting(keys: Tensor, num_keys: int) -> tuple[Tensor, Tensor]:
    """Return the permutation that stably sorts keys from 0 to `num_keys` - 1, and its inverse."""
    # An accelerator's radix sort makes a pass, of several launches, for each byte of a key.
    dtype = torch.int32
    if num_keys <= 2**8:
        dtype = torch.uint8
    elif num_keys <= 2**15:
        dtype = torch.int16
    order = keys.flatten().to(dtype).argsort(stable=True)
    return order, inverse_permutation(order)


def count_choices(chosen: Tensor, experts: int) -> Tensor:
    """Count how often each run of tokens chose each expert: (runs, ...) -> (runs, experts)."""
    choices = chosen.flatten(1)
    return choices.new_zeros(len(choices), experts).scatter_add_(1, choices, torch.ones_like(choices))


class Fan(NamedTuple):
    """Each token has `top_k` slots, and a row is made for each slot that is filled. This says which row is whose."""

    slot_of_row: Tensor  # (rows,): token x top_k + the slot's number
    row_of_slot: Tensor  # (tokens, top_k); an empty slot names row 0
    is_filled: Tensor | None = None  # (tokens, top_k); None where all are

    @classmethod
    def sorted_by(cls, keys: Tensor, num_keys: int) -> "Fan":
        """Make a row for every slot, in the order of their keys, which are (tokens, top_k)."""
        order, inverse = sorting(keys, num_keys)
        return cls(slot_of_row=order, row_of_slot=inverse.view(keys.shape))

    @classmethod
    def of_filled(cls, keys: Tensor, num_keys: int, rows: int) -> "Fan":
        """Make the `rows` of the filled slots, in the order of their keys. The key `num_keys` marks an empty slot."""
        order, inverse = sorting(keys, num_keys + 1)
        is_filled = keys < num_keys
        return cls(
            slot_of_row=order.index_select(0, torch.arange(rows, device=keys.device)),
            row_of_slot=inverse.view(keys.shape) * is_filled,
            is_filled=is_filled,
        )

    @property
    def token_of_row(self) -> Tensor:
        return self.slot_of_row // self.row_of_slot.shape[1]

    def sum_by_token(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Add up each token's rows, with no gradient: (rows, width) -> (tokens, width). `weights` are by slot."""
        if self.is_filled is not None:
            weights = self.is_filled.to(rows.dtype) if weights is None else weights * self.is_filled
        if not torch.compiler.is_compiling():  # one kernel, which never stores the gathered rows
            return functional.embedding_bag(self.row_of_slot, rows, mode="sum", per_sample_weights=weights)
        by_slot = rows[self.row_of_slot]  # (tokens, top_k, width)
        if weights is not None:
            by_slot = by_slot * weights[..., None]
        return by_slot.sum(1)


class _FanOut(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, *fan: Any) -> Tensor:
        ctx.save_for_backward(*fan)
        return x.index_select(0, Fan(*fan).token_of_row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return Fan(*ctx.saved_tensors).sum_by_token(grad), None, None, None


class _FanIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, *fan: Any) -> Tensor:
        ctx.save_for_backward(None if weights is None else rows, weights, *fan)
        return Fan(*fan).sum_by_token(rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, *parts = ctx.saved_tensors
        fan = Fan(*parts)
        grad_rows = grad.index_select(0, fan.token_of_row)
        if weights is None:
            return grad_rows, None, None, None, None
        grad_weights = (grad_rows * rows).sum(1)[fan.row_of_slot]
        if fan.is_filled is not None:
            grad_weights = grad_weights * fan.is_filled
        weight_of_row = weights.flatten().index_select(0, fan.slot_of_row)
        return grad_rows.mul_(weight_of_row[:, None]), grad_weights, None, None, None


def fan_out(x: Tensor, fan: Fan) -> Tensor:
    """Copy each token into its rows: (tokens, width) -> (rows, width)."""
    return _FanOut.apply(x, fan.slot_of_row, fan.row_of_slot, fan.is_filled)


def fan_in(rows: Tensor, fan: Fan, weights: Tensor | None = None) -> Tensor:
    """Add up each token's rows, times their `weights` of (tokens, top_k): (rows, width) -> (tokens, width)."""
    if weights is not None:
        weights = weights.to(rows.dtype)
    return _FanIn.apply(rows, weights, fan.slot_of_row, fan.row_of_slot, fan.is_filled)
