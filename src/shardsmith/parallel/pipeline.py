"""Pipeline parallelism, on PyTorch's schedules."""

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

# PyTorch's schedules by `layout.schedule`. The first kind takes a rank's only stage, and the second a list of stages.
_SINGLE_STAGE_SCHEDULES: dict[str, Any] = {
    "gpipe": pipelining.ScheduleGPipe,
    "1f1b": pipelining.Schedule1F1B,
}
_INTERLEAVED_SCHEDULES: dict[str, Any] = {
    "interleaved": pipelining.ScheduleInterleaved1F1B,
    "zero_bubble": pipelining.ScheduleInterleavedZeroBubble,
}


def _output_as_loss(output: Tensor, target: Tensor) -> Tensor:
    """Serve as a schedule's loss function. The last stage's output is its loss already."""
    return output


class ModelStage(nn.Module):
    """A range of layers, as a schedule calls it.

    Every rank has all the micro batches, so a stage only needs the index of the current one. That is set as an
    attribute, because the schedule passes only tensors, which FSDP would move to the device.
    """

    def __init__(self, index: int, model: Transformer, deferred: DeferredGradients | None) -> None:
        super().__init__()
        self.index = index
        self.model = model
        self.deferred = deferred
        self.batches: list[MicroBatch] = []
        self.losses: list[Tensor] = []
        self.batch_index = 0

    def forward(self, x: Tensor | None) -> Tensor:
        """Run the layers on the previous stage's output. The last stage returns the loss, and records it."""
        output = self.model(x, self.batches[self.batch_index])
        is_last_stage = self.model.final_norm is not None
        if is_last_stage:
            self.losses.append(output.detach())
        return output


class Pipeline:
    """Runs this rank's stages on a step's micro batches, together with the other pipeline ranks."""

    def __init__(self, stages: list[ModelStage], mesh: Mesh, num_micro_batches: int, activation: Tensor) -> None:
        """Set up the schedule. `activation` is like the tensors that pass between stages, on this rank's device."""
        layout = mesh.layout
        self.stages = stages
        self._mesh = mesh
        self._device = activation.device
        self._outbox = Outbox()
        self._activation = torch.empty_like(activation, device="meta", requires_grad=True)
        if not layout.has_lone_weights:  # lone weights' gradients are never reduced
            for stage in stages:
                if layout.zero < 2:
                    leave_reduction_to_schedule(stage, mesh)
                else:
                    reduce_after_every_backward(stage.model, layout.zero)
        self._build_schedule(num_micro_batches)

    def _build_schedule(self, num_micro_batches: int) -> None:
        # A schedule needs inputs and targets to split into micro batches, though the stages read neither.
        self._dummy_batch = torch.zeros(num_micro_batches, device=self._device)
        stages = [self._wrap_for_schedule(stage) for stage in self.stages]
        name = self._mesh.layout.schedule
        # The loss is already divided by the global count, so the schedule must not scale the gradients.
        if name in _INTERLEAVED_SCHEDULES:
            schedule_class = _INTERLEAVED_SCHEDULES[name]
            self._schedule = schedule_class(stages, num_micro_batches, _output_as_loss, scale_grads=False)
        else:
            schedule_class = _SINGLE_STAGE_SCHEDULES[name]
            self._schedule = schedule_class(stages[0], num_micro_batches, _output_as_loss, scale_grads=False)

    def _wrap_for_schedule(self, stage: ModelStage) -> FrugalStage:
        """Wrap a stage for PyTorch. Given examples of its input and output, PyTorch does not run it to find those."""
        layout = self._mesh.layout
        is_first = stage.index == 0
        is_last = stage.index == layout.num_stages - 1
        example_input = self._dummy_batch[:1] if is_first else self._activation
        example_output = torch.empty((), device="meta", requires_grad=True) if is_last else self._activation
        wrapped = FrugalStage(
            stage,
            stage.index,
            layout.num_stages,
            self._device,
            input_args=(example_input,),
            output_args=(example_output,),
            group=self._mesh.pp,
            dw_builder=stage.deferred.take if stage.deferred else None,
        )
        if layout.schedule in _INTERLEAVED_SCHEDULES:
            wrapped.outbox = self._outbox
        return wrapped

    def forward_backward(self, batches: list[MicroBatch]) -> list[Tensor]:
        """Run both passes of every micro batch. The last rank returns their losses, and the others an empty list."""
        # A schedule is built for a fixed number of micro batches.
        if len(batches) != len(self._dummy_batch):  # the batch is ramping up
            self._build_schedule(len(batches))
        self._set_batches(batches)
        inputs = [self._dummy_batch] if self._mesh.pp_rank == 0 else []
        self._schedule.step(*inputs, target=self._dummy_batch, return_outputs=False)
        self._outbox.wait()
        return self._take_losses()

    def forward_only(self, batches: list[MicroBatch]) -> list[Tensor]:
        """Pass each micro batch through the stages in turn, which needs no schedule. The last rank returns losses."""
        self._set_batches(batches)
        layout = self._mesh.layout
        previous_rank = (self._mesh.pp_rank - 1) % layout.pp
        next_rank = (self._mesh.pp_rank + 1) % layout.pp
        for batch_index in range(len(batches)):
            for stage in self.stages:
                stage.batch_index = batch_index
                x = None
                if stage.index > 0:
                    x = torch.empty_like(self._activation, device=self._device)
                    dist.recv(x, group=self._mesh.pp, group_src=previous_rank)
                x = stage(x)
                if stage.index < layout.num_stages - 1:
                    dist.send(x, group=self._mesh.pp, group_dst=next_rank)
        return self._take_losses()

    def _set_batches(self, batches: list[MicroBatch]) -> None:
        for stage in self.stages:
            stage.batches = batches
            stage.losses = []

    def _take_losses(self) -> list[Tensor]:
        """Return the losses that the last stage recorded, and make the stages let go of the micro batches."""
        losses = self.stages[-1].losses
        self._set_batches([])
        return losses
