"""The layouts that a search chooses from, and the one that they have to beat.

`tuner/__init__.py` defines the terms, such as candidate, trial, contest, finals and rehearsal.

An *option set* is one choice of a value for each of `tune.options`, which are settings of another trainer that are not
layout keys, such as paths in DeepSpeed's JSON. The planner knows nothing of them, so it predicts the *plain* layout,
which has none, and each option set of that layout gets the same predicted time and peak.
"""

import math
from collections.abc import Iterable
from itertools import product
from typing import Any, NamedTuple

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

_PLANNER_EFFORT = 10_000  # layouts, over all sets of options; of a larger space, the planner offers the promising parts
_MIN_PLANNER_EFFORT = 100
_MAX_OPTION_SETS = 1000
_MAX_CANDIDATES = 100_000


class _Space(NamedTuple):
    """The layouts of a search before any of `tune.options` are added, and the limits on them."""

    layouts: list[Layout]
    baseline: Layout  # the layout to beat
    overfull: set[Layout]  # these would exhaust the host's memory, which may end more than the trial
    room_gib: float | None  # on one device
    tolerance: Tolerance | None  # None if the trials' numbers cannot be compared


def candidates_of(
    config: AnyConfig, predictor: Predictor | None, tried: Iterable[Layout]
) -> tuple[dict[Layout, Forecast], Contest]:
    """Return the forecast of each layout of a search, in the grid's order, and the search's rules.

    The baseline and the layouts that were `tried` before are always among them, but can win only inside the space.

    The baseline is the layout to beat. `predictor` is None for a script whose model is unknown. The grid's order is
    that in which `tune.strategy=grid` measures the layouts.
    """
    trainer = trainer_of(config)
    num_option_sets = _count_option_sets(config)
    allowed = trainer.allowed_values(config)
    if isinstance(config, Config) and predictor:
        space = _planned_space(config, predictor, num_option_sets)
    else:
        space = _unplanned_space(config)
    room_gib = space.room_gib
    if room_gib:
        room_gib *= 1 - MEMORY_MARGIN

    candidates: dict[Layout, None] = {}  # an ordered set
    for layout in space.layouts[: _MAX_CANDIDATES // num_option_sets]:
        candidates |= dict.fromkeys(_with_each_option_set(config, layout))
    baseline = _with_own_options(config, space.baseline)
    extras = [layout for layout in dict.fromkeys([baseline, *tried]) if layout not in candidates]

    def may_win(layout: Layout) -> bool:
        plain = layout._replace(options=())
        is_inside = is_allowed(plain, predictor.setting.work, allowed) if predictor else plain in space.layouts
        return is_inside and layout in _with_each_option_set(config, plain)

    forecasts = _forecasts([*candidates, *extras], config, predictor)
    contest = Contest(
        own=baseline,
        barred={layout for layout in extras if not may_win(layout)} | space.overfull,
        room_gib=room_gib,
        tolerance=space.tolerance,
        starts_slowly=not trainer.runs_in_our_ranks,
        trusts_own=not trainer.runs_our_model,
        holds=trainer.holds(config),
    )
    return _in_grid_order(forecasts, config, room_gib), contest


def _planned_space(config: Config, predictor: Predictor, num_option_sets: int) -> _Space:
    """Return the space of a job whose model the planner knows."""
    trainer = trainer_of(config)
    effort = max(_MIN_PLANNER_EFFORT, _PLANNER_EFFORT // num_option_sets)
    predictions = search_space(config, predictor, effort)
    baseline = own_layout(config, predictor) or pick(predictions)
    overfull = {layout for layout, prediction in predictions.items() if prediction.host_gib > prediction.host_room_gib}
    # The planner's room is of use only if trials report a peak to hold against it. On the CPU, not all trainers do.
    knows_peak = trainer.reports_cpu_peak or not predictor.setting.on_cpu
    return _Space(
        layouts=list(predictions),
        baseline=baseline,
        overfull=overfull - {baseline},
        room_gib=predictor.room_gib if knows_peak else config.cluster.memory_limit_gib,
        tolerance=Tolerance.of(config) if trainer.has_comparable_numbers else None,
    )


def _unplanned_space(config: AnyConfig) -> _Space:
    """Return the space of a script with a model of its own."""
    layouts = shapeless.search_space(config)
    return _Space(
        layouts=layouts,
        baseline=shapeless.own_layout(config, layouts),
        overfull=set(),
        room_gib=config.cluster.memory_limit_gib,
        tolerance=Tolerance.of(config) if trainer_of(config).has_comparable_numbers else None,
    )


def _in_grid_order(
    forecasts: dict[Layout, Forecast], config: AnyConfig, room_gib: float | None
) -> dict[Layout, Forecast]:
    """Sort what should fit by speed, and then the rest by memory. With `tune.grid_order=memory`, sort all by memory."""
    # All peaks below this floor count as equal, so that the step time decides among them.
    floor_gib = 0 if config.tune.grid_order == "memory" else room_gib or math.inf

    def position(layout: Layout) -> tuple[float, float]:
        forecast = forecasts[layout]
        return max(forecast.peak_gib, floor_gib), forecast.step_seconds

    return {layout: forecasts[layout] for layout in sorted(forecasts, key=position)}


def _count_option_sets(config: AnyConfig) -> int:
    """Count the combinations of `tune.options`. Refuse too many, or any for a trainer that takes none."""
    if config.tune.options and not trainer_of(config).takes_options:
        raise config.blame("tune.options", "is for DeepSpeed's JSON or a command's template, and this has neither.")
    count = math.prod(len(values) for values in config.tune.options.values())
    if count > _MAX_OPTION_SETS:
        raise config.blame("tune.options", f"has {count:,} combinations, past the limit of {_MAX_OPTION_SETS:,}.")
    return count


def _with_each_option_set(config: AnyConfig, layout: Layout) -> list[Layout]:
    """Return the layout with each combination of `tune.options`. An option that its ZeRO stage lacks is None."""
    choices = []
    for name, values in sorted(config.tune.options.items()):
        applicable = values if applies_at(name, layout.zero) else [None]
        choices.append([(name, value) for value in applicable])
    return [layout._replace(options=options) for options in product(*choices)]


def _with_own_options(config: AnyConfig, layout: Layout) -> Layout:
    """Return the layout with the options of the job's files. Where those give no one value, take the first searched."""
    stated: dict[str, Any] = flatten(config.backend.settings) | config.backend.options
    options = []
    for name, first_searched in _with_each_option_set(config, layout)[0].options:
        has_one_value = not isinstance(stated.get(name), list | None)
        if has_one_value and first_searched is not None:
            options.append((name, stated[name]))
        else:
            options.append((name, first_searched))
    return layout._replace(options=tuple(options))


def _forecasts(layouts: list[Layout], config: AnyConfig, predictor: Predictor | None) -> dict[Layout, Forecast]:
    """Return the expected time and memory of each layout."""
    plain_forecasts = {}
    for plain in dict.fromkeys(layout._replace(options=()) for layout in layouts):
        plain_forecasts[plain] = Forecast.of(plain, predictor) if predictor else shapeless.forecast(plain)
    if predictor and trainer_of(config).runs_our_model and not any(layout.options for layout in layouts):
        return plain_forecasts

    # What an option or an unseen script does to memory is unknown, so only layouts that differ in nothing but their
    # micro batch compare. Each such group has a number, and with (number, -number) no group needs more than another.
    group_numbers: dict[Layout, int] = {}
    forecasts = {}
    for layout in layouts:
        number = group_numbers.setdefault(layout._replace(micro_batch=1), len(group_numbers))
        forecast = plain_forecasts[layout._replace(options=())]
        forecasts[layout] = forecast._replace(needs=(layout.micro_batch, number, -number))
    return forecasts
