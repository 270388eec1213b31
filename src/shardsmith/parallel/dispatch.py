"""Sends rows to the ranks of their experts, and their results back, so that other work can run while they travel.

An exchange is an all-to-all in two halves: `send` starts it and `receive` waits for it. The backward pass mirrors them.
The gradients start on their way in `receive`'s backward pass, and are waited for in `send`'s.

The number of rows that each rank gets depends on the data, so the ranks first exchange counts (`RowCounts`).

A row is a copy of a token for one expert that it chose. A `Fan` (`model/kernels/permuting.py`) maps tokens to their
rows and back. A chunk is one of the parts into which a rank cuts its tokens, so that one can travel while the experts
work on another.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardsmith.model.kernels.grouped import Runs, read_counts
from shardsmith.model.kernels.permuting import Fan, inverse_permutation
from shardsmith.model.kernels.selective_checkpoint import SAVE_ALWAYS, saving_result
from shardsmith.parallel.collectives import Group, all_to_all, start_uneven_exchange, wait


class ExchangeSizes(NamedTuple):
    """The numbers of rows that this rank sends and receives in one exchange."""

    sent: Tensor  # (ranks,), on the host: to each rank of the group
    received: Tensor  # (ranks,), on the host: from each rank
    num_sent: int  # in all
    num_received: int

    def swapped(self) -> "ExchangeSizes":
        """Return the sizes of the same exchange in the opposite direction."""
        return ExchangeSizes(
            sent=self.received, received=self.sent, num_sent=self.num_received, num_received=self.num_sent
        )


class Route(NamedTuple):
    """The route of rows: they are picked from the sender's tokens, exchanged, and put in the receiver's order."""

    group_name: str
    sizes: ExchangeSizes
    picking: Fan | None  # None sends the rows as they are
    placing: Fan | None  # a permutation, so each token has one slot. None leaves the rows as they arrive

    def back(self) -> "Route":
        """Return the route on which each row's result gets back to the sender, in the order in which the rows left."""
        undo_placing = None
        if self.placing is not None:
            undo_placing = Fan(
                slot_of_row=self.placing.row_of_slot[:, 0], row_of_slot=self.placing.slot_of_row[:, None]
            )
        return Route(group_name=self.group_name, sizes=self.sizes.swapped(), picking=undo_placing, placing=None)


class InFlight(NamedTuple):
    """Rows that have been sent, and not yet waited for."""

    grad_link: Tensor  # has no memory. It joins `send` to `receive` in autograd's graph, and carries the gradients back
    pending: Tensor  # the rows that will arrive


class _Departure(torch.autograd.Function):
    """The sending half of an exchange, for autograd.

    The forward pass only makes the `grad_link`. The backward pass waits for the gradients that `_Arrival` has sent.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, num_sent: int, *picking_fields: Any) -> Tensor:
        ctx.save_for_backward(*picking_fields)
        return x.new_zeros(()).expand(num_sent, x.shape[1])

    @staticmethod
    def backward(ctx: Any, pending_grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = wait(pending_grad)
        picking = Fan(*ctx.saved_tensors)
        if picking.row_of_slot is None:  # the rows were sent as they were
            grad_x = grad
        elif picking.row_of_slot.shape[1] == 1:  # one slot a token, so there is nothing to add up
            grad_x = grad.index_select(0, picking.row_of_slot[:, 0])
        else:
            grad_x = picking.sum_by_token(grad)
        return grad_x, None, None, None, None


class _Arrival(torch.autograd.Function):
    """The receiving half of an exchange, for autograd.

    The forward pass puts the arrived rows in order. The backward pass starts to send their gradients, and gives the
    pending result to `_Departure` as the gradient of the `grad_link`.
    """

    @staticmethod
    def forward(
        ctx: Any,
        grad_link: Tensor,
        arrived: Tensor,
        order: Tensor | None,
        inverse_order: Tensor | None,
        sent: Tensor,
        received: Tensor,
        group_name: str,
    ) -> Tensor:
        ctx.save_for_backward(inverse_order, sent, received)
        ctx.num_sent = grad_link.shape[0]
        ctx.group_name = group_name
        if order is None:
            return arrived.view_as(arrived)
        return arrived.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inverse_order, sent, received = ctx.saved_tensors
        # The gradients go the other way, so this rank now receives as many rows as it sent.
        pending_grad = start_uneven_exchange(grad, inverse_order, ctx.num_sent, sent, received, ctx.group_name)
        return pending_grad, None, None, None, None, None, None


def send_without_gradient(way: Route, x: Tensor) -> Tensor:
    """Start to send x's rows. `wait` turns the result into the rows that arrive, in the order of their senders."""
    picks = None if way.picking is None else way.picking.token_of_row
    sizes = way.sizes
    return start_uneven_exchange(x, picks, sizes.num_received, sizes.received, sizes.sent, way.group_name)


def send(way: Route, x: Tensor) -> InFlight:
    """Start to send the rows of x, which is (tokens, width).

    Whatever runs from here until `receive` hides the rows' travel, and its backward pass hides that of their gradients.
    """
    pending = send_without_gradient(way, x.detach())
    picking_fields = (None, None, None) if way.picking is None else way.picking
    grad_link = _Departure.apply(x, way.sizes.num_sent, *picking_fields)
    return InFlight(grad_link=grad_link, pending=pending)


def receive(way: Route, in_flight: InFlight) -> Tensor:
    """Wait for the rows that `send` started, and return them in the receiver's order: (num_received, width)."""
    order = None
    inverse_order = None
    if way.placing is not None:
        order = way.placing.slot_of_row
        inverse_order = way.placing.row_of_slot[:, 0]
    arrived = saving_result(SAVE_ALWAYS, wait, in_flight.pending)
    sizes = way.sizes
    return _Arrival.apply(
        in_flight.grad_link, arrived, order, inverse_order, sizes.sent, sizes.received, way.group_name
    )


def exchange_counts(outgoing: Tensor, group: Group) -> Tensor:
    """Trade counts that are indexed by their receiver for counts that are indexed by their sender."""
    return wait(all_to_all(outgoing, group))


class RowCounts(NamedTuple):
    """How many rows an exchange moves for each chunk of tokens. The counts are on the device.

    The receiver sorts its rows into buckets: one for each of its experts, or a single one for the tokens it relays.
    """

    outgoing: Tensor  # (receiving rank, chunk, the receiver's buckets)
    incoming: Tensor  # (sending rank, chunk, this rank's buckets)

    def table(self) -> Tensor:
        """Return all that the host needs, as one row for each chunk. The sums are made here, so that it makes none."""
        sent = self.outgoing.sum(2).T  # (chunk, rank)
        received = self.incoming.sum(2).T
        num_sent = sent.sum(1, keepdim=True)  # (chunk, 1)
        num_received = received.sum(1, keepdim=True)
        by_bucket = self.incoming.sum(0)  # (chunk, bucket)
        return torch.cat([sent, received, num_sent, num_received, by_bucket], 1)

    def parse(self, row: Tensor) -> tuple[ExchangeSizes, Tensor]:
        """Take apart a row of `table` on the host: the exchange's sizes, and the rows that arrive in each bucket."""
        ranks, _, buckets = self.incoming.shape
        sent, received, total_sent, total_received, by_bucket = row.split([ranks, ranks, 1, 1, buckets])
        num_sent: Any = total_sent.item()  # in a compiled graph these two are symbols, so they are not cast to int
        num_received: Any = total_received.item()
        sizes = ExchangeSizes(sent=sent, received=received, num_sent=num_sent, num_received=num_received)
        return sizes, by_bucket


def read_tables(*exchanges: RowCounts) -> tuple[Tensor, ...]:
    """Return each exchange's `table` on the host.

    No token is dropped, so the sizes vary and the host has to wait for them. It waits once for all the exchanges.
    """
    tables = [counts.table() for counts in exchanges]
    on_host = read_counts(torch.cat(tables, 1))
    return on_host.split([table.shape[1] for table in tables], 1)


def _order_by_expert(incoming: Tensor, num_rows: int) -> Fan:
    """Return the permutation that takes rows from the order (sender, expert) into the order (expert, sender).

    `incoming` counts the rows, as (sender, expert). Each such run of rows moves as a whole, so nothing needs sorting.
    """
    # Where each run ends before and after the move. Both list the runs in the order (expert, sender).
    source_ends = incoming.flatten().cumsum(0).view(incoming.shape).T.flatten()
    target_ends = incoming.T.flatten().cumsum(0)

    targets = torch.arange(num_rows, device=incoming.device)
    run_of_target = torch.searchsorted(target_ends, targets, right=True)
    # All rows of a run move by the same distance, which is the distance between its two ends.
    sources = targets + (source_ends - target_ends)[run_of_target]
    return Fan(slot_of_row=sources, row_of_slot=inverse_permutation(sources)[:, None])


class Delivery(NamedTuple):
    """The route of a chunk's rows to their experts, and the runs that the rows make there."""

    way: Route
    runs: Runs


def plan_delivery(
    group: Group, picking: Fan, incoming: Tensor, sizes: ExchangeSizes, host_expert_counts: Tensor
) -> Delivery:
    """Plan one chunk's exchange.

    `incoming` counts the rows for this rank as (sender, expert), on the device. `host_expert_counts` counts them by
    expert alone, on the host.
    """
    placing = _order_by_expert(incoming, sizes.num_received)
    way = Route(group_name=group.name, sizes=sizes, picking=picking, placing=placing)
    return Delivery(way=way, runs=Runs.of(incoming.sum(0), host_expert_counts))
