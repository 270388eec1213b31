"""The learning rate as a function of the step."""

import math
from typing import NamedTuple

from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config

# For each style of decay: the share of the way from `min_lr` to the peak that is left, as progress goes from 0 to 1.
_REMAINING = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "exponential": lambda progress: 2 * 0.5**progress - 1,
}
_LEAST_JUMP = 1.01  # a rate that would rise by a smaller factor needs no second warm-up
_REWARM_SHARE = 0.1  # of the steps that are left, in a run that had no warm-up
_MIN_REWARM_STEPS = 10
_MAX_REWARM_STEPS = 1000


class Rewarm(NamedTuple):
    """A second warm-up, from the rate that a run had reached up to a curve that has since been stretched.

    Raising `train.steps` of a run whose rate has decayed puts its step earlier in the decay, where the rate is higher.
    The rate then climbs to the new curve, and does not jump.
    """

    step: int  # after which it begins
    lr: float  # from which it begins
    steps: int  # its length


def rewarm_after(config: Config, step: int, lr: float) -> Rewarm | None:
    """Plan the second warm-up of a run that goes on from `step` at the rate `lr`.

    Return None if the curve is no higher than `lr` at this step, or if the run ends there.
    """
    steps_left = config.train.steps - step
    if steps_left <= 0 or learning_rate(config, step) <= _LEAST_JUMP * lr:
        return None
    steps = config.optimizer.warmup_steps or min(_MAX_REWARM_STEPS, round(_REWARM_SHARE * steps_left))
    steps = max(_MIN_REWARM_STEPS, steps)
    steps = max(2, min(steps, steps_left // 2))
    return Rewarm(step=step, lr=lr, steps=steps)


def learning_rate(config: Config, step: int, rewarm: Rewarm | None = None) -> float:
    """Return the learning rate of a step, which a second warm-up may hold below the schedule's curve."""
    curve = _on_the_curve(config, step)
    if rewarm is None or step >= rewarm.step + rewarm.steps:
        return curve
    return min(curve, rewarm.lr + (curve - rewarm.lr) * max(0, step - rewarm.step) / rewarm.steps)


def decay_end(config: Config) -> float:
    """Return the step at which the decay ends. With a batch ramp-up, a step is one full batch of samples."""
    rampup = Rampup.of(config.train)
    return config.optimizer.decay_steps or rampup.samples_after(config.train.steps) / rampup.global_batch


def plateau_end(config: Config) -> float:
    """Return the step after which a `wsd` schedule falls, in the same unit as `decay_end`."""
    settings = config.optimizer
    stable: float = round(decay_end(config) * (1 - settings.wsd_decay_fraction))
    if settings.decay_start is not None:
        rampup = Rampup.of(config.train)
        stable = rampup.samples_after(settings.decay_start) / rampup.global_batch
    return max(settings.warmup_steps, stable)


def _on_the_curve(config: Config, step: int) -> float:
    """Return the schedule's rate at a step, counted from 1.

    The warm-up ends at the peak, and the decay reaches `min_lr` after its last step.
    """
    settings = config.optimizer
    rampup = Rampup.of(config.train)
    # In full batches, which without a ramp-up are steps.
    before = rampup.samples_after(step - 1) / rampup.global_batch
    after = rampup.samples_after(step) / rampup.global_batch
    start: float = settings.warmup_steps  # of the decay
    end = decay_end(config)
    style = str(settings.schedule)
    if after <= start:
        is_log = settings.warmup_style == "log" and start > 1
        share = math.log(max(1, after)) / math.log(start) if is_log else after / start
        return settings.warmup_lr + (settings.lr - settings.warmup_lr) * share
    if style == "constant":
        return settings.lr
    if style == "inverse_sqrt":
        return max(settings.min_lr, settings.lr * math.sqrt(max(start, 1) / max(before, start, 1)))
    if style == "wsd":
        start = plateau_end(config)
        style = settings.wsd_decay_style
    progress = min(1.0, max(0, before - start) / max(1, end - start))
    return settings.min_lr + (settings.lr - settings.min_lr) * _REMAINING[style](progress)
