"""What rank 0 writes down: a line of `metrics.jsonl` per step, and the feed that its launcher follows."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from shardsmith.architecture.shape import Shape
from shardsmith.config.learning_rate import learning_rate
from shardsmith.devices.accelerator import PeakMemory
from shardsmith.files import append_line
from shardsmith.run_folder import RunFolder
from shardsmith.training.job import Job
from shardsmith.training.outcome import StepOutcome
from shardsmith.training.ranks import leads
from shardsmith.training.trainer import Trainer

log = logging.getLogger(__name__)


class StepClock:
    """From the end of one step to the end of the next. The ranks meet there, so each has the slowest's time."""

    def __init__(self) -> None:
        self._began = time.perf_counter()

    def so_far(self) -> float:
        return time.perf_counter() - self._began

    def lap(self) -> float:
        began, self._began = self._began, time.perf_counter()
        return self._began - began

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._began += time.perf_counter() - began


class MetricsWriter:
    """Every rank makes the same calls."""

    def __init__(self, job: Job, folder: RunFolder) -> None:
        self._config, self._rewarm, self._folder = job.config, job.rewarm, folder
        flops = Shape.of(job.config).step_flops(batch=1)
        self._ideal_sample_seconds = job.peak_flops and flops / (job.peak_flops * dist.get_world_size())

    def tell(self, event: str, **details: Any) -> None:
        if leads():
            append_line(self._folder.feed, {"event": event} | details)

    def write(
        self,
        trainer: Trainer,
        outcome: StepOutcome,
        seconds: float | None,
        held_out: dict[str, Any],
        worst: PeakMemory,
        allocator_retries: int = 0,
    ) -> None:
        log.info(
            "step %d  loss %s  grad_norm %s  %.3f s  peak %.3f GiB",
            *(
                trainer.step,
                outcome.loss,
                outcome.grad_norm,
                seconds or 0,
                trainer.accelerator.memory().peak_bytes / 2**30,
            ),
        )
        rate = trainer.batch_size / seconds if seconds and outcome.loss is not None else None  # samples per second
        line = {
            "step": trainer.step,
            "consumed_samples": trainer.consumed_samples,
            "loss": outcome.loss,
            "grad_norm": outcome.grad_norm,
            "lr": learning_rate(self._config, trainer.step, self._rewarm) if trainer.step else None,
            "step_seconds": seconds,
            "tokens_per_second": rate and rate * self._config.data.seq_len,
            "mfu": rate and self._ideal_sample_seconds and rate * self._ideal_sample_seconds,
            "peak_gib": worst.peak_bytes / 2**30,
            "reserved_gib": worst.reserved_bytes / 2**30,
            "val_loss": None,
            "skip_reason": outcome.skip_reason,
            "consumed_tokens": trainer.consumed_tokens,
            "val_losses": None,
            **held_out,
            **outcome.further,
        }
        if allocator_retries:
            line["allocator_retries"] = allocator_retries
        if leads():
            append_line(self._folder.metrics, line)
        self.tell("step", **line)
