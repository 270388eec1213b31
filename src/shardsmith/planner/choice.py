"""Completes the layout that a config gives in part, or says why it cannot be completed.

`planner/__init__.py` defines the terms, such as setting, traits, mesh, mix, stride and room.

`choose_layout` is the entry point for a run, and `search_space` for a search. A *stated* key is one that the config's
`layout` section sets. A *chosen* key is a stated one that Shardsmith wrote there, and `tune.chosen` lists those. A
job's *sizes* are its sequence length and its global batch.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from shardsmith.architecture.holds import Values, refusal, within
from shardsmith.architecture.rules import Workload, violations
from shardsmith.architecture.specs import Violation
from shardsmith.config.layout import KEYS, Allowed, Layout, LayoutSettings, divisors, spelled
from shardsmith.config.settings import Config, SomeConfig
from shardsmith.errors import InputError, first_line
from shardsmith.planner.predictor import Prediction, Predictor
from shardsmith.planner.survey import DEFAULT_EFFORT, fastest_first, survey

log = logging.getLogger(__name__)

_TIE_RATIO = 1.02  # the planner cannot tell layouts apart whose step times are this close
_QUICK_EFFORT = 300  # layouts to predict, for a survey that only serves a message
# Where a layout was made for other sizes and no longer fits, these keys are planned anew before any others.
_FIRST_TO_YIELD = ("micro_batch", "recompute", "recompute_method", "recompute_layers")
_NULLABLE_KEYS = {key for key in KEYS if Layout._field_defaults[key] is None}
_KEYS_THAT_DEFINE_EP = {"expert_tp", "ep_per_node"}


def pick(predictions: Mapping[Layout, Prediction]) -> Layout:
    """Return the fastest safe layout, or a simpler one as good. With none safe, return the one that needs least.

    A layout is safe if its `Prediction.fit` is "safe". Layouts within `_TIE_RATIO` of the fastest count as equally
    fast, and of those the one with the fewest keys away from their defaults is taken.
    """
    safe = {layout: prediction for layout, prediction in predictions.items() if prediction.fit == "safe"}
    if not safe:
        return min(predictions, key=lambda layout: predictions[layout].fullness)
    fastest_seconds = min(safe.values()).step_seconds
    tied = [layout for layout, prediction in safe.items() if prediction.step_seconds <= _TIE_RATIO * fastest_seconds]
    return min(tied, key=lambda layout: (_complexity(layout), safe[layout]))


def _complexity(layout: Layout) -> int:
    """Count the keys that it takes to state a layout."""
    return len(layout.notable())


def _stated_keys(config: Config) -> dict[str, Any]:
    """Return the layout keys that a config sets."""
    return config.layout.model_dump(exclude_none=True)


def _layouts_with(
    predictor: Predictor, keys: dict[str, Any], effort: int, held: Values | None = None
) -> dict[Layout, Prediction]:
    """Survey the layouts that have exactly these keys. `held` limits the values of the others."""
    allowed = (held or {}) | {key: [value] for key, value in keys.items()}
    predictions = survey(predictor, allowed, effort)
    # A survey leaves a key that cannot apply at its default, whatever is allowed.
    return {layout: prediction for layout, prediction in predictions.items() if _has_keys(layout, keys)}


def _has_keys(layout: Layout, keys: dict[str, Any]) -> bool:
    return all(getattr(layout, key) == value for key, value in keys.items())


# Completing a layout.


def without_outdated_choices(config: SomeConfig) -> SomeConfig:
    """Take back the layout keys that Shardsmith chose, if they are for another number of devices."""
    chosen = [key for key in config.tune.chosen if key in KEYS]
    layout_devices = Layout.of(config).num_devices
    if not chosen or layout_devices == config.num_devices:
        return config
    log.info(
        "The layout is for %d device(s), not %d, so its chosen keys are planned anew.",
        layout_devices,
        config.num_devices,
    )
    return _without_keys(config, chosen)


def _without_keys(config: SomeConfig, keys: Sequence[str]) -> SomeConfig:
    """Unset these layout keys, and forget which keys Shardsmith chose."""
    return config.updated(layout=dict.fromkeys(keys), tune={"chosen": []})


def choose_layout(config: Config, predictor: Predictor) -> Layout:
    """Return a whole layout for the config, by planning the keys that it leaves unset.

    Usually every stated key is kept, or an `InputError` says why that cannot be. But if the layout was made for another
    sequence length or batch (`Config.layout_yields`), its keys are kept only as far as they work. This then takes the
    first of these that is valid and fits: all stated keys; all but the micro batch and the recomputation; and last,
    fitting or not, a layout that is planned from nothing.
    """
    if not config.layout_yields:
        return _complete(config, predictor)
    config = without_outdated_choices(config)
    with suppress(InputError):
        layout = _complete(config, predictor)
        if predictor.predict(layout).fits or _needs_no_more_than_measured(config, layout):
            return layout
    with suppress(InputError):
        layout = _complete(_without_keys(config, _FIRST_TO_YIELD), predictor)
        if predictor.predict(layout).fits:
            return layout
    return _complete(_without_keys(config, KEYS), predictor)


def _needs_no_more_than_measured(config: Config, layout: Layout) -> bool:
    """Tell whether the layout won a search, and needs no more memory now than in its trial.

    Without a pipeline, only a longer sequence takes more memory.
    """
    # A search records every key of its winner as chosen.
    is_winner = set(config.tune.chosen) >= set(KEYS)
    measured_seq_len, _ = config.tune.layout_sizes or config.sizes
    return is_winner and layout.pp == 1 and config.data.seq_len <= measured_seq_len


def _complete(config: Config, predictor: Predictor) -> Layout:
    """Pick among the layouts that have all of the config's keys, or raise an `InputError` that says why none does."""
    trainer = predictor.setting.work.trainer
    holds = trainer.holds(config)  # they outlast a change of devices
    config = without_outdated_choices(config)
    fixed = {key: Layout._field_defaults[key] for key in trainer.fixed_keys(config)}
    required = fixed | _stated_keys(config)
    # An unset key is usually left to the planner, but for some keys None is also a value: `expert_tp: null` means that
    # all of tp's ranks split each expert. Where `ep` is given, such a key must stay None if Shardsmith chose it so, or
    # if another value would change which ranks that `ep` stands for.
    if "ep" in required:
        null_keys = (set(config.tune.chosen) & _NULLABLE_KEYS) | _KEYS_THAT_DEFINE_EP
        required = dict.fromkeys(null_keys) | required

    predictions = _layouts_with(predictor, required, DEFAULT_EFFORT, held=within({}, holds))
    if predictions:
        return pick(predictions)
    if holds and _layouts_with(predictor, required, _QUICK_EFFORT):
        raise refusal(f"No such layout on {config.num_devices} device(s) has the keys that must stay.", holds)
    raise explain_refusal(config, predictor)


def own_layout(config: Config, predictor: Predictor) -> Layout | None:
    """Return the config's own layout, which a search has to beat, if the config sets any key.

    A foreign file's layout need not suit the cluster that it is tried on. It is then left out, with a warning.
    """
    if not _stated_keys(config):
        return None
    try:
        return choose_layout(config, predictor)
    except InputError as error:
        if config._imported is None:  # the config is one of ours, and was not read from another trainer's file
            raise
        log.warning("Its own layout cannot run here, and is left out. %s", first_line(error))
        return None


# Saying why no layout works.


def explain_refusal(config: Config, predictor: Predictor) -> InputError:
    """Make the error for a config that no valid layout agrees with: the broken rule, and the nearest that works."""
    work = predictor.setting.work
    stated = _stated_keys(config)
    violation = _first_violation(work, stated)
    if violation.key in stated:
        problem = str(config.blame(f"layout.{violation.key}", f"breaks a rule: {violation.rule}."))
    else:
        problem = f"No layout works: {violation.rule}."

    nearby = _nearby_layouts(predictor, stated)
    if not nearby:
        # No layout works at all. Suggest the next batch that the devices divide, or fewer devices that divide this
        # batch.
        batch = -(-work.global_batch // work.num_devices) * work.num_devices
        devices = max(count for count in divisors(work.global_batch) if count <= work.num_devices)
        return InputError(f"{problem}\nSet train.global_batch={batch}, or use {devices} device(s).")
    nearest = min(
        nearby,
        key=lambda layout: (_distance(layout, stated), not nearby[layout].fits, _complexity(layout), nearby[layout]),
    )
    return InputError(f"{problem}\nThis nearby layout works: {_overrides_for(nearest, stated)}")


def _first_violation(work: Workload, keys: dict[str, Any]) -> Violation:
    """Return the first rule that the plainest layout with these keys breaks."""
    layout = Layout(**keys)
    if layout.stage_split and "pp" not in keys:
        layout = layout._replace(pp=max(1, len(layout.stage_split) // layout.virtual_stages))
    if "dp" not in keys:
        layout = layout._replace(dp=max(1, work.num_devices // layout.num_devices))
    return next(violations(layout, work), Violation(key="dp", rule="it does not go with the other keys"))


def _nearby_layouts(predictor: Predictor, stated: dict[str, Any]) -> dict[Layout, Prediction]:
    """Survey the whole space, and then the layouts that give up one stated key, or one and `dp`."""
    dropped_sets = [{key} for key in stated]
    if "dp" in stated:
        dropped_sets += [{"dp", key} for key in stated.keys() - {"dp"}]
    nearby = survey(predictor, {}, _QUICK_EFFORT)
    for dropped in dropped_sets:
        remaining = {key: value for key, value in stated.items() if key not in dropped}
        nearby |= _layouts_with(predictor, remaining, _QUICK_EFFORT)
    return nearby


def _distance(layout: Layout, stated: dict[str, Any]) -> tuple[int, float]:
    """Return how many stated keys a layout changes, and how far it moves the whole numbers, in logarithms."""
    changes = [(getattr(layout, key), old) for key, old in stated.items() if getattr(layout, key) != old]
    numbers = [(new, old) for new, old in changes if type(new) is int and type(old) is int]
    return len(changes), sum(abs(math.log((new + 1) / (old + 1))) for new, old in numbers)


def _overrides_for(layout: Layout, stated: dict[str, Any]) -> str:
    """Spell the command line's overrides that turn the stated keys into this layout."""
    keys = layout.notable() | {key: getattr(layout, key) for key in stated}
    changed = {key: value for key, value in keys.items() if key not in stated or stated[key] != value}
    return " ".join(f"layout.{key}={spelled(value)}" for key, value in changed.items())


# The layouts of a search.


def search_space(config: Config, predictor: Predictor, effort: int = DEFAULT_EFFORT) -> dict[Layout, Prediction]:
    """Return the layouts of `tune.space`, fastest first. A warning names each listed value that no layout can take."""
    allowed = predictor.setting.work.trainer.allowed_values(config)
    predictions = survey(predictor, allowed, effort)
    if not predictions:
        raise _explain_empty_space(config, predictor, allowed)

    # A survey of a large space may pass over a value that was asked for, which then gets a survey of its own.
    for key, values in _layout_keys_of(allowed).items():
        missing = [value for value in values if not _any_has(predictions, key, value)]
        for value in missing:
            narrowed = survey(predictor, allowed | {key: [value]}, _QUICK_EFFORT)
            is_users_value = f"tune.space.{key}" in config._origins  # and not one of a dialect's defaults
            if is_users_value and not _any_has(narrowed, key, value):
                rule = _first_violation(predictor.setting.work, {key: value}).rule
                log.warning("tune.space.%s has %s, which no layout of the space can take: %s.", key, value, rule)
            predictions |= narrowed
    return fastest_first(predictions)


def _layout_keys_of(space: Allowed) -> dict[str, Sequence[Any]]:
    """Leave out the entries of a space that are no layout keys, such as `stage_layers`."""
    return {key: values for key, values in space.items() if key in KEYS}


def _any_has(predictions: Mapping[Layout, Prediction], key: str, value: Any) -> bool:
    return any(getattr(layout, key) == value for layout in predictions)


def _explain_empty_space(config: Config, predictor: Predictor, allowed: Allowed) -> InputError:
    """Make the error for a search without a valid layout. It blames the holds, `tune.space`, or the job itself."""
    work = predictor.setting.work
    space = work.trainer.space_values(config)  # before the holds narrow it
    if space != allowed and survey(predictor, space, _QUICK_EFFORT):
        problem = f"No layout of tune.space on {config.num_devices} device(s) has the keys that must stay."
        return refusal(problem, work.trainer.holds(config))
    if not space:
        return explain_refusal(config.model_copy(update={"layout": LayoutSettings()}), predictor)
    first_values = {key: values[0] for key, values in _layout_keys_of(space).items() if values}
    return InputError(f"tune.space holds no valid layout: {_first_violation(work, first_values).rule}. Widen it.")
