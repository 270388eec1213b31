"""Keeps an optimizer's moments, in fp32 or bf16, on the device or the host, and lends them out in fp32.

A moment is a tensor of the optimizer's state that has the weights' size, such as AdamW's `exp_avg`. An optimizer loops
over `Moments.for_update`, and changes each `Work` in place. The generators here do their storing when the loop asks for
the next one, so the loop must run to its end.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from shardsmith.config.settings import Config
from shardsmith.devices.accelerator import DTYPES
from shardsmith.devices.host import to_host
from shardsmith.devices.kernels import KERNELS
from shardsmith.devices.tensor_meter import on_host
from shardsmith.optim.base import Moment, Result, Work, portion_elements
from shardsmith.parallel.shards import Shard
from shardsmith.training.offload import Link
from shardsmith.training.rounding import Rounding


@dataclass
class _Portion:
    """Rows that are updated together. They are all of matrices, or all of vectors."""

    start: int  # in a moment's one flat tensor
    size: int = 0
    rows: list[tuple[int, slice]] = field(default_factory=list)  # each is a shard's index, and rows of it
    weights: list[Tensor] = field(default_factory=list)

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + self.size)

    def add(self, shard_number: int, rows: slice, weights: Tensor) -> None:
        self.rows.append((shard_number, rows))
        self.weights.append(weights)
        self.size += weights.numel()

    def has_room_for(self, weights: Tensor, max_elements: int) -> bool:
        return self.size + weights.numel() <= max_elements and self.weights[0].ndim == weights.ndim

    def parts_of(self, flat: Tensor) -> list[Tensor]:
        """Cut the start of a flat tensor into views that are shaped like the portion's weights."""
        parts = flat[: self.size].split([weights.numel() for weights in self.weights])
        return [part.view(weights.shape) for part, weights in zip(parts, self.weights, strict=True)]


def _portions(shards: list[Shard], max_elements: int) -> list[_Portion]:
    """Cut shards into portions.

    A shard's cuts ignore its neighbours, so its copies meet the same kernels everywhere.
    """
    portions: list[_Portion] = []
    end = 0
    for number, shard in enumerate(shards):
        num_rows = len(shard.weights)
        height = max(1, max_elements * num_rows // shard.weights.numel())
        for top in range(0, num_rows, height):
            rows = slice(top, min(top + height, num_rows))
            weights = shard.weights[rows]
            if not portions or not portions[-1].has_room_for(weights, max_elements):
                portions.append(_Portion(start=end))
            portions[-1].add(number, rows, weights)
            end += weights.numel()
    return portions


_Works = Iterator[tuple[_Portion, Work]]


class Moments:
    """The moments of some shards. All are allocated at once, so the first step needs as much memory as any other."""

    def __init__(self, config: Config, device: torch.device, shards: list[Shard], names: tuple[str, ...]) -> None:
        precision = config.optimizer.state_precision
        self._device = device
        self._is_offloaded = config.layout.offload == "optimizer"
        # Vectors come first and matrices after them, since a portion never mixes the two.
        self._shards = sorted(shards, key=lambda shard: shard.weights.ndim)
        self._count = torch.zeros((), device=device)  # of updates; only the device knows at once of a skipped one

        self._starts = [0, *accumulate(shard.weights.numel() for shard in self._shards)]
        total = self._starts[-1]
        max_elements = portion_elements(precision, self._is_offloaded, KERNELS[device.type].is_cpu)
        self._portions = _portions(self._shards, max_elements or total)
        self._largest = max((portion.size for portion in self._portions), default=0)

        self._link = Link(device, self._largest) if self._is_offloaded else None
        self._flat = {name: self._allocate(total, DTYPES[precision]).zero_() for name in names}
        self._rounding = None
        if precision == "bf16" and shards:
            self._rounding = Rounding(self._shards, config.train.seed, self._allocate)

    def _allocate(self, size: int, dtype: torch.dtype) -> Tensor:
        if self._is_offloaded:
            return on_host(size, dtype)
        return torch.empty(size, dtype=dtype, device=self._device)

    def state(self) -> list[Moment]:
        """Return each moment as views that are shaped like the shards."""
        moments = []
        for name, flat in self._flat.items():
            spans = zip(self._shards, pairwise(self._starts), strict=True)
            views = [flat[start:end].view(shard.weights.shape) for shard, (start, end) in spans]
            moments.append(Moment(name=name, shards=self._shards, tensors=views))
        return moments

    def set_count(self, num_updates: int) -> None:
        self._count.fill_(num_updates)

    def for_update(
        self,
        divisor: Tensor,
        skip: Tensor,
        result: Result = "weights",
        decay: float = 1.0,
        unchanged: tuple[str, ...] = (),
    ) -> Iterator[Work]:
        """Yield the work of one update, a portion at a time.

        For a `result` of increments, `decay` is the factor by which the work shrinks matrices. `unchanged` names the
        moments that it only reads.

        `divisor` and `skip` are those of `Optimizer.update`. `result` and `decay` matter only with offloading, where
        they decide what has to travel between the device and the host.
        """
        self._count += 1 - skip
        names = list(self._flat)
        changed = [name for name in names if name not in unchanged]
        return self._with_moments(self._works(divisor, skip, result, decay), names, changed)

    def for_estimate(self, name: str, divisor: Tensor, skip: Tensor) -> Iterator[Work]:
        """Yield work between two updates, which changes only the moment with this name."""
        return self._with_moments(self._works(divisor, skip, result=None, decay=1.0), [name], [name])

    def _gradients(self, portion: _Portion) -> list[Tensor]:
        return [self._shards[number].gradient[rows] for number, rows in portion.rows]

    def _works(self, divisor: Tensor, skip: Tensor, result: Result | None, decay: float) -> _Works:
        """Yield each portion with its work, which still lacks the moments."""
        if self._link is not None:
            yield from self._offloaded_works(self._link, divisor, skip, result, decay)
            return
        for portion in self._portions:
            work = Work(
                weights=portion.weights,
                gradients=self._gradients(portion),
                moments=[],
                divisor=divisor,
                skip=skip,
                num_updates=self._count,
            )
            yield portion, work

    def _offloaded_works(
        self, link: Link, divisor: Tensor, skip: Tensor, result: Result | None, decay: float
    ) -> _Works:
        """Yield work on the host, and take each result to the device, where it first replaces the gradients.

        For increments the weights need not travel: the work is done on zeros, and the device adds what it leaves.
        """
        divisor, skip, count = link.read_scalars(divisor, skip, self._count)
        if skip:
            return
        gradients = [self._gradients(portion) for portion in self._portions]
        for portion, on_device, slot in zip(self._portions, gradients, link.fetch(gradients), strict=True):
            host_gradients = portion.parts_of(slot.arrived)
            host_weights = portion.parts_of(slot.spare)
            if result == "increments":
                slot.spare[: portion.size].zero_()
            elif result == "weights":
                torch._foreach_copy_(host_weights, [to_host(weights) for weights in portion.weights])

            work = Work(
                weights=host_weights,
                gradients=host_gradients,
                moments=[],
                divisor=divisor,
                skip=skip,
                num_updates=count,
            )
            yield portion, work

            if result is not None:
                link.send(slot, host_gradients if result == "gradients" else host_weights, on_device)
            if result == "weights":
                torch._foreach_copy_(portion.weights, on_device)
            elif result == "increments":
                if portion.weights[0].ndim > 1:
                    torch._foreach_mul_(portion.weights, decay)
                torch._foreach_add_(portion.weights, on_device)

    def _with_moments(self, works: _Works, names: list[str], changed: list[str]) -> Iterator[Work]:
        """Give each work its moments in fp32. Those in bf16 are copied out, and the changed ones rounded back."""
        if self._rounding is None:
            for portion, work in works:
                yield work._replace(moments=[portion.parts_of(self._flat[name][portion.span]) for name in names])
            return

        in_fp32 = {name: self._allocate(self._largest, torch.float32) for name in names}
        noise = self._allocate(self._largest, torch.int32)
        keys = None
        for portion, work in works:
            if keys is None:
                keys = {name: self._rounding.keys(name, work.num_updates) for name in changed}
            for name in names:
                in_fp32[name][: portion.size].copy_(self._flat[name][portion.span])

            yield work._replace(moments=[portion.parts_of(in_fp32[name]) for name in names])

            for name in changed:
                for (number, rows), part in zip(portion.rows, portion.parts_of(noise), strict=True):
                    self._rounding.draw(part, keys[name], number, rows)
                stored = self._flat[name][portion.span]
                self._rounding.store(stored, in_fp32[name][: portion.size], noise[: portion.size])
