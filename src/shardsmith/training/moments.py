"""Keeps an optimizer's moments, in fp32 or bf16, on the device or the host, and lends them out in fp32."""

from collections.abc import Iterator
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from shardsmith.config.settings import Config
from shardsmith.devices.accelerator import DTYPES
from shardsmith.devices.kernels import KERNELS
from shardsmith.devices.tensor_meter import on_host
from shardsmith.optim import Moment, Result, Work, portion_elements
from shardsmith.parallel.shards import Shard
from shardsmith.training.offload import Link
from shardsmith.training.rounding import Rounding


class _Portion(NamedTuple):
    """Rows that are updated together: all of matrices, or all of vectors."""

    rows: list[tuple[int, slice]]  # of the shards with these numbers
    weights: list[Tensor]
    span: slice  # in a moment's one flat tensor

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start

    def parts_of(self, flat: Tensor) -> list[Tensor]:
        """The start of `flat`, shaped like the weights."""
        parts = flat[: self.size].split([weights.numel() for weights in self.weights])
        return [part.view(weights.shape) for part, weights in zip(parts, self.weights, strict=True)]


def _portions(shards: list[Shard], most: int) -> list[_Portion]:
    """A shard is cut whatever its neighbours are, so that copies meet the same kernels on every rank."""
    portions: list[_Portion] = []
    end = 0
    for number, shard in enumerate(shards):
        height = max(1, most * len(shard.weights) // shard.weights.numel())
        for top in range(0, len(shard.weights), height):
            weights = shard.weights[rows := slice(top, min(top + height, len(shard.weights)))]
            last = portions[-1] if portions else None
            if last is None or last.size + weights.numel() > most or last.weights[0].ndim != weights.ndim:
                portions.append(last := _Portion([], [], slice(end, end)))
            last.rows.append((number, rows))
            last.weights.append(weights)
            end += weights.numel()
            portions[-1] = last._replace(span=slice(last.span.start, end))
    return portions


class Moments:
    """All are allocated now, so that the first step needs as much memory as any other."""

    def __init__(self, config: Config, device: torch.device, shards: list[Shard], names: tuple[str, ...]) -> None:
        self._shards = shards = sorted(shards, key=lambda shard: shard.weights.ndim)
        self._count = torch.zeros((), device=device)  # of updates; only the device knows at once of a skipped one
        precision, is_offloaded = config.optimizer.state_precision, config.layout.offload == "optimizer"
        sizes = [shard.weights.numel() for shard in shards]
        self._starts = [0, *accumulate(sizes)]
        most = portion_elements(precision, is_offloaded, KERNELS[device.type].is_cpu)
        self._portions = _portions(shards, most or sum(sizes))
        self._largest = max((portion.size for portion in self._portions), default=0)
        self._link = Link(device, self._largest) if is_offloaded else None

        def allocate(size: int, dtype: torch.dtype) -> Tensor:
            return on_host(size, dtype) if is_offloaded else torch.empty(size, dtype=dtype, device=device)

        self._allocate = allocate
        self._flat = {name: allocate(sum(sizes), DTYPES[precision]).zero_() for name in names}
        self._rounding = Rounding(shards, config.train.seed, allocate) if precision == "bf16" and shards else None

    def state(self) -> list[Moment]:
        spans = list(zip(self._shards, self._starts, self._starts[1:], strict=False))
        return [
            Moment(name, self._shards, [flat[start:end].view(shard.weights.shape) for shard, start, end in spans])
            for name, flat in self._flat.items()
        ]

    def set_count(self, num_updates: int) -> None:
        self._count.fill_(num_updates)

    def for_update(
        self, divisor: Tensor, skip: Tensor, result: Result, decay: float = 1.0, unchanged: tuple[str, ...] = ()
    ) -> Iterator[Work]:
        """`decay` is the factor by which the work shrinks matrices. `unchanged` are the moments that it only reads."""
        self._count += 1 - skip
        changed = [name for name in self._flat if name not in unchanged]
        return self._widened(self._work(divisor, skip, result, decay), list(self._flat), changed)

    def for_estimate(self, name: str, divisor: Tensor, skip: Tensor) -> Iterator[Work]:
        """Work between two updates, which changes only that moment."""
        return self._widened(self._work(divisor, skip, None, 1.0), [name], [name])

    def _gradients(self, portion: _Portion) -> list[Tensor]:
        return [self._shards[number].gradient[rows] for number, rows in portion.rows]

    def _work(
        self, divisor: Tensor, skip: Tensor, result: Result | None, decay: float
    ) -> Iterator[tuple[_Portion, Work]]:
        """Still without moments.

        The host has no weights. Its work is done on zeros, which gives their change, and the device adds that.
        """
        if self._link is None:
            for portion in self._portions:
                yield portion, Work(portion.weights, self._gradients(portion), [], divisor, skip, self._count)
            return
        divisor, skip, count = self._link.read_scalars(divisor, skip, self._count)
        if skip:
            return
        gradients = [self._gradients(portion) for portion in self._portions]
        for portion, on_device, slot in zip(self._portions, gradients, self._link.fetch(gradients), strict=True):
            arrived, changes = portion.parts_of(slot.arrived), portion.parts_of(slot.spare)
            if result == "weights":
                slot.spare[: portion.size].zero_()
            yield portion, Work(changes, arrived, [], divisor, skip, count)
            if result:
                self._link.send(slot, changes if result == "weights" else arrived, on_device)
            if result == "weights":
                if portion.weights[0].ndim > 1:
                    torch._foreach_mul_(portion.weights, decay)
                torch._foreach_add_(portion.weights, on_device)

    def _widened(self, works: Iterator[tuple[_Portion, Work]], names: list[str], changed: list[str]) -> Iterator[Work]:
        if self._rounding is None:
            for portion, work in works:
                yield work._replace(moments=[portion.parts_of(self._flat[name][portion.span]) for name in names])
            return
        wide = {name: self._allocate(self._largest, torch.float32) for name in names}
        noise, keys = self._allocate(self._largest, torch.int32), None
        for portion, work in works:
            keys = keys or {name: self._rounding.keys(name, work.num_updates) for name in changed}
            for name in names:
                wide[name][: portion.size].copy_(self._flat[name][portion.span])
            yield work._replace(moments=[portion.parts_of(wide[name]) for name in names])
            for name in changed:
                for (number, rows), part in zip(portion.rows, portion.parts_of(noise), strict=True):
                    self._rounding.draw(part, keys[name], number, rows)
                self._rounding.store(self._flat[name][portion.span], wide[name][: portion.size], noise[: portion.size])
