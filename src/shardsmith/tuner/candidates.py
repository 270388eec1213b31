"""The layouts that a search chooses from, and the one that they have to beat."""

import math
from collections.abc import Iterable
from itertools import product
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.values import flatten
from shardsmith.planner.choice import own_layout, pick, search_space
from shardsmith.planner.predictor import Predictor
from shardsmith.planner.space import is_allowed
from shardsmith.trainers.deepspeed.writing import applies_at
from shardsmith.trainers.registry import trainer_of
from shardsmith.tuner import shapeless
from shardsmith.tuner.agreement import Tolerance
from shardsmith.tuner.forecast import Forecast
from shardsmith.tuner.standings import MEMORY_MARGIN, Contest

_EFFORT = 10_000  # layouts; of a larger space, the planner offers the promising parts
_MAX_OPTION_SETS, _MAX_CANDIDATES = 1000, 100_000


def candidates_of(
    config: AnyConfig, predictor: Predictor | None, tried: Iterable[Layout]
) -> tuple[dict[Layout, Forecast], Contest]:
    """In the grid's order: what should fit, fastest first, and then the rest, smallest first."""
    trainer, option_sets = trainer_of(config), _count_option_sets(config)
    room_gib, tolerance, allowed = config.cluster.memory_limit_gib, None, trainer.allowed_values(config)
    overfull: set[Layout] = set()  # a host that runs out of memory may end more than the trial
    if isinstance(config, Config) and predictor:
        predictions = search_space(config, predictor, max(100, _EFFORT // option_sets))
        found, own = list(predictions), own_layout(config, predictor) or pick(predictions)
        overfull = {layout for layout, one in predictions.items() if one.host_gib > one.host_room_gib} - {own}
        tolerance = Tolerance.of(config) if trainer.is_ours else None
        if trainer.is_ours or not predictor.setting.on_cpu:
            room_gib = predictor.room_gib
    else:
        found = shapeless.search_space(config)
        own = shapeless.own_layout(config, found)
    room_gib = room_gib and room_gib * (1 - MEMORY_MARGIN)
    candidates = dict.fromkeys(
        one for layout in found[: _MAX_CANDIDATES // option_sets] for one in _variants(config, layout)
    )
    own = _with_own_options(config, own)
    others = [layout for layout in dict.fromkeys([own, *tried]) if layout not in candidates]

    def may_win(layout: Layout) -> bool:
        plain = layout._replace(options=())
        is_inside = is_allowed(plain, predictor.setting.work, allowed) if predictor else plain in found
        return is_inside and layout in _variants(config, plain)

    forecasts = _forecasts([*candidates, *others], config, predictor)
    least_gib = 0 if config.tune.grid_order == "memory" else room_gib or math.inf
    order = sorted(forecasts.items(), key=lambda item: (max(item[1].peak_gib, least_gib), item[1].step_seconds))
    barred = {layout for layout in others if not may_win(layout)} | overfull
    contest = Contest(own, barred, room_gib, tolerance, starts_slowly=not trainer.is_ours, holds=trainer.holds(config))
    return dict(order), contest


def _count_option_sets(config: AnyConfig) -> int:
    if config.tune.options and not trainer_of(config).takes_options:
        raise config.blame("tune.options", "is for DeepSpeed's JSON or a command's template, and this has neither.")
    if (count := math.prod(map(len, config.tune.options.values()))) > _MAX_OPTION_SETS:
        raise config.blame("tune.options", f"has {count:,} combinations, past the limit of {_MAX_OPTION_SETS:,}.")
    return count


def _variants(config: AnyConfig, layout: Layout) -> list[Layout]:
    """With each combination of the options. One that does not apply at its stage is None."""
    options = sorted(config.tune.options.items())
    choices = [[(name, v) for v in (values if applies_at(name, layout.zero) else [None])] for name, values in options]
    return [layout._replace(options=chosen) for chosen in product(*choices)]


def _with_own_options(config: AnyConfig, layout: Layout) -> Layout:
    """Where the files give no one value, the first to be searched."""
    given: dict[str, Any] = flatten(config.backend.settings) | config.backend.options
    first = _variants(config, layout)[0].options
    own = [(name, v if v is None or isinstance(given.get(name), list | None) else given[name]) for name, v in first]
    return layout._replace(options=tuple(own))


def _forecasts(layouts: list[Layout], config: AnyConfig, predictor: Predictor | None) -> dict[Layout, Forecast]:
    plain = dict.fromkeys(layout._replace(options=()) for layout in layouts)
    known = {one: Forecast.of(one, predictor) if predictor else shapeless.forecast(one) for one in plain}
    if predictor and trainer_of(config).runs_our_model and not any(one.options for one in layouts):
        return known
    # What an option or an unseen script does to memory is unknown, so only micro batches of one setting compare.
    settings: dict[Layout, int] = {}
    forecasts = {}
    for layout in layouts:
        number = settings.setdefault(layout._replace(micro_batch=1), len(settings))
        forecasts[layout] = known[layout._replace(options=())]._replace(needs=(layout.micro_batch, number, -number))
    return forecasts
