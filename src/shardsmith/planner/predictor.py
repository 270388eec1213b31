"""A layout's step time and memory, before anything runs."""

import math
from typing import Any, Literal, NamedTuple

from shardsmith.config.layout import Layout
from shardsmith.planner.doubt import memory_doubt, time_doubt
from shardsmith.planner.memory import Memory, MemoryUse
from shardsmith.planner.setting import Setting
from shardsmith.planner.step_time import StepTime

GIB = 2**30
NARROW_SHARE = 0.92  # of the room; beyond it, the memory model's usual error could tip a layout over

Fit = Literal["safe", "narrow", "doubtful", "no"]


class Prediction(NamedTuple):
    step_seconds: float
    peak_gib: float  # of tensors, on the worst rank
    room_gib: float  # what tensors may take, beside what the allocator holds idle in this layout
    host_gib: float = 0  # what that rank offloads
    host_room_gib: float = math.inf
    memory_doubt: float = 0

    @property
    def fullness(self) -> float:
        return max(self.peak_gib / self.room_gib, self.host_gib / self.host_room_gib)

    @property
    def need(self) -> str:
        if self.host_gib / self.host_room_gib > self.peak_gib / self.room_gib:
            return f"{self.host_gib:.3g} GiB of the host's memory per device, with room for {self.host_room_gib:.3g}"
        return f"{self.peak_gib:.3g} GiB per device, with room for {self.room_gib:.3g}"

    @property
    def fit(self) -> Fit:
        if (fullness := self.fullness) <= 1:
            return "narrow" if fullness > NARROW_SHARE else "safe"
        return "doubtful" if fullness <= 1 + self.memory_doubt and self.host_gib <= self.host_room_gib else "no"

    @property
    def fits(self) -> bool:
        """More likely than not."""
        return self.fullness <= 1


class Predictor:
    """It predicts any layout, whether or not a trainer's rules allow it."""

    def __init__(self, setting: Setting) -> None:
        self.setting, self._time, self._memory = setting, StepTime(setting), Memory(setting)
        hardware, limit = setting.hardware, setting.memory_limit_gib
        memory = hardware.memory_gib / (setting.work.devices_per_node if setting.on_cpu else 1)
        self.room_gib = max(1e-9, (memory - hardware.runtime_gib) / (1 + hardware.fragmentation))
        if limit is not None:  # on the CPU it caps the tensors, and on an accelerator their allocator
            self.room_gib = min(self.room_gib, limit / (1 if setting.on_cpu else 1 + hardware.fragmentation))
        self.peak_flops = hardware.peak_flops(setting.precision)
        self._memory_doubt = memory_doubt(setting)

    def predict(self, layout: Layout) -> Prediction:
        host = self._memory.on_host(layout) / GIB, self.setting.hardware.host_memory_gib
        memory = self.peak_gib(layout), self.room_gib_for(layout)
        return Prediction(self._time.seconds(layout), *memory, *host, self._memory_doubt)

    def room_gib_for(self, layout: Layout) -> float:
        """Return what this layout's tensors may take, if the allocator is never to run short and retry."""
        idle_gib = self._memory.fullest(layout).idle / GIB
        peak_gib = self.peak_gib(layout)
        if idle_gib + peak_gib <= self.room_gib:
            return self.room_gib - idle_gib
        return self.room_gib * peak_gib / (peak_gib + idle_gib)  # its share, which never falls to nothing

    def time_range(self, step_seconds: float) -> tuple[float, float]:
        """That holds 80% of real runs."""
        factor = math.exp(time_doubt(self.setting))
        return step_seconds / factor, step_seconds * factor

    def peak_gib(self, layout: Layout) -> float:
        return sum(self._memory.fullest(layout).use) / GIB

    def peak_use(self, layout: Layout) -> MemoryUse:
        """Bytes of each kind of tensor at the peak."""
        return self._memory.fullest(layout).use

    def kept_for_backward(self, layout: Layout, position: int) -> float:
        """Bytes that one micro batch's forward pass leaves on that pipeline rank."""
        rank = self.setting.pipeline_ranks(layout.stages)[position]
        return self._memory.kept_for_backward(layout, rank)

    def time_breakdown(self, layout: Layout) -> dict[str, float]:
        return self._time.breakdown(layout)

    def memory_breakdown(self, layout: Layout) -> list[dict[str, Any]]:
        """GiB on each pipeline rank. `peak` sums the tensors; the runtime's `reserve` comes on top."""
        hardware, rows = self.setting.hardware, []
        ranks = self.setting.pipeline_ranks(layout.stages)
        for rank, (use, idle) in zip(ranks, self._memory.peaks(layout, ranks), strict=True):
            parts = {name: size / GIB for name, size in use._asdict().items()}
            peak = sum(parts.values())
            reserve = hardware.runtime_gib + idle / GIB + hardware.fragmentation * (peak + idle / GIB)
            rows.append({"stage": rank.position, "layers": rank.layers, **parts, "peak": peak, "reserve": reserve})
        return rows

    def mfu(self, step_seconds: float) -> float:
        work = self.setting.work
        return work.shape.step_flops(work.global_batch) / (step_seconds * self.peak_flops * work.num_devices)
