"""Completes the layout that a config gives in part, or says why it cannot be."""

import math
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.config.rules import Workload, violations
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.planner.space import divisors, valid_layouts

_TOKENS_PER_PASS = 4096  # enough to keep a device busy


def _plainness(layout: Layout, work: Workload) -> tuple[Any, ...]:
    tokens = layout.micro_batch * work.shape.seq_len
    return (
        -layout.dp,
        layout.ep,
        layout.schedule != "1f1b",
        layout.recompute != "none",
        layout.zero != 1,
        abs(math.log(tokens / _TOKENS_PER_PASS)),
    )


def agreeing_layouts(work: Workload, given: dict[str, Any]) -> list[Layout]:
    layouts = valid_layouts(work, {key: [value] for key, value in given.items()})
    return [layout for layout in layouts if all(getattr(layout, key) == value for key, value in given.items())]


def choose_layout(config: Config) -> Layout:
    work, given = Workload.of(config), config.layout.model_dump(exclude_none=True)
    if not (layouts := agreeing_layouts(work, given)):
        raise explain_refusal(config)
    return min(layouts, key=lambda layout: _plainness(layout, work))


def _distance(layout: Layout, given: dict[str, Any]) -> tuple[int, float]:
    changed = [(getattr(layout, key), value) for key, value in given.items() if getattr(layout, key) != value]
    steps = sum(abs(math.log((new + 1) / (old + 1))) for new, old in changed if type(new) is type(old) is int)
    return len(changed), steps


def explain_refusal(config: Config) -> InputError:
    """For a config that no valid layout agrees with: the rule that it breaks, and the nearest layout that works."""
    work, given = Workload.of(config), config.layout.model_dump(exclude_none=True)
    literal = Layout.of(config)
    if "dp" not in given:
        literal = literal._replace(dp=max(1, work.num_devices // literal.num_devices))
    key, rule = next(violations(literal, work))
    problem = config.blame(f"layout.{key}", f"breaks a rule: {rule}.") if key in given else f"No layout works: {rule}."

    nearby = list(valid_layouts(work, {}))
    for dropped in given:
        nearby += agreeing_layouts(work, {key: value for key, value in given.items() if key != dropped})
    if not nearby:
        batch = -(-work.global_batch // work.num_devices) * work.num_devices
        devices = max(count for count in divisors(work.global_batch) if count <= work.num_devices)
        return InputError(f"{problem}\nSet train.global_batch={batch}, or use {devices} device(s).")
    nearest = min(nearby, key=lambda layout: (_distance(layout, given), _plainness(layout, work)))
    keys = nearest.notable() | {key: getattr(nearest, key) for key in given}
    keys = {key: value for key, value in keys.items() if key not in given or given[key] != value}
    overrides = " ".join(f"layout.{key}={'null' if v is None else str(v).lower()}" for key, v in keys.items())
    return InputError(f"{problem}\nThis nearby layout works: {overrides}")
