"""A line of `metrics.jsonl` per step, and the same in each rank's log."""

import logging

import torch
import torch.distributed as dist

from shardsmith.config.job import Job
from shardsmith.config.shape import Shape
from shardsmith.files import append_line
from shardsmith.run_folder import RunFolder
from shardsmith.training.trainer import StepOutcome, Trainer

log = logging.getLogger(__name__)


class MetricsWriter:
    def __init__(self, job: Job, folder: RunFolder, host_group: dist.ProcessGroup) -> None:
        config = job.config
        self._path, self._host_group = folder.metrics, host_group
        self._seq_len = config.data.seq_len
        flops = Shape.of(config).step_flops(batch=1)
        self._ideal_sample_seconds = job.peak_flops and flops / (job.peak_flops * dist.get_world_size())

    def write(self, trainer: Trainer, outcome: StepOutcome, lr: float, seconds: float, val_loss: float | None) -> None:
        """Every rank calls it: the time and the memory are those of the worst one."""
        memory = trainer.accelerator.memory()
        log.info(
            "step %d  loss %.6f  grad_norm %.6f  %.3f s  peak %.3f GiB",
            *(trainer.step, outcome.loss, outcome.grad_norm, seconds, memory.peak_bytes / 2**30),
        )
        worst = torch.tensor([seconds, *memory], dtype=torch.float64)
        dist.all_reduce(worst, dist.ReduceOp.MAX, self._host_group)
        if dist.get_rank() != 0:
            return
        seconds, peak_bytes, reserved_bytes = worst.tolist()
        line = {
            "step": trainer.step,
            "consumed_samples": trainer.consumed_samples,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": lr,
            "step_seconds": seconds,
            "tokens_per_second": trainer.batch_size * self._seq_len / seconds,
            "mfu": self._ideal_sample_seconds and trainer.batch_size * self._ideal_sample_seconds / seconds,
            "peak_gib": peak_bytes / 2**30,
            "reserved_gib": reserved_bytes / 2**30,
            "val_loss": val_loss,
            "skip_reason": outcome.skip_reason,
            **outcome.experts,
        }
        append_line(self._path, line)
