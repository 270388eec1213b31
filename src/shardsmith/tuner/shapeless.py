"""Layouts for a script whose model is unknown: those that keep the global batch, with a rule of thumb for an order."""

import math
from itertools import product
from typing import Any

from shardsmith.architecture.holds import refusal
from shardsmith.config.layout import KEYS, Layout, divisors
from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError
from shardsmith.trainers.registry import trainer_of
from shardsmith.tuner.forecast import Forecast

_MAX_LAYOUTS = 100_000
_STAGE_COSTS = (0, 0.01, 0.05, 0.15)  # shares of a step
_RECOMPUTE_COSTS = {"none": 0, "selective": 0.05, "pointwise": 0.05, "mlp": 0.15, "matmuls": 0.25, "full": 0.3}


def _with_dp(config: AnyConfig, layout: Layout) -> Layout | None:
    dp, left_over = divmod(config.num_devices, layout.tp * layout.pp * layout.cp)
    return None if left_over or config.train.global_batch % (dp * layout.micro_batch) else layout._replace(dp=dp)


def search_space(config: AnyConfig) -> list[Layout]:
    """Keys whose values depend on the model, such as tp, are searched only where `tune.space` lists them."""
    own, batch, trainer = Layout.of(config), config.train.global_batch, trainer_of(config)
    usual: dict[str, list[Any]] = {"micro_batch": divisors(batch), "zero": [0, 1, 2, 3], "recompute": ["none", "full"]}
    allowed = {key: [getattr(own, key)] for key in KEYS[1:]} | usual | trainer.allowed_values(config)
    if math.prod(len(allowed[key]) for key in KEYS[1:]) > _MAX_LAYOUTS:
        raise InputError(
            f"tune.space is past the limit of {_MAX_LAYOUTS:,} layouts without a model's shape. Narrow it."
        )
    layouts = (_with_dp(config, Layout(1, *values)) for values in product(*(allowed[key] for key in KEYS[1:])))
    valid = (one for one in layouts if one and not any(trainer.key_violations(one)))
    if not (found := [one for one in valid if one.dp in allowed.get("dp", [one.dp])]):
        rule = f"dp x micro_batch must divide train.global_batch = {batch}, on {config.num_devices} device(s)"
        raise refusal(f"tune.space holds no valid layout: {rule}.", trainer.holds(config))
    return sorted(dict.fromkeys(found), key=forecast)


def own_layout(config: AnyConfig, found: list[Layout]) -> Layout:
    """A key that the config leaves out takes the smallest value in the space."""
    given = config.layout.model_dump(exclude_none=True, exclude={"dp"})
    smallest = min(found, key=lambda layout: (layout.offload != given.get("offload"), layout.micro_batch, layout.zero))
    return _with_dp(config, smallest._replace(**given)) or smallest


def forecast(layout: Layout) -> Forecast:
    """Larger micro batches and lower stages tend to be faster, and to need more memory."""
    seconds = 1 + 0.5 / layout.micro_batch + _STAGE_COSTS[layout.zero] + _RECOMPUTE_COSTS[layout.recompute]
    return Forecast(seconds, layout.micro_batch + 3 - layout.zero, is_rough=True)
