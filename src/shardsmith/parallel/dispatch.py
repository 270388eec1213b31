"""Sending rows to other ranks and their results back, so that other work can run while they travel, in both passes."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardsmith.model.kernels.grouped import Runs, read_counts
from shardsmith.model.kernels.keeping import ALWAYS, kept
from shardsmith.model.kernels.permuting import Fan, inverse_permutation
from shardsmith.parallel.collectives import Group, all_to_all, start_uneven_exchange, wait


class Sizes(NamedTuple):
    """The rows of one exchange. The first two are on the host, with an entry for each rank of the group."""

    sent: Tensor
    received: Tensor
    num_sent: int
    num_received: int


class Way(NamedTuple):
    """How rows travel: they are picked from the sender's, exchanged, and put in the order that the receiver needs."""

    group: str
    sizes: Sizes
    picking: Fan | None  # None sends the rows as they are
    placing: Fan | None  # with one slot a token, so a permutation. None leaves them as they arrive

    def back(self) -> "Way":
        """Return the way on which each row's result gets back to the sender, in the order in which the rows left."""
        sent, received, num_sent, num_received = self.sizes
        sizes = Sizes(sent=received, received=sent, num_sent=num_received, num_received=num_sent)
        if self.placing is None:
            return Way(self.group, sizes, picking=None, placing=None)
        unplacing = Fan(slot_of_row=self.placing.row_of_slot[:, 0], row_of_slot=self.placing.slot_of_row[:, None])
        return Way(self.group, sizes, picking=unplacing, placing=None)


class InFlight(NamedTuple):
    tap: Tensor  # has no memory; the gradients come back through it
    pending: Tensor


class _Departure(torch.autograd.Function):
    """Gives a tensor without memory, whose gradient is on its way from `_Arrival`, and is waited for here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, num_sent: int, *picking: Any) -> Tensor:
        ctx.save_for_backward(*picking)
        return x.new_zeros(()).expand(num_sent, x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, picking = wait(grad), Fan(*ctx.saved_tensors)
        if picking.row_of_slot is None:
            grad_x = grad
        elif picking.row_of_slot.shape[1] == 1:
            grad_x = grad.index_select(0, picking.row_of_slot[:, 0])
        else:
            grad_x = picking.sum_by_token(grad)
        return grad_x, None, None, None, None


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        tap: Tensor,
        x: Tensor,
        places: Tensor | None,
        unplaces: Tensor | None,
        sent: Tensor,
        received: Tensor,
        group: str,
    ) -> Tensor:
        ctx.save_for_backward(unplaces, sent, received)
        ctx.rows, ctx.group = tap.shape[0], group
        return x.view_as(x) if places is None else x.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unplaces, sent, received = ctx.saved_tensors
        pending = start_uneven_exchange(grad, unplaces, ctx.rows, sent, received, ctx.group)
        return pending, None, None, None, None, None, None


def start(way: Way, x: Tensor) -> Tensor:
    """Start x's rows on their way, with no gradient. `wait` gives them in the order of their senders."""
    picks = None if way.picking is None else way.picking.token_of_row
    return start_uneven_exchange(x, picks, way.sizes.num_received, way.sizes.received, way.sizes.sent, way.group)


def send(way: Way, x: Tensor) -> InFlight:
    """What runs from here until `receive` hides the rows' travel, and its backward pass that of their gradients."""
    pending = start(way, x.detach())
    picking = (None, None, None) if way.picking is None else way.picking
    return InFlight(tap=_Departure.apply(x, way.sizes.num_sent, *picking), pending=pending)


def receive(way: Way, in_flight: InFlight) -> Tensor:
    places = unplaces = None
    if way.placing is not None:
        places, unplaces = way.placing.slot_of_row, way.placing.row_of_slot[:, 0]
    arrived = kept(ALWAYS, wait, in_flight.pending)
    return _Arrival.apply(in_flight.tap, arrived, places, unplaces, way.sizes.sent, way.sizes.received, way.group)


def exchange_counts(outgoing: Tensor, group: Group) -> Tensor:
    """Trade counts that are indexed by their receiver for counts that are indexed by their sender."""
    return wait(all_to_all(outgoing, group))


class Counts(NamedTuple):
    """How many rows one exchange has, on the device, for each chunk of tokens. A kind is an expert, or a token."""

    outgoing: Tensor  # (rank, chunk, the receiver's kinds)
    incoming: Tensor  # (rank, chunk, this rank's kinds)

    def table(self) -> Tensor:
        """Return all that the host needs, as one row for each chunk. The sums are made here, so that it makes none."""
        sent, received = self.outgoing.sum(2).T, self.incoming.sum(2).T
        totals = [sizes.sum(1, keepdim=True) for sizes in (sent, received)]
        return torch.cat([sent, received, *totals, self.incoming.sum(0)], 1)

    def parse(self, row: Tensor) -> tuple[Sizes, Tensor]:
        """Take apart a row of `table` on the host: the exchange's sizes, and the rows that arrive of each kind."""
        ranks, _, kinds = self.incoming.shape
        sent, received, num_sent, num_received, by_kind = row.split([ranks, ranks, 1, 1, kinds])
        totals: Any = num_sent.item(), num_received.item()
        return Sizes(sent, received, *totals), by_kind


def read_tables(*counts: Counts) -> tuple[Tensor, ...]:
    """Return each one's `table` on the host. No token is dropped, so the sizes vary, and the host waits: once."""
    tables = [one.table() for one in counts]
    return read_counts(torch.cat(tables, 1)).split([table.shape[1] for table in tables], 1)


def by_expert(incoming: Tensor, rows: int) -> Fan:
    """Return the permutation that takes rows from the order (sender, expert) into the order (expert, sender).

    `incoming` counts them, as (sender, expert). Each such run moves as a whole, so nothing needs sorting.
    """
    ends_as_arrived = incoming.flatten().cumsum(0).view(incoming.shape).T.flatten()
    ends_as_wanted = incoming.T.flatten().cumsum(0)
    wanted = torch.arange(rows, device=incoming.device)
    runs = torch.searchsorted(ends_as_wanted, wanted, right=True)
    places = wanted + (ends_as_arrived - ends_as_wanted)[runs]
    return Fan(slot_of_row=places, row_of_slot=inverse_permutation(places)[:, None])


class Delivery(NamedTuple):
    """The way of a chunk's rows to their experts, and the runs that they make there."""

    way: Way
    runs: Runs


def delivery(group: Group, picking: Fan, incoming: Tensor, sizes: Sizes, by_expert_on_host: Tensor) -> Delivery:
    """`incoming` counts the chunk's rows for this rank, as (sender, expert)."""
    way = Way(group.name, sizes, picking, placing=by_expert(incoming, sizes.num_received))
    return Delivery(way, Runs.of(incoming.sum(0), by_expert_on_host))
