"""The training loop. The tuner times this very code."""

from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from shardsmith.devices.accelerator import Accelerator, PeakMemory
from shardsmith.errors import InputError
from shardsmith.run_folder import STOP_REASONS, RunFolder
from shardsmith.training.allowance import Allowance
from shardsmith.training.job import Job
from shardsmith.training.metrics import MetricsWriter, StepClock
from shardsmith.training.outcome import StepOutcome
from shardsmith.training.profiling import Profiler
from shardsmith.training.progress import Progress
from shardsmith.training.ranks import first_of_any, largest
from shardsmith.training.steps import Steps
from shardsmith.training.stopping import Stopping
from shardsmith.training.trainer import Trainer


def train(job: Job, accelerator: Accelerator, stopping: Stopping, allowance: Allowance) -> str | None:
    """Returns why it stopped, or None if it reached the last step of its stage."""
    config, folder = job.config, RunFolder(Path(job.config.run.dir))
    if reason := STOP_REASONS[largest([stopping.vote(None)], accelerator)[0]]:
        return reason
    if limit_bytes := int((config.cluster.memory_limit_gib or 0) * 2**30):
        accelerator.limit_memory(limit_bytes)
    with accelerator.counting_tensors():
        trainer = Trainer(config, accelerator)
        progress = Progress(job, trainer, allowance)
    if limit_bytes and config.layout.offload == "optimizer":  # the CPU's cap on growth must leave out the host's state
        accelerator.limit_memory(limit_bytes)
    steps, metrics = Steps(job, trainer, progress.guard, allowance), MetricsWriter(job, folder)
    steps.read_from(progress.order)
    metrics.tell("start", step=trainer.step)
    if not trainer.step and (config.model.pretrained or job.parent) and steps.is_validation_due:
        allowance.for_slow_work("validating the weights that it starts from")
        losses = steps.held_out_losses()
        if not largest([int(bool(steps.data_faults))], accelerator)[0]:
            metrics.write(trainer, StepOutcome(None, None, None, {}), None, losses, accelerator.memory())

    profiler, is_counted, is_finished = Profiler(config.run, clock := StepClock()), False, False
    while not is_finished and not reason:
        retries_before = accelerator.allocator_retries()
        with profiler.recording(trainer.step + 1), nullcontext() if is_counted else accelerator.counting_tensors():
            outcome = steps.take()
        retries = accelerator.allocator_retries() - retries_before
        is_counted |= outcome.loss is not None
        held_out: dict[str, Any] = {}
        if steps.is_validation_due:
            allowance.for_slow_work(f"validating after step {trainer.step}")
            write_without = partial(metrics.write, trainer, outcome, clock.so_far(), {}, accelerator.memory())
            with clock.paused(), progress.saving_if_it_fails(write_without):
                held_out = steps.held_out_losses()
        votes = [stopping.vote(trainer.step), int(bool(steps.data_faults)), retries, *accelerator.memory()]
        vote, lacks_data, retries, *memory = largest(votes, accelerator)
        metrics.write(trainer, outcome, clock.lap(), {} if lacks_data else held_out, PeakMemory(*memory), retries)

        if rollback := progress.observe(outcome):
            with clock.paused():
                progress.roll_back(rollback)
                steps.read_from(progress.order)
            metrics.tell("rollback", step=trainer.step, first=rollback.first, last=rollback.last)
            continue
        reason, wanted = STOP_REASONS[vote], job.trial_updates
        is_finished = trainer.num_updates == wanted if wanted else trainer.step == job.end
        with clock.paused():
            progress.save_if_due(is_last=is_finished or reason is not None or bool(lacks_data))
        if lacks_data:
            raise InputError(first_of_any(steps.data_faults) + f" Step {trainer.step} is saved." * (not wanted))
    if is_finished and not job.trial_updates:
        largest([0], accelerator)  # until the checkpoint is complete
        if not job.last_step:
            progress.health.check_ending()
    return None if is_finished and not job.last_step else reason
