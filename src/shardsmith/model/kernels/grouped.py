"""The experts' grouped matmuls. Rows are sorted by expert, and each expert's run of rows meets that expert's matrix.

Where the device has a grouped kernel, the runs' lengths stay on it. Elsewhere (A100, ROCm, fp16) each run is one call
of the vendor's matmul, for which the host needs the lengths. It reads them once for a layer's six grouped matmuls,
where PyTorch's own fallback would wait in each.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.config.values import Fp8Recipe
from shardsmith.devices.host import to_host
from shardsmith.devices.kernels import kernels_for
from shardsmith.model.kernels.compiling import opaque
from shardsmith.model.kernels.looped_fp8 import LoopedFp8Linear
from shardsmith.model.kernels.matmul import matmul, matmul_dtype
from shardsmith.model.kernels.scaled_grouped import ScaledGroupedLinear

_ROW_ALIGNMENT_BYTES = 16  # the grouped kernel needs each row to be a multiple of this


class Runs(NamedTuple):
    """The length of each expert's run of rows, where rows are in the order of their experts.

    For example, the counts [3, 0, 2] have the ends [3, 3, 5]: rows 0 to 2 are expert 0's, and rows 3 and 4 expert 2's.
    """

    counts: Tensor  # (experts,)
    ends: Tensor  # (experts,), int32: the running sum of the counts, which all of a layer's grouped matmuls share
    on_host: Tensor | None  # a copy of the counts on the host, which is needed unless `has_grouped_kernel`

    @classmethod
    def of(cls, counts: Tensor, on_host: Tensor | None) -> "Runs":
        return cls(counts=counts, ends=counts.cumsum(0, dtype=torch.int32), on_host=on_host)


@opaque(like=lambda counts: torch.empty_like(counts, device="cpu"))
def read_counts(counts: Tensor) -> Tensor:
    """Copy counts to the host, which waits for the device.

    The compiler would take a plain copy for cheap, and might wait for it again in the backward pass.
    """
    return to_host(counts)


def has_grouped_kernel(x: Tensor, widths: torch.Size, fp8: Fp8Recipe | None) -> bool:
    """Tell whether x's device has one kernel for all the experts' matrices, which have these `widths`."""
    kernels = kernels_for(x)
    if fp8:
        return fp8 in kernels.grouped_fp8_recipes
    is_aligned = all(width * x.element_size() % _ROW_ALIGNMENT_BYTES == 0 for width in widths)
    return kernels.grouped_matmul == x.dtype and is_aligned


def _matmul_into(result: Tensor, left: Tensor, right: Tensor) -> None:
    if matmul_dtype(left) == left.dtype:
        torch.mm(left, right, out=result)
    else:
        result.copy_(matmul(left, right))


@opaque(like=lambda x, matrices, *_: x.new_empty(x.shape[0], matrices.shape[2]))
def _grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor, host_counts: Tensor | None) -> Tensor:
    """Multiply each run of rows by its matrix: (rows, in) and (runs, in, out) -> (rows, out).

    With `host_counts` it takes one run at a time, and without them it calls the grouped kernel.
    """
    if not len(x):
        return x.new_empty(0, matrices.shape[2])
    if host_counts is None:
        return functional.grouped_mm(x.contiguous(), matrices, offs=ends)

    result = x.new_empty(len(x), matrices.shape[2])
    lengths = host_counts.tolist()
    for run_result, run_x, matrix in zip(result.split(lengths), x.split(lengths), matrices.unbind(), strict=True):
        _matmul_into(run_result, run_x, matrix)
    return result


@opaque(like=lambda grad, x, ends, host_counts: x.new_empty(ends.shape[0], grad.shape[1], x.shape[1]))
def _grouped_weight_gradient(grad: Tensor, x: Tensor, ends: Tensor, host_counts: Tensor | None) -> Tensor:
    """Return the gradient of each run's matrix: (rows, out) and (rows, in) -> (runs, out, in)."""
    if not len(x):
        return x.new_zeros(len(ends), grad.shape[1], x.shape[1])
    if host_counts is None:
        return functional.grouped_mm(grad.contiguous().T, x.contiguous(), offs=ends)

    result = x.new_empty(len(ends), grad.shape[1], x.shape[1])
    lengths = host_counts.tolist()
    for run_result, run_grad, run_x in zip(result.unbind(), grad.split(lengths), x.split(lengths), strict=True):
        _matmul_into(run_result, run_grad.T, run_x)
    return result


class _GroupedLinear(torch.autograd.Function):
    """Multiplies each run of rows by its own matrix, in the operands' type."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor, host_counts: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weights, ends, host_counts)
        return _grouped_matmul(x, weights.mT, ends, host_counts)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weights, ends, host_counts = ctx.saved_tensors
        grad_x = _grouped_matmul(grad, weights, ends, host_counts)
        grad_weights = _grouped_weight_gradient(grad, x, ends, host_counts)
        if host_counts is None and not kernels_for(x).zeroes_empty_groups:
            is_empty = ends == functional.pad(ends[:-1], (1, 0))  # the run ends where it starts
            grad_weights = grad_weights.masked_fill_(is_empty[:, None, None], 0)
        return grad_x, grad_weights, None, None


def grouped_linear(x: Tensor, weights: Tensor, runs: Runs, fp8: Fp8Recipe | None = None) -> Tensor:
    """Multiply each run of rows by its own matrix: x of (rows, in) and weights of (runs, out, in) -> (rows, out)."""
    has_kernel = has_grouped_kernel(x, weights.shape[1:], fp8)
    if fp8 and has_kernel:
        return ScaledGroupedLinear.apply(x, weights, runs.counts, fp8)
    if fp8:
        return LoopedFp8Linear.apply(x, weights, runs.counts, runs.on_host, fp8)
    host_counts = None if has_kernel else runs.on_host
    return _GroupedLinear.apply(x, weights, runs.ends, host_counts)
