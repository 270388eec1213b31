"""The training loop. The tuner times this very code."""

import sys
import time
from contextlib import nullcontext
from pathlib import Path

import torch.distributed as dist

from shardsmith.checkpoint import catalog
from shardsmith.checkpoint.loading import load_checkpoint
from shardsmith.checkpoint.saving import Saver
from shardsmith.config.job import Job
from shardsmith.config.learning_rate import learning_rate
from shardsmith.data.samples import open_samples
from shardsmith.devices.accelerator import Accelerator
from shardsmith.dialects.native import to_yaml
from shardsmith.files import write_atomically
from shardsmith.run_folder import RunFolder
from shardsmith.training.batches import BatchLoader
from shardsmith.training.metrics import MetricsWriter
from shardsmith.training.trainer import Trainer


def train(job: Job, accelerator: Accelerator, host_group: dist.ProcessGroup) -> None:
    config, folder, is_trial = job.config, RunFolder(Path(job.config.run.dir)), job.trial_updates is not None
    if config.cluster.memory_limit_gib:
        accelerator.limit_memory(int(config.cluster.memory_limit_gib * 2**30))
    with accelerator.counting_tensors():
        trainer = _start_or_resume(job, accelerator, folder)
    place = config, trainer.model.mesh, accelerator
    training = BatchLoader(open_samples(job.sources, config, "train"), *place)
    validation = BatchLoader(open_samples(job.sources, config, "validation"), *place, ramps_up=False)
    validates = not is_trial and config.run.eval_every > 0 and validation.samples.epoch_size > 0
    metrics = MetricsWriter(job, folder, host_group)
    saver = None if is_trial else Saver(folder.checkpoints, config.run, job.identity)

    first_step, last_step = trainer.step + 1, sys.maxsize if is_trial else config.train.steps
    batch = training.load(trainer.consumed_samples)
    for step in range(first_step, last_step + 1):
        started, lr = time.perf_counter(), learning_rate(config, step)
        with accelerator.counting_tensors() if step == first_step else nullcontext():
            totals = trainer.update(trainer.compute_gradients(batch), lr)
        if step < last_step:
            batch = training.load(trainer.consumed_samples)  # while the device is still at work
        outcome = trainer.read_outcome(totals)
        seconds = time.perf_counter() - started

        is_validated = validates and (step == last_step or step % config.run.eval_every == 0)
        metrics.write(trainer, outcome, lr, seconds, trainer.validate(validation) if is_validated else None)
        if is_trial and trainer.optimizer.num_updates == job.trial_updates:
            break
        if saver:
            saver.raise_if_failed()
            # A diverged run must not push its good checkpoints out.
            if step == last_step or (catalog.is_due(step, config.run) and not trainer.may_have_diverged):
                saver.save(trainer.tensors(), trainer.scalars())
    if saver:
        saver.wait()


def _start_or_resume(job: Job, accelerator: Accelerator, folder: RunFolder) -> Trainer:
    trainer = Trainer(job.config, accelerator)
    if job.resume_step:
        trainer.restore_scalars(load_checkpoint(folder.checkpoints, job.resume_step, trainer.tensors()))
    else:
        trainer.model.initialize(job.config.train.seed)
    if dist.get_rank() == 0:  # only now that the checkpoint has proved whole
        catalog.set_aside_after(folder.checkpoints, trainer.step)
        folder.discard_metrics_after(trainer.step)
        write_atomically(folder.config, to_yaml(job.config))
    return trainer
