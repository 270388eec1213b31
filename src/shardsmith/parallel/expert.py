"""Expert parallelism: each rank holds some of the experts, and tokens travel to the experts they chose and back."""

from collections.abc import Callable
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from shardsmith.architecture.kernels import EXPERT_CHUNKS
from shardsmith.model.experts import Experts, Meanwhile
from shardsmith.model.kernels.permuting import Fan, count_choices, fan_in, sort_order
from shardsmith.model.kernels.selective_checkpoint import SAVE_ALWAYS, saving_result
from shardsmith.parallel import dispatch
from shardsmith.parallel.collectives import Group
from shardsmith.parallel.dispatch import Delivery, InFlight, RowCounts, plan_delivery, read_tables, receive, send


class ExpertUnit(nn.Module):
    """The FSDP unit of a block's experts, which is sharded over other ranks than the rest of the block.

    FSDP's hooks would break the block's compiled graph. So the unit is called around the whole block, and not around
    the experts in it.
    """

    def __init__(self, experts: Experts) -> None:
        super().__init__()
        self.experts = experts

    def forward(self, block: Callable[..., Tensor], *inputs: Any) -> Tensor:
        return block(*inputs)


class OwnExperts(nn.Module):
    """All of a layer's experts on this rank, as an FSDP unit of their own. No token has to travel.

    This is for a layout without expert parallelism, in which fewer ranks split an expert than split the rest of the
    block. More ranks then hold each expert's weights, so FSDP shards them over another mesh.
    """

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
        # The regions are in the order of their experts, so an equal slice of them is this rank's experts.
        for attribute, regions in list(experts.regions.items()):
            regions_per_rank = len(regions) // group.size
            first = group.rank * regions_per_rank
            experts.declare(attribute, regions[first : first + regions_per_rank])

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor, meanwhile: Meanwhile) -> Tensor:
        """Return the weighted sum of each token's experts' outputs, whichever ranks of the group hold those experts.

        x: (tokens, hidden); chosen and weights: (tokens, top_k); counts: (experts,). The two steps of `meanwhile` run
        while the rows go out and while they come back. Without them, one chunk of tokens travels while the experts
        work on another.
        """
        num_chunks = 1 if meanwhile else EXPERT_CHUNKS
        plans = saving_result(SAVE_ALWAYS, self._plan, chosen, len(counts), num_chunks)
        outbound = [
            saving_result(SAVE_ALWAYS, send, plan.way, tokens)
            for plan, tokens in zip(plans, x.chunk(num_chunks), strict=True)
        ]
        if meanwhile:
            meanwhile[0]()

        # Each chunk is popped from its list, so that its buffer is freed as soon as it has been used.
        returning = [self._run_experts(plan, outbound.pop(0)) for plan in plans]
        if meanwhile:
            meanwhile[1]()

        outputs = []
        for plan, chunk_weights in zip(plans, weights.chunk(num_chunks), strict=True):
            outputs.append(self._combine(plan, returning.pop(0), chunk_weights))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _run_experts(self, plan: Delivery, outbound: InFlight) -> InFlight:
        """Receive rows, pass them through this rank's experts, and start to send the results back."""
        return self.local.experts.multiply(receive(plan.way, outbound), plan.runs, partial(send, plan.way.back()))

    def _combine(self, plan: Delivery, returning: InFlight, weights: Tensor) -> Tensor:
        """Receive the results of the rows that this rank sent, and add up each token's, times their `weights`."""
        results = receive(plan.way.back(), returning)
        return fan_in(results, cast(Fan, plan.way.picking), weights)

    def count(self, chunks: tuple[Tensor, ...], num_experts: int) -> tuple[RowCounts, ...]:
        """Tell the group what the `chunks` of this rank's tokens chose. Returns the counts of each exchange of rows."""
        by_chunk = [count_choices(chosen[None], num_experts).view(self._group.size, -1) for chosen in chunks]
        outgoing = torch.stack(by_chunk, 1)  # (rank, chunk, that rank's experts)
        incoming = dispatch.exchange_counts(outgoing, self._group)
        return (RowCounts(outgoing=outgoing, incoming=incoming),)

    def _plan(self, chosen: Tensor, num_experts: int, num_chunks: int) -> tuple[Any, ...]:
        """Return the `Delivery` of each chunk of tokens. The host waits once here, for the counts."""
        chunks = chosen.chunk(num_chunks)
        (counts,) = self.count(chunks, num_experts)
        pickings = _sorted_by_expert(chunks, num_experts)  # queued before the host waits
        (table,) = read_tables(counts)
        plans = []
        for index, picking in enumerate(pickings):
            incoming = counts.incoming[:, index]
            sizes, host_expert_counts = counts.parse(table[index])
            plans.append(plan_delivery(self._group, picking, incoming, sizes, host_expert_counts))
        return tuple(plans)


def _sorted_by_expert(chunks: tuple[Tensor, ...], num_experts: int) -> list[Fan]:
    """Return `Fan.sorted_by` of each chunk's choices, from a single sort by (chunk, expert)."""
    keys = torch.cat([chosen + index * num_experts for index, chosen in enumerate(chunks)])
    order, inverse = sort_order(keys, len(chunks) * num_experts)
    fans = []
    start = 0
    for chosen in chunks:
        end = start + chosen.numel()
        slot_of_row = order[start:end] - start
        row_of_slot = (inverse[start:end] - start).view(chosen.shape)
        fans.append(Fan(slot_of_row=slot_of_row, row_of_slot=row_of_slot))
        start = end
    return fans
