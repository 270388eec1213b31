"""The layouts worth considering for a workload."""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from shardsmith.architecture.rules import Workload, mesh_violations
from shardsmith.config.layout import DECLARED, Allowed, Layout, divisors, virtual_stage_counts

Choices = list[dict[str, Any]]  # each of which sets a key, and those that refine it

_REFINING = {name: [other for other, key in DECLARED.items() if key.refines == name] for name in DECLARED}
# The keys that are chosen independently on a mesh, the simple ones first. A survey's path depends on this order.
_SEARCHED = [name for name, key in DECLARED.items() if key.values and not key.refines]
_SEARCHED.sort(key=lambda name: bool(_REFINING[name]))


def meshes(work: Workload, allowed: Allowed) -> Iterator[Layout]:
    """The valid ways to arrange the devices, with every other key at its plainest."""
    devices = work.num_devices
    for tp in allowed.get("tp", divisors(devices)):
        for pp, cp in product(*(allowed.get(key, divisors(max(1, devices // tp))) for key in ("pp", "cp"))):
            dp, left_over = divmod(devices, tp * pp * cp)
            if left_over or dp not in allowed.get("dp", [dp]):
                continue
            for expert_tp in allowed.get("expert_tp", [None, 1] if work.shape.experts and tp > 1 else [None]):
                plain = Layout(dp, tp, pp, cp, expert_tp=expert_tp)
                for ep in allowed.get("ep", divisors(math.gcd(work.shape.experts or 1, plain.expert_ranks))):
                    if not any(mesh_violations(mesh := plain._replace(ep=ep), work)):
                        yield mesh


def options(mesh: Layout, work: Workload, allowed: Allowed) -> dict[str, Choices]:
    """The independent choices on a mesh. A key that cannot apply to it stays at its plainest, whatever is allowed."""

    def choices(layout: Layout, name: str, *later: str) -> Choices:
        if not (key := DECLARED[name]).applies(layout):
            return choices(layout, *later) if later else [{}]
        values = key.values(layout, work, allowed) if callable(key.values) else allowed.get(name, key.values)
        own = [{name: value} for value in values]
        return [one | more for one in own for more in choices(layout._replace(**one), *later)] if later else own

    return {name: choices(mesh, name, *_REFINING[name]) for name in _SEARCHED}


def combinations(mesh: Layout, groups: Iterable[Choices]) -> Iterator[Layout]:
    for choice in product(*groups):
        yield mesh._replace(**{key: value for keys in choice for key, value in keys.items()})


def is_allowed(layout: Layout, work: Workload, allowed: Allowed) -> bool:
    """As in `options`, a key that cannot apply to the layout does not count."""
    if "stage_layers" in allowed:
        allowed = {**allowed, "virtual_stages": virtual_stage_counts(layout, work, allowed)}
    keys = layout.settings().items()
    return all(value in allowed.get(name, [value]) for name, value in keys if DECLARED[name].applies(layout))
