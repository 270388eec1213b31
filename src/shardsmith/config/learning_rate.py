"""The learning rate as a function of the step."""

import math

from shardsmith.config.settings import Config


def learning_rate(config: Config, step: int) -> float:
    """Steps count from 1. The warm-up ends at the peak, and the decay reaches `min_lr` after its last step."""
    settings = config.optimizer
    if step <= settings.warmup_steps:
        return settings.lr * step / settings.warmup_steps
    if settings.schedule == "constant":
        return settings.lr
    start, end = settings.warmup_steps, settings.decay_steps or config.train.steps
    if settings.schedule == "wsd":
        start = max(start, round(end * (1 - settings.wsd_decay_fraction)))
    progress = min(1.0, max(0, step - 1 - start) / max(1, end - start))
    remaining = (1 + math.cos(math.pi * progress)) / 2 if settings.schedule == "cosine" else 1 - progress
    return settings.min_lr + (settings.lr - settings.min_lr) * remaining
