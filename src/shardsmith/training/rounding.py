"""Stochastic rounding to bf16, for the optimizer's moments. It rounds up or down at random, and is right on average.

Rounded to the nearest bf16 value instead, a moment would ignore every change below 0.2%.

An element's 16 random bits are its row's key xor its column's, and both keys are hashed anew for each update. So they
are uniform, independent between updates and between any two elements, and cost one operation per element.
"""

import math
from collections.abc import Callable
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shardsmith.data.shuffling import derive_key
from shardsmith.model.kernels.pointwise import scramble
from shardsmith.parallel.shards import Shard


class NoiseKeys(NamedTuple):
    """Hashes from which each element's random bits are made."""

    rows: Tensor  # of all shards, one after the other
    columns: Tensor  # by the coordinate in a whole named tensor


def _key(*parts: int | str) -> int:
    """Derive a key that fits an int32."""
    return derive_key(*parts) % 2**32 - 2**31


def _columns(shard: Shard) -> slice:
    """Return the columns of whole tensors that a shard holds.

    A vector is one column, and further dims are flattened.
    """
    region = shard.pieces[0].region  # the regions that a parameter stacks have the same columns
    if len(region.shape) == 1:
        return slice(0, 1)
    inner = math.prod(region.shape[2:])
    return slice(region.offset[1] * inner, (region.offset[1] + region.size[1]) * inner)


def _row_keys(shards: list[Shard], seed: int) -> Tensor:
    """Hash each row of the shards from its tensor's name and its coordinate, which no layout changes."""
    regions = [piece.region for shard in shards for piece in shard.pieces]
    coordinates = [np.arange(region.size[0], dtype=np.int32) + region.offset[0] for region in regions]
    name_keys = np.array([_key(seed, region.name) for region in regions], np.int32)
    name_of_row = name_keys.repeat([region.size[0] for region in regions])
    return scramble(scramble(torch.from_numpy(np.concatenate(coordinates))) ^ torch.from_numpy(name_of_row))


class Rounding:
    """Draws the random bits for the moments of some shards, and rounds with them."""

    def __init__(self, shards: list[Shard], seed: int, allocate: Callable[[int, torch.dtype], Tensor]) -> None:
        """`allocate` makes a tensor on the device that has the moments."""
        self._seed = seed
        self._columns = [_columns(shard) for shard in shards]
        self._first_rows = [0, *accumulate(len(shard.weights) for shard in shards)]
        rows = _row_keys(shards, seed)
        columns = scramble(torch.arange(max(span.stop for span in self._columns), dtype=torch.int32))
        self._fixed = NoiseKeys(*(allocate(len(keys), torch.int32).copy_(keys) for keys in (rows, columns)))

    def keys(self, moment: str, count: Tensor) -> NoiseKeys:
        """Hash the keys anew, for one moment in the update with the number `count`."""
        update = scramble(count.int() ^ _key(self._seed, "rounding", moment))
        return NoiseKeys(*(scramble(fixed ^ update) & 0xFFFF for fixed in self._fixed))

    def draw(self, noise: Tensor, keys: NoiseKeys, shard: int, rows: slice) -> None:
        """Fill `noise`, which is shaped like those rows of the shard with that number."""
        row_keys = keys.rows[self._first_rows[shard] :][rows, None]
        torch.bitwise_xor(row_keys, keys.columns[self._columns[shard]], out=noise.view(len(noise), -1))

    @staticmethod
    def store(in_bf16: Tensor, in_fp32: Tensor, noise: Tensor) -> None:
        """Round `in_fp32` into `in_bf16`, and overwrite `noise`, which has 16 random bits in each int32.

        A bf16 value is the upper 16 bits of an fp32 one. The noise is added to the lower 16, which are then cut off. So
        the larger those were, the likelier is a carry that rounds away from zero. A value that fits bf16 has zeros
        there, and never changes.
        """
        torch.bitwise_right_shift(noise.add_(in_fp32.view(torch.int32)), 16, out=in_bf16.view(torch.int16))
