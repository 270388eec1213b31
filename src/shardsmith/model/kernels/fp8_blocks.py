"""The experts' rows in whole blocks. An FP8 matmul that sums over rows needs each expert's to begin at a block."""

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.model.kernels.fp8 import Recipe, round_tiles

SPARE_ROWS = 16  # a matmul takes a multiple of this many, so it may reach into the next run, or past the last


def with_spare_rows(x: Tensor, recipe: Recipe) -> Tensor:
    """Add rows of zeros, and columns of zeros up to the recipe's multiple."""
    return functional.pad(x, (0, -x.shape[1] % recipe.multiple, 0, SPARE_ROWS))


class Blocks:
    """Rows, in runs, laid out so that each run begins a block. Zeros fill up its last block."""

    def __init__(self, counts: Tensor, num_rows: int, size: int, least: int) -> None:
        """`counts` are the runs' rows, on the device. A run has at least `least` blocks, which is 0 or 1."""
        padded = ((counts + size - 1) // size).clamp(min=least) * size
        ends, padded_ends = counts.cumsum(0), padded.cumsum(0)
        shifts = (padded_ends - padded) - (ends - counts)
        rows = torch.arange(num_rows, device=counts.device)
        self.places = rows + shifts[torch.searchsorted(ends, rows, right=True)]  # of each row

        # The host must know the size without waiting, so there is room for the most blocks that the runs could need.
        capacity = (num_rows // size + len(counts)) * size
        first_spare_row = rows.new_full((capacity,), num_rows)
        self.rows = first_spare_row.scatter(0, self.places, rows)  # in each place
        is_last = torch.arange(len(counts), device=counts.device) == len(counts) - 1
        self.ends = torch.where(is_last, capacity, padded_ends).int()  # the last run takes the blocks left over

    def filled(self, x: Tensor, recipe: Recipe) -> Tensor:
        return with_spare_rows(x, recipe).index_select(0, self.rows)

    def rounded_transpose(self, x: Tensor, recipe: Recipe, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Round x for a sum over its rows. Returns values of (columns, places) and scales of (columns or 1, tiles)."""
        tiles = self.filled(x, recipe).unflatten(0, (-1, recipe.multiple))  # (tiles, rows of one, columns)
        across, along = recipe.tile
        if along:
            dims: tuple[int, ...] = (1,)
        elif across:
            dims = (0, 1)
        else:
            dims = (0, 1, 2)
        values, scales = round_tiles(tiles, dims, dtype)
        return values.flatten(0, 1).T.contiguous(), scales[:, 0].T.contiguous()
