"""The ranks as a device mesh. Tensor parallel ranks are neighbours, as they talk most; pipeline ranks are farthest."""

import math
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardsmith.config.layout import Layout
from shardsmith.parallel.collectives import Group


class Relay(NamedTuple):
    """The ranks of an expert parallel group, by node."""

    across: Group  # those in this rank's place, one in each node
    within: Group  # those in this rank's node


class Mesh:
    """Every rank must build it, and call its methods, in the same order: they create process groups."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        self.layout, self._device_type = layout, device_type
        rest, self.tp_rank = divmod(dist.get_rank(), layout.tp)
        rest, self.cp_rank = divmod(rest, layout.cp)
        self.pp_rank, self.dp_rank = divmod(rest, layout.dp)

        # Weights are the same over dp and cp alike, so ZeRO and the experts both draw on all dp x cp ranks.
        ranks, shards = layout.dp * layout.cp, layout.num_shards
        dense = self._view(replicate=ranks // shards, shard=shards, tp=layout.tp)
        self.fsdp, self.tp, self.pp = (
            dense["replicate", "shard"],
            Group.of(dense.get_group("tp")),
            dense.get_group("pp"),
        )
        self._ranks = dense.mesh
        self.cp = None
        if layout.cp > 1:
            self.cp = Group.of(self._view(dp=layout.dp, cp=layout.cp, tp=layout.tp).get_group("cp"))
        self.ep, self.expert_fsdp = None, self.fsdp
        self.relay: Relay | None = None
        self.has_expert_units = layout.ep > 1 or layout.expert_parts < layout.tp  # other ranks hold them than the rest
        if self.has_expert_units:
            shards *= layout.tp // layout.expert_parts if shards > 1 else 1
            shards //= math.gcd(shards, layout.ep)
            replicas = layout.expert_ranks // layout.ep // shards
            sparse = self._view(replicate=replicas, shard=shards, ep=layout.ep, tp=layout.expert_parts)
            self.ep = Group.of(sparse.get_group("ep")) if layout.ep > 1 else None
            self.expert_fsdp = sparse["replicate", "shard"]
        if layout.ep_nodes > 1:
            groups, per_node = layout.expert_ranks // layout.ep, layout.ep // layout.ep_nodes
            by_node = self._view(ep_group=groups, across=layout.ep_nodes, within=per_node, tp=layout.expert_parts)
            self.relay = Relay(Group.of(by_node.get_group("across")), Group.of(by_node.get_group("within")))

    def _view(self, **stage_axes: int) -> DeviceMesh:
        """The same ranks, with those of a stage arranged as `stage_axes`."""
        axes = {"pp": self.layout.pp, **stage_axes}
        return init_device_mesh(self._device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))

    def neighbours(self, count: int) -> Group:
        """This rank's run of `count` consecutive tensor parallel ranks."""
        return self.tp if count == self.tp.size else Group.of(dist.new_subgroups(count)[0])

    def holders(self, of_experts: bool) -> tuple[Group, Group]:
        """This rank's replicas, and its own replica's (shard, tp) ranks, which hold each of its matrices together."""
        fsdp, layout = self.expert_fsdp if of_experts else self.fsdp, self.layout
        ep, tp = (layout.ep, layout.expert_parts) if of_experts else (1, layout.tp)
        ranks = self._ranks.reshape(-1, fsdp.size(1), ep, tp).transpose(1, 2)
        group, _ = dist.new_subgroups_by_enumeration(ranks.flatten(2).flatten(0, 1).tolist())
        return Group.of(fsdp.get_group(0)), Group.of(group)

    def pipeline_ends(self) -> Group | None:
        """The first and the last rank of this pipeline; None on the ranks between them."""
        if self.layout.pp == 2:
            return Group.of(self.pp)
        group, _ = dist.new_subgroups_by_enumeration(self._ranks[[0, -1]].flatten(1).T.tolist())
        return Group.of(group) if isinstance(group, dist.ProcessGroup) else None
