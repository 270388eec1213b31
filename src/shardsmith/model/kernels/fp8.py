"""A linear layer's three matmuls with operands of 8 bits, quantized in tiles that share a scale. Results are bf16.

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

# Blackwell reads mxfp8's scales in tiles of this size.
SWIZZLED_ROWS = 128
SWIZZLED_COLUMNS = 4
_SWIZZLED_BANDS = 4  # such a tile's rows are cut into this many bands, which are stored side by side

_FP32_MANTISSA_BITS = 23
_FP32_EXPONENT_BIAS = 127
# Between these biased exponents, both a scale and its inverse are normal fp32 numbers.
_MIN_SCALE_EXPONENT = 1
_MAX_SCALE_EXPONENT = 253
_SCALES_PER_LOAD = 4  # cuBLAS reads fp32 scales 16 bytes at a time

WHOLE = 0  # a side of a tile that spans its whole dimension


class Tile(NamedTuple):
    """The size of the part of a matrix that shares one scale. A matmul sums along the columns of both operands."""

    rows: int
    columns: int


class Quantization(NamedTuple):
    """How the operands of a matmul are quantized."""

    tile: Tile  # for activations and gradients
    weight_tile: Tile
    multiple: int  # the kernels need sizes that are multiples of this
    has_wide_gradients: bool = False  # gradients are e5m2, since one scale has to span them all


RECIPES: dict[str, Quantization] = {
    "tensorwise": Quantization(
        tile=Tile(WHOLE, WHOLE), weight_tile=Tile(WHOLE, WHOLE), multiple=16, has_wide_gradients=True
    ),
    "rowwise": Quantization(tile=Tile(1, WHOLE), weight_tile=Tile(1, WHOLE), multiple=16),
    "blockwise": Quantization(tile=Tile(1, 128), weight_tile=Tile(128, 128), multiple=128),
    "mxfp8": Quantization(tile=Tile(1, 32), weight_tile=Tile(1, 32), multiple=32),
}


class Quantized(NamedTuple):
    """A matrix, or a batch of matrices, as FP8 values and a scale for each tile."""

    values: Tensor  # (..., rows, columns)
    scales: Tensor  # fp32, (..., row_tiles, column_tiles)

    def transposed(self) -> "Quantized":
        return Quantized(values=self.values.mT.contiguous(), scales=self.scales.mT.contiguous())

    def dequantized(self) -> Tensor:
        """Return a single matrix's values times their scales, in bf16, which holds those products exactly."""
        row_tiles, column_tiles = self.scales.shape
        tiles = self.values.bfloat16().unflatten(1, (column_tiles, -1))
        tiles = tiles.unflatten(0, (row_tiles, -1))  # (row_tiles, tile's rows, column_tiles, tile's columns)
        tiles.mul_(self.scales.bfloat16()[:, None, :, None])
        return tiles.view(self.values.shape)


def type_for(x: Tensor) -> torch.dtype:
    """Return the FP8 type of activations and weights on x's device."""
    precise_type, _ = kernels_for(x).fp8_types
    return precise_type


def gradient_type_for(x: Tensor, recipe: Quantization) -> torch.dtype:
    """Return the FP8 type of the recipe's gradients on x's device."""
    precise_type, wide_type = kernels_for(x).fp8_types
    return wide_type if recipe.has_wide_gradients else precise_type


def _scale_exponents(largest: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the biased exponent of the least power of two that scales each fp32 `largest` into `dtype`'s range."""
    # The type's maximum is (1 + max_fraction) x 2^max_exponent. frexp's mantissa lies in [0.5, 1).
    mantissa, exponent = math.frexp(torch.finfo(dtype).max)
    max_fraction = 2 * mantissa - 1
    max_exponent = exponent - 1
    # Added to a number's bits, this carries into the exponent just where the number's fraction is above max_fraction.
    carry = 2**_FP32_MANTISSA_BITS - 1 - int(max_fraction * 2**_FP32_MANTISSA_BITS)

    exponents = (largest.view(torch.int32) + carry) >> _FP32_MANTISSA_BITS
    exponents = exponents - max_exponent
    return exponents.clamp(_MIN_SCALE_EXPONENT, _MAX_SCALE_EXPONENT)


def _powers_of_two(biased_exponents: Tensor) -> Tensor:
    return (biased_exponents << _FP32_MANTISSA_BITS).view(torch.float32)


def quantize_tiles(x: Tensor, dims: tuple[int, ...], dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Quantize x to `dtype`, with the least scale under which no element along `dims` overflows.

    Returns the values, in x's shape, and the fp32 scales, in which `dims` have size 1.
    """
    largest = x.abs().amax(dims, keepdim=True).float()
    exponents = _scale_exponents(largest, dtype)
    inverse_scales = _powers_of_two(2 * _FP32_EXPONENT_BIAS - exponents)
    values = (x * inverse_scales.to(x.dtype)).to(dtype)
    return values, _powers_of_two(exponents)


def _split_into_tiles(size: int, side: int) -> tuple[int, int]:
    """Return the number of tiles along a dimension, and the length of each."""
    if side == WHOLE:
        return 1, size
    return size // side, side


def quantize(x: Tensor, tile: Tile, dtype: torch.dtype) -> Quantized:
    """Quantize x, of (..., rows, columns), with a scale for each tile. The tile's sides must divide x's."""
    *batch, rows, columns = x.shape
    row_tiles, tile_rows = _split_into_tiles(rows, tile.rows)
    column_tiles, tile_columns = _split_into_tiles(columns, tile.columns)
    tiled_shape = (*batch, row_tiles, tile_rows, column_tiles, tile_columns)
    values, scales = quantize_tiles(x.reshape(tiled_shape), (-3, -1), dtype)
    return Quantized(values=values.reshape(x.shape), scales=scales[..., 0, :, 0])


def quantize_transpose(x: Tensor, tile: Tile, dtype: torch.dtype) -> Quantized:
    """Quantize `x.mT`. The transposing comes last, when the elements have 8 bits."""
    transposed_tile = Tile(rows=tile.columns, columns=tile.rows)
    return quantize(x, transposed_tile, dtype).transposed()


def padded(x: Tensor, multiple: int) -> Tensor:
    """Pad the last two dimensions with zeros, up to a multiple of `multiple`."""
    extra_rows = -x.shape[-2] % multiple
    extra_columns = -x.shape[-1] % multiple
    if extra_rows or extra_columns:
        return functional.pad(x, (0, extra_columns, 0, extra_rows))
    return x


def swizzled(scales: Tensor) -> Tensor:
    """Lay out mxfp8's scales as Blackwell reads them: as exponents, in tiles whose rows 32 apart lie side by side.

    (..., rows, columns) -> (..., rows x columns, once both are padded to whole tiles).
    """
    exponents = (scales.contiguous().view(torch.int32) >> _FP32_MANTISSA_BITS).to(torch.uint8)
    rows, columns = exponents.shape[-2:]
    exponents = functional.pad(exponents, (0, -columns % SWIZZLED_COLUMNS, 0, -rows % SWIZZLED_ROWS))
    band_rows = SWIZZLED_ROWS // _SWIZZLED_BANDS
    tiles = exponents.unflatten(-1, (-1, SWIZZLED_COLUMNS))
    tiles = tiles.unflatten(-3, (-1, _SWIZZLED_BANDS, band_rows))  # (..., row_tile, band, row, column_tile, column)
    tiles = tiles.transpose(-4, -2)  # (..., row_tile, column_tile, row, band, column)
    return tiles.flatten(-5).view(torch.float8_e8m0fnu)


def _packed(scales: Tensor) -> Tensor:
    """Make fp32 scales contiguous, even along a dimension of size 1, and make them begin at a multiple of 16 bytes."""
    flat = scales.contiguous().view(-1)
    if flat.storage_offset() % _SCALES_PER_LOAD:
        flat = flat.clone()
    return flat.view(scales.shape)


def _scales_for_kernel(operand: Quantized, recipe: str) -> Tensor:
    """Lay out an operand's scales as `torch._scaled_mm` expects them under this recipe."""
    values, scales = operand
    if recipe == "mxfp8":
        return swizzled(scales)
    if recipe != "blockwise":
        return _packed(scales)

    has_square_tiles = len(scales) < len(values)
    if has_square_tiles:
        if scales.shape[1] % _SCALES_PER_LOAD == 0:
            return _packed(scales)
        # cuBLAS reads the scales of squares four at a time. Where it cannot, each row gets a copy of its square's.
        scales = scales.repeat_interleave(len(values) // len(scales), 0)
    return _packed(scales.T).T  # the scales of single rows are column-major


def multiply_into(result: Tensor, left: Quantized, right: Quantized, recipe: str, is_forward: bool) -> Tensor:
    """Write `left @ right.T` into `result`: (m, k) and (n, k) -> (m, n)."""
    if on_cpu(result):
        return result.copy_(matmul(left.dequantized(), right.dequantized().T))

    left_scales = _scales_for_kernel(left, recipe)
    right_scales = _scales_for_kernel(right, recipe)
    # Gradients are sums over many more terms, so they take the exact accumulator.
    use_fast_accum = is_forward and RECIPES[recipe].tile.columns == WHOLE
    return torch._scaled_mm(
        left.values.contiguous(),
        right.values.contiguous().T,
        left_scales,
        right_scales.t(),
        out_dtype=result.dtype,
        use_fast_accum=use_fast_accum,
        out=result,
    )


def _empty_product(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty(left.shape[0], right.shape[0], dtype=torch.bfloat16)


@opaque(like=lambda left, left_scales, right, *_: _empty_product(left, right))
def _scaled_matmul(
    left: Tensor, left_scales: Tensor, right: Tensor, right_scales: Tensor, recipe: str, is_forward: bool
) -> Tensor:
    """Return `left @ right.T`.

    It is opaque because the kernels tell the recipes apart by the scales' strides, which the compiler might change.
    """
    result = _empty_product(left, right)
    return multiply_into(result, Quantized(left, left_scales), Quantized(right, right_scales), recipe, is_forward)


def _multiply(left: Quantized, right: Quantized, recipe: str, is_forward: bool) -> Tensor:
    return _scaled_matmul(left.values, left.scales, right.values, right.scales, recipe, is_forward)


def output(x: Tensor, weight: Tensor, name: Fp8Recipe) -> Tensor:
    """Return a linear layer's output under the recipe `name`: (tokens, in) and (out, in) -> (tokens, out)."""
    recipe = RECIPES[name]
    left = quantize(padded(x, recipe.multiple), recipe.tile, type_for(x))
    right = quantize(padded(weight, recipe.multiple), recipe.weight_tile, type_for(x))
    product = _multiply(left, right, name, is_forward=True)
    return product[: x.shape[0], : weight.shape[0]].contiguous()


def input_gradient(grad: Tensor, weight: Tensor, name: Fp8Recipe) -> Tensor:
    """Return the gradient of a linear layer's input: (tokens, out) and (out, in) -> (tokens, in)."""
    recipe = RECIPES[name]
    # Left to itself, the compiler would quantize the weight in the forward pass, and save that copy for every layer.
    weight = read_after(weight, grad)
    left = quantize(padded(grad, recipe.multiple), recipe.tile, gradient_type_for(grad, recipe))
    right = quantize_transpose(padded(weight, recipe.multiple), recipe.weight_tile, type_for(grad))
    product = _multiply(left, right, name, is_forward=False)
    return product[: grad.shape[0], : weight.shape[1]].contiguous()


def weight_gradient(grad: Tensor, x: Tensor, name: Fp8Recipe) -> Tensor:
    """Return the gradient of a linear layer's weight: (tokens, out) and (tokens, in) -> (out, in)."""
    recipe = RECIPES[name]
    x = read_after(x, grad)  # or the compiler would quantize x in the forward pass, and save that copy
    left = quantize_transpose(padded(grad, recipe.multiple), recipe.tile, gradient_type_for(grad, recipe))
    right = quantize_transpose(padded(x, recipe.multiple), recipe.tile, type_for(x))
    product = _multiply(left, right, name, is_forward=False)
    return product[: grad.shape[1], : x.shape[1]].contiguous()
