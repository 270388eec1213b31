"""The ranks as a device mesh, with a process group for each kind of parallelism.

Ranks are numbered as (pp, dp, cp, tp). Tensor parallel ranks are thus neighbours, as they talk most, and pipeline ranks
are farthest apart.
"""

from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardsmith.config.layout import Layout
from shardsmith.parallel.collectives import Group


class Relay(NamedTuple):
    """The ranks of an expert parallel group, arranged by node."""

    across: Group  # the ranks in this rank's place, one in each node
    within: Group  # the ranks in this rank's node


class Mesh:
    """This rank's place in a layout, and its process groups.

    Every rank must build it, and call its methods, in the same order, since they create process groups.
    """

    def __init__(self, layout: Layout, device_type: str) -> None:
        self.layout = layout
        self._device_type = device_type
        outer_rank, self.tp_rank = divmod(dist.get_rank(), layout.tp)
        outer_rank, self.cp_rank = divmod(outer_rank, layout.cp)
        self.pp_rank, self.dp_rank = divmod(outer_rank, layout.dp)

        # Weights are the same over dp and cp alike, so ZeRO and the experts both draw on all dp x cp ranks.
        num_replicas = layout.dp * layout.cp // layout.num_shards
        dense_mesh = self._arrange(replicate=num_replicas, shard=layout.num_shards, tp=layout.tp)
        # FSDP shards a weight along `shard`, and each index along `replicate` has a whole copy. Under ZeRO 0, `shard`
        # has size 1.
        self.fsdp = dense_mesh["replicate", "shard"]
        self.tp = Group.of(dense_mesh.get_group("tp"))
        self.pp = dense_mesh.get_group("pp")
        self._global_ranks = dense_mesh.mesh  # (pp, replicate, shard, tp)

        self.cp: Group | None = None
        if layout.cp > 1:
            context_mesh = self._arrange(dp=layout.dp, cp=layout.cp, tp=layout.tp)
            self.cp = Group.of(context_mesh.get_group("cp"))

        # The experts are FSDP units of their own where other ranks hold them than the rest of a block.
        self.has_expert_units = layout.ep > 1 or layout.expert_parts < layout.tp
        self.ep: Group | None = None
        self.expert_fsdp = self.fsdp
        if self.has_expert_units:
            expert_mesh = self._expert_mesh()
            if layout.ep > 1:
                self.ep = Group.of(expert_mesh.get_group("ep"))
            self.expert_fsdp = expert_mesh["replicate", "shard"]

        # With `ep_nodes`, tokens cross the network once for each node (`parallel/relay.py`).
        self.relay = self._relay() if layout.ep_nodes > 1 else None

    def _arrange(self, **stage_axes: int) -> DeviceMesh:
        """Return a mesh of all the ranks, with those of each pipeline rank arranged as `stage_axes`."""
        axes = {"pp": self.layout.pp, **stage_axes}
        return init_device_mesh(self._device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))

    def _expert_mesh(self) -> DeviceMesh:
        """Arrange the same ranks for the experts: `tp` splits one expert, and `ep` deals out different experts."""
        layout = self.layout
        num_replicas = layout.expert_ranks // layout.ep // layout.expert_shards
        return self._arrange(replicate=num_replicas, shard=layout.expert_shards, ep=layout.ep, tp=layout.expert_parts)

    def _relay(self) -> Relay:
        layout = self.layout
        by_node = self._arrange(
            ep_group=layout.expert_ranks // layout.ep,
            across=layout.ep_nodes,
            within=layout.ep // layout.ep_nodes,
            tp=layout.expert_parts,
        )
        return Relay(across=Group.of(by_node.get_group("across")), within=Group.of(by_node.get_group("within")))

    def neighbours(self, count: int) -> Group:
        """Return the group of `count` consecutive tensor parallel ranks that this rank is in."""
        if count == self.tp.size:
            return self.tp
        own_group, _ = dist.new_subgroups(count)
        return Group.of(own_group)

    def holders(self, of_experts: bool) -> tuple[Group, Group]:
        """Return two groups of the ranks that hold the same matrices as this one, of the experts or of the rest.

        The first has the rank in this rank's place in each replica. The second has this replica's ranks, numbered as
        (shard, tp), which together hold each matrix once.
        """
        if of_experts:
            fsdp = self.expert_fsdp
            ep = self.layout.ep
            tp = self.layout.expert_parts
        else:
            fsdp = self.fsdp
            ep = 1
            tp = self.layout.tp
        num_shards = fsdp.size(1)
        ranks = self._global_ranks.reshape(-1, num_shards, ep, tp).transpose(1, 2)  # (pp x replicate, ep, shard, tp)
        ranks_by_replica = ranks.flatten(2).flatten(0, 1)
        own_replica, _ = dist.new_subgroups_by_enumeration(ranks_by_replica.tolist())
        return Group.of(fsdp.get_group(0)), Group.of(own_replica)

    def pipeline_ends(self) -> Group | None:
        """Return the group of the first and the last rank of this pipeline, or None on the ranks between them."""
        if self.layout.pp == 2:
            return Group.of(self.pp)
        pairs = self._global_ranks[[0, -1]].flatten(1).T  # (pipelines, 2)
        own_pair, _ = dist.new_subgroups_by_enumeration(pairs.tolist())
        return Group.of(own_pair) if isinstance(own_pair, dist.ProcessGroup) else None
