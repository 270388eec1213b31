"""Copies tokens into rows in the order of their experts, and sums those rows back into tokens.

Both passes only gather. Autograd's own backward pass of a gather adds into zeros, which on an accelerator takes atomics
and so does not repeat its rounding.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


def inverse_permutation(order: Tensor) -> Tensor:
    """Return the permutation that undoes `order`, so that `inverse[order[i]]` is i."""
    return torch.empty_like(order).scatter_(0, order, torch.arange(order.shape[0], device=order.device))


def sort_order(keys: Tensor, num_keys: int) -> tuple[Tensor, Tensor]:
    """Return the permutation that stably sorts keys from 0 to `num_keys` - 1, and its inverse."""
    # An accelerator's radix sort makes a pass, of several launches, for each byte of a key.
    if num_keys <= 2**8:
        dtype = torch.uint8
    elif num_keys <= 2**15:
        dtype = torch.int16
    else:
        dtype = torch.int32
    order = keys.flatten().to(dtype).argsort(stable=True)
    return order, inverse_permutation(order)


def count_choices(chosen: Tensor, experts: int) -> Tensor:
    """Count how often each group of tokens chose each expert: (groups, ...) -> (groups, experts)."""
    choices = chosen.flatten(1)
    return choices.new_zeros(len(choices), experts).scatter_add_(1, choices, torch.ones_like(choices))


def _zero_empty_slots(by_slot: Tensor, slot_mask: Tensor) -> Tensor:
    """Zero the entries of `by_slot` where the boolean `slot_mask` is false. Both are (tokens, top_k)."""
    return by_slot * slot_mask


class Fan(NamedTuple):
    """The map between tokens and the rows that are copied from them.

    Each token has `top_k` slots, one for each of its choices, and a row is made for each slot that is filled.

    For example, if two tokens chose the experts [[2, 0], [1, 2]], their slots are numbered [[0, 1], [2, 3]]. Sorted by
    expert, `slot_of_row` is [1, 2, 0, 3], and `row_of_slot` is [[2, 0], [1, 3]]. Slots are empty only where tokens
    travel by way of relays (`parallel/relay.py`).
    """

    slot_of_row: Tensor  # (rows,): token x top_k + the slot's number
    row_of_slot: Tensor  # (tokens, top_k); an empty slot names row 0
    is_filled: Tensor | None = None  # (tokens, top_k); None where all slots are filled

    @classmethod
    def sorted_by(cls, keys: Tensor, num_keys: int) -> "Fan":
        """Make a row for every slot, in the order of their keys, which are (tokens, top_k)."""
        order, inverse = sort_order(keys, num_keys)
        return cls(slot_of_row=order, row_of_slot=inverse.view(keys.shape))

    @classmethod
    def of_filled(cls, keys: Tensor, num_keys: int, rows: int) -> "Fan":
        """Make the `rows` of the filled slots, in the order of their keys. The key `num_keys` marks an empty slot."""
        order, inverse = sort_order(keys, num_keys + 1)
        is_filled = keys < num_keys
        slot_of_row = order.index_select(0, torch.arange(rows, device=keys.device))  # the empty slots are sorted last
        row_of_slot = _zero_empty_slots(inverse.view(keys.shape), is_filled)
        return cls(slot_of_row=slot_of_row, row_of_slot=row_of_slot, is_filled=is_filled)

    @property
    def token_of_row(self) -> Tensor:
        """The token that each row is a copy of, as (rows,)."""
        top_k = self.row_of_slot.shape[1]
        return self.slot_of_row // top_k

    def sum_by_token(self, rows: Tensor, weights: Tensor | None = None) -> Tensor:
        """Add up each token's rows, with no gradient: (rows, width) -> (tokens, width).

        Each row is first multiplied by its slot's entry of `weights`, which are (tokens, top_k).
        """
        if self.is_filled is not None:
            weights = self.is_filled.to(rows.dtype) if weights is None else _zero_empty_slots(weights, self.is_filled)
        if not torch.compiler.is_compiling():  # one kernel, which never stores the gathered rows
            return functional.embedding_bag(self.row_of_slot, rows, mode="sum", per_sample_weights=weights)
        by_slot = rows[self.row_of_slot]  # (tokens, top_k, width)
        if weights is not None:
            by_slot = by_slot * weights[..., None]
        return by_slot.sum(1)


class _FanOut(torch.autograd.Function):
    """Copies tokens into rows. It takes a `Fan` field by field, since autograd sees only tensors passed directly."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *fan_fields: Any) -> Tensor:
        ctx.save_for_backward(*fan_fields)
        return x.index_select(0, Fan(*fan_fields).token_of_row)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        fan = Fan(*ctx.saved_tensors)
        return fan.sum_by_token(grad), None, None, None


class _FanIn(torch.autograd.Function):
    """Sums weighted rows into tokens. It takes a `Fan` field by field, as `_FanOut` does."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weights: Tensor | None, *fan_fields: Any) -> Tensor:
        saved_rows = None if weights is None else rows  # only the weights' gradient needs the rows
        ctx.save_for_backward(saved_rows, weights, *fan_fields)
        return Fan(*fan_fields).sum_by_token(rows, weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weights, *fan_fields = ctx.saved_tensors
        fan = Fan(*fan_fields)
        grad_rows = grad.index_select(0, fan.token_of_row)  # (rows, width)
        if weights is None:
            return grad_rows, None, None, None, None

        grad_weights = (grad_rows * rows).sum(1)[fan.row_of_slot]  # (tokens, top_k)
        if fan.is_filled is not None:
            grad_weights = _zero_empty_slots(grad_weights, fan.is_filled)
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
