"""FSDP's two collectives for the CPU, as direct transfers between the ranks that go on while they compute.

gloo's own reduce-scatter is a whole all-reduce, and its all-gather copies through a buffer. FSDP overlaps both with
computation by way of streams, which the CPU lacks.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from shardsmith.model.kernels.pointwise import add_into_fp32
from shardsmith.parallel.collectives import Trade, split_by_rank


class AllGather:
    """FSDP's custom all-gather, which receives straight into the output."""

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work:
        """Start the transfers. FSDP waits for them just before it uses the weights, whatever `async_op` is."""
        own_part, peer_parts = split_by_rank(output_tensor, group)
        own_part.copy_(input_tensor)
        return Trade([own_part] * len(peer_parts), peer_parts, group)


class _Reduction(NamedTuple):
    """A reduce-scatter that is under way."""

    trade: Trade
    total: Tensor  # so far it has only this rank's term
    received: list[Tensor]  # the other ranks' terms, once the trade is done


class Reductions:
    """Runs a model's reduce-scatters in the background. At most one is under way at a time.

    `start` does not wait for an earlier one, so `finish` must come between. `ReduceScatter` calls it when FSDP
    allocates for the next reduction, or at once if FSDP needs the result. The last reduction of a step has no next one,
    and `ParallelModel` finishes it after the backward passes.
    """

    def __init__(self) -> None:
        self._unfinished: _Reduction | None = None

    def start(self, total: Tensor, terms: Tensor, group: dist.ProcessGroup) -> None:
        """Start to sum the ranks' `terms`. After `finish`, `total` has this rank's part of the sum."""
        own_term, terms_for_peers = split_by_rank(terms, group)
        received = [torch.empty_like(own_term) for _ in terms_for_peers]
        trade = Trade(terms_for_peers, received, group)
        total.copy_(own_term)
        self._unfinished = _Reduction(trade=trade, total=total, received=received)

    def finish(self) -> None:
        """Wait for the reduction that is under way, if there is one, and complete its sum."""
        reduction = self._unfinished
        if reduction is None:
            return
        self._unfinished = None
        reduction.trade.wait()
        for term in reduction.received:
            add_into_fp32(reduction.total, term)


class ReduceScatter:
    """FSDP's custom reduce-scatter, which sums in fp32.

    Gradients that are still in 16 bits travel in 16 bits, which halves the traffic and changes no sum.
    """

    def __init__(self, reductions: Reductions, gradient_dtype: torch.dtype, is_read_at_once: bool) -> None:
        """Set `is_read_at_once` if FSDP reads the result right after the call, which then has to wait for it."""
        self._reductions = reductions
        self._gradient_dtype = gradient_dtype
        self._is_read_at_once = is_read_at_once
        self._is_input_next = True

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """Allocate a buffer for FSDP, which asks first for a reduction's input, and then for its output."""
        self._reductions.finish()  # the previous reduction, which has been travelling while this rank computed
        if self._is_input_next:
            dtype = self._gradient_dtype
        self._is_input_next = not self._is_input_next
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        assert output_tensor.dtype == torch.float32 and self._is_input_next, "this PyTorch allocates in another order"
        self._reductions.start(output_tensor, input_tensor, group)
        if self._is_read_at_once:
            self._reductions.finish()
