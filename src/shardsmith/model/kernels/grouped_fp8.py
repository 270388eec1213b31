"""The experts' matmuls in FP8. All runs of rows are rounded together, and each is then one call of the kernel."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.config.values import Fp8Recipe
from shardsmith.model.kernels.compiling import opaque, read_after
from shardsmith.model.kernels.fp8 import (
    RECIPES,
    Recipe,
    Rounded,
    multiply_into,
    padded,
    round_tiles,
    rounded,
    rounded_transpose,
    type_for,
)

_SPARE_ROWS = 16  # a call takes a multiple of this many, so it may reach into the next run, or past the last


def _with_spare_rows(x: Tensor, recipe: Recipe) -> Tensor:
    return functional.pad(x, (0, -x.shape[1] % recipe.multiple, 0, _SPARE_ROWS))


def _result(rows: Tensor, matrices: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[1], dtype=torch.bfloat16)


@opaque(like=lambda rows, _, matrices, *__: _result(rows, matrices))
def _grouped_scaled_matmul(
    rows: Tensor, scales: Tensor, matrices: Tensor, its_scales: Tensor, counts: Tensor, recipe: str, is_forward: bool
) -> Tensor:
    """(rows, in) by (runs, out, in). What a call writes beyond its run, the next overwrites."""
    result, start = _result(rows, matrices), 0
    for count, matrix in zip(counts.tolist(), map(Rounded, matrices, its_scales), strict=True):
        if count:
            run = slice(start, start + count + -count % _SPARE_ROWS)
            own = Rounded(rows[run], scales if len(scales) == 1 else scales[run])
            multiply_into(result[run], own, matrix, recipe, is_forward)
        start += count
    return result


@opaque(like=lambda x, counts, size: x.new_empty(x.shape[0] // size + len(counts), size, dtype=torch.int64))
def _rows_of_blocks(x: Tensor, counts: Tensor, size: int) -> Tensor:
    """Row numbers, such that each run begins a block. The rest of its last block has the number after x's last row."""
    counts, num_blocks = counts.to(x.device, non_blocking=True), len(x) // size + len(counts)
    padding, rows = -counts % size, torch.arange(len(x), device=x.device)
    places = rows + (padding.cumsum(0) - padding).repeat_interleave(counts, output_size=len(x))
    return rows.new_full((num_blocks * size,), len(x)).scatter_(0, places, rows).view(num_blocks, size)


def _rounded_blocks(x: Tensor, blocks: Tensor, recipe: Recipe, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """For a sum over rows: values of (columns, blocks, rows of one), and scales of (columns or 1, blocks or 1)."""
    dims = (1,) if recipe.tile[1] else (0, 1) if recipe.tile[0] else (0, 1, 2)
    values, scales = round_tiles(_with_spare_rows(x, recipe)[blocks], dims, dtype)
    return values.permute(2, 0, 1).contiguous(), scales[:, 0].T.contiguous()


def _gradients(grad: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    return x.new_empty(counts.shape[0], grad.shape[0], x.shape[0], dtype=torch.bfloat16)


@opaque(like=lambda grad, _, x, __, counts, recipe: _gradients(grad, x, counts))
def _grouped_scaled_weight_gradient(
    grad: Tensor, grad_scales: Tensor, x: Tensor, scales: Tensor, counts: Tensor, recipe: str
) -> Tensor:
    result, start = _gradients(grad, x, counts), 0
    for target, count in zip(result.unbind(), counts.tolist(), strict=True):
        run = slice(start, start := start + -(-count // x.shape[2]))
        if not count:
            target.zero_()
            continue
        left, right = (
            Rounded(values[:, run].flatten(1), its[:, run] if RECIPES[recipe].tile[1] else its)
            for values, its in ((grad, grad_scales), (x, scales))
        )
        multiply_into(target, left, right, recipe, False)
    return result


class GroupedFp8Linear(torch.autograd.Function):
    """As `grouped_linear`, with `counts` on the host."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: Tensor, name: Fp8Recipe) -> Tensor:
        ctx.save_for_backward(x, weights, counts)
        ctx.recipe, recipe = name, RECIPES[name]
        rows = rounded(_with_spare_rows(x, recipe), recipe.tile, type_for(x))
        matrices = rounded(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        return _grouped_scaled_matmul(*rows, *matrices, counts, name, True)[: x.shape[0], : weights.shape[1]]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        (x, weights, counts), name = ctx.saved_tensors, ctx.recipe
        recipe, (_, width_out, width_in) = RECIPES[name], weights.shape
        x, weights = read_after(x, grad), read_after(weights, grad)
        rows = rounded(_with_spare_rows(grad, recipe), recipe.tile, type_for(x, recipe))
        matrices = rounded_transpose(padded(weights, recipe.multiple), recipe.weight_tile, type_for(x))
        grad_x = _grouped_scaled_matmul(*rows, *matrices, counts, name, False)[: x.shape[0], :width_in]
        blocks = _rows_of_blocks(grad, counts, recipe.multiple)
        left = _rounded_blocks(grad, blocks, recipe, type_for(x, recipe))
        right = _rounded_blocks(x, blocks, recipe, type_for(x))
        grad_weights = _grouped_scaled_weight_gradient(*left, *right, counts, name)
        return grad_x, grad_weights[:, :width_out, :width_in], None, None
