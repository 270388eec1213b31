"""The experts' matmuls: runs of rows, each of which meets its own matrix.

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


class Runs(NamedTuple):
    """The rows of each expert, where rows are in the order of their experts."""

    counts: Tensor
    ends: Tensor  # int32: their running sum, which all of a layer's grouped matmuls share
    on_host: Tensor | None  # the counts again. Without `has_grouped_kernel` they are needed

    @classmethod
    def of(cls, counts: Tensor, on_host: Tensor | None) -> "Runs":
        return cls(counts, counts.cumsum(0, dtype=torch.int32), on_host)


@opaque(like=lambda counts: torch.empty_like(counts, device="cpu"))
def read_counts(counts: Tensor) -> Tensor:
    """The compiler would take a plain copy for cheap, and might wait for it again in the backward pass."""
    return to_host(counts)


def has_grouped_kernel(x: Tensor, widths: torch.Size, fp8: Fp8Recipe | None) -> bool:
    """Tell whether x's device has one kernel for all the experts' matrices, which have these `widths`."""
    kernels = kernels_for(x)
    if fp8:
        return fp8 in kernels.grouped_fp8_recipes
    is_aligned = all(width * x.element_size() % 16 == 0 for width in widths)
    return kernels.grouped_matmul == x.dtype and is_aligned


def _matmul_into(result: Tensor, left: Tensor, right: Tensor) -> None:
    if matmul_dtype(left) == left.dtype:
        torch.mm(left, right, out=result)
    else:
        result.copy_(matmul(left, right))


@opaque(like=lambda x, matrices, *_: x.new_empty(x.shape[0], matrices.shape[2]))
def _grouped_matmul(x: Tensor, matrices: Tensor, ends: Tensor, on_host: Tensor | None) -> Tensor:
    """(rows, in) by (runs, in, out) -> (rows, out). With the counts `on_host`, it takes one run at a time."""
    if not len(x):
        return x.new_empty(0, matrices.shape[2])
    if on_host is None:
        return functional.grouped_mm(x.contiguous(), matrices, offs=ends)
    result, lengths = x.new_empty(len(x), matrices.shape[2]), on_host.tolist()
    for target, rows, matrix in zip(result.split(lengths), x.split(lengths), matrices.unbind(), strict=True):
        _matmul_into(target, rows, matrix)
    return result


@opaque(like=lambda grad, x, ends, _: x.new_empty(ends.shape[0], grad.shape[1], x.shape[1]))
def _grouped_weight_gradient(grad: Tensor, x: Tensor, ends: Tensor, on_host: Tensor | None) -> Tensor:
    """(rows, out) and (rows, in) -> (runs, out, in)."""
    if not len(x):
        return x.new_zeros(len(ends), grad.shape[1], x.shape[1])
    if on_host is None:
        return functional.grouped_mm(grad.contiguous().T, x.contiguous(), offs=ends)
    result, lengths = x.new_empty(len(ends), grad.shape[1], x.shape[1]), on_host.tolist()
    for target, its_grad, rows in zip(result.unbind(), grad.split(lengths), x.split(lengths), strict=True):
        _matmul_into(target, its_grad.T, rows)
    return result


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, ends: Tensor, on_host: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weights, ends, on_host)
        return _grouped_matmul(x, weights.mT, ends, on_host)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, weights, ends, on_host = ctx.saved_tensors
        grad_x = _grouped_matmul(grad, weights, ends, on_host)
        grad_weights = _grouped_weight_gradient(grad, x, ends, on_host)
        if on_host is None and not kernels_for(x).zeroes_empty_groups:
            is_empty = ends == functional.pad(ends[:-1], (1, 0))
            grad_weights = grad_weights.masked_fill_(is_empty[:, None, None], 0)
        return grad_x, grad_weights, None, None


def grouped_linear(x: Tensor, weights: Tensor, runs: Runs, fp8: Fp8Recipe | None = None) -> Tensor:
    """Multiply each run of rows by its own matrix. x: (rows, in); weights: (runs, out, in)."""
    is_at_once = has_grouped_kernel(x, weights.shape[1:], fp8)
    if fp8 and is_at_once:
        return ScaledGroupedLinear.apply(x, weights, runs.counts, fp8)
    if fp8:
        return LoopedFp8Linear.apply(x, weights, runs.counts, runs.on_host, fp8)
    return _GroupedLinear.apply(x, weights, runs.ends, None if is_at_once else runs.on_host)
