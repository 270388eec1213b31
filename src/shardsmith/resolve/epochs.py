"""Turns `train.epochs` into steps, which takes opening the data."""

import math

from shardsmith.config.consumed import Consumed
from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config, SomeConfig
from shardsmith.data.mixing import continued
from shardsmith.data.order import AnyPosition, DataOrder
from shardsmith.data.sources import prepare_sources
from shardsmith.errors import InputError
from shardsmith.resolve.branching import as_branch
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.resuming import first_order
from shardsmith.resolve.saved import Saved

_SAMPLE_DECIMALS = 6  # so that 1.1 epochs of 10 samples are 11, whatever floats make of the product


def with_epochs_counted(config: SomeConfig, step: int | None = None) -> SomeConfig:
    """Set `train.steps` to the step by which the run has had its epochs, if its length is given in those.

    The count goes on from the checkpoint that the run starts from: its newest, that of `step`, or its parent's.
    """
    if not isinstance(config, Config) or not config.run.epoch_budget:
        return config
    epochs, _ = config.run.epoch_budget
    if config.data.synthetic:
        raise config.blame("data.synthetic", "has no end, so train.epochs cannot be counted. Set train.steps.")
    branch = as_branch(config)
    start = Saved.to_start_from(branch, step)
    resolved = resolve_model(start.fill_in(branch) if start else branch)
    sources = prepare_sources(resolved, is_quiet=True)
    if start and not start.gives_only_weights:
        consumed = start.history.consumed
        order = continued(start.order(resolved), sources, resolved, consumed.samples)
    else:
        consumed = Consumed()
        order = first_order(resolved, sources, start)

    steps = consumed.step
    samples_left = _samples_after(epochs, order) - consumed.samples
    if samples_left > 0:  # the last batch is filled up from the next epoch
        steps += Rampup.of(config.train).steps_within(samples_left - 1, consumed.samples) + 1
    elif start and start.parent:
        raise InputError(f"train.epochs = {epochs:g} counts the parent's too, which has had that many. Raise it.")
    return config.updated(train={"steps": steps}, run={"epoch_budget": (epochs, steps)})


def _samples_after(epochs: float, order: DataOrder) -> int:
    """Count the samples that a run has consumed once it has read what its streams lack of so many epochs."""
    phase = order.phases[-1]
    positions: list[AnyPosition] = phase.positions
    lacking = 0.0
    for stream, position, weight in zip(order.streams, positions, phase.units, strict=False):
        if weight:
            later_epochs = epochs - position.epoch - 1
            epoch_samples = stream.num_windows("train", phase.seq_len)
            lacking += max(0, stream.samples_left(position) + later_epochs * epoch_samples)
    if not lacking:
        return phase.first_sample
    return phase.first_sample + max(1, math.ceil(round(lacking, _SAMPLE_DECIMALS)))
