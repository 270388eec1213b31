"""A model spread over the ranks, behind the same few methods in every layout."""

import torch
from torch import Tensor, nn

from shardsmith.config.layout import Layout
from shardsmith.config.shape import Shape
from shardsmith.model.transformer import Block, MicroBatch, Table, Transformer
from shardsmith.model.weights import initialize
from shardsmith.parallel.data import apply_data_parallel, prepare_backward, release_weights
from shardsmith.parallel.mesh import Mesh
from shardsmith.parallel.recompute import apply_recompute
from shardsmith.parallel.shards import find_shards, named_views


def _compile(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, Block):
            module.compute = torch.compile(module.compute, dynamic=False)  # type: ignore[method-assign]
        elif isinstance(module, Table):
            module.compiled = True


class SpreadModel:
    def __init__(self, shape: Shape, layout: Layout, device: torch.device, dtype: torch.dtype, compiled: bool) -> None:
        self.layout, self.mesh = layout, Mesh(layout, device.type)
        self.model = Transformer(shape)
        # FSDP comes last: its hooks must lie outside what is recomputed or compiled, and it allocates only shards.
        apply_recompute(self.model, layout)
        if compiled:
            _compile(self.model)
        apply_data_parallel(self.model, self.mesh, dtype)
        self.model.to_empty(device=device)
        self.shards = find_shards(self.model)

    def initialize(self, seed: int) -> None:
        for region, tensor, _ in named_views(self.shards, (shard.weights for shard in self.shards)):
            initialize(tensor, region, seed)

    def forward_backward(self, batches: list[MicroBatch]) -> Tensor:
        """Leaves the whole batch's gradients in the shards. The result, summed over all ranks, is the loss."""
        losses = []
        for number, batch in enumerate(batches, 1):
            prepare_backward(self.model, self.layout.zero, is_last=number == len(batches))
            loss = self.model(None, batch)
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    def drop_gradients(self) -> None:
        self.model.zero_grad()

    @torch.no_grad()
    def forward_only(self, batches: list[MicroBatch]) -> Tensor:
        self.model.eval()
        loss = torch.stack([self.model(None, batch) for batch in batches]).sum()
        self.model.train()
        release_weights(self.model)
        return loss
