"""The ranks as a device mesh. Tensor parallel ranks are neighbours, as they talk most; pipeline ranks are farthest."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from shardsmith.config.layout import Layout


class Mesh:
    """Every rank must build it, and ask for its views, in the same order."""

    def __init__(self, layout: Layout, device_type: str) -> None:
        self.layout, self._device_type = layout, device_type
        self.dp_rank = dist.get_rank() // (layout.cp * layout.tp) % layout.dp
        shards = layout.num_shards
        self._dense = self._view(replicate=layout.dp * layout.cp // shards, shard=shards)
        self.fsdp = self._dense["replicate", "shard"]

    def _view(self, **data_axes: int) -> DeviceMesh:
        """The same ranks, with the dp x cp of them that see different tokens arranged as `data_axes`."""
        axes = {"pp": self.layout.pp, **data_axes, "tp": self.layout.tp}
        return init_device_mesh(self._device_type, tuple(axes.values()), mesh_dim_names=tuple(axes))
