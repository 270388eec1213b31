"""FSDP's two collectives for the CPU, as direct transfers between the ranks that go on while they compute.

gloo's own reduce-scatter is a whole all-reduce, and its all-gather copies through a buffer. FSDP overlaps both with
computation by way of streams, which the CPU lacks.
"""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from shardsmith.model.kernels.pointwise import add_widened
from shardsmith.parallel.collectives import Trade, own_and_others


class AllGather:
    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(
        self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, async_op: bool = False
    ) -> dist.Work:
        """FSDP waits for the result just before it uses the weights, whatever `async_op` is."""
        own, others = own_and_others(output_tensor, group)
        return Trade([own.copy_(input_tensor)] * len(others), others, group)


class Reductions:
    """The one reduction of a model that may be under way."""

    def __init__(self) -> None:
        self._unfinished: tuple[Trade, Tensor, list[Tensor]] | None = None

    def start(self, total: Tensor, terms: Tensor, group: dist.ProcessGroup) -> None:
        own, others = own_and_others(terms, group)
        received = [torch.empty_like(own) for _ in others]
        self._unfinished = Trade(others, received, group), total.copy_(own), received

    def finish(self) -> None:
        if self._unfinished:
            (trade, total, received), self._unfinished = self._unfinished, None
            trade.wait()
            for term in received:
                add_widened(total, term)


class ReduceScatter:
    """Sums in fp32. Gradients that are still in 16 bits travel so, which halves the traffic and changes no sum."""

    def __init__(self, reductions: Reductions, gradient_dtype: torch.dtype, is_read_at_once: bool) -> None:
        self._reductions, self._gradient_dtype, self._is_read_at_once = reductions, gradient_dtype, is_read_at_once
        self._is_input_next = True

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        """FSDP asks for the input, and then for the output."""
        self._reductions.finish()
        is_input, self._is_input_next = self._is_input_next, not self._is_input_next
        return torch.empty(size, dtype=self._gradient_dtype if is_input else dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, group: dist.ProcessGroup, **_: object) -> None:
        assert output_tensor.dtype == torch.float32 and self._is_input_next, "this PyTorch allocates in another order"
        self._reductions.start(output_tensor, input_tensor, group)
        if self._is_read_at_once:
            self._reductions.finish()
