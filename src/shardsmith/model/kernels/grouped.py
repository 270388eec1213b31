"""The experts' matmuls: runs of rows, each of which meets its own matrix.

Where the device has a grouped kernel, the runs' lengths stay on it. Elsewhere (A100, ROCm, fp16) each run is one call
of the vendor's matmul, for which the host needs the lengths. It reads them once for a layer's six grouped matmuls,
where PyTorch's own fallback would wait in each.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.config.values import Fp8Recipe
from shardsmith.devices.host import to_host
from shardsmith.devices.kernels import kernels_for
from shardsmith.model.kernels.compiling import opaque
from shardsmith.model.kernels.grouped_fp8 import GroupedFp8Linear
from shardsmith.model.kernels.matmul import matmul, matmul_dtype


@opaque(like=lambda counts: torch.empty_like(counts, device="cpu"))
def read_counts(counts: Tensor) -> Tensor:
    """The compiler would take a plain copy for cheap, and might wait for it again in the backward pass."""
    return to_host(counts)


def has_grouped_kernel(x: Tensor, *widths: int) -> bool:
    """For matrices of these widths. Its rows must be multiples of 16 bytes."""
    return kernels_for(x).grouped_matmul == x.dtype and all(width * x.element_size() % 16 == 0 for width in widths)


def _matmul_into(result: Tensor, left: Tensor, right: Tensor) -> None:
    if matmul_dtype(left) == left.dtype:
        torch.mm(left, right, out=result)
    else:
        result.copy_(matmul(left, right))


@opaque(like=lambda x, matrices, *_: x.new_empty(x.shape[0], matrices.shape[2]))
def _grouped_matmul(x: Tensor, matrices: Tensor, counts: Tensor, at_once: bool) -> Tensor:
    """(rows, in) by (runs, in, out) -> (rows, out)."""
    if at_once and len(x):
        return functional.grouped_mm(x.contiguous(), matrices, offs=counts.cumsum(0, dtype=torch.int32))
    result = x.new_empty(len(x), matrices.shape[2])
    if len(x):
        lengths = counts.tolist()
        for target, rows, matrix in zip(result.split(lengths), x.split(lengths), matrices.unbind(), strict=True):
            _matmul_into(target, rows, matrix)
    return result


@opaque(like=lambda grad, x, counts, _: x.new_empty(counts.shape[0], grad.shape[1], x.shape[1]))
def _grouped_weight_gradient(grad: Tensor, x: Tensor, counts: Tensor, at_once: bool) -> Tensor:
    """(rows, out) and (rows, in) -> (runs, out, in)."""
    if not len(x):
        return x.new_zeros(len(counts), grad.shape[1], x.shape[1])
    if at_once:
        return functional.grouped_mm(grad.contiguous().T, x.contiguous(), offs=counts.cumsum(0, dtype=torch.int32))
    result, lengths = x.new_empty(len(counts), grad.shape[1], x.shape[1]), counts.tolist()
    for target, its_grad, rows in zip(result.unbind(), grad.split(lengths), x.split(lengths), strict=True):
        _matmul_into(target, its_grad.T, rows)
    return result


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, counts: Tensor, at_once: bool) -> Tensor:
        ctx.save_for_backward(x, weights, counts)
        ctx.at_once = at_once
        return _grouped_matmul(x, weights.mT, counts, at_once)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weights, counts = ctx.saved_tensors
        grad_x = _grouped_matmul(grad, weights, counts, ctx.at_once)
        return grad_x, _grouped_weight_gradient(grad, x, counts, ctx.at_once), None, None


def grouped_linear(x: Tensor, weights: Tensor, counts: Tensor, fp8: Fp8Recipe | None = None) -> Tensor:
    """x: (rows, in), in runs of `counts` rows; weights: (runs, out, in).

    `counts` is on the device where that `has_grouped_kernel` and there is no `fp8`, and otherwise on the host.
    """
    if fp8:
        return GroupedFp8Linear.apply(x, weights, counts, fp8)
    return _GroupedLinear.apply(x, weights, counts, has_grouped_kernel(x, *weights.shape[1:]))
