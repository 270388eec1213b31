"""The experts' matmuls in FP8, for a recipe that has no grouped kernel on the device.

All runs of rows are quantized together, and each run is then one call of the plain kernel.

A run is the consecutive rows of one expert (`Runs` in `grouped.py`). A recipe is a value of `train.fp8`, and says which
elements share a scale (`RECIPES` in `fp8.py`).
"""

from typing import Any

import torch
from torch import Tensor

from shardsmith.config.values import Fp8Recipe
from shardsmith.model.kernels.compiling import opaque, read_after
from shardsmith.model.kernels.fp8 import (
    RECIPES,
    WHOLE,
    Quantized,
    gradient_type_for,
    multiply_into,
    padded,
    quantize,
    quantize_transpose,
    type_for,
)
from shardsmith.model.kernels.fp8_blocks import SPARE_ROWS, Blocks, with_spare_rows


def _empty_product(rows: Tensor, matrices: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[1], dtype=torch.bfloat16)


@opaque(like=lambda rows, row_scales, matrices, *_: _empty_product(rows, matrices))
def _looped_scaled_matmul(
    rows: Tensor,
    row_scales: Tensor,
    matrices: Tensor,
    matrix_scales: Tensor,
    host_counts: Tensor,
    recipe: str,
    is_forward: bool,
) -> Tensor:
    """Multiply each run of rows by its matrix: (rows, in) and (runs, out, in) -> (rows, out)."""
    result = _empty_product(rows, matrices)
    has_single_scale = len(row_scales) == 1
    start = 0
    for count, matrix, scales in zip(host_counts.tolist(), matrices, matrix_scales, strict=True):
        if count:
            # The kernel takes a multiple of SPARE_ROWS. What it writes beyond this run, the next call overwrites.
            extra_rows = -count % SPARE_ROWS
            run = slice(start, start + count + extra_rows)
            run_rows = Quantized(values=rows[run], scales=row_scales if has_single_scale else row_scales[run])
            multiply_into(result[run], run_rows, Quantized(values=matrix, scales=scales), recipe, is_forward)
        start += count
    return result


def _empty_weight_gradient(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    return x.new_empty(counts.shape[0], grad.shape[0], x.shape[0], dtype=torch.bfloat16)


@opaque(like=lambda grad, grad_scales, x, x_scales, host_counts, recipe: _empty_weight_gradient(grad, x, host_counts))
def _looped_scaled_weight_gradient(
    grad: Tensor, grad_scales: Tensor, x: Tensor, x_scales: Tensor, host_counts: Tensor, recipe: str
) -> Tensor:
    """Return the gradient of each run's matrix: (out, places) and (in, places) -> (runs, out, in).

    The places are the rows of the padded layout that `Blocks` describes.
    """
    result = _empty_weight_gradient(grad, x, host_counts)
    block_rows = RECIPES[recipe].multiple
    has_scale_per_block = RECIPES[recipe].tile.columns != WHOLE

    def select(values: Tensor, scales: Tensor, blocks: slice) -> Quantized:
        if has_scale_per_block:
            scales = scales[:, blocks]
        places = slice(blocks.start * block_rows, blocks.stop * block_rows)
        return Quantized(values=values[:, places], scales=scales)

    first_block = 0
    for run_result, count in zip(result.unbind(), host_counts.tolist(), strict=True):
        num_blocks = -(-count // block_rows)
        blocks = slice(first_block, first_block + num_blocks)
        first_block += num_blocks
        if count:
            run_grad = select(grad, grad_scales, blocks)
            run_x = select(x, x_scales, blocks)
            multiply_into(run_result, run_grad, run_x, recipe, is_forward=False)
        else:
            run_result.zero_()
    return result


def _multiply(rows: Quantized, matrices: Quantized, host_counts: Tensor, recipe: str, is_forward: bool) -> Tensor:
    return _looped_scaled_matmul(
        rows.values, rows.scales, matrices.values, matrices.scales, host_counts, recipe, is_forward
    )


class LoopedFp8Linear(torch.autograd.Function):
    """Multiplies each run of rows by its own matrix in FP8, one run at a time.

    x: (rows, in); weights: (runs, out, in); counts: (runs,) on the device; host_counts: the same on the host.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: Tensor, host_counts: Tensor, name: Fp8Recipe) -> Tensor:
        ctx.save_for_backward(x, weights, counts, host_counts)
        ctx.recipe_name = name
        recipe = RECIPES[name]
        rows = quantize(with_spare_rows(x, recipe), recipe.tile, type_for(x))
        matrices = quantize(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        product = _multiply(rows, matrices, host_counts, name, is_forward=True)
        return product[: x.shape[0], : weights.shape[1]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None, None]:
        x, weights, counts, host_counts = ctx.saved_tensors
        name = ctx.recipe_name
        recipe = RECIPES[name]
        _, width_out, width_in = weights.shape
        # Left to itself, the compiler would quantize these two in the forward pass, and save the copies.
        x = read_after(x, grad)
        weights = read_after(weights, grad)

        rows = quantize(with_spare_rows(grad, recipe), recipe.tile, gradient_type_for(x, recipe))
        matrices = quantize_transpose(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        grad_x = _multiply(rows, matrices, host_counts, name, is_forward=False)
        grad_x = grad_x[: x.shape[0], :width_in]

        blocks = Blocks(counts, x.shape[0], block_rows=recipe.multiple, min_blocks=0)
        left = blocks.quantize_transpose(grad, recipe, gradient_type_for(x, recipe))
        right = blocks.quantize_transpose(x, recipe, type_for(x))
        grad_weights = _looped_scaled_weight_gradient(
            left.values, left.scales, right.values, right.scales, host_counts, name
        )
        return grad_x, grad_weights[:, :width_out, :width_in], None, None, None
