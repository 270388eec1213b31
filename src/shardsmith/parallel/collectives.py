"""Collectives on plain tensors, along their first dimension, and their forms with gradients.

They are PyTorch's functional collectives, so torch.compile can trace them. Each starts its work and returns at once;
`wait` gives the result. Going through DTensor instead would triple a small model's step in host overhead.
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_ops = torch.ops._c10d_functional


@dataclass(frozen=True)
class Group:
    name: str
    size: int
    rank: int

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Group":
        return cls(group.group_name, group.size(), group.rank())


def has_peers() -> bool:
    """False in a rehearsal, where what is received means nothing."""
    return dist.get_backend() != "fake"


def wait(pending: Tensor) -> Tensor:
    return _ops.wait_tensor(pending)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    return _ops.all_reduce(x.contiguous(), "sum", group.name)


def all_reduce_in_place(x: Tensor, group: Group) -> Tensor:
    return _ops.all_reduce_(x, "sum", group.name)


def all_gather(x: Tensor, group: Group) -> Tensor:
    return _ops.all_gather_into_tensor(x.contiguous(), group.size, group.name)


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    return _ops.reduce_scatter_tensor(x.contiguous(), "sum", group.size, group.name)


def all_to_all(x: Tensor, group: Group, received: list[int], sent: list[int]) -> Tensor:
    """`received` and `sent` count the rows from and to each rank."""
    return _ops.all_to_all_single(x.contiguous(), received, sent, group.name)


def sum_parts(x: Tensor, group: Group, scatter: bool) -> Tensor:
    """Every rank's term of a sum -> the sum, or with `scatter` this rank's rows of it."""
    return reduce_scatter(x, group) if scatter else all_reduce(x, group)


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, scattered: bool) -> Tensor:
        ctx.group, ctx.scattered = group, scattered
        return wait(all_gather(x, group)) if scattered else x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return wait(sum_parts(grad, ctx.group, ctx.scattered)), None, None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, scattered: bool) -> Tensor:
        ctx.group, ctx.scattered = group, scattered
        return wait(sum_parts(x, group, scattered))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return wait(all_gather(grad, ctx.group)) if ctx.scattered else grad, None, None


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, received: list[int], sent: list[int]) -> Tensor:
        ctx.group, ctx.received, ctx.sent = group, received, sent
        return wait(all_to_all(x, group, received, sent))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return wait(all_to_all(grad, ctx.group, ctx.sent, ctx.received)), None, None, None


def enter(x: Tensor, group: Group, scattered: bool) -> Tensor:
    """Begins work that each rank does a part of, on all rows of x. Before it, the rows may be `scattered`."""
    return _Enter.apply(x, group, scattered)


def leave(x: Tensor, group: Group, scattered: bool) -> Tensor:
    """Ends such work, by summing the ranks' parts."""
    return _Leave.apply(x, group, scattered)


def exchange(x: Tensor, group: Group, received: list[int], sent: list[int]) -> Tensor:
    return _Exchange.apply(x, group, received, sent)
