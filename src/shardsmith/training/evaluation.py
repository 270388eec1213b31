"""Losses on held-out samples: during a run, and of a checkpoint."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shardsmith.checkpoint.averaging import Average
from shardsmith.data.samples import Samples
from shardsmith.data.validation import NamedSet, named_sets, sets_of_files
from shardsmith.devices.accelerator import Accelerator
from shardsmith.run_folder import RunFolder
from shardsmith.training.batches import BatchLoader
from shardsmith.training.job import Job
from shardsmith.training.trainer import RankTrainer


def validate(trainer: RankTrainer, sets: list[NamedSet], loader: Callable[[Samples], BatchLoader]) -> dict[str, Any]:
    """Compute the metrics `val_loss` and `val_losses`.

    `val_losses` has each set's mean loss by its name. `val_loss` is the mean over all tokens of the sets that count
    towards it, or None if they have no tokens.
    """
    losses = {}
    total_loss = 0.0
    total_tokens = 0.0
    for named_set in sets:
        loss, tokens = trainer.summed_loss(loader(named_set.samples))
        if tokens:
            losses[named_set.name] = loss / tokens
        if named_set.is_in_val_loss:
            total_loss += loss
            total_tokens += tokens
    return {"val_loss": total_loss / total_tokens if total_tokens else None, "val_losses": losses}


def evaluate(job: Job, accelerator: Accelerator, only_further: bool) -> dict[str, Any]:
    """Compute the held-out losses of the checkpoint that `job.parent` names.

    With `only_further`, it uses only the sets of `job.further`, which have files of their own, and leaves out what was
    held out of the training data.
    """
    assert job.parent
    trainer = RankTrainer(job.config, accelerator)
    steps = job.averaged_steps or [job.parent.step]
    Average(RunFolder(Path(job.parent.run)).checkpoints, steps).fill(trainer.weights())
    sets = sets_of_files(job.further, job.config) if only_further else named_sets(job.data, job.further, job.config)

    def loader(samples: Samples) -> BatchLoader:
        return BatchLoader(samples, job.config, trainer.model.mesh, accelerator, ramps_up=False)

    return validate(trainer, sets, loader)
