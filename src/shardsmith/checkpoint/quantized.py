"""Converts published weights in 8 or 4 bits to fp32."""

import torch
from torch import Tensor

_EXPONENT_BIAS = 127  # an MXFP4 scale is one byte, e, which stands for 2 ** (e - 127)
_FP4 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]  # by the three bits after the sign


def from_fp8(values: Tensor, scales: Tensor, block: list[int] | None) -> Tensor:
    """Dequantize an FP8 matrix.

    There is a scale for each `block` of rows and columns, of which the last may be short. Without `block`, one scale
    serves all.
    """
    for dim, size in enumerate(block or []):
        scales = scales.repeat_interleave(size, dim).narrow(dim, 0, values.shape[dim])
    return values.float() * scales.float()


def from_mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    """Dequantize an MXFP4 matrix to shape (in, out).

    `blocks` is (out, in / 32, 16) bytes of two values each, the low half first. `exponents` is (out, in / 32).
    """
    # The codes and their values are (out, in / 32, 32). A code's top bit is its sign.
    codes = torch.stack([blocks & 15, blocks >> 4], -1).flatten(-2).long()
    values = torch.tensor([*_FP4, *(-value for value in _FP4)])[codes]
    return torch.ldexp(values, exponents.int()[..., None] - _EXPONENT_BIAS).flatten(1).T
