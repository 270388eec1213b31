"""Completes the layout that a config gives in part, or says why it cannot be."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from shardsmith.architecture.holds import Values, refusal, within
from shardsmith.architecture.rules import violations
from shardsmith.architecture.specs import Violation
from shardsmith.config.layout import KEYS, Layout, LayoutSettings, divisors, spelled
from shardsmith.config.settings import Config, SomeConfig
from shardsmith.errors import InputError, first_line
from shardsmith.planner.predictor import Prediction, Predictor
from shardsmith.planner.survey import DEFAULT_EFFORT, survey

log = logging.getLogger(__name__)

_TIE = 1.02  # the planner cannot tell layouts this close apart
_QUICK_EFFORT = 300
_FIRST_TO_YIELD = ("micro_batch", "recompute", "recompute_method", "recompute_layers")
_NULLABLE = {key for key in KEYS if Layout._field_defaults[key] is None}


def _oddness(layout: Layout) -> int:
    return len(layout.notable())


def pick(predictions: Mapping[Layout, Prediction]) -> Layout:
    """The fastest safe layout, or a simpler one as good. With none safe, the one that needs the least memory."""
    if not (safe := {layout: one for layout, one in predictions.items() if one.fit == "safe"}):
        return min(predictions, key=lambda layout: predictions[layout].fullness)
    fastest = min(safe.values()).step_seconds
    tied = [layout for layout, one in safe.items() if one.step_seconds <= _TIE * fastest]
    return min(tied, key=lambda layout: (_oddness(layout), safe[layout]))


def _agreeing(
    predictor: Predictor, given: dict[str, Any], effort: int, held: Values | None = None
) -> dict[Layout, Prediction]:
    """The layouts with the `given` keys. `held` limits the others."""
    found = survey(predictor, (held or {}) | {key: [value] for key, value in given.items()}, effort)
    return {layout: one for layout, one in found.items() if all(getattr(layout, key) == given[key] for key in given)}


def without_outdated_choices(config: SomeConfig) -> SomeConfig:
    """Takes back the layout keys that Shardsmith chose, if they are for another number of devices."""
    chosen, devices = [key for key in config.tune.chosen if key in KEYS], Layout.of(config).num_devices
    if not chosen or devices == config.num_devices:
        return config
    log.info(
        "The layout is for %d device(s), not %d, so its chosen keys are planned anew.", devices, config.num_devices
    )
    return config.updated(layout=dict.fromkeys(chosen), tune={"chosen": []})


def choose_layout(config: Config, predictor: Predictor) -> Layout:
    """Complete the config's layout. Keys for other sizes hold while a layout with them is valid and fits."""
    if not config.layout_yields:
        return _completed(config, predictor)
    config = without_outdated_choices(config)
    with suppress(InputError):
        layout = _completed(config, predictor)
        if predictor.predict(layout).fits or _needs_no_more_than_measured(config, layout):
            return layout
    with suppress(InputError):
        layout = _completed(config.updated(layout=dict.fromkeys(_FIRST_TO_YIELD), tune={"chosen": []}), predictor)
        if predictor.predict(layout).fits:
            return layout
    return _completed(config.updated(layout=dict.fromkeys(KEYS), tune={"chosen": []}), predictor)


def _needs_no_more_than_measured(config: Config, layout: Layout) -> bool:
    """A winner has run at its own sizes. Without a pipeline, only a longer sequence takes more memory."""
    is_winner = set(config.tune.chosen) >= set(KEYS)
    measured_seq_len, _ = config.tune.layout_sizes or config.sizes
    return is_winner and layout.pp == 1 and config.data.seq_len <= measured_seq_len


def _completed(config: Config, predictor: Predictor) -> Layout:
    holds = predictor.setting.work.trainer.holds(config)  # they outlast a change of devices
    config = without_outdated_choices(config)
    given = {
        key: Layout._field_defaults[key] for key in predictor.setting.work.trainer.fixed_keys(config)
    } | config.layout.model_dump(exclude_none=True)
    # For some keys null is a value. It stands where it was chosen, and where it gives a stated `ep` its meaning.
    if "ep" in given:
        given = dict.fromkeys({*config.tune.chosen} & _NULLABLE | {"expert_tp", "ep_per_node"}) | given
    if not (predictions := _agreeing(predictor, given, DEFAULT_EFFORT, within({}, holds))):
        if holds and _agreeing(predictor, given, _QUICK_EFFORT):
            raise refusal(f"No such layout on {config.num_devices} device(s) has the keys that must stay.", holds)
        raise explain_refusal(config, predictor)
    return pick(predictions)


def own_layout(config: Config, predictor: Predictor) -> Layout | None:
    """The one to beat, if the config sets any key. A foreign file's need not suit the cluster that it is tried on."""
    try:
        return choose_layout(config, predictor) if config.layout.model_dump(exclude_none=True) else None
    except InputError as error:
        if config._imported is None:
            raise
        log.warning("Its own layout cannot run here, and is left out. %s", first_line(error))
        return None


def _distance(layout: Layout, given: dict[str, Any]) -> tuple[int, float]:
    changed = [(getattr(layout, key), value) for key, value in given.items() if getattr(layout, key) != value]
    steps = sum(abs(math.log((new + 1) / (old + 1))) for new, old in changed if type(new) is type(old) is int)
    return len(changed), steps


def explain_refusal(config: Config, predictor: Predictor) -> InputError:
    """For a config that no valid layout agrees with: the rule that it breaks, and the nearest layout that works."""
    work, given = predictor.setting.work, config.layout.model_dump(exclude_none=True)
    key, rule = _first_violation(predictor, given)
    problem = config.blame(f"layout.{key}", f"breaks a rule: {rule}.") if key in given else f"No layout works: {rule}."

    nearby = survey(predictor, {}, _QUICK_EFFORT)
    for dropped in [*({key} for key in given), *({"dp", key} for key in given.keys() - {"dp"} if "dp" in given)]:
        nearby |= _agreeing(predictor, {key: given[key] for key in given.keys() - dropped}, _QUICK_EFFORT)
    if not nearby:
        batch = -(-work.global_batch // work.num_devices) * work.num_devices
        devices = max(count for count in divisors(work.global_batch) if count <= work.num_devices)
        return InputError(f"{problem}\nSet train.global_batch={batch}, or use {devices} device(s).")
    nearest = min(
        nearby,
        key=lambda layout: (_distance(layout, given), not nearby[layout].fits, _oddness(layout), nearby[layout]),
    )
    keys = nearest.notable() | {key: getattr(nearest, key) for key in given}
    keys = {key: value for key, value in keys.items() if key not in given or given[key] != value}
    overrides = " ".join(f"layout.{key}={spelled(value)}" for key, value in keys.items())
    return InputError(f"{problem}\nThis nearby layout works: {overrides}")


def search_space(config: Config, predictor: Predictor, effort: int = DEFAULT_EFFORT) -> dict[Layout, Prediction]:
    """The layouts of `tune.space`, fastest first. A listed value that no valid layout has is named."""
    trainer = predictor.setting.work.trainer
    allowed = trainer.allowed_values(config)
    listed = {key: values for key, values in allowed.items() if key in KEYS}
    if not (found := survey(predictor, allowed, effort)):
        space = trainer.space_values(config)
        if space != allowed and survey(predictor, space, _QUICK_EFFORT):
            problem = f"No layout of tune.space on {config.num_devices} device(s) has the keys that must stay."
            raise refusal(problem, trainer.holds(config))
        listed = {key: values for key, values in space.items() if key in KEYS}
        if not space:
            raise explain_refusal(config.model_copy(update={"layout": LayoutSettings()}), predictor)
        rule = _first_violation(predictor, {key: values[0] for key, values in listed.items() if values}).rule
        raise InputError(f"tune.space holds no valid layout: {rule}. Widen it.")
    for key, values in listed.items():
        for value in [value for value in values if all(getattr(layout, key) != value for layout in found)]:
            narrowed = survey(predictor, allowed | {key: [value]}, _QUICK_EFFORT)
            is_implied = f"tune.space.{key}" not in config._origins  # by a dialect's defaults
            if not is_implied and all(getattr(layout, key) != value for layout in narrowed):
                rule = _first_violation(predictor, {key: value}).rule
                log.warning("tune.space.%s has %s, which no layout of the space can take: %s.", key, value, rule)
            found |= narrowed
    return dict(sorted(found.items(), key=lambda item: item[1]))


def _first_violation(predictor: Predictor, keys: dict[str, Any]) -> Violation:
    """Of the plainest layout with these keys."""
    work, literal = predictor.setting.work, Layout(**keys)
    if literal.stage_split and "pp" not in keys:
        literal = literal._replace(pp=max(1, len(literal.stage_split) // literal.virtual_stages))
    if "dp" not in keys:
        literal = literal._replace(dp=max(1, work.num_devices // literal.num_devices))
    return next(violations(literal, work), Violation("dp", "it does not go with the other keys"))
