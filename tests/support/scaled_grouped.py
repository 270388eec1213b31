"""PyTorch's scaled grouped matmul, which only NVIDIA's cards have, written out from what its kernels read.

It refuses what those kernels assert against. On a card, `make gpu-check` runs the same tests on the real kernel.
"""

from itertools import pairwise

import torch

_MX_BLOCK, _TILE_ROWS, _TILE_COLUMNS = 32, 128, 4


def _unswizzled(exponents, rows, depth):
    """Read one matrix's mxfp8 scales from the start of a flat tensor. Returns one for each element, and the rest."""
    tiles_across = -(-depth // (_MX_BLOCK * _TILE_COLUMNS))
    row, column = torch.meshgrid(torch.arange(rows), torch.arange(depth) // _MX_BLOCK, indexing="ij")
    tile = row // _TILE_ROWS * tiles_across + column // _TILE_COLUMNS
    inside = row % 32 * 16 + row % _TILE_ROWS // 32 * 4 + column % _TILE_COLUMNS
    tile_size = _TILE_ROWS * _TILE_COLUMNS
    used = -(-rows // _TILE_ROWS) * tiles_across * tile_size
    return 2.0 ** (exponents[tile * tile_size + inside].double() - 127), exponents[used:]


def _widened(matrices, scales):
    """Apply the scales, which lie end to end, to each group's matrix of (rows, the dimension that is summed over)."""
    is_mx = scales.dtype == torch.float8_e8m0fnu
    left = scales.view(torch.uint8).flatten() if is_mx else scales.flatten()
    for matrix in matrices:
        if is_mx:
            factors, left = _unswizzled(left, *matrix.shape)
        else:
            factors, left = left[: len(matrix), None], left[len(matrix) :]
        yield matrix.double() * factors
    assert not len(left)


def scaled_grouped_mm(left, right, left_scales, right_scales, offs, out_dtype, use_fast_accum):
    assert left.dtype == right.dtype == torch.float8_e4m3fn and offs.dtype == torch.int32
    assert left.is_contiguous() and right.mT.is_contiguous()
    assert left.shape[1] % 16 == 0 and right.shape[-1] % 16 == 0
    runs = [slice(*ends) for ends in pairwise([0, *offs.tolist()])]
    assert all(run.stop > run.start and run.stop % 16 == 0 for run in runs)
    if right.ndim == 3:
        lefts, rights, join = [left[run] for run in runs], right.mT.unbind(), torch.cat
    else:
        lefts, rights, join = [left[:, run] for run in runs], [right[run].T for run in runs], torch.stack
    pairs = zip(_widened(lefts, left_scales), _widened(rights, right_scales), strict=True)
    return join([one @ other.T for one, other in pairs]).to(out_dtype)
