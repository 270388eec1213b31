"""Takes gradients to the host and results back, a portion at a time, while the host works on another portion."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from shardsmith.devices.host import to_host
from shardsmith.devices.tensor_meter import on_host
from shardsmith.optim.base import OFFLOAD_SLOTS

# How many portions are fetched in advance. Of the other two slots, one is being worked on and one is being sent.
_AHEAD = OFFLOAD_SLOTS - 2


class Slot(NamedTuple):
    """Pinned memory for one portion, and the events after which it has been filled and read."""

    arrived: Tensor  # flat fp32: the gradients that came from the device
    spare: Tensor  # as large, for the weights or their increments
    has_arrived: Any
    has_left: Any


class Link:
    """The copies between a device and its host, with a stream for each direction.

    A portion is a set of rows that are updated together (`training/moments.py`), and `size` is the number of elements
    in the largest. Where the device is the CPU, each copy is done at once, as it is called.
    """

    def __init__(self, device: torch.device, size: int) -> None:
        self._module: Any = torch.get_device_module(device.type)
        self._to_host = self._module.Stream()
        self._to_device = self._module.Stream()
        pinned = device.type != "cpu" and torch.accelerator.is_available()
        self._slots = [
            Slot(
                arrived=on_host(size, torch.float32, pinned),
                spare=on_host(size, torch.float32, pinned),
                has_arrived=self._module.Event(),
                has_left=self._module.Event(),
            )
            for _ in range(OFFLOAD_SLOTS)
        ]

    def read_scalars(self, *scalars: Tensor) -> tuple[Tensor, ...]:
        """Copy scalars to the host, which waits for the device."""
        return to_host(torch.stack(scalars)).unbind()

    def fetch(self, portions: list[list[Tensor]]) -> Iterator[Slot]:
        """Yield a slot for each portion once that has arrived. It holds its tensors until the next is asked for."""
        self._to_host.wait_stream(self._module.current_stream())
        for number in range(-_AHEAD, len(portions)):
            later = number + _AHEAD
            if later < len(portions):
                self._start_fetching(portions[later], self._slots[later % OFFLOAD_SLOTS])
            if number >= 0:
                slot = self._slots[number % OFFLOAD_SLOTS]
                slot.has_arrived.synchronize()
                yield slot

    def _start_fetching(self, tensors: list[Tensor], slot: Slot) -> None:
        slot.has_left.wait(self._to_host)  # so once this has arrived, the host may write to `spare` too
        sizes = [tensor.numel() for tensor in tensors]
        with self._module.stream(self._to_host):
            for part, tensor in zip(slot.arrived[: sum(sizes)].split(sizes), tensors, strict=True):
                part.copy_(tensor.view(-1), non_blocking=True)
        slot.has_arrived.record(self._to_host)

    def send(self, slot: Slot, parts: list[Tensor], targets: list[Tensor]) -> None:
        """Copy parts of a slot to the tensors that it was fetched from. The device's later work waits for them."""
        with self._module.stream(self._to_device):
            for target, part in zip(targets, parts, strict=True):
                target.copy_(part, non_blocking=True)
        slot.has_left.record(self._to_device)
        slot.has_left.wait(self._module.current_stream())
