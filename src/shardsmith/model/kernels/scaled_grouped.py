"""The experts' matmuls in FP8, each as one call of PyTorch's scaled grouped matmul. The host never sees the counts.

PyTorch has such a kernel for `rowwise` on Hopper, and for `mxfp8` on Blackwell.

A run is the consecutive rows of one expert, and a place is a row once the runs are padded (`Blocks`). To swizzle scales
is to put them in the order in which Blackwell reads them (`swizzled`).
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
    Quantized,
    padded,
    quantize,
    quantize_transpose,
    swizzled,
    type_for,
)
from shardsmith.model.kernels.fp8_blocks import Blocks

# Each run is padded to a multiple of this many rows, which the kernels' loads need. Under mxfp8, a run then has whole
# tiles of swizzled scales, whichever side its rows are on.
_BLOCK_ROWS = {"rowwise": 16, "mxfp8": SWIZZLED_ROWS}


def _empty_product(left: Tensor, right: Tensor, ends: Tensor) -> Tensor:
    if right.ndim == 3:
        return left.new_empty(left.shape[0], right.shape[1], dtype=torch.bfloat16)
    return left.new_empty(ends.shape[0], left.shape[0], right.shape[0], dtype=torch.bfloat16)


@opaque(like=lambda left, left_scales, right, right_scales, ends, use_fast_accum: _empty_product(left, right, ends))
def _scaled_grouped_matmul(
    left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor, ends: Tensor, use_fast_accum: bool
) -> Tensor:
    """Call PyTorch's kernel, in either of its two forms.

    (rows, in) and (runs, out, in) -> (rows, out); or (out, rows) and (in, rows) -> (runs, out, in).
    """
    return torch._scaled_grouped_mm(
        left.contiguous(),
        right.contiguous().mT,
        left_scales.contiguous(),
        right_scales.contiguous(),
        offs=ends,
        out_dtype=torch.bfloat16,
        use_fast_accum=use_fast_accum,
    )


def _swizzled_by_run(scales: Tensor, ends: Tensor) -> Tensor:
    """Swizzle each run's columns of `scales` as a matrix of its own, and put those matrices end to end.

    scales: (rows, scales along the sum); ends: (runs,), in places. Since each run has whole tiles, this swizzles the
    whole matrix and then reorders its tiles, from (row, column) to (run, row, column inside the run).
    """
    row_tiles = -(-scales.shape[0] // SWIZZLED_ROWS)
    column_tiles = scales.shape[1] // SWIZZLED_COLUMNS
    num_tiles = row_tiles * column_tiles
    tiles = swizzled(scales).view(torch.uint8).view(num_tiles, SWIZZLED_ROWS * SWIZZLED_COLUMNS)

    # From here on, rows and columns count tiles. A block of places is one column.
    end_columns = ends.long() // _BLOCK_ROWS["mxfp8"]  # (runs,)
    start_columns = functional.pad(end_columns[:-1], (1, 0))

    # For each tile of the result, find the tile that goes there. All of these are (num_tiles,).
    targets = torch.arange(num_tiles, device=scales.device)
    run = torch.searchsorted(end_columns * row_tiles, targets, right=True)
    run_start = start_columns[run]
    run_width = (end_columns - start_columns)[run]
    index_in_run = targets - run_start * row_tiles
    row = index_in_run // run_width
    column = run_start + index_in_run % run_width

    reordered = tiles.index_select(0, row * column_tiles + column)
    return reordered.view(row_tiles * SWIZZLED_ROWS, -1).view(torch.float8_e8m0fnu)


def _multiply_runs(x: Tensor, matrices: Quantized, counts: Tensor, name: Fp8Recipe, is_forward: bool) -> Tensor:
    """Multiply each run of x's rows by its own matrix: (rows, in) and (runs, out, in) -> (rows, out)."""
    recipe = RECIPES[name]
    blocks = Blocks(counts, x.shape[0], block_rows=_BLOCK_ROWS[name], min_blocks=1)
    rows = quantize(blocks.pad(x, recipe), recipe.tile, type_for(x))
    if name == "rowwise":
        row_scales = rows.scales[:, 0]
        matrix_scales = matrices.scales[..., 0]
    else:
        row_scales = swizzled(rows.scales).view(rows.values.shape[0], -1)
        matrix_scales = swizzled(matrices.scales)
    use_fast_accum = is_forward and name == "rowwise"  # gradients are sums over many more terms
    padded_product = _scaled_grouped_matmul(
        rows.values, row_scales, matrices.values, matrix_scales, blocks.ends, use_fast_accum
    )
    return padded_product.index_select(0, blocks.place_of_row)


def _weight_gradient(grad: Tensor, x: Tensor, counts: Tensor, name: Fp8Recipe) -> Tensor:
    """Return the gradient of each run's matrix: (rows, out) and (rows, in) -> (runs, out, in), both widths padded."""
    # An expert with no rows gets a block of zeros, since the kernel cannot sum over nothing.
    blocks = Blocks(counts, x.shape[0], block_rows=_BLOCK_ROWS[name], min_blocks=1)

    def operand(rows: Tensor) -> tuple[Tensor, Tensor]:
        values, scales = blocks.quantize_transpose(rows, RECIPES[name], type_for(rows))
        if name == "rowwise":  # the kernel takes a column's scale once for each run
            return values, scales[:, 0].repeat(len(counts))
        return values, _swizzled_by_run(scales, blocks.ends)

    grad_values, grad_scales = operand(grad)
    x_values, x_scales = operand(x)
    use_fast_accum = False
    return _scaled_grouped_matmul(grad_values, grad_scales, x_values, x_scales, blocks.ends, use_fast_accum)


class ScaledGroupedLinear(torch.autograd.Function):
    """Multiplies each run of rows by its own matrix in FP8, all at once.

    x: (rows, in); weights: (runs, out, in); counts: (runs,), which stay on the device.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: Tensor, name: Fp8Recipe) -> Tensor:
        ctx.save_for_backward(x, weights, counts)
        ctx.recipe_name = name
        recipe = RECIPES[name]
        matrices = quantize(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        product = _multiply_runs(x, matrices, counts, name, is_forward=True)
        return product[:, : weights.shape[1]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weights, counts = ctx.saved_tensors
        name = ctx.recipe_name
        recipe = RECIPES[name]
        _, width_out, width_in = weights.shape
        # Left to itself, the compiler would quantize these two in the forward pass, and save the copies.
        x = read_after(x, grad)
        weights = read_after(weights, grad)

        matrices = quantize_transpose(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        grad_x = _multiply_runs(grad, matrices, counts, name, is_forward=False)
        grad_weights = _weight_gradient(grad, x, counts, name)
        return grad_x[:, :width_in], grad_weights[:, :width_out, :width_in], None, None
