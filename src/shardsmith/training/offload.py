"""Takes gradients to the host and results back, a portion at a time, while the host works on another portion."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardsmith.devices.host import to_host
from shardsmith.devices.tensor_meter import on_host
from shardsmith.optim.base import OFFLOAD_SLOTS

_AHEAD = OFFLOAD_SLOTS - 2  # of the other slots, one is being worked on and one is being sent


class Slot(NamedTuple):
    """Pinned memory for one portion, and the events after which it has been filled and read."""

    arrived: Tensor
    spare: Tensor
    has_arrived: Any
    has_left: Any


class Link:
    """A stream for each direction. Those of the CPU copy as they are called."""

    def __init__(self, device: torch.device, size: int) -> None:
        self._module: Any = torch.get_device_module(device.type)
        self._to_host, self._to_device = self._module.Stream(), self._module.Stream()
        pinned = device.type != "cpu" and torch.accelerator.is_available()
        buffers = [[on_host(size, torch.float32, pinned) for _ in range(2)] for _ in range(OFFLOAD_SLOTS)]
        self._slots = [Slot(one, other, self._module.Event(), self._module.Event()) for one, other in buffers]

    def read_scalars(self, *scalars: Tensor) -> tuple[Tensor, ...]:
        """Waits for the device."""
        return to_host(torch.stack(scalars)).unbind()

    def fetch(self, portions: list[list[Tensor]]) -> Iterator[Slot]:
        """Waits for each in turn. Its tensors lie one after the other in a slot, until the next is asked for."""
        self._to_host.wait_stream(self._module.current_stream())
        for number in range(-_AHEAD, len(portions)):
            if (later := number + _AHEAD) < len(portions):
                self._start(portions[later], self._slots[later % OFFLOAD_SLOTS])
            if number >= 0:
                (slot := self._slots[number % OFFLOAD_SLOTS]).has_arrived.synchronize()
                yield slot

    def _start(self, tensors: list[Tensor], slot: Slot) -> None:
        slot.has_left.wait(self._to_host)  # so once this has arrived, the host may write to `spare` too
        sizes = [tensor.numel() for tensor in tensors]
        with self._module.stream(self._to_host):
            for part, tensor in zip(slot.arrived[: sum(sizes)].split(sizes), tensors, strict=True):
                part.copy_(tensor.view(-1), non_blocking=True)
        slot.has_arrived.record(self._to_host)

    def send(self, slot: Slot, parts: list[Tensor], targets: list[Tensor]) -> None:
        """`parts` lie in the slot, and `targets` are what it came from. The device's later work waits for them."""
        with self._module.stream(self._to_device):
            for target, part in zip(targets, parts, strict=True):
                target.copy_(part, non_blocking=True)
        slot.has_left.record(self._to_device)
        slot.has_left.wait(self._module.current_stream())
