"""The experts' matmuls in FP8, each as one call of PyTorch's scaled grouped matmul. The host never sees the counts.

PyTorch has such a kernel for `rowwise` on Hopper, and for `mxfp8` on Blackwell.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.config.values import Fp8Recipe
from shardsmith.model.kernels.compiling import opaque, read_after
from shardsmith.model.kernels.fp8 import (
    RECIPES,
    SWIZZLED_COLUMNS,
    SWIZZLED_ROWS,
    Rounded,
    padded,
    rounded,
    rounded_transpose,
    swizzled,
    type_for,
)
from shardsmith.model.kernels.fp8_blocks import Blocks

# Each run is padded to a multiple of this many rows, which the kernels' loads need. Under mxfp8, it then has whole
# tiles of swizzled scales, whichever side its rows are on.
_BLOCK_ROWS = {"rowwise": 16, "mxfp8": SWIZZLED_ROWS}


def _result(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if right.ndim == 3:
        return left.new_empty(left.shape[0], right.shape[1], dtype=torch.bfloat16)
    return left.new_empty(ends.shape[0], left.shape[0], right.shape[0], dtype=torch.bfloat16)


@opaque(like=lambda left, _, right, __, ends, is_fast: _result(left, right, ends))
def _scaled_grouped_matmul(
    left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor, ends: Tensor, is_fast: bool
) -> Tensor:
    """(rows, in) by (runs, out, in) -> (rows, out); or (out, rows) by (in, rows) -> (runs, out, in)."""
    return torch._scaled_grouped_mm(
        left.contiguous(),
        right.contiguous().mT,
        left_scales.contiguous(),
        right_scales.contiguous(),
        offs=ends,
        out_dtype=torch.bfloat16,
        use_fast_accum=is_fast,
    )


def _swizzled_by_run(scales: Tensor, ends: Tensor) -> Tensor:
    """Swizzle each run's columns of (rows, tiles along the sum) as a matrix of its own, and put those end to end."""
    tile_rows = -(-scales.shape[0] // SWIZZLED_ROWS)
    tile_columns = scales.shape[1] // SWIZZLED_COLUMNS
    tiles = swizzled(scales).view(torch.uint8).view(tile_rows * tile_columns, SWIZZLED_ROWS * SWIZZLED_COLUMNS)
    last_columns = ends.long() // _BLOCK_ROWS["mxfp8"]
    first_columns = functional.pad(last_columns[:-1], (1, 0))

    wanted = torch.arange(tile_rows * tile_columns, device=scales.device)
    runs = torch.searchsorted(last_columns * tile_rows, wanted, right=True)
    first = first_columns[runs]
    width = (last_columns - first_columns)[runs]
    inside_run = wanted - first * tile_rows
    row = inside_run // width
    column = first + inside_run % width
    in_order = tiles.index_select(0, row * tile_columns + column)
    return in_order.view(tile_rows * SWIZZLED_ROWS, -1).view(torch.float8_e8m0fnu)


def _by_matrices(x: Tensor, matrices: Rounded, counts: Tensor, name: Fp8Recipe, is_forward: bool) -> Tensor:
    """Multiply each run of x's rows by its own matrix: (rows, in) by (runs, out, in) -> (rows, out)."""
    recipe = RECIPES[name]
    blocks = Blocks(counts, x.shape[0], _BLOCK_ROWS[name], least=1)
    rows = rounded(blocks.filled(x, recipe), recipe.tile, type_for(x))
    if name == "rowwise":
        row_scales = rows.scales[:, 0]
        matrix_scales = matrices.scales[..., 0]
    else:
        row_scales = swizzled(rows.scales).view(rows.values.shape[0], -1)
        matrix_scales = swizzled(matrices.scales)
    is_fast = is_forward and name == "rowwise"  # gradients are sums over many more terms
    in_blocks = _scaled_grouped_matmul(rows.values, row_scales, matrices.values, matrix_scales, blocks.ends, is_fast)
    return in_blocks.index_select(0, blocks.places)


def _weight_gradient(grad: Tensor, x: Tensor, counts: Tensor, name: Fp8Recipe) -> Tensor:
    """An expert with no rows gets a block of zeros, since the kernel cannot sum over nothing."""
    blocks = Blocks(counts, x.shape[0], _BLOCK_ROWS[name], least=1)

    def operand(rows: Tensor) -> tuple[Tensor, Tensor]:
        values, scales = blocks.rounded_transpose(rows, RECIPES[name], type_for(rows))
        if name == "rowwise":  # the kernel takes a column's scale once for each run
            return values, scales[:, 0].repeat(len(counts))
        return values, _swizzled_by_run(scales, blocks.ends)

    return _scaled_grouped_matmul(*operand(grad), *operand(x), blocks.ends, False)


class ScaledGroupedLinear(torch.autograd.Function):
    """Multiplies each run of rows by its own matrix in FP8, all at once. The runs' `counts` stay on the device."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: Tensor, name: Fp8Recipe) -> Tensor:
        ctx.save_for_backward(x, weights, counts)
        ctx.recipe, recipe = name, RECIPES[name]
        matrices = rounded(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        return _by_matrices(x, matrices, counts, name, is_forward=True)[:, : weights.shape[1]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, weights, counts), name = ctx.saved_tensors, ctx.recipe
        recipe, (_, width_out, width_in) = RECIPES[name], weights.shape
        x, weights = read_after(x, grad), read_after(weights, grad)
        matrices = rounded_transpose(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        grad_x = _by_matrices(grad, matrices, counts, name, is_forward=False)
        grad_weights = _weight_gradient(grad, x, counts, name)
        return grad_x[:, :width_in], grad_weights[:, :width_out, :width_in], None, None
