"""Shows regions of named tensors to PyTorch's distributed checkpoints, which then do all the resharding.

A named tensor is one of the model's whole tensors, which no layout changes, and a `Region` is a box within one: its
`offset` and `size` place the box, and its `shape` is the whole tensor's. PyTorch calls such a box a chunk. Its default
planners want DTensors, and a DTensor cannot be one part of a fused weight.
"""

from typing import Any

import torch
from torch.distributed.checkpoint import DefaultLoadPlanner, DefaultSavePlanner
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.planner import LoadPlan, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from shardsmith.model.weights import Region


def _chunk(region: Region) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size(region.offset), torch.Size(region.size))


class RegionSavePlanner(DefaultSavePlanner):
    """Plans the writing of regions, all as fp32. The state dict has each region's values under its name."""

    def __init__(self, regions: list[Region]) -> None:
        super().__init__(flatten_state_dict=False)
        self._regions = regions
        self._widened: torch.Tensor | None = None

    def create_local_plan(self) -> SavePlan:
        """List what this rank writes: each region as one chunk of its whole tensor."""
        items = []
        for region in self._regions:
            chunk = _chunk(region)
            properties = TensorProperties(torch.float32)
            data = TensorWriteData(chunk, properties, torch.Size(region.shape))
            items.append(WriteItem(MetadataIndex(region.name, chunk.offsets), WriteItemType.SHARD, tensor_data=data))
        self.plan = SavePlan(items)
        return self.plan

    def own_metadata(self, plan: SavePlan) -> Metadata:
        """Build the metadata of this rank's regions alone.

        PyTorch's planner would refuse tensors that those regions do not fill.
        """
        tensors: dict[str, Any] = {}
        for item in plan.items:
            data = item.tensor_data
            assert data is not None
            tensors[item.index.fqn] = TensorStorageMetadata(data.properties, data.size, [data.chunk])
        return Metadata(tensors)

    def lookup_object(self, index: MetadataIndex) -> torch.Tensor:
        """Return a region's values in fp32, and free the fp32 copy of the region before.

        The writer asks for a tensor once it has written the last, but would hold on to them all.
        """
        if self._widened is not None:
            self._widened.untyped_storage().resize_(0)
        tensor = self.state_dict[index.fqn]
        self._widened = None if tensor.dtype == torch.float32 else tensor.float()
        return tensor if self._widened is None else self._widened


class RegionLoadPlanner(DefaultLoadPlanner):
    """Plans the reading of regions from whichever stored chunks overlap them."""

    def __init__(self, regions: list[Region]) -> None:
        super().__init__(flatten_state_dict=False)
        self._regions = regions

    def create_local_plan(self) -> LoadPlan:
        """List what this rank reads: for each region, its overlap with every stored chunk of the same tensor."""
        assert self.metadata is not None
        items = []
        for region in self._regions:
            stored = self.metadata.state_dict_metadata.get(region.name)
            if not isinstance(stored, TensorStorageMetadata) or stored.size != region.shape:
                raise ValueError(f"it has no tensor {region.name} of shape {region.shape}")
            items += create_read_items_for_chunk_list(region.name, stored, [_chunk(region)])
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        """Return the tensor into which PyTorch copies what it has read. It holds the region alone."""
        return self.state_dict[index.fqn]
