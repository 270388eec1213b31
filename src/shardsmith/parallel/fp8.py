"""Gives the blocks' matmuls a recipe of FP8, and has their weights travel in 8 bits."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from shardsmith.config.values import Fp8Recipe
from shardsmith.model.hooks import PartModule, part_modules, replace_part_modules
from shardsmith.model.kernels.fp8 import quantize_tiles, type_for
from shardsmith.model.layers import Linear
from shardsmith.parallel.linear import SplitLinear


def apply_fp8(model: nn.Module, recipe: Fp8Recipe) -> None:
    """Give a recipe to every linear map of the layers.

    Routers, gates of one channel and tables keep their precision.
    """

    def with_recipe(module: PartModule) -> PartModule:
        if isinstance(module, Linear) and module.weight_spec.is_linear_map:
            module = SplitLinear(module)
        if module.can_round_to_fp8:
            module.fp8 = recipe
        return module

    replace_part_modules(model, with_recipe)


def _rounded_weights(model: nn.Module) -> Iterator[Any]:
    """Yield the matrices that are multiplied in FP8, which leaves out the biases."""
    for module in part_modules(model):
        if module.fp8:
            yield from (weight for weight in module.parameters(recurse=False) if weight.ndim == 2)


def _packed(shard: Tensor, mesh: Any, size: Any, stride: Any, module: Any, policy: Any) -> tuple[Any, torch.dtype]:
    """Return the tensors that FSDP should gather in place of a shard, and the type that their bytes have."""
    values, scales = quantize_tiles(shard.to(policy.param_dtype), (1,), type_for(shard))
    return (values.view(torch.uint8), scales), values.dtype


def _unpacked(
    gathered: tuple[Tensor, Tensor], fp8_type: torch.dtype, dtype: torch.dtype, out: Tensor | None = None
) -> Any:
    """Make the whole weight from what was gathered.

    FSDP passes `out` from the second time on. Autograd may have saved it, and must not see it change.
    """
    values, scales = gathered
    whole = torch.empty_like(values, dtype=dtype) if out is None else out.data
    whole.copy_(values.view(fp8_type)).mul_(scales.to(dtype))
    values.untyped_storage().resize_(0)
    return whole, (whole,)


def gather_in_fp8(model: nn.Module) -> None:
    """Have the allocated weights of a sharded model travel in 8 bits, through FSDP's hooks for a gather's two ends.

    Weights travel with a scale for each row, and arrive as bf16. Rounding those again, in the recipe's tiles, changes
    no more than it would have, underflow apart. So one form serves every recipe, in both passes.
    """
    for weight in _rounded_weights(model):
        if not isinstance(weight, DTensor):  # a lone weight never travels
            continue
        shard: Any = weight._local_tensor
        mesh = weight.device_mesh
        num_shards = mesh.size(1)
        # A weight whose rows do not divide evenly among the shards goes on travelling in the model's own type.
        if num_shards > 1 and len(weight) % num_shards == 0 and shard.device.type == mesh.device_type:
            shard.fsdp_pre_all_gather = partial(_packed, shard.detach())
            shard.fsdp_post_all_gather = _unpacked
