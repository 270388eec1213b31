"""Collectives on plain tensors, along their first dimension, and their forms with gradients.

Each starts its work and returns at once; `wait` gives the result. They are PyTorch's functional collectives, which
torch.compile can trace; going through DTensor instead would triple a small model's step in host overhead. On the CPU
they are direct transfers, since gloo's own take several round trips and a hand-over to another thread.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from shardsmith.devices.kernels import on_cpu
from shardsmith.model.kernels.compiling import opaque

_ops = torch.ops._c10d_functional
_TAG = 0  # of every direct transfer. They are matched by their order
_SMALL_BYTES = 2**18  # below this, round trips cost more than sending each rank's whole term to every other

# A result that is on its way: the tensor of a functional collective, or a function that finishes direct transfers.
Pending = Tensor | Callable[[], Tensor]


@dataclass(frozen=True)
class Group:
    """A process group, with its name, its size and this process's rank as plain values that torch.compile can read."""

    name: str
    size: int
    rank: int
    handle: dist.ProcessGroup = field(compare=False)

    @classmethod
    def of(cls, group: dist.ProcessGroup) -> "Group":
        return cls(name=group.group_name, size=group.size(), rank=group.rank(), handle=group)


class Trade(dist.Work):
    """Direct transfers, in which this rank sends a tensor to every other rank of a group and receives one from each.

    `sent` and `received` list the peers starting with the next rank, and wrapping around.
    """

    def __init__(self, sent: Sequence[Tensor], received: Sequence[Tensor], group: dist.ProcessGroup) -> None:
        super().__init__()
        self._buffers = (sent, received)  # these must stay alive until the transfers are done
        peers = [(group.rank() + step) % group.size() for step in range(1, group.size())]
        receives = [group.recv([tensor], peer, _TAG) for tensor, peer in zip(received, peers, strict=True)]
        sends = [group.send([tensor], peer, _TAG) for tensor, peer in zip(sent, peers, strict=True)]
        self._transfers = receives + sends

    def wait(self, timeout: Any = None) -> bool:
        """Wait for all the transfers, and let go of their tensors."""
        while self._transfers:
            self._transfers.pop().wait()
        self._buffers = ((), ())
        return True


def split_by_rank(whole: Tensor, group: dist.ProcessGroup) -> tuple[Tensor, Sequence[Tensor]]:
    """Split a tensor into a flat view for each rank. Returns this rank's, and the peers' in `Trade`'s order."""
    parts = whole.view(group.size(), -1).unbind()
    rank = group.rank()
    return parts[rank], parts[rank + 1 :] + parts[:rank]


def add_in_place(terms: Sequence[Tensor]) -> Tensor:
    """Add all the terms, in their order, into the first one, and return that."""
    total = terms[0]
    for term in terms[1:]:
        total.add_(term)
    return total


def _is_direct(x: Tensor) -> bool:
    """Tell whether x travels by direct transfers, and not by a functional collective."""
    return on_cpu(x) and not torch.compiler.is_compiling()


def _start_trade(
    sent: Sequence[Tensor], received: Sequence[Tensor], group: Group, make_result: Callable[[], Tensor]
) -> Pending:
    """Start direct transfers. `wait` will finish them, and then call `make_result`."""
    trade = Trade(sent, received, group.handle)

    def finish() -> Tensor:
        trade.wait()
        return make_result()

    return finish


def wait(pending: Pending) -> Tensor:
    """Wait for a collective to finish, and return its result."""
    if isinstance(pending, Tensor):
        return _ops.wait_tensor(pending)
    return pending()


def all_reduce(x: Tensor, group: Group) -> Pending:
    """Start to sum x over the ranks. Every rank gets the same bits."""
    x = x.contiguous()
    # A sum of two terms is the same in either order, so two ranks can just swap theirs.
    if _is_direct(x) and group.size == 2:
        peer_term = torch.empty_like(x)
        return _start_trade([x], [peer_term], group, lambda: peer_term.add_(x))
    if _is_direct(x) and x.nbytes < _SMALL_BYTES:
        terms = all_gather(x[None], group)
        return lambda: wait(terms).sum(0)
    return _ops.all_reduce(x, "sum", group.name)


def all_reduce_in_place(x: Tensor, group: Group) -> Tensor:
    """Start to sum x over the ranks, into x itself."""
    return _ops.all_reduce_(x, "sum", group.name)


def all_gather(x: Tensor, group: Group) -> Pending:
    """Start to gather all ranks' rows of x: (rows, ...) -> (ranks x rows, ...)."""
    if not _is_direct(x):
        return _ops.all_gather_into_tensor(x.contiguous(), group.size, group.name)
    whole = x.new_empty(group.size * len(x), *x.shape[1:])
    own_part, peer_parts = split_by_rank(whole, group.handle)
    own_part.view_as(x).copy_(x)
    return _start_trade([own_part] * len(peer_parts), peer_parts, group, lambda: whole)


def reduce_scatter(x: Tensor, group: Group) -> Pending:
    """Start to sum x over the ranks, each of which gets its own rows: (ranks x rows, ...) -> (rows, ...)."""
    if not _is_direct(x):
        return _ops.reduce_scatter_tensor(x.contiguous(), "sum", group.size, group.name)
    own_term, terms_for_peers = split_by_rank(x.contiguous(), group.handle)
    received = [x.new_empty(len(x) // group.size, *x.shape[1:]) for _ in terms_for_peers]

    def add_up() -> Tensor:
        return add_in_place([*received, own_term.view_as(received[0])])

    return _start_trade(terms_for_peers, received, group, add_up)


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """Start to send row i of x to rank i. The result has a row from each rank."""
    rows_per_rank = [1] * group.size
    return _ops.all_to_all_single(x.contiguous(), rows_per_rank, rows_per_rank, group.name)


def sum_parts(x: Tensor, group: Group, scatter: bool) -> Pending:
    """Start to sum x over the ranks. Each gets the whole sum, or with `scatter` only its own rows of it."""
    return reduce_scatter(x, group) if scatter else all_reduce(x, group)


class _Enter(torch.autograd.Function):
    """Gathers the rows if they are scattered. Its backward pass sums the ranks' gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, scattered: bool) -> Tensor:
        ctx.group = group
        ctx.scattered = scattered
        if scattered:
            return wait(all_gather(x, group))
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return wait(sum_parts(grad, ctx.group, ctx.scattered)), None, None


class _Leave(torch.autograd.Function):
    """Sums the ranks' terms. Its backward pass gathers the gradient's rows if they are scattered."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, scattered: bool) -> Tensor:
        ctx.group = group
        ctx.scattered = scattered
        return wait(sum_parts(x, group, scattered))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        grad_x = wait(all_gather(grad, ctx.group)) if ctx.scattered else grad
        return grad_x, None, None


class _Exchange(torch.autograd.Function):
    """An all-to-all, whose backward pass is the same all-to-all."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group) -> Tensor:
        ctx.group = group
        return wait(all_to_all(x, group))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return wait(all_to_all(grad, ctx.group)), None


@opaque(like=lambda x, picks, num_received, *_: x.new_empty(num_received, *x.shape[1:]))
def start_uneven_exchange(
    x: Tensor, picks: Tensor | None, num_received: int, received: Tensor, sent: Tensor, group_name: str
) -> Tensor:
    """Start an all-to-all of the rows `x[picks]`, or of all of x. The result is `Pending`.

    `received` and `sent` are (ranks,), on the host, and count the rows that come from and go to each rank.

    In a compiled graph each count would be a symbol of its own, hundreds of them. As an opaque operator, this has only
    one: `num_received`, the sum of `received`. The rows are copied in here, since the compiler would reuse a buffer of
    its own while that still travels.
    """
    outgoing = x.clone(memory_format=torch.contiguous_format) if picks is None else x.index_select(0, picks)
    return _ops.all_to_all_single(outgoing, received.tolist(), sent.tolist(), group_name)


def enter(x: Tensor, group: Group, scattered: bool) -> Tensor:
    """Enter a tensor parallel region, in which each rank does a part of the work on all rows of x.

    With `scattered`, which is sequence parallelism, each rank has only its own rows outside the region.

    The backward pass sums the ranks' gradients of x. Without `scattered`, the forward pass sends nothing.
    """
    return _Enter.apply(x, group, scattered)


def leave(x: Tensor, group: Group, scattered: bool) -> Tensor:
    """Leave a tensor parallel region by summing the ranks' x. With `scattered`, each rank gets only its own rows.

    Without `scattered`, the backward pass sends nothing, since every rank has the whole gradient of the sum.
    """
    return _Leave.apply(x, group, scattered)


def exchange(x: Tensor, group: Group) -> Tensor:
    """Send row i of x to rank i, and return a row from each rank. Gradients flow back the same way."""
    return _Exchange.apply(x, group)
