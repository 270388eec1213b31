"""Layouts for a script whose model is unknown: those that keep the global batch, with a rule of thumb for an order.

"Shapeless" means that there is no `Shape` of the model, so the planner can predict nothing. Such a job is a DeepSpeed
script or the user's own command, with a config that does not describe its model.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Any

from shardsmith.architecture.holds import refusal
from shardsmith.config.layout import KEYS, Layout, divisors
from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError
from shardsmith.trainers.registry import trainer_of
from shardsmith.tuner.forecast import Forecast

_MAX_LAYOUTS = 100_000
_KEYS_BUT_DP = KEYS[1:]  # dp follows from the others
_MAX_ZERO_STAGE = 3
# What a rule of thumb adds to a step, as shares of it.
_MICRO_BATCH_COST = 0.5  # for a micro batch of one sample; it is divided by the micro batch
_ZERO_STAGE_COSTS = (0, 0.01, 0.05, 0.15)
_RECOMPUTE_COSTS = {"none": 0, "selective": 0.05, "pointwise": 0.05, "mlp": 0.15, "matmuls": 0.25, "full": 0.3}


def _with_dp(config: AnyConfig, layout: Layout) -> Layout | None:
    """Return the layout with the dp that fills the devices, or None if the devices or the batch do not divide."""
    dp, devices_left_over = divmod(config.num_devices, layout.tp * layout.pp * layout.cp)
    if devices_left_over or config.train.global_batch % (dp * layout.micro_batch):
        return None
    return layout._replace(dp=dp)


def _values_to_search(config: AnyConfig) -> dict[str, Sequence[Any]]:
    """Return the values to search for each layout key. dp is there only if the trainer or `tune.space` limits it."""
    configured = Layout.of(config)
    values: dict[str, Sequence[Any]] = {key: [getattr(configured, key)] for key in _KEYS_BUT_DP}
    values["micro_batch"] = divisors(config.train.global_batch)
    values["zero"] = [0, 1, 2, 3]
    values["recompute"] = ["none", "full"]
    values.update(trainer_of(config).allowed_values(config))
    return values


def search_space(config: AnyConfig) -> list[Layout]:
    """Return the valid layouts for a config, with those that are likely to be fastest first.

    Keys whose values depend on the model, such as tp, are searched only where `tune.space` lists them.
    """
    trainer = trainer_of(config)
    allowed = _values_to_search(config)
    choices = [allowed[key] for key in _KEYS_BUT_DP]
    if math.prod(map(len, choices)) > _MAX_LAYOUTS:
        raise InputError(
            f"tune.space is past the limit of {_MAX_LAYOUTS:,} layouts without a model's shape. Narrow it."
        )
    layouts = []
    for values in product(*choices):
        # The 1 stands in for dp, which `_with_dp` then works out.
        layout = _with_dp(config, Layout(1, *values))
        if layout is None or any(trainer.key_violations(layout)):
            continue
        if "dp" not in allowed or layout.dp in allowed["dp"]:
            layouts.append(layout)
    if not layouts:
        batch = config.train.global_batch
        rule = f"dp x micro_batch must divide train.global_batch = {batch}, on {config.num_devices} device(s)"
        raise refusal(f"tune.space holds no valid layout: {rule}.", trainer.holds(config))
    return sorted(dict.fromkeys(layouts), key=forecast)


def own_layout(config: AnyConfig, layouts: list[Layout]) -> Layout:
    """Return the layout to beat: the config's, where a key that it leaves out takes its smallest value in `layouts`."""
    configured = config.layout.model_dump(exclude_none=True, exclude={"dp"})
    offload = configured.get("offload")
    smallest = min(layouts, key=lambda layout: (layout.offload != offload, layout.micro_batch, layout.zero))
    return _with_dp(config, smallest._replace(**configured)) or smallest


def forecast(layout: Layout) -> Forecast:
    """Return a rough forecast: larger micro batches and lower ZeRO stages tend to be faster, and need more memory."""
    micro_batch_cost = _MICRO_BATCH_COST / layout.micro_batch
    relative_time = 1 + micro_batch_cost + _ZERO_STAGE_COSTS[layout.zero] + _RECOMPUTE_COSTS[layout.recompute]
    relative_memory = layout.micro_batch + _MAX_ZERO_STAGE - layout.zero
    return Forecast(step_seconds=relative_time, peak_gib=relative_memory, is_rough=True)
