"""The experts' matmuls in FP8, for a recipe that has no grouped kernel on the device.

All runs of rows are rounded together, and each is then one call of the plain kernel.
"""

from typing import Any

import torch
from torch import Tensor

from shardsmith.config.values import Fp8Recipe
from shardsmith.model.kernels.compiling import opaque, read_after
from shardsmith.model.kernels.fp8 import RECIPES, Rounded, multiply_into, padded, rounded, rounded_transpose, type_for
from shardsmith.model.kernels.fp8_blocks import SPARE_ROWS, Blocks, with_spare_rows


def _result(rows: Tensor, matrices: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[1], dtype=torch.bfloat16)


@opaque(like=lambda rows, _, matrices, *__: _result(rows, matrices))
def _looped_scaled_matmul(
    rows: Tensor, scales: Tensor, matrices: Tensor, its_scales: Tensor, counts: Tensor, recipe: str, is_forward: bool
) -> Tensor:
    """(rows, in) by (runs, out, in). What a call writes beyond its run, the next overwrites."""
    result, start = _result(rows, matrices), 0
    for count, matrix in zip(counts.tolist(), map(Rounded, matrices, its_scales), strict=True):
        if count:
            run = slice(start, start + count + -count % SPARE_ROWS)
            own = Rounded(rows[run], scales if len(scales) == 1 else scales[run])
            multiply_into(result[run], own, matrix, recipe, is_forward)
        start += count
    return result


def _gradients(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    return x.new_empty(counts.shape[0], grad.shape[0], x.shape[0], dtype=torch.bfloat16)


@opaque(like=lambda grad, _, x, __, counts, recipe: _gradients(grad, x, counts))
def _looped_scaled_weight_gradient(
    grad: Tensor, grad_scales: Tensor, x: Tensor, scales: Tensor, counts: Tensor, recipe: str
) -> Tensor:
    """(out, places) by (in, places) -> (runs, out, in), where the places are those of `Blocks`."""
    result, first = _gradients(grad, x, counts), 0
    size = RECIPES[recipe].multiple
    has_scale_per_block = RECIPES[recipe].tile[1] > 0

    def part(values: Tensor, its_scales: Tensor, blocks: slice) -> Rounded:
        own_scales = its_scales[:, blocks] if has_scale_per_block else its_scales
        return Rounded(values[:, blocks.start * size : blocks.stop * size], own_scales)

    for target, count in zip(result.unbind(), counts.tolist(), strict=True):
        blocks = slice(first, first + -(-count // size))
        first = blocks.stop
        if count:
            multiply_into(target, part(grad, grad_scales, blocks), part(x, scales, blocks), recipe, False)
        else:
            target.zero_()
    return result


class LoopedFp8Linear(torch.autograd.Function):
    """Multiplies each run of rows by its own matrix in FP8, one run at a time. It needs the counts `on_host` too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: Tensor, on_host: Tensor, name: Fp8Recipe) -> Tensor:
        ctx.save_for_backward(x, weights, counts, on_host)
        ctx.recipe, recipe = name, RECIPES[name]
        rows = rounded(with_spare_rows(x, recipe), recipe.tile, type_for(x))
        matrices = rounded(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        return _looped_scaled_matmul(*rows, *matrices, on_host, name, True)[: x.shape[0], : weights.shape[1]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        (x, weights, counts, on_host), name = ctx.saved_tensors, ctx.recipe
        recipe, (_, width_out, width_in) = RECIPES[name], weights.shape
        x, weights = read_after(x, grad), read_after(weights, grad)
        rows = rounded(with_spare_rows(grad, recipe), recipe.tile, type_for(x, recipe))
        matrices = rounded_transpose(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        grad_x = _looped_scaled_matmul(*rows, *matrices, on_host, name, False)[: x.shape[0], :width_in]

        blocks = Blocks(counts, x.shape[0], recipe.multiple, least=0)
        left = blocks.rounded_transpose(grad, recipe, type_for(x, recipe))
        right = blocks.rounded_transpose(x, recipe, type_for(x))
        grad_weights = _looped_scaled_weight_gradient(*left, *right, on_host, name)
        return grad_x, grad_weights[:, :width_out, :width_in], None, None, None
