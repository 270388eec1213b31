"""Expert parallelism: each rank holds some of the experts, and tokens travel to theirs and back."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardsmith.architecture.kernels import EXPERT_CHUNKS
from shardsmith.model.experts import Experts, Meanwhile
from shardsmith.model.kernels.keeping import ALWAYS, kept
from shardsmith.model.kernels.permuting import Fan, count_choices, fan_in, sorting
from shardsmith.parallel import dispatch
from shardsmith.parallel.collectives import Group
from shardsmith.parallel.dispatch import Counts, Delivery, InFlight, delivery, read_tables, receive, send


class ExpertUnit(nn.Module):
    """What FSDP shards over other ranks than the rest of a block.

    Its hooks would break the block's graph, so the unit is called around the whole block, and not the experts in it.
    """

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, block: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return block(*inputs)


class OwnExperts(nn.Module):
    """All the experts, where they are a unit of their own."""

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.local = ExpertUnit(experts)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor, meanwhile: Meanwhile) -> Tensor:
        return self.local.experts(x, chosen, weights, counts, meanwhile)


class RemoteExperts(OwnExperts):
    """This rank's share of a group's experts. A token is sent once for each expert that it chose."""

    def __init__(self, experts: Experts, group: Group) -> None:
        super().__init__(experts)
        self._group = group
        for attribute, regions in list(experts.regions.items()):
            share = len(regions) // group.size
            experts.declare(attribute, regions[group.rank * share :][:share])

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor, meanwhile: Meanwhile) -> Tensor:
        """As `Experts`, over all the group's experts."""
        num_chunks = 1 if meanwhile else EXPERT_CHUNKS
        plans = kept(ALWAYS, self._plan, chosen, len(counts), num_chunks)
        going = [kept(ALWAYS, send, plan.way, tokens) for plan, tokens in zip(plans, x.chunk(num_chunks), strict=True)]
        for step in meanwhile[:1]:
            step()
        returning = [self._multiply(plan, going.pop(0)) for plan in plans]
        for step in meanwhile[1:]:
            step()
        mixed = [
            self._combine(plan, returning.pop(0), its_weights)
            for plan, its_weights in zip(plans, weights.chunk(num_chunks), strict=True)
        ]
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def _multiply(self, plan: Delivery, going: InFlight) -> InFlight:
        """Receive rows, pass them through this rank's experts, and send the results back."""
        return self.local.experts.multiply(receive(plan.way, going), plan.runs, partial(send, plan.way.back()))

    def _combine(self, plan: Delivery, returning: InFlight, weights: Tensor) -> Tensor:
        """Receive the results of the rows that this rank sent, and add up each token's."""
        return fan_in(receive(plan.way.back(), returning), cast(Fan, plan.way.picking), weights)

    def count(self, chunks: tuple[Tensor, ...], experts: int) -> tuple[Counts, ...]:
        """Tell the group what the `chunks` of this rank's tokens chose. Returns the counts of each exchange of rows."""
        by_chunk = [count_choices(chosen[None], experts).view(self._group.size, -1) for chosen in chunks]
        outgoing = torch.stack(by_chunk, 1)
        return (Counts(outgoing, dispatch.exchange_counts(outgoing, self._group)),)

    def _plan(self, chosen: Tensor, experts: int, num_chunks: int) -> tuple[Any, ...]:
        chunks = chosen.chunk(num_chunks)
        (counts,) = self.count(chunks, experts)
        pickings = _sorted_by_expert(chunks, experts)  # queued before the host waits
        (table,) = read_tables(counts)
        return tuple(
            delivery(self._group, picking, counts.incoming[:, number], *counts.parse(table[number]))
            for number, picking in enumerate(pickings)
        )


def _sorted_by_expert(chunks: tuple[Tensor, ...], experts: int) -> list[Fan]:
    """Return `Fan.sorted_by` of each chunk's choices, from a single sort."""
    keys = torch.cat([chosen + number * experts for number, chosen in enumerate(chunks)])
    order, inverse = sorting(keys, len(chunks) * experts)
    fans, start = [], 0
    for chosen in chunks:
        own = slice(start, start + chosen.numel())
        fans.append(Fan(slot_of_row=order[own] - start, row_of_slot=(inverse[own] - start).view(chosen.shape)))
        start = own.stop
    return fans
