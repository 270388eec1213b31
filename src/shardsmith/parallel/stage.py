"""A stage as PyTorch's pipeline schedules drive it, holding as little as it can of what it sends and receives."""

from collections import deque
from collections.abc import Iterable
from itertools import chain
from typing import Any

import torch.distributed as dist
from torch.distributed import pipelining

# The most batches of sends that an `Outbox` leaves unfinished. Each keeps its tensors in memory.
_SENDS_IN_TRANSIT = 2


def _free_buffers(receives: Iterable[Any]) -> None:
    """Free the memory of PyTorch's receive buffers, and leave their tensors in place.

    The model's own inputs have no buffer. Nor has any receive in newer PyTorch, which allocates them late itself.
    """
    for receive in receives:
        if (buffer := getattr(receive, "buffer", None)) is not None:
            buffer.untyped_storage().resize_(0)


def _allocate_buffers(transfers: list[dist.P2POp]) -> list[dist.P2POp]:
    """Give memory back to the buffers that these receives will fill, and return the receives."""
    for transfer in transfers:
        storage = transfer.tensor.untyped_storage()
        if not storage.nbytes():
            storage.resize_(transfer.tensor.nbytes)
    return transfers


class Outbox:
    """Sends tensors on behalf of an interleaved schedule, and holds only those of the last few sends.

    PyTorch's interleaved schedules would hold all that a step has sent until the step ends.

    Waiting for a send cannot deadlock: those schedules post each receive before anything that depends on a later send.
    """

    def __init__(self) -> None:
        self._in_transit: deque[list[dist.Work]] = deque()

    def send(self, transfers: list[dist.P2POp]) -> None:
        """Start a batch of sends, and wait for the oldest batches if too many are in transit."""
        self._in_transit.append(pipelining.schedules._batch_p2p(transfers))
        self.wait(but_for=_SENDS_IN_TRANSIT)

    def wait(self, but_for: int = 0) -> None:
        """Wait for all batches of sends but for the newest `but_for`."""
        while len(self._in_transit) > but_for:
            for transfer in self._in_transit.popleft():
                transfer.wait()


class FrugalStage(pipelining.PipelineStage):
    """A pipeline stage whose receive buffers have memory only while they are in use.

    PyTorch's own stage holds two for every micro batch of a step: one for its activations, and one for their gradients.

    The public methods and the two `_prepare` methods override PyTorch's, and the schedule calls them. The buffers are
    freed as soon as `_prepare_*_infra` has made them, get memory in `get_*_recv_ops`, and lose it again after their
    micro batch's backward pass. PyTorch calls a micro batch a chunk.
    """

    outbox: Outbox | None = None  # if there is one, it does the sending in place of the schedule

    def _release(self, batch_index: int) -> None:
        """Free both receive buffers of a micro batch whose backward pass is complete."""
        _free_buffers(self.args_recv_info[batch_index])
        _free_buffers(self.grad_recv_info.get(batch_index, ()))

    def get_fwd_recv_ops(self, batch_index: int) -> list[dist.P2POp]:
        return _allocate_buffers(super().get_fwd_recv_ops(batch_index))

    def get_bwd_recv_ops(self, batch_index: int) -> list[dist.P2POp]:
        return _allocate_buffers(super().get_bwd_recv_ops(batch_index))

    def get_fwd_send_ops(self, batch_index: int) -> list[dist.P2POp]:
        return self._send_through_outbox(super().get_fwd_send_ops(batch_index))

    def get_bwd_send_ops(self, batch_index: int) -> list[dist.P2POp]:
        return self._send_through_outbox(super().get_bwd_send_ops(batch_index))

    def _send_through_outbox(self, sends: list[dist.P2POp]) -> list[dist.P2POp]:
        """Give the sends to the outbox, if there is one. Returns those that are left for the schedule to start."""
        if self.outbox is None:
            return sends
        self.outbox.send(sends)
        return []

    def forward_one_chunk(self, batch_index: int, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        self.submod.batch_index = batch_index  # type: ignore[assignment]
        return super().forward_one_chunk(batch_index, *args, **options)

    def backward_one_chunk(
        self, batch_index: int, loss: Any = None, full_backward: bool = True, last_backward: Any = False
    ) -> None:
        super().backward_one_chunk(batch_index, loss, full_backward, last_backward)
        if full_backward:  # otherwise the weights' gradients are still to come, and need the buffers
            self._release(batch_index)

    def backward_weight_one_chunk(self, batch_index: int, last_backward: Any = False) -> None:
        super().backward_weight_one_chunk(batch_index, last_backward)
        self._release(batch_index)

    def _prepare_forward_infra(self, *args: Any, **options: Any) -> Any:
        prepared = super()._prepare_forward_infra(*args, **options)
        _free_buffers(chain(*self.args_recv_info.values()))
        return prepared

    def _prepare_backward_infra(self, *args: Any, **options: Any) -> Any:
        prepared = super()._prepare_backward_infra(*args, **options)
        _free_buffers(chain(*self.grad_recv_info.values()))
        return prepared
