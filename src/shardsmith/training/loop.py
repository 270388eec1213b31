"""The training loop. The tuner times this very code."""

import time
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist

from shardsmith.config.job import Job
from shardsmith.devices.accelerator import Accelerator
from shardsmith.run_folder import STOP_REASONS, RunFolder
from shardsmith.training.allowance import Allowance
from shardsmith.training.metrics import MetricsWriter, largest
from shardsmith.training.profiling import Profiler
from shardsmith.training.progress import Progress
from shardsmith.training.steps import Steps
from shardsmith.training.stopping import Stopping
from shardsmith.training.trainer import Trainer


def train(
    job: Job, accelerator: Accelerator, host_group: dist.ProcessGroup, stopping: Stopping, allowance: Allowance
) -> str | None:
    """Returns why it stopped, or None if it reached its last step."""
    config, folder = job.config, RunFolder(Path(job.config.run.dir))
    if reason := STOP_REASONS[int(largest([stopping.vote(None)], host_group)[0])]:
        return reason
    if config.cluster.memory_limit_gib:
        accelerator.limit_memory(int(config.cluster.memory_limit_gib * 2**30))
    with accelerator.counting_tensors():
        trainer = Trainer(config, accelerator)
        progress = Progress(job, trainer, host_group, allowance)
    steps, profiler = Steps(job, trainer, progress.guard, allowance), Profiler(config.run)
    metrics = MetricsWriter(job, folder, host_group)
    metrics.tell("start", step=trainer.step)

    is_counted = is_finished = False
    while not is_finished and not reason:
        with profiler.recording(trainer.step + 1), nullcontext() if is_counted else accelerator.counting_tensors():
            started = time.perf_counter()
            outcome = steps.take()
            seconds = time.perf_counter() - started
        is_counted |= outcome.loss is not None
        vote = metrics.write(trainer, outcome, seconds, steps.held_out_losses(), stopping.vote(trainer.step))

        if rollback := progress.guard.observe(trainer.step, outcome):
            progress.roll_back(rollback)
            metrics.tell("rollback", step=trainer.step, first=rollback.first, last=rollback.last)
            continue
        reason, wanted = STOP_REASONS[vote], job.trial_updates
        is_finished = trainer.optimizer.num_updates == wanted if wanted else trainer.step == config.train.steps
        progress.save_if_due(is_last=is_finished or reason is not None)
    progress.wait()
    return None if is_finished else reason
