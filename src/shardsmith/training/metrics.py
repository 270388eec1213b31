"""What rank 0 writes down: a line of `metrics.jsonl` per step, and the feed that its launcher follows."""

import logging
from typing import Any

import torch
import torch.distributed as dist

from shardsmith.config.job import Job
from shardsmith.config.learning_rate import learning_rate
from shardsmith.config.shape import Shape
from shardsmith.files import append_line
from shardsmith.run_folder import RunFolder
from shardsmith.training.outcome import StepOutcome
from shardsmith.training.ranks import leads
from shardsmith.training.trainer import Trainer

log = logging.getLogger(__name__)


def largest(values: list[float], host_group: dist.ProcessGroup) -> list[float]:
    """Of each value, over all ranks."""
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, host_group)
    return tensor.tolist()


class MetricsWriter:
    """Every rank makes the same calls."""

    def __init__(self, job: Job, folder: RunFolder, host_group: dist.ProcessGroup) -> None:
        self._config, self._folder, self._host_group = job.config, folder, host_group
        flops = Shape.of(job.config).step_flops(batch=1)
        self._ideal_sample_seconds = job.peak_flops and flops / (job.peak_flops * dist.get_world_size())

    def tell(self, event: str, **details: Any) -> None:
        if leads():
            append_line(self._folder.feed, {"event": event} | details)

    def write(
        self, trainer: Trainer, outcome: StepOutcome, seconds: float, held_out: dict[str, float], vote: int
    ) -> int:
        """The time and the memory are the worst rank's. The largest `vote` is returned, which saves an exchange."""
        memory = trainer.accelerator.memory()
        log.info(
            "step %d  loss %s  grad_norm %s  %.3f s  peak %.3f GiB",
            *(trainer.step, outcome.loss, outcome.grad_norm, seconds, memory.peak_bytes / 2**30),
        )
        seconds, peak_bytes, reserved_bytes, agreed = largest([seconds, *memory, vote], self._host_group)
        rate = None if outcome.loss is None else trainer.batch_size / seconds  # samples per second
        line = {
            "step": trainer.step,
            "consumed_samples": trainer.consumed_samples,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": learning_rate(self._config, trainer.step),
            "step_seconds": seconds,
            "tokens_per_second": rate and rate * self._config.data.seq_len,
            "mfu": rate and self._ideal_sample_seconds and rate * self._ideal_sample_seconds,
            "peak_gib": peak_bytes / 2**30,
            "reserved_gib": reserved_bytes / 2**30,
            "val_loss": None,
            "skip_reason": outcome.skip_reason,
            **held_out,
            **outcome.experts,
        }
        if leads():
            append_line(self._folder.metrics, line)
        self.tell("step", **line)
        return int(agreed)
