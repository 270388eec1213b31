"""Expert parallelism: each rank holds some of the experts, and tokens travel to theirs and back."""

import torch
from torch import Tensor, nn

from shardsmith.model.experts import Experts, Moe, inverse_permutation
from shardsmith.parallel.collectives import Group, all_to_all, exchange, has_peers, wait


class RemoteExperts(nn.Module):
    def __init__(self, experts: Experts, group: Group) -> None:
        super().__init__()
        self.local, self._group, self._has_peers = experts, group, has_peers()
        for attribute, regions in list(experts.regions.items()):
            share = len(regions) // group.size
            experts.declare(attribute, regions[group.rank * share :][:share])

    def forward(self, x: Tensor, counts: Tensor) -> Tensor:
        """As `Experts`, over all the group's experts."""
        one_each = [1] * self._group.size
        outgoing = counts.view(self._group.size, -1)  # (rank, its expert)
        incoming = wait(all_to_all(outgoing, self._group, one_each, one_each))  # (rank, my expert)
        if not self._has_peers:  # they would all route as this rank does
            incoming = outgoing[self._group.rank].expand_as(outgoing)
        # No token is dropped, so the sizes vary, and the host has to wait for them.
        sent, received = torch.stack([outgoing.sum(1), incoming.sum(1)]).tolist()
        arrived = exchange(x, self._group, received, sent)
        experts = torch.arange(incoming.shape[1], device=x.device).repeat(self._group.size)
        order = experts.repeat_interleave(incoming.flatten(), output_size=len(arrived)).argsort(stable=True)
        done = self.local(arrived.index_select(0, order), incoming.sum(0))
        return exchange(done.index_select(0, inverse_permutation(order)), self._group, sent, received)


def apply_expert_parallel(model: nn.Module, group: Group) -> None:
    for moe in [module for module in model.modules() if isinstance(module, Moe)]:
        moe.register_module("experts", RemoteExperts(moe.experts, group))
