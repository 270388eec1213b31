"""The learning rate as a function of the step."""

import math

from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config

_REMAINING = {
    "linear": lambda progress: 1 - progress,
    "cosine": lambda progress: (1 + math.cos(math.pi * progress)) / 2,
    "exponential": lambda progress: 2 * 0.5**progress - 1,
}


def learning_rate(config: Config, step: int) -> float:
    """Steps count from 1. The warm-up ends at the peak, and the decay reaches `min_lr` after its last step."""
    settings, rampup = config.optimizer, Rampup.of(config.train)
    # In full batches, which without a ramp-up are steps.
    before, after, total = (rampup.samples_after(n) / rampup.global_batch for n in (step - 1, step, config.train.steps))
    start, end, style = settings.warmup_steps, settings.decay_steps or total, str(settings.schedule)
    if after <= start:
        is_log = settings.warmup_style == "log" and start > 1
        share = math.log(max(1, after)) / math.log(start) if is_log else after / start
        return settings.warmup_lr + (settings.lr - settings.warmup_lr) * share
    if style == "constant":
        return settings.lr
    if style == "inverse_sqrt":
        return max(settings.min_lr, settings.lr * math.sqrt(max(start, 1) / max(before, start, 1)))
    if style == "wsd":
        start, style = max(start, round(end * (1 - settings.wsd_decay_fraction))), settings.wsd_decay_style
    progress = min(1.0, max(0, before - start) / max(1, end - start))
    return settings.min_lr + (settings.lr - settings.min_lr) * _REMAINING[style](progress)
