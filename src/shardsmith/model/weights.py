"""Parameters that know which regions of the model's named tensors they hold, and their initial values.

The named tensors (`layers.0.attention.query.weight`, ...) are the same in every layout. A parameter is one or more
regions of them stacked along its first dimension, which is how fused weights are taken apart again.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, product
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from shardsmith.architecture.specs import Tensors, TensorSpec
from shardsmith.data.shuffling import derive_key
from shardsmith.devices.kernels import on_cpu
from shardsmith.errors import InputError
from shardsmith.model.kernels.pointwise import scramble

_TILE = 256  # the CPU draws random values in squares of this side; changing it changes every initial weight
_HASHED_AT_ONCE = 2**22  # enough to fill an accelerator, and too few to raise a run's peak memory


class Region(NamedTuple):
    """A box within one of the model's named tensors.

    For example, rows 256 to 511 of a (1024, 512) matrix have the offset (256, 0) and the size (256, 512).
    """

    name: str
    spec: TensorSpec  # of the whole named tensor
    offset: tuple[int, ...]
    size: tuple[int, ...]

    @classmethod
    def whole(cls, name: str, spec: TensorSpec) -> "Region":
        return cls(name=name, spec=spec, offset=(0,) * len(spec.shape), size=spec.shape)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the whole named tensor."""
        return self.spec.shape

    @property
    def slices(self) -> tuple[slice, ...]:
        """The index that takes this region out of the whole named tensor."""
        return tuple(slice(start, start + length) for start, length in zip(self.offset, self.size, strict=True))

    def narrow(self, dim: int, start: int, length: int) -> "Region":
        """Return a part of this region, as `Tensor.narrow` does."""
        offset = list(self.offset)
        size = list(self.size)
        offset[dim] += start
        size[dim] = length
        return self._replace(offset=tuple(offset), size=tuple(size))

    def tp_part(self, rank: int, tp: int) -> "Region":
        """Return a tensor parallel rank's part of the whole named tensor. The parts are nearly equal."""
        whole = Region.whole(self.name, self.spec)
        dim = self.spec.split
        if dim is None:
            return whole
        num_parts = self.spec.num_parts(tp)
        # With fewer parts than ranks, neighbouring ranks get the same part.
        index = rank * num_parts // tp
        start = self.shape[dim] * index // num_parts
        end = self.shape[dim] * (index + 1) // num_parts
        return whole.narrow(dim, start, end - start)


Regions = dict[str, Region]  # by their names inside a part


def whole_regions(tensors: Tensors, prefix: str = "") -> Regions:
    """Make a region of all of each tensor. `prefix` turns its name into the one that it has in the model."""
    return {name: Region.whole(prefix + name, spec) for name, spec in tensors.items()}


class RegionModule(nn.Module):
    """A module that declares its parameters as regions. They start on the meta device, so it allocates nothing."""

    def __init__(self) -> None:
        super().__init__()
        self.regions: dict[str, list[Region]] = {}  # by the parameter's attribute
        self.states: dict[str, Region] = {}  # by the buffer's attribute

    def declare(self, attribute: str, regions: list[Region]) -> None:
        """Create or replace a parameter that stacks these regions. With no regions, the attribute is None."""
        if not regions:
            self.regions.pop(attribute, None)
            self.register_parameter(attribute, None)
            return
        self.regions[attribute] = regions
        rows = sum(region.size[0] for region in regions)
        self.register_parameter(attribute, nn.Parameter(torch.empty(rows, *regions[0].size[1:], device="meta")))

    def declare_state(self, attribute: str, region: Region | None) -> None:
        """Create a buffer that checkpoints hold and no gradient changes. With no region, the attribute is None."""
        if region is None:
            self.register_buffer(attribute, None)
            return
        self.states[attribute] = region
        self.register_buffer(attribute, torch.empty(region.shape, device="meta"))


def declared_parameters(model: nn.Module) -> Iterator[tuple[RegionModule, str, list[Region]]]:
    """Yield each parameter's owner, its attribute, and the regions that it stacks."""
    for module in model.modules():
        if isinstance(module, RegionModule):
            for attribute, regions in module.regions.items():
                yield module, attribute, regions


def declared_states(model: nn.Module) -> Iterator[tuple[Region, Tensor]]:
    """Yield each buffer that checkpoints hold, with its region."""
    for module in model.modules():
        if isinstance(module, RegionModule):
            for attribute, region in module.states.items():
                yield region, getattr(module, attribute)


def check_declared(module: nn.Module, regions: Regions, title: str) -> None:
    """Refuse a part's module unless it holds each of the part's regions once, and no other tensor."""
    parameters = list(declared_parameters(module))
    states = list(declared_states(module))
    declared = {getattr(owner, attribute) for owner, attribute, _ in parameters} | {state for _, state in states}
    for name, tensor in chain(module.named_parameters(), module.named_buffers()):
        if tensor not in declared:
            raise InputError(f"Nothing would initialise, update or save {name} of {title}, since it is not declared.")

    holders = Counter(region.name for _, _, stack in parameters for region in stack)
    holders.update(region.name for region, _ in states)
    for name, region in regions.items():
        if holders[region.name] != 1:
            raise InputError(f"{title} describes {name}, which its module holds {holders[region.name]} times.")


@torch.no_grad()
def initialize(tensor: Tensor, region: Region, seed: int) -> None:
    """Fill `tensor` with the region's initial values, which depend only on the seed, the name and the coordinates."""
    spec = region.spec
    if spec.initializer is not None:
        tensor.copy_(torch.as_tensor(spec.initializer(region.name, seed))[region.slices])
        return
    if not spec.std:
        tensor.fill_(spec.mean)
        return
    if on_cpu(tensor):
        _draw_tiles(tensor, region, seed)
    else:
        draw_hashed(tensor, region, seed)
    tensor.mul_(spec.std).add_(spec.mean)


def _draw_tiles(tensor: Tensor, region: Region, seed: int) -> None:
    """Fill a matrix's region with standard normal values, from a generator for each tile of the whole matrix."""
    top, left = region.offset
    bottom = top + region.size[0]
    right = left + region.size[1]
    values = tensor.detach().numpy()
    for y, x in product(range(top - top % _TILE, bottom, _TILE), range(left - left % _TILE, right, _TILE)):
        tile_shape = (min(_TILE, region.shape[0] - y), min(_TILE, region.shape[1] - x))
        generator = np.random.default_rng(derive_key(seed, region.name, y, x))
        tile = generator.standard_normal(tile_shape, np.float32)
        # The whole tile is drawn even if the region has only a corner of it, so that no layout changes a value.
        overlap = tile[max(top - y, 0) : bottom - y, max(left - x, 0) : right - x]
        row = max(y - top, 0)
        column = max(x - left, 0)
        values[row : row + overlap.shape[0], column : column + overlap.shape[1]] = overlap


def draw_hashed(tensor: Tensor, region: Region, seed: int) -> None:
    """Fill a matrix's region with standard normal values, each from a hash of its coordinates, on its own device.

    An accelerator's generator would not do: what it draws depends on the tensor's shape, and on the device's cores.
    """

    def keys_along(dim: int) -> Tensor:
        start = region.offset[dim]
        key = derive_key(seed, region.name, dim) % 2**32 - 2**31
        indices = torch.arange(start, start + region.size[dim], dtype=torch.int32, device=tensor.device)
        return scramble(scramble(indices) ^ key)

    row_keys = keys_along(0)
    column_keys = keys_along(1)
    rows_at_once = max(1, _HASHED_AT_ONCE // region.size[1])
    for values, keys in zip(tensor.split(rows_at_once), row_keys.split(rows_at_once), strict=True):
        values.copy_(scramble(keys[:, None] + column_keys) >> 8)  # 24 bits, which fp32 holds exactly
        values.add_(0.5).mul_(2.0**-23).erfinv_().mul_(2**0.5)  # uniform in (-1, 1), and from there normal
