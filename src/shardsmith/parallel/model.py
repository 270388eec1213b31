"""A model spread over the ranks, behind the same few methods in every layout."""

import torch
from torch import Tensor, nn

from shardsmith.architecture.shape import Shape
from shardsmith.architecture.stages import stage_layers
from shardsmith.config.layout import Layout
from shardsmith.config.values import Fp8Recipe
from shardsmith.model.experts import Moe
from shardsmith.model.transformer import MicroBatch, Transformer
from shardsmith.model.weights import declared_states, initialize
from shardsmith.parallel.compiling import compile_blocks
from shardsmith.parallel.context import apply_context_parallel
from shardsmith.parallel.data import apply_data_parallel, lone_parts, prepare_backward, release_weights
from shardsmith.parallel.deferring import defer_weight_gradients
from shardsmith.parallel.expert import OwnExperts, RemoteExperts
from shardsmith.parallel.fp8 import apply_fp8, gather_in_fp8
from shardsmith.parallel.gloo import Reductions
from shardsmith.parallel.lone import LoneWeights
from shardsmith.parallel.mesh import Mesh
from shardsmith.parallel.orthogonalizing import Orthogonalizer
from shardsmith.parallel.pipeline import Pipeline, Stage
from shardsmith.parallel.recompute import apply_recompute
from shardsmith.parallel.relay import RelayedExperts
from shardsmith.parallel.shards import Copies, NamedView, find_shards, named_views, reconcile_copies
from shardsmith.parallel.tensor import apply_tensor_parallel


def _apply_expert_parallel(model: nn.Module, mesh: Mesh) -> None:
    for moe in [module for module in model.modules() if isinstance(module, Moe)]:
        if mesh.ep and mesh.relay:
            experts: nn.Module = RelayedExperts(moe.experts, mesh.ep, mesh.relay.across, mesh.relay.within)
        elif mesh.ep:
            experts = RemoteExperts(moe.experts, mesh.ep)
        else:
            experts = OwnExperts(moe.experts)
        moe.register_module("experts", experts)


class ParallelModel:
    def __init__(
        self,
        shape: Shape,
        layout: Layout,
        global_batch: int,
        device: torch.device,
        dtype: torch.dtype,
        fp8: Fp8Recipe | None,
        compiled: bool,
    ) -> None:
        self.shape, self.layout, self.mesh = shape, layout, Mesh(layout, device.type)
        self._device, self._dtype, self._fp8, self._compiled = device, dtype, fp8, compiled
        self._passes, self._reductions = layout.num_micro_batches(global_batch), Reductions()
        self._lone = LoneWeights()
        self._copies: dict[str, Copies] = {}  # by the tensor's name
        # All ranks make these groups together, whichever layers they hold.
        limits = {tensor.max_parts for layer in shape.layer_kinds for tensor in layer.tensor_counts}
        self._neighbours = {n: self.mesh.neighbours(layout.tp // n) for n in range(1, layout.tp) if n in limits}
        self._expert_group = self.mesh.neighbours(layout.expert_parts) if layout.expert_parts > 1 else None
        if layout.pp > 1 and (shape.tied_embeddings or shape.prediction_layers) and (ends := self.mesh.pipeline_ends()):
            self._copies["embedding.weight"] = Copies(ends, see_different_work=True)

        self.stages = nn.ModuleList(
            self._build_stage(index) for index in range(self.mesh.pp_rank, layout.num_stages, layout.pp)
        )
        self._pipeline = None
        if layout.pp > 1:
            activation = torch.empty((), dtype=dtype, device=device).expand(
                layout.stream_tokens(shape.seq_len), shape.hidden
            )
            stages = [stage for stage in self.stages if isinstance(stage, Stage)]
            self._pipeline = Pipeline(stages, self.mesh, self._passes, activation)
        self.shards = find_shards(self.stages, self._copies, self._lone)
        is_owner = self.mesh.dp_rank == self.mesh.cp_rank == self.mesh.tp_rank == 0
        self.states = [NamedView(region, tensor, is_owner) for region, tensor in declared_states(self.stages)]

    def _build_stage(self, index: int) -> Stage:
        """The splits come first, while parameters are still only declared. FSDP comes last, since its hooks must lie
        outside what is recomputed or compiled, and only then is anything allocated."""
        shape, layout, mesh = self.shape, self.layout, self.mesh
        layers = stage_layers(shape, layout.stages)[index]
        model = Transformer(shape, layers, first=index == 0, last=index == layout.num_stages - 1)
        if layout.tp > 1:
            self._copies |= apply_tensor_parallel(model, layout, mesh.tp, self._neighbours, self._expert_group)
        if mesh.cp:
            apply_context_parallel(model, layout, mesh.cp)
        if mesh.has_expert_units:
            _apply_expert_parallel(model, mesh)
        if self._fp8:
            apply_fp8(model, self._fp8)
        deferred = defer_weight_gradients(model) if layout.schedule == "zero_bubble" else None
        apply_recompute(model, layout)
        if self._compiled:
            compile_blocks(model)
        apply_data_parallel(model, mesh, self._dtype, self._passes, self._reductions)
        model.to_empty(device=self._device)
        self._lone.adopt(model, lone_parts(model, layout), self._dtype)
        if self._fp8:
            gather_in_fp8(model)
        return Stage(index, model, deferred)

    @property
    def _whole_model(self) -> nn.Module:
        return self.stages.get_submodule("0.model")

    def weights(self) -> list[NamedView]:
        """With the states that no gradient changes."""
        return [*named_views(self.shards, (shard.weights for shard in self.shards)), *self.states]

    def initialize(self, seed: int) -> None:
        for region, tensor, _ in self.weights():
            initialize(tensor, region, seed)

    def forward_backward(self, batches: list[MicroBatch]) -> Tensor:
        """Leaves the whole batch's gradients in the shards. The result, summed over all ranks, is the loss."""
        if self._pipeline:
            losses = self._pipeline.forward_backward(batches)
            release_weights(self.stages)
        else:
            model, losses = self._whole_model, []
            for number, batch in enumerate(batches, 1):
                if number in (1, len(batches)) and not self.layout.has_lone_weights:  # it visits every module
                    prepare_backward(model, self.layout.zero, is_last=number == len(batches))
                loss = model(None, batch)
                loss.backward()
                losses.append(loss.detach())
        self._reductions.finish()
        self._lone.finish_gradients()
        reconcile_copies(self.shards)
        return self._total(losses)

    def orthogonalizer(self) -> Orthogonalizer:
        dtype = torch.float32 if self._dtype == torch.float16 else self._dtype  # gradients would underflow in fp16
        return Orthogonalizer(self.stages, self.shards, self.mesh, torch.empty(0, dtype=dtype, device=self._device))

    def drop_gradients(self) -> None:
        self.stages.zero_grad()
        self._lone.drop_gradients()

    @torch.no_grad()
    def forward_only(self, batches: list[MicroBatch]) -> Tensor:
        self.stages.eval()
        losses = (
            self._pipeline.forward_only(batches) if self._pipeline else [self._whole_model(None, b) for b in batches]
        )
        self.stages.train()
        release_weights(self.stages)
        self._lone.release()
        return self._total(losses)

    def _total(self, losses: list[Tensor]) -> Tensor:
        return torch.stack(losses).sum() if losses else torch.zeros((), device=self._device)
