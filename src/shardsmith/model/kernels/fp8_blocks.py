"""Pads the experts' rows to whole blocks. An FP8 matmul that sums over rows needs each expert's to begin at a block."""

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.model.kernels.fp8 import WHOLE, Quantization, Quantized, quantize_tiles

SPARE_ROWS = 16  # a matmul takes a multiple of this many rows, so it may reach into the next run, or past the last


def with_spare_rows(x: Tensor, recipe: Quantization) -> Tensor:
    """Add `SPARE_ROWS` rows of zeros, and columns of zeros up to the recipe's multiple."""
    extra_columns = -x.shape[1] % recipe.multiple
    return functional.pad(x, (0, extra_columns, 0, SPARE_ROWS))


class Blocks:
    """A padded layout of the experts' runs of rows, in which each run begins a block and zeros fill its last block.

    A row of the padded layout is called a place.

    A run is the consecutive rows of one expert. For example, runs of 3 and 2 rows in blocks of 4 take the places 0, 1,
    2 and 4, 5.
    """

    def __init__(self, counts: Tensor, num_rows: int, block_rows: int, min_blocks: int) -> None:
        """Lay out runs with these `counts` of rows, which stay on the device. A run's `min_blocks` is 0 or 1."""
        num_runs = len(counts)
        padded_counts = ((counts + block_rows - 1) // block_rows).clamp(min=min_blocks) * block_rows
        ends = counts.cumsum(0)
        padded_ends = padded_counts.cumsum(0)
        shifts = (padded_ends - padded_counts) - (ends - counts)  # (runs,): the padded start less the plain start
        rows = torch.arange(num_rows, device=counts.device)
        self.place_of_row = rows + shifts[torch.searchsorted(ends, rows, right=True)]  # (rows,)

        # The host must know the size without waiting, so there is room for the most blocks that the runs could need.
        num_places = (num_rows // block_rows + num_runs) * block_rows
        first_spare_row = rows.new_full((num_places,), num_rows)  # which is zeros, and fills the empty places
        self.row_of_place = first_spare_row.scatter(0, self.place_of_row, rows)  # (places,)

        # The last run takes the blocks that are left over.
        is_last_run = torch.arange(num_runs, device=counts.device) == num_runs - 1
        self.ends = torch.where(is_last_run, num_places, padded_ends).int()  # (runs,)

    def pad(self, x: Tensor, recipe: Quantization) -> Tensor:
        """Move x's rows to their places: (rows, columns) -> (places, columns up to the recipe's multiple)."""
        return with_spare_rows(x, recipe).index_select(0, self.row_of_place)

    def quantize_transpose(self, x: Tensor, recipe: Quantization, dtype: torch.dtype) -> Quantized:
        """Quantize x for a sum over its rows, into values of (columns, places) and scales of (columns or 1, tiles)."""
        tiles = self.pad(x, recipe).unflatten(0, (-1, recipe.multiple))  # (tiles, a tile's places, columns)
        dims: tuple[int, ...]
        if recipe.tile.columns != WHOLE:
            dims = (1,)  # a scale for each of x's columns in each tile
        elif recipe.tile.rows != WHOLE:
            dims = (0, 1)  # a scale for each of x's columns
        else:
            dims = (0, 1, 2)  # a single scale
        values, scales = quantize_tiles(tiles, dims, dtype)
        return Quantized(values=values.flatten(0, 1).T.contiguous(), scales=scales[:, 0].T.contiguous())
