"""A linear layer's three matmuls with operands of 8 bits, in tiles that share a scale. Results are bf16.

Every scale is a power of two, so it moves an element's exponent and leaves its rounding alone. Ranks therefore need not
agree on scales: however a tensor is split, only elements that underflow can come out differently.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.config.values import Fp8Recipe
from shardsmith.devices.kernels import kernels_for, on_cpu
from shardsmith.model.kernels.compiling import opaque, read_after
from shardsmith.model.kernels.matmul import matmul

SWIZZLED_ROWS, SWIZZLED_COLUMNS = 128, 4  # of a tile of mxfp8's scales

Tile = tuple[int, int]  # across the dimension that the matmul sums over, and along it; 0 is all of it


class Recipe(NamedTuple):
    tile: Tile  # of activations and gradients
    weight_tile: Tile
    multiple: int  # the kernels need sizes that are multiples of it
    has_wide_gradients: bool = False  # e5m2, since one scale has to span them all


RECIPES: dict[str, Recipe] = {
    "tensorwise": Recipe((0, 0), (0, 0), 16, has_wide_gradients=True),
    "rowwise": Recipe((1, 0), (1, 0), 16),
    "blockwise": Recipe((1, 128), (128, 128), 128),
    "mxfp8": Recipe((1, 32), (1, 32), 32),
}


class Rounded(NamedTuple):
    values: Tensor  # (..., rows, columns)
    scales: Tensor  # fp32, (..., tiles down, tiles across)

    def transposed(self) -> "Rounded":
        return Rounded(self.values.mT.contiguous(), self.scales.mT.contiguous())

    def widened(self) -> Tensor:
        """Of a matrix. bf16 holds these values exactly."""
        tiles = self.values.bfloat16().unflatten(1, (self.scales.shape[1], -1)).unflatten(0, (len(self.scales), -1))
        return tiles.mul_(self.scales.bfloat16()[:, None, :, None]).view(self.values.shape)


def type_for(x: Tensor, recipe: Recipe | None = None) -> torch.dtype:
    """With a recipe, for its gradients."""
    precise, wide = kernels_for(x).fp8_types
    return wide if recipe is not None and recipe.has_wide_gradients else precise


def round_tiles(x: Tensor, dims: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """With the least scale under which no element along `dims` overflows. The scales keep those dims, at size 1."""
    mantissa, exponent = math.frexp(torch.finfo(dtype).max)
    carry = 2**23 - 1 - int((2 * mantissa - 1) * 2**23)  # takes a larger mantissa than that to the next exponent
    largest = x.abs().amax(dims, keepdim=True).float()
    biased = (((largest.view(torch.int32) + carry) >> 23) - (exponent - 1)).clamp(1, 253)
    inverse = ((254 - biased) << 23).view(torch.float32)
    return (x * inverse.to(x.dtype)).to(dtype), (biased << 23).view(torch.float32)


def rounded(x: Tensor, tile: Tile, dtype: torch.dtype) -> Rounded:
    """x: (..., rows, columns), which the tile's sides divide."""
    *batch, rows, columns = x.shape
    down, across = ((size // side, side) if side else (1, size) for size, side in ((rows, tile[0]), (columns, tile[1])))
    values, scales = round_tiles(x.reshape(*batch, *down, *across), (-3, -1), dtype)
    return Rounded(values.reshape(x.shape), scales[..., 0, :, 0])


def rounded_transpose(x: Tensor, tile: Tile, dtype: torch.dtype) -> Rounded:
    """Of `x.mT`."""
    return rounded(x, (tile[1], tile[0]), dtype).transposed()


def padded(x: Tensor, multiple: int) -> Tensor:
    rows, columns = (-size % multiple for size in x.shape[-2:])
    return functional.pad(x, (0, columns, 0, rows)) if rows or columns else x


def swizzled(scales: Tensor) -> Tensor:
    """Lay out mxfp8's scales as Blackwell reads them: in tiles, whose rows 32 apart lie side by side.

    (..., rows, columns) -> (..., their product once both are padded to whole tiles).
    """
    exponents = (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)
    rows, columns = exponents.shape[-2:]
    exponents = functional.pad(exponents, (0, -columns % SWIZZLED_COLUMNS, 0, -rows % SWIZZLED_ROWS))
    # (..., tile's row, quarter of its rows, row of a quarter, tile's column, column of a tile)
    tiles = exponents.unflatten(-1, (-1, SWIZZLED_COLUMNS)).unflatten(-3, (-1, 4, SWIZZLED_ROWS // 4))
    return tiles.transpose(-4, -2).flatten(-5).view(torch.float8_e8m0fnu)


def _packed(x: Tensor) -> Tensor:
    """Contiguous even along a dimension of size 1, and beginning at a multiple of 16 bytes."""
    flat = x.contiguous().view(-1)
    return (flat.clone() if flat.storage_offset() % 4 else flat).view(x.shape)


def _scales_for_kernel(operand: Rounded, recipe: str) -> Tensor:
    values, scales = operand
    if recipe == "mxfp8":
        return swizzled(scales)
    if recipe != "blockwise":
        return _packed(scales)
    if len(scales) < len(values):  # squares, which cuBLAS reads four at a time
        if scales.shape[1] % 4 == 0:
            return _packed(scales)
        scales = scales.repeat_interleave(len(values) // len(scales), 0)
    return _packed(scales.T).T


def multiply_into(result: Tensor, left: Rounded, right: Rounded, recipe: str, is_forward: bool) -> Tensor:
    """(m, k) and (n, k) -> (m, n). Gradients are sums over many more terms, so they take the exact accumulator."""
    if on_cpu(result):
        return result.copy_(matmul(left.widened(), right.widened().T))
    left_scales, right_scales = _scales_for_kernel(left, recipe), _scales_for_kernel(right, recipe)
    return torch._scaled_mm(
        left.values.contiguous(),
        right.values.contiguous().T,
        left_scales,
        right_scales.t(),
        out_dtype=result.dtype,
        use_fast_accum=is_forward and not RECIPES[recipe].tile[1],
        out=result,
    )


def _result(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[0], dtype=torch.bfloat16)


@opaque(like=lambda left, _, right, *__: _result(left, right))
def _scaled_matmul(
    left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor, recipe: str, is_forward: bool
) -> Tensor:
    """The kernels tell the recipes apart by the scales' strides, which the compiler would feel free to change."""
    operands = Rounded(left, left_scales), Rounded(right, right_scales)
    return multiply_into(_result(left, right), *operands, recipe, is_forward)


def output(x: Tensor, weight: Tensor, name: Fp8Recipe) -> Tensor:
    """x: (tokens, in); weight: (out, in)."""
    recipe = RECIPES[name]
    left = rounded(padded(x, recipe.multiple), recipe.tile, type_for(x))
    right = rounded(padded(weight, recipe.multiple), recipe.weight_tile, type_for(x))
    return _scaled_matmul(*left, *right, name, True)[: x.shape[0], : weight.shape[0]].contiguous()


def input_gradient(grad: Tensor, weight: Tensor, name: Fp8Recipe) -> Tensor:
    """Left to itself, the compiler would round the weight in the forward pass, and keep that copy of every layer's."""
    recipe, weight = RECIPES[name], read_after(weight, grad)
    left = rounded(padded(grad, recipe.multiple), recipe.tile, type_for(grad, recipe))
    right = rounded_transpose(padded(weight, recipe.multiple), recipe.weight_tile, type_for(grad))
    return _scaled_matmul(*left, *right, name, False)[: grad.shape[0], : weight.shape[1]].contiguous()


def weight_gradient(grad: Tensor, x: Tensor, name: Fp8Recipe) -> Tensor:
    recipe, x = RECIPES[name], read_after(x, grad)
    left = rounded_transpose(padded(grad, recipe.multiple), recipe.tile, type_for(grad, recipe))
    right = rounded_transpose(padded(x, recipe.multiple), recipe.tile, type_for(x))
    return _scaled_matmul(*left, *right, name, False)[: grad.shape[1], : x.shape[1]].contiguous()
