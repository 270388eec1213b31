"""Losses on held-out samples: during a run, and of a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardsmith.checkpoint.loading import Checkpoint
from shardsmith.data.samples import Samples
from shardsmith.data.validation import NamedSet, named_sets, sets_of_files
from shardsmith.devices.accelerator import Accelerator
from shardsmith.run_folder import RunFolder
from shardsmith.training.batches import BatchLoader
from shardsmith.training.job import Job
from shardsmith.training.trainer import Trainer


def validate(trainer: Trainer, sets: list[NamedSet], loader: Callable[[Samples], BatchLoader]) -> dict[str, Any]:
    """`val_loss` and `val_losses`."""
    sums = {one.name: trainer.summed_loss(loader(one.samples)) for one in sets}
    whole = [sums[one.name] for one in sets if one.is_in_val_loss]
    tokens = sum(count for _, count in whole)
    return {
        "val_loss": sum(loss for loss, _ in whole) / tokens if tokens else None,
        "val_losses": {name: loss / count for name, (loss, count) in sums.items() if count},
    }


def evaluate(job: Job, accelerator: Accelerator, only_further: bool) -> dict[str, Any]:
    assert job.parent
    trainer = Trainer(job.config, accelerator)
    Checkpoint(RunFolder(Path(job.parent.run)).checkpoints, job.parent.step).fill(trainer.weights())
    sets = sets_of_files(job.further, job.config) if only_further else named_sets(job.data, job.further, job.config)
    return validate(
        trainer, sets, lambda samples: BatchLoader(samples, job.config, trainer.model.mesh, accelerator, False)
    )
