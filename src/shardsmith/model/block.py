"""One layer of the model: branches that each read the residual stream through a norm, and add to it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shardsmith.architecture.attention import AttentionSpec, LatentAttentionSpec
from shardsmith.architecture.layer import MTP_NORMS, Branch, LayerSpec
from shardsmith.architecture.parts import ExpertsSpec, MlpSpec
from shardsmith.architecture.recurrent import GatedDeltaNetSpec, Mamba2Spec
from shardsmith.architecture.specs import Part
from shardsmith.model.attention import Attention, LatentAttention
from shardsmith.model.context import Context, Contexts
from shardsmith.model.experts import mixture
from shardsmith.model.hooks import PartModule
from shardsmith.model.kernels.pointwise import dropout
from shardsmith.model.layers import Linear, Mlp, optional_norm
from shardsmith.model.recurrent import DeltaCore, MambaCore, RecurrentMixer
from shardsmith.model.weights import Regions, check_declared, whole_regions

# Each is built from its part and that part's regions, and is called with (tokens, hidden) and a `Context`.
MODULES: dict[type[Part], Callable[[Any, Regions], PartModule]] = {
    AttentionSpec: Attention,
    LatentAttentionSpec: LatentAttention,
    GatedDeltaNetSpec: partial(RecurrentMixer, DeltaCore),
    Mamba2Spec: partial(RecurrentMixer, MambaCore),
    MlpSpec: Mlp,
    ExpertsSpec: mixture,
}


def _build(branch: Branch, regions: Regions) -> PartModule:
    own_regions = {name: regions[f"{branch.name}.{name}"] for name in branch.part.tensors}
    module = MODULES[type(branch.part)](branch.part, own_regions)
    check_declared(module, own_regions, branch.part.title)
    return module


class Block(nn.Module):
    """A layer. A branch named `mlp` has the submodules `mlp_norm`, `mlp` and `mlp_out_norm`."""

    embedding_norm: nn.Module  # these three exist only in multi-token prediction
    hidden_norm: nn.Module
    final_norm: nn.Module

    def __init__(self, index: int, spec: LayerSpec) -> None:
        super().__init__()
        self.index = index
        self.parallel_residual = spec.parallel_residual
        self.dropout = spec.dropout
        self.residual_multiplier = spec.residual_multiplier
        self._branch_names = tuple(branch.name for branch in spec.branches)
        regions = whole_regions(spec.tensors, f"layers.{index}.")

        def add_norm(name: str) -> None:
            self.register_module(name, optional_norm(regions, name, spec.norms))

        for branch in spec.branches:
            add_norm(f"{branch.name}_norm")
            module = _build(branch, regions)
            self.register_module(branch.name, module)
        for name in self._branch_names:
            add_norm(f"{name}_out_norm")
        # `module` is the last branch's. With no norm or dropout after it, its output is only added to the stream, so
        # recomputation need not produce it again.
        if spec.norm_placement == "before" and not spec.dropout and not spec.is_mtp:
            module.end_layer()

        # A layer of multi-token prediction (MTP) first merges a later token's embedding with the hidden state.
        self.merge = Linear(regions, "merge") if spec.is_mtp else None
        if spec.is_mtp:
            for name in MTP_NORMS:
                add_norm(name)

    def forward(self, x: Tensor, contexts: Contexts) -> Tensor:
        # The layer's index enters here and not in `compute`, so that one compilation serves all layers of a kind.
        return self.compute(x, contexts.for_layer(self.index))

    def compute(self, x: Tensor, context: Context) -> Tensor:
        """Pass (tokens, hidden) through the layer.

        In multi-token prediction a row of x begins with a later token's embedding, since FSDP watches only one input.
        """
        if self.merge is not None:
            embedded, hidden = x.chunk(2, -1)
            x = self.merge(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden)], -1))
        stream = x
        for number, name in enumerate(self._branch_names):
            branch_input = x if self.parallel_residual else stream
            output = self._branch_output(name, branch_input, context, dropout_site=number)
            stream = stream.add(output, alpha=self.residual_multiplier)
        return stream if self.merge is None else self.final_norm(stream)

    def _branch_output(self, name: str, x: Tensor, context: Context, dropout_site: int) -> Tensor:
        norm = getattr(self, f"{name}_norm")
        part = getattr(self, name)
        out_norm = getattr(self, f"{name}_out_norm")
        return dropout(out_norm(part(norm(x), context)), self.dropout, context.dropout_keys, site=dropout_site)
