"""Expert parallelism: each rank holds some of the experts, and tokens travel to theirs and back."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from shardsmith.model.experts import Experts, Meanwhile, Moe, count_choices, sorting, sum_copies, weighted_sum
from shardsmith.model.kernels.grouped import read_counts
from shardsmith.model.kernels.keeping import ALWAYS, kept
from shardsmith.parallel.collectives import Group, all_to_all, start_uneven_exchange, wait

CHUNKS = 2  # of tokens, where no shared experts fill the time. Each one more is another pass over the weights


class ExpertUnit(nn.Module):
    """What FSDP shards over other ranks than the rest of a block.

    Its hooks would break the block's graph, so the unit is called around the whole block, and not the experts in it.
    """

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, block: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return block(*inputs)


def exchange_counts(outgoing: Tensor, group: Group) -> Tensor:
    return wait(all_to_all(outgoing, group))


class _Way(NamedTuple):
    """Of a chunk's rows: they are picked from the sender's, exchanged, and put in the order that the receiver needs."""

    group: str
    copies: int
    picks: Tensor  # a permutation of `copies` of each of the sender's rows
    unpicks: Tensor  # its inverse
    places: Tensor  # a permutation of those that arrive
    unplaces: Tensor
    sent: Tensor  # on the host: the rows to each rank
    received: Tensor

    def back(self) -> "_Way":
        return _Way(self.group, 1, self.unplaces, self.places, self.unpicks, self.picks, self.received, self.sent)


class _Departure(torch.autograd.Function):
    """Gives a tensor without memory, whose gradient is on its way from `_Arrival`, and is waited for here."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, unpicks: Tensor, copies: int) -> Tensor:
        ctx.save_for_backward(unpicks)
        ctx.copies = copies
        return x.new_zeros(()).expand(unpicks.shape[0], x.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return sum_copies(wait(grad).index_select(0, *ctx.saved_tensors), ctx.copies), None, None


class _Arrival(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tap: Tensor, x: Tensor, places: Tensor, unplaces: Tensor, sent: Tensor, received: Tensor, group: str
    ) -> Tensor:
        ctx.save_for_backward(unplaces, sent, received)
        ctx.rows, ctx.group = tap.shape[0], group
        return x.index_select(0, places)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        unplaces, sent, received = ctx.saved_tensors
        pending = start_uneven_exchange(grad, unplaces, ctx.rows, sent, received, ctx.group)
        return pending, None, None, None, None, None, None


def _send(way: _Way, x: Tensor) -> tuple[Tensor, Tensor]:
    """What runs from here until `_receive` hides the rows' travel, and its backward pass that of their gradients."""
    picks = way.picks // way.copies if way.copies > 1 else way.picks
    pending = start_uneven_exchange(x.detach(), picks, way.places.shape[0], way.received, way.sent, way.group)
    return _Departure.apply(x, way.unpicks, way.copies), pending


def _receive(way: _Way, tap: Tensor, pending: Tensor) -> Tensor:
    return _Arrival.apply(tap, kept(ALWAYS, wait, pending), way.places, way.unplaces, way.sent, way.received, way.group)


class OwnExperts(nn.Module):
    """All the experts, where they are a unit of their own."""

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.local = ExpertUnit(experts)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor, meanwhile: Meanwhile) -> Tensor:
        return self.local.experts(x, chosen, weights, counts, meanwhile)


class RemoteExperts(OwnExperts):
    def __init__(self, experts: Experts, group: Group) -> None:
        super().__init__(experts)
        self._group = group
        for attribute, regions in list(experts.regions.items()):
            share = len(regions) // group.size
            experts.declare(attribute, regions[group.rank * share :][:share])

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor, meanwhile: Meanwhile) -> Tensor:
        """As `Experts`, over all the group's experts."""
        chunks = 1 if meanwhile else CHUNKS
        plans = kept(ALWAYS, self._plan, chosen, len(counts), chunks)
        ways = [_Way(self._group.name, chosen.shape[1], *tensors) for tensors, _, _ in plans]
        going = [kept(ALWAYS, _send, way, rows) for way, rows in zip(ways, x.chunk(chunks), strict=True)]
        for step in meanwhile[:1]:
            step()
        multiply, returning = self.local.experts.multiply, []
        for way, (_, mine, mine_on_host) in zip(ways, plans, strict=True):
            returning.append(multiply(_receive(way, *going.pop(0)), mine, mine_on_host, partial(_send, way.back())))
        for step in meanwhile[1:]:
            step()
        parts = zip(ways, weights.chunk(chunks), strict=True)
        mixed = [weighted_sum(_receive(way.back(), *returning.pop(0)), part) for way, part in parts]
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def _plan(self, chosen: Tensor, experts: int, chunks: int) -> tuple[Any, ...]:
        """For each chunk: the tensors of its `_Way`, and my experts' counts on the device and on the host."""
        group, parts = self._group, chosen.chunk(chunks)
        counts = [count_choices(part[None], experts).view(group.size, -1) for part in parts]
        outgoing = torch.stack(counts, 1)  # (rank, chunk, its expert)
        incoming = exchange_counts(outgoing, group)  # (rank, chunk, my expert)
        # No token is dropped, so the sizes vary, and the host has to wait for them: once, for all that it needs.
        sizes = [outgoing.sum(2).T, incoming.sum(2).T, mine := incoming.sum(0), incoming.sum((0, 2))[:, None]]
        on_host, plans = read_counts(torch.cat(sizes, 1)), []
        for number, part in enumerate(parts):
            sent, received, mine_on_host, total = on_host[number].split([size.shape[1] for size in sizes])
            rows: Any = total.item()
            ends = incoming[:, number].flatten().cumsum(0)
            runs = torch.searchsorted(ends, torch.arange(rows, device=chosen.device), right=True)
            plans.append(((*sorting(part), *sorting(runs % mine.shape[1]), sent, received), mine[number], mine_on_host))
        return tuple(plans)


def apply_expert_parallel(model: nn.Module, group: Group | None) -> None:
    for moe in [module for module in model.modules() if isinstance(module, Moe)]:
        moe.register_module("experts", RemoteExperts(moe.experts, group) if group else OwnExperts(moe.experts))
