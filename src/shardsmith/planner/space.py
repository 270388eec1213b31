"""The layouts worth considering for a workload: the meshes of devices, and the choices that remain on each.

`planner/__init__.py` defines the terms, such as setting, traits, mesh, mix, stride and room.
"""

import math
from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

from shardsmith.architecture.rules import Workload, mesh_violations
from shardsmith.config.layout import DECLARED, Allowed, Layout, divisors, virtual_stage_counts

# Alternatives to one another. Each sets one layout key, and the keys that refine it, which mean something only beside
# it. Two such are {"recompute": "none"} and {"recompute": "full", "recompute_method": "block", "recompute_layers": 2}.
Choices = list[dict[str, Any]]

_REFINING_KEYS = {name: [other for other, key in DECLARED.items() if key.refines == name] for name in DECLARED}
# The keys that are chosen independently on a mesh, the simple ones first. A survey's path depends on this order.
_SEARCHED_KEYS = [name for name, key in DECLARED.items() if key.values and not key.refines]
_SEARCHED_KEYS.sort(key=lambda name: bool(_REFINING_KEYS[name]))


def meshes(work: Workload, allowed: Allowed) -> Iterator[Layout]:
    """Yield the valid ways to arrange the devices, with every other key at its plainest."""
    for tp in allowed.get("tp", divisors(work.num_devices)):
        usual_sizes = divisors(max(1, work.num_devices // tp))
        for pp, cp in product(allowed.get("pp", usual_sizes), allowed.get("cp", usual_sizes)):
            dp, left_over = divmod(work.num_devices, tp * pp * cp)
            if left_over or dp not in allowed.get("dp", [dp]):
                continue
            yield from _with_expert_keys(Layout(dp=dp, tp=tp, pp=pp, cp=cp), work, allowed)


def _with_expert_keys(dense_mesh: Layout, work: Workload, allowed: Allowed) -> Iterator[Layout]:
    """Yield the valid meshes that differ from this one in `expert_tp` and `ep`."""
    can_split_experts = work.shape.experts and dense_mesh.tp > 1
    # None splits each expert over all of tp's ranks, and 1 leaves each expert whole.
    usual_expert_tps = [None, 1] if can_split_experts else [None]
    for expert_tp in allowed.get("expert_tp", usual_expert_tps):
        without_ep = dense_mesh._replace(expert_tp=expert_tp)
        largest_ep = math.gcd(work.shape.experts or 1, without_ep.expert_ranks)
        for ep in allowed.get("ep", divisors(largest_ep)):
            mesh = without_ep._replace(ep=ep)
            if not any(mesh_violations(mesh, work)):
                yield mesh


def options(mesh: Layout, work: Workload, allowed: Allowed) -> dict[str, Choices]:
    """Return the independent choices on a mesh, by their leading key.

    A key that cannot apply to the mesh stays at its plainest, whatever is allowed.
    """
    return {name: _choices(mesh, [name, *_REFINING_KEYS[name]], work, allowed) for name in _SEARCHED_KEYS}


def _choices(layout: Layout, names: list[str], work: Workload, allowed: Allowed) -> Choices:
    """List the ways to set these keys in turn. The values of each may depend on the keys before it."""
    if not names:
        return [{}]
    name, *later_names = names
    key = DECLARED[name]
    if not key.applies(layout):
        return _choices(layout, later_names, work, allowed)
    if callable(key.values):
        values = key.values(layout, work, allowed)
    else:
        values = allowed.get(name, key.values)
    if not later_names:
        return [{name: value} for value in values]
    choices = []
    for value in values:
        choice = {name: value}
        for refinement in _choices(layout._replace(**choice), later_names, work, allowed):
            choices.append(choice | refinement)
    return choices


def combinations(mesh: Layout, groups: Iterable[Choices]) -> Iterator[Layout]:
    """Yield the mesh with each way to take one choice from every group. The last group varies fastest."""
    for choices in product(*groups):
        keys = {name: value for choice in choices for name, value in choice.items()}
        yield mesh._replace(**keys)


def is_allowed(layout: Layout, work: Workload, allowed: Allowed) -> bool:
    """Tell whether a layout has only allowed values. As in `options`, a key that cannot apply to it does not count."""
    # `stage_layers` is no layout key. A space may list these layers per stage in place of `virtual_stages`.
    if "stage_layers" in allowed:
        allowed = {**allowed, "virtual_stages": virtual_stage_counts(layout, work, allowed)}
    for name, value in layout.settings().items():
        if name in allowed and DECLARED[name].applies(layout) and value not in allowed[name]:
            return False
    return True
