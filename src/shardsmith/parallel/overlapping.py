"""Matmuls whose rows are gathered before them, or whose sums are scattered after them, while they run."""

from collections.abc import Callable
from functools import reduce

import torch
import torch.distributed._symmetric_memory  # which defines the fused operators
from torch import Tensor

from shardsmith.devices.kernels import kernels_for, on_cpu
from shardsmith.model.kernels.matmul import matmul
from shardsmith.parallel.collectives import Group, Trade, all_gather, reduce_scatter, wait

Multiply = Callable[[Tensor], Tensor]  # a matmul that is not to be taken apart, since each part would round the weight


def _by_hand(x: Tensor) -> bool:
    return on_cpu(x) and not torch.compiler.is_compiling()


def _is_fused(x: Tensor, rows: int, group: Group) -> bool:
    """Whether PyTorch's async tensor parallelism takes it. `rows` are one rank's."""
    kernels = kernels_for(x)
    return kernels.linked_devices % group.size == 0 and rows >= kernels.async_tp_rows


def gather_and_multiply(
    x: Tensor, right: Tensor, group: Group, whole: Multiply | None, may_fuse: bool
) -> tuple[Tensor, Tensor]:
    """All ranks' rows of x, and their matmul with `right`."""
    if may_fuse and whole is None and _is_fused(x, x.shape[0], group):
        gathered, (result,) = torch.ops.symm_mem.fused_all_gather_matmul(x.contiguous(), [right], 0, group.name)
        return gathered, result
    pending = all_gather(x, group)
    if whole is not None or not _by_hand(x):
        gathered = wait(pending)
        return gathered, whole(gathered) if whole is not None else matmul(gathered, right)
    own = matmul(x, right)
    gathered = wait(pending)
    parts = (own if rank == group.rank else matmul(rows, right) for rank, rows in enumerate(gathered.chunk(group.size)))
    return gathered, torch.cat(list(parts))


def multiply_and_scatter(x: Tensor, right: Tensor, group: Group, whole: Multiply | None, may_fuse: bool) -> Tensor:
    """This rank's rows of the sum, over ranks, of x's matmul with `right`."""
    if may_fuse and whole is None and _is_fused(x, x.shape[0] // group.size, group):
        return torch.ops.symm_mem.fused_matmul_reduce_scatter(x.contiguous(), right, "sum", 0, group.name)
    if whole is not None or not _by_hand(x):
        return wait(reduce_scatter(whole(x) if whole is not None else matmul(x, right), group))
    parts = x.chunk(group.size)
    others = [matmul(rows, right) for rows in parts[group.rank + 1 :] + parts[: group.rank]]
    terms = [torch.empty_like(term) for term in others]
    trade = Trade(others, terms, group.handle)
    own = matmul(parts[group.rank], right)
    trade.wait()
    return reduce(Tensor.add_, [*terms, own])
