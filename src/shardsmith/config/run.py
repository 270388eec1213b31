"""The settings of what happens around the steps: saving, stopping, logging, and the guard against spikes."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from shardsmith.config.values import Count, Folder, Listed, Natural, Positive, Section
from shardsmith.errors import StoppedError


class RunSettings(Section):
    dir: Folder = "runs/default"
    """Holds everything that the run writes."""
    init_from: Folder | None = None
    """Another run's `checkpoints/step-N`, or its folder for the newest. This run goes on from there."""
    init_weights_only: bool = False
    """Takes only its weights, and starts at step 0 with a fresh optimizer and the data's beginning."""
    started_in: str | None = None
    """Written by Shardsmith: the working directory, by which a run's own config finds its data from anywhere."""
    token_budget: tuple[Count, Count] | None = None
    """Written by Shardsmith: `train.tokens`, and the steps that it came to. It holds until `train.steps` is changed."""
    save_every: Natural = 1000
    """Steps between checkpoints; 0 is none. The last step is always saved."""
    keep_last: Count | None = 3
    """Checkpoints kept; null keeps all."""
    keep_every: Count | None = None
    """Milestones: steps that are a multiple of this are saved and kept for good."""
    keep_steps: Annotated[list[Count], Listed] = []
    """Milestones: these steps are saved and kept for good."""
    eval_every: Natural = 1000
    """Steps between validations, with one more at the last step; 0 is none at all."""
    eval_batches: Count = 10
    """The size of the validation set in global batches, at most."""
    kill_switch: Folder | None = None
    """A file whose presence makes the run save and stop. It is left in place, so later starts stop too."""
    stop_after_minutes: Positive | None = None
    """Save and stop after the first step that ends this long after the command began."""
    stop_every: Count | None = None
    """Save and stop after each step that is a multiple of this."""
    max_restarts: Natural | None = None
    """Restarts after a fault, counted afresh after each new checkpoint. Default: 3 over ssh or Slurm, and else none."""
    hang_seconds: Positive | None = 300.0
    """A rank has hung when a step takes longer than this and than ten usual steps; null is never."""
    hang_long_seconds: Positive = 1800.0
    """The same for starting, compiling, validating, loading and saving."""
    on_event: str | None = None
    """A shell command, called on a failure, a rollback, a restart and the end."""
    tensorboard: bool = True
    """Log to `tensorboard/`."""
    wandb_project: str | None = None
    """Log to this wandb project."""
    wandb_name: str | None = None
    """The run's name there. Default: that of `dir`."""
    wandb_entity: str | None = None
    """The team or user. Default: wandb's."""
    wandb_dir: Folder | None = None
    """Where the client keeps its `wandb` folder. Default: `dir`."""
    profile_steps: Annotated[list[Count], Listed] = []
    """PyTorch's profiler writes a trace of each of these steps to `profiles/`."""
    profile_ranks: Annotated[list[Natural] | None, Listed] = [0]
    """The ranks that do so; null is all."""

    @property
    def kill_switch_is_on(self) -> bool:
        return bool(self.kill_switch and Path(self.kill_switch).exists())

    def obey_kill_switch(self) -> None:
        if self.kill_switch_is_on:
            raise StoppedError(f"Stopped by the kill switch. Remove {self.kill_switch}, and the same command goes on.")


class GuardSettings(Section):
    enabled: bool = False
    """Skip an update whose loss or gradient norm is far above its history, and roll back when that persists."""
    window: Annotated[Count, Field(ge=10, le=10_000)] = 50
    """Accepted steps in the history. Nothing is judged until there are 10."""
    loss_sigmas: Positive = 8.0
    """A loss is a spike when it is this many times its noise above its level, and also 10% above it."""
    norm_factor: Annotated[Positive, Field(gt=1)] = 10.0
    """A gradient norm is a spike when it is this many times its median."""
    patience: Count = 5
    """Spikes in a row that cause a rollback."""
    margin: Natural = 10
    """Steps before the first of them that are skipped as well, since the harm may come before it shows."""
    max_rollbacks: Annotated[Natural, Field(le=10)] = 3
    """Rollbacks in a row, each with twice the patience and margin, before the run fails."""
