"""Collectives on plain tensors, along their first dimension, and their forms with gradients.

Each starts its work and returns at once; `wait` gives the result. They are PyTorch's functional collectives, which
torch.compile can trace; going through DTensor instead would triple a small model's step in host overhead. On the CPU
they are direct transfers, since gloo's own take several round trips and a hand-over to another thread.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardsmith.devices.kernels import on_cpu
from shardsmith.model.kernels.compiling import opaque

_ops = torch.ops._c10d_functional
_SMALL_BYTES = 2**18  # below this, round trips cost more than sending each rank's whole term to every other

Pending = Tensor | Callable[[], Tensor]


@dataclass(frozen=True)
class Group:
    name: str
    size: int
    rank: int
    handle: dist.ProcessGroup = field(compare=False)

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Group":
        return cls(group.group_name, group.size(), group.rank(), group)


class Trade(dist.Work):
    """`sent` and `received` have a tensor for every other rank, starting with the next one."""

    def __init__(self, sent: Sequence[Tensor], received: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        super().__init__()
        self._held, self._transfers = (sent, received), []
        peers = [(group.rank() + step) % group.size() for step in range(1, group.size())]
        self._transfers += [group.recv([tensor], peer, 0) for tensor, peer in zip(received, peers, strict=True)]
        self._transfers += [group.send([tensor], peer, 0) for tensor, peer in zip(sent, peers, strict=True)]

    def wait(self, timeout: Any = None) -> bool:
        while self._transfers:
            self._transfers.pop().wait()
        self._held = (), ()
        return True


def own_and_others(whole: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Sequence[Tensor]]:
    parts, rank = whole.view(group.size(), -1).unbind(), group.rank()
    return parts[rank], parts[rank + 1 :] + parts[:rank]


def _is_direct(x: Tensor) -> bool:
    return on_cpu(x) and not torch.compiler.is_compiling()


def _traded(sent: Sequence[Tensor], received: Sequence[Tensor], group: Group, result: Callable[[], Tensor]) -> Pending:
    trade = Trade(sent, received, group.handle)

    def finish() -> Tensor:
        trade.wait()
        return result()

    return finish


def wait(pending: Pending) -> Tensor:
    return _ops.wait_tensor(pending) if isinstance(pending, Tensor) else pending()


def all_reduce(x: Tensor, group: Group) -> Pending:
    """Every rank gets the same bits."""
    x = x.contiguous()
    if _is_direct(x) and group.size == 2:
        other = torch.empty_like(x)
        return _traded([x], [other], group, lambda: other.add_(x))
    if _is_direct(x) and x.nbytes < _SMALL_BYTES:
        terms = all_gather(x[None], group)
        return lambda: wait(terms).sum(0)
    return _ops.all_reduce(x, "sum", group.name)


def all_reduce_in_place(x: Tensor, group: Group) -> Tensor:
    return _ops.all_reduce_(x, "sum", group.name)


def all_gather(x: Tensor, group: Group) -> Pending:
    if not _is_direct(x):
        return _ops.all_gather_into_tensor(x.contiguous(), group.size, group.name)
    whole = x.new_empty(group.size * len(x), *x.shape[1:])
    own, others = own_and_others(whole, group.handle)
    own.view_as(x).copy_(x)
    return _traded([own] * len(others), others, group, lambda: whole)


def reduce_scatter(x: Tensor, group: Group) -> Pending:
    if not _is_direct(x):
        return _ops.reduce_scatter_tensor(x.contiguous(), "sum", group.size, group.name)
    own, others = own_and_others(x.contiguous(), group.handle)
    terms = [x.new_empty(len(x) // group.size, *x.shape[1:]) for _ in others]
    return _traded(others, terms, group, lambda: reduce(Tensor.add_, [*terms, own.view_as(terms[0])]))


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """x has a row for each rank."""
    return _ops.all_to_all_single(x.contiguous(), [1] * group.size, [1] * group.size, group.name)


def sum_parts(x: Tensor, group: Group, scatter: bool) -> Pending:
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
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return wait(all_to_all(x, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return wait(all_to_all(grad, ctx.group)), None


@opaque(like=lambda x, picks, rows, *_: x.new_empty(rows, *x.shape[1:]))
def start_uneven_exchange(
    x: Tensor, picks: Tensor | None, rows: int, received: Tensor, sent: Tensor, group: str
) -> Tensor:
    """Sends `x[picks]`, or all of x, and is `Pending`. `received` and `sent`, on the host, count each rank's rows.

    In a graph each count would be a symbol of its own, hundreds of them. This way only the sum of the former, `rows`,
    is one. The rows are copied in here, since the compiler would reuse a buffer of its own while that still travels.
    """
    own = x.clone(memory_format=torch.contiguous_format) if picks is None else x.index_select(0, picks)
    return _ops.all_to_all_single(own, received.tolist(), sent.tolist(), group)


def enter(x: Tensor, group: Group, scattered: bool) -> Tensor:
    """Begins work that each rank does a part of, on all rows of x. Before it, the rows may be `scattered`."""
    return _Enter.apply(x, group, scattered)


def leave(x: Tensor, group: Group, scattered: bool) -> Tensor:
    """Ends such work, by summing the ranks' parts."""
    return _Leave.apply(x, group, scattered)


def exchange(x: Tensor, group: Group) -> Tensor:
    """A row for each rank -> a row from each."""
    return _Exchange.apply(x, group)
