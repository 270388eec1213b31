"""Tensor parallel matmuls that overlap with the all-gather before them, or with the reduce-scatter after them.

Accelerators that NVLink joins use PyTorch's fused operators. Eager code on the CPU multiplies this rank's own rows
while the others travel. Anywhere else, the collective and the matmul run one after the other.
"""

from collections.abc import Callable

import torch
import torch.distributed._symmetric_memory  # which defines the fused operators
from torch import Tensor

from shardsmith.devices.kernels import kernels_for, on_cpu
from shardsmith.model.kernels.matmul import matmul
from shardsmith.parallel.collectives import Group, Trade, add_in_place, all_gather, reduce_scatter, wait

# A matmul with the weight that is not to be split by rows, since each part would quantize the weight to FP8 again.
Multiply = Callable[[Tensor], Tensor]


def _overlaps_by_hand(x: Tensor) -> bool:
    return on_cpu(x) and not torch.compiler.is_compiling()


def _has_fused_operator(x: Tensor, rows_per_rank: int, group: Group) -> bool:
    """Tell whether PyTorch's async tensor parallelism suits this group and this many rows."""
    kernels = kernels_for(x)
    is_linked = kernels.linked_devices % group.size == 0
    return is_linked and rows_per_rank >= kernels.async_tp_rows


def gather_and_multiply(
    x: Tensor, right: Tensor, group: Group, whole: Multiply | None, may_fuse: bool
) -> tuple[Tensor, Tensor]:
    """Gather all ranks' rows of x. Returns those rows, and their matmul with `right`.

    x: (rows, in); right: (in, out); the results have ranks x rows. `whole`, if given, does the matmul, with no overlap.
    """
    if may_fuse and whole is None and _has_fused_operator(x, x.shape[0], group):
        gathered, (product,) = torch.ops.symm_mem.fused_all_gather_matmul(x.contiguous(), [right], 0, group.name)
        return gathered, product

    pending = all_gather(x, group)
    if whole is not None:
        gathered = wait(pending)
        return gathered, whole(gathered)
    if not _overlaps_by_hand(x):
        gathered = wait(pending)
        return gathered, matmul(gathered, right)

    own_product = matmul(x, right)
    gathered = wait(pending)
    products = []
    for rank, rows in enumerate(gathered.chunk(group.size)):
        products.append(own_product if rank == group.rank else matmul(rows, right))
    return gathered, torch.cat(products)


def multiply_and_scatter(x: Tensor, right: Tensor, group: Group, whole: Multiply | None, may_fuse: bool) -> Tensor:
    """Return this rank's rows of the sum, over ranks, of x's matmul with `right`.

    x: (ranks x rows, in); right: (in, out); result: (rows, out). `whole`, if given, does the matmul, with no overlap.
    """
    if whole is not None:
        return wait(reduce_scatter(whole(x), group))
    if may_fuse and _has_fused_operator(x, x.shape[0] // group.size, group):
        return torch.ops.symm_mem.fused_matmul_reduce_scatter(x.contiguous(), right, "sum", 0, group.name)
    if not _overlaps_by_hand(x):
        return wait(reduce_scatter(matmul(x, right), group))

    rows_by_rank = x.chunk(group.size)
    rows_of_peers = rows_by_rank[group.rank + 1 :] + rows_by_rank[: group.rank]  # in the order that `Trade` takes
    sent = [matmul(rows, right) for rows in rows_of_peers]
    received = [torch.empty_like(term) for term in sent]
    trade = Trade(sent, received, group.handle)
    own_term = matmul(rows_by_rank[group.rank], right)
    trade.wait()
    return add_in_place([*received, own_term])
