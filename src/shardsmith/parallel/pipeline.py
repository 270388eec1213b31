"""Pipeline parallelism, on PyTorch's schedules."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import pipelining

from shardsmith.model.transformer import MicroBatch, Transformer
from shardsmith.parallel.data import leave_reduction_to_schedule, reduce_after_every_backward
from shardsmith.parallel.deferring import DeferredGradients
from shardsmith.parallel.mesh import Mesh
from shardsmith.parallel.stage import FrugalStage, Outbox

_SCHEDULES: dict[str, Callable[..., Any]] = {
    "gpipe": lambda stages, *args, **options: pipelining.ScheduleGPipe(stages[0], *args, **options),
    "1f1b": lambda stages, *args, **options: pipelining.Schedule1F1B(stages[0], *args, **options),
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


class Stage(nn.Module):
    """A range of layers as a schedule calls it. Every rank has the micro batches, so it needs only their number.

    That is set as an attribute. The schedule passes only tensors, which FSDP would move to the device.
    """

    def __init__(self, index: int, model: Transformer, deferred: DeferredGradients | None) -> None:
        super().__init__()
        self.index, self.model, self.deferred = index, model, deferred
        self.batches: list[MicroBatch] = []
        self.losses: list[Tensor] = []
        self.number = 0

    def forward(self, x: Tensor | None) -> Tensor:
        output = self.model(x, self.batches[self.number])
        if self.model.final_norm is not None:
            self.losses.append(output.detach())
        return output


class Pipeline:
    def __init__(self, stages: list[Stage], mesh: Mesh, num_micro_batches: int, activation: Tensor) -> None:
        """`activation` is like what passes between stages, on this rank's device."""
        layout = mesh.layout
        self.stages, self._mesh, self._device = stages, mesh, activation.device
        self._outbox = Outbox()
        self._activation = torch.empty_like(activation, device="meta", requires_grad=True)
        if not layout.has_lone_weights:  # which are never reduced
            for stage in stages:
                if layout.zero < 2:
                    leave_reduction_to_schedule(stage, mesh)
                else:
                    reduce_after_every_backward(stage.model, layout.zero)
        self._build_schedule(num_micro_batches)

    def _build_schedule(self, num_micro_batches: int) -> None:
        mesh, layout, scheduled = self._mesh, self._mesh.layout, []
        self._unused = torch.zeros(num_micro_batches, device=self._device)  # a schedule needs inputs and targets
        for stage in self.stages:
            is_first, is_last = stage.index == 0, stage.index == layout.num_stages - 1
            # With their shapes given, PyTorch does not run the stages to find them out.
            scheduled.append(
                FrugalStage(
                    stage,
                    stage.index,
                    layout.num_stages,
                    self._device,
                    input_args=(self._unused[:1] if is_first else self._activation,),
                    output_args=(torch.empty((), device="meta", requires_grad=True) if is_last else self._activation,),
                    group=mesh.pp,
                    dw_builder=stage.deferred.take if stage.deferred else None,
                )
            )
            scheduled[-1].outbox = self._outbox if layout.schedule in ("interleaved", "zero_bubble") else None
        # The last stage's output is its loss already, and is already divided by the global count.
        self._schedule = _SCHEDULES[layout.schedule](
            scheduled, num_micro_batches, lambda loss, _: loss, scale_grads=False
        )

    def forward_backward(self, batches: list[MicroBatch]) -> list[Tensor]:
        """Returns the micro batches' losses, on the last rank."""
        if len(batches) != len(self._unused):  # the batch is ramping up
            self._build_schedule(len(batches))
        self._begin(batches)
        inputs = [self._unused] if self._mesh.pp_rank == 0 else []
        self._schedule.step(*inputs, target=self._unused, return_outputs=False)
        self._outbox.wait()
        return self._end()

    def forward_only(self, batches: list[MicroBatch]) -> list[Tensor]:
        """Needs no schedule: each micro batch simply passes through the stages."""
        self._begin(batches)
        group, rank, layout = self._mesh.pp, self._mesh.pp_rank, self._mesh.layout
        for number in range(len(batches)):
            for stage in self.stages:
                x, stage.number = None, number
                if stage.index > 0:
                    x = torch.empty_like(self._activation, device=self._device)
                    dist.recv(x, group=group, group_src=(rank - 1) % layout.pp)
                x = stage(x)
                if stage.index < layout.num_stages - 1:
                    dist.send(x, group=group, group_dst=(rank + 1) % layout.pp)
        return self._end()

    def _begin(self, batches: list[MicroBatch]) -> None:
        for stage in self.stages:
            stage.batches, stage.losses = batches, []

    def _end(self) -> list[Tensor]:
        losses = self.stages[-1].losses
        self._begin([])
        return losses
