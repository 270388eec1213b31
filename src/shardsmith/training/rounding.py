"""Stochastic rounding to bf16, which is right on average. To the nearest, a moment would ignore changes below 0.2%.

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


class Keys(NamedTuple):
    rows: Tensor  # of all shards, one after the other
    columns: Tensor  # by the coordinate in a whole named tensor


def _key(*parts: int | str) -> int:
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


class Rounding:
    def __init__(self, shards: list[Shard], seed: int, allocate: Callable[[int, torch.dtype], Tensor]) -> None:
        """`allocate` gives a tensor where the moments are."""
        self._seed, self._columns = seed, [_columns(shard) for shard in shards]
        self._tops = [0, *accumulate(len(shard.weights) for shard in shards)]
        regions = [piece.region for shard in shards for piece in shard.pieces]
        coordinates = np.concatenate([np.arange(r.offset[0], r.offset[0] + r.size[0], dtype=np.int32) for r in regions])
        names = np.array([_key(seed, r.name) for r in regions], np.int32).repeat([r.size[0] for r in regions])
        rows = scramble(scramble(torch.from_numpy(coordinates)) ^ torch.from_numpy(names))
        columns = scramble(torch.arange(max(one.stop for one in self._columns), dtype=torch.int32))
        self._fixed = Keys(*(allocate(len(keys), torch.int32).copy_(keys) for keys in (rows, columns)))

    def keys(self, moment: str, count: Tensor) -> Keys:
        """For the update with that number."""
        update = scramble(count.int() ^ _key(self._seed, "rounding", moment))
        return Keys(*(scramble(fixed ^ update) & 0xFFFF for fixed in self._fixed))

    def draw(self, noise: Tensor, keys: Keys, shard: int, rows: slice) -> None:
        """Fills `noise`, which is shaped like those rows of the shard with that number."""
        of_rows = keys.rows[self._tops[shard] :][rows, None]
        torch.bitwise_xor(of_rows, keys.columns[self._columns[shard]], out=noise.view(len(noise), -1))

    @staticmethod
    def store(narrow: Tensor, wide: Tensor, noise: Tensor) -> None:
        """bf16 is the upper half of fp32, into which the noise may carry. A value that fits already stays as it is."""
        torch.bitwise_right_shift(noise.add_(wide.view(torch.int32)), 16, out=narrow.view(torch.int16))
