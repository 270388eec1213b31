"""Which of our named tensors make up each tensor of a Hugging Face file. Loading and exporting both go by it."""

from collections.abc import Iterator, Mapping
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from shardsmith.architecture.shape import Shape
from shardsmith.config.families import find_model_type
from shardsmith.config.families.common import FUSED_EXPERTS, ModelType
from shardsmith.model.weights import Region, whole_regions

# The ending of our name: the ending of Hugging Face's. "Fused" is a tensor that holds all of a layer's experts.
_ENDINGS = {".weight": ".weight", ".bias": ".bias", "": ""}
_FUSED_ENDINGS = {".weight": "", ".bias": "_bias"}


class Stored(NamedTuple):
    """One tensor of a Hugging Face file. It stacks some of our tensors by rows, of which each may have any number."""

    name: str  # in the file, such as "transformer.h.0.attn.c_attn.weight"
    parts: list[Region]  # our whole tensors, in order, such as that layer's query, key and value
    is_transposed: bool  # the file has it as (in, out), where ours are (out, in)
    # Each part's rows are cut into this many blocks, and the parts take turns block by block. With 1, they simply
    # follow one another. It is the number of heads for GPT-NeoX's attention, and of channels for gpt-oss's gate and up.
    blocks: int
    experts: int = 0  # if not 0, the tensor holds such a stack for each of so many experts, along a first dim
    is_convolution: bool = False  # the file has it as (channels, 1, taps), where ours are (channels, taps)

    @property
    def stacked(self) -> int:
        """The number of our tensors in one stack."""
        return len(self.parts) // (self.experts or 1)

    @property
    def _part_rows(self) -> list[int]:
        """The rows of each of our tensors in one stack."""
        return [part.shape[0] for part in self.parts[: self.stacked]]

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape in the file."""
        shape = (sum(self._part_rows), *self.parts[0].shape[1:])
        if self.is_convolution:
            shape = (shape[0], 1, shape[1])
        if self.is_transposed:
            shape = shape[::-1]
        return (self.experts, *shape) if self.experts else shape

    def join(self, tensors: list[Tensor]) -> Tensor:
        """Build the file's tensor from the values of its `parts`."""
        if self.experts:
            expert = self._replace(experts=0)
            step = self.stacked
            return torch.stack([expert.join(tensors[start : start + step]) for start in range(0, len(tensors), step)])
        # Each (rows, ...) becomes (blocks, rows / blocks, ...). Joined and flattened, they are (all rows, ...).
        stacked = torch.cat([tensor.unflatten(0, (self.blocks, -1)) for tensor in tensors], 1).flatten(0, 1)
        if self.is_convolution:
            return stacked.unsqueeze(1)
        return stacked.t().contiguous() if self.is_transposed else stacked

    def take(self, tensor: Tensor, index: int) -> Tensor:
        """Extract `parts[index]` from the file's tensor. Where that holds all experts, pass the part's expert only."""
        stacked = tensor.t() if self.is_transposed else tensor
        if self.is_convolution:
            stacked = stacked.squeeze(1)
        # (all rows, ...) becomes (blocks, all rows / blocks, ...), and each part has some rows of every block.
        rows_per_block = [rows // self.blocks for rows in self._part_rows]
        by_part = stacked.unflatten(0, (self.blocks, -1)).split(rows_per_block, 1)
        return by_part[index % self.stacked].flatten(0, 1)


def _with_fused_experts(tensors: dict[str, str]) -> dict[str, str]:
    """Rewrite a family's table of names for files in which one tensor holds all of a layer's experts."""
    without_experts = {
        hf_name.replace("block_sparse_moe", "mlp"): ours for hf_name, ours in tensors.items() if "*" not in hf_name
    }
    return without_experts | FUSED_EXPERTS


def _stacking(stored_as: ModelType, shape: Shape, hf_name: str, is_stack: bool, is_fused: bool) -> tuple[int, bool]:
    """Return the number of blocks in which a tensor's parts alternate, and whether a layer's matrix is transposed."""
    if is_fused and stored_as.interleaves_experts:
        blocks = shape.ffn_hidden if is_stack else 1
        return blocks, True
    blocks = getattr(shape, stored_as.blocks[hf_name]) if hf_name in stored_as.blocks else 1
    return blocks, stored_as.is_transposed


def _expert_groups(ours: str, shape: Shape, is_fused: bool) -> list[list[str]]:
    """List what replaces `*` in our names, with one group for each tensor of the file."""
    if "*" not in ours:
        return [["*"]]
    experts = [str(expert) for expert in range(shape.experts)]
    return [experts] if is_fused else [[expert] for expert in experts]


def _entry_tensors(
    hf_name: str, ours: str, stored_as: ModelType, shape: Shape, depth: int, regions: Mapping[str, Region]
) -> Iterator[Stored]:
    """Expand one entry of `ModelType.tensors` over the layers, experts, weights and biases that the model has."""
    in_layer = "{}" in hf_name
    is_fused = "*" in ours and "*" not in hf_name
    blocks, is_transposed = _stacking(stored_as, shape, hf_name, is_stack=" " in ours, is_fused=is_fused)
    layers = range(depth if in_layer else 1)
    endings = _FUSED_ENDINGS if is_fused else _ENDINGS
    for layer, experts, (ending, hf_ending) in product(layers, _expert_groups(ours, shape, is_fused), endings.items()):
        prefix = f"layers.{layer}." if in_layer else ""
        parts = [prefix + part.replace("*", expert) + ending for expert in experts for part in ours.split()]
        if parts and parts[0] in regions:
            yield Stored(
                name=hf_name.format(layer).replace("*", experts[0]) + hf_ending,
                parts=[regions[part] for part in parts],
                is_transposed=is_transposed and in_layer,
                blocks=blocks,
                experts=shape.experts if is_fused else 0,
                is_convolution=parts[0].endswith("_conv.weight"),
            )


def stored_tensors(model_type: str, shape: Shape, fuses_experts: bool = False) -> Iterator[Stored]:
    """Yield every tensor that Hugging Face's files hold for this model.

    A family with no names for multi-token prediction leaves those layers out.
    """
    regions = whole_regions(shape.tensors)
    _, stored_as = find_model_type(model_type)
    names = stored_as.tensors
    if fuses_experts:
        names = stored_as.fused_tensors or _with_fused_experts(names)
    # `all_specs` includes the layers for multi-token prediction.
    depth = len(shape.all_specs) if stored_as.has_prediction_layers else shape.layers
    for hf_name, alternatives in names.items():
        for ours in alternatives.split(" | "):
            yield from _entry_tensors(hf_name, ours, stored_as, shape, depth, regions)
