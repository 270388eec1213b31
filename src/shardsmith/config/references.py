"""Refuses `${...}` references that go round in a circle or multiply, before any is followed.

The references are OmegaConf's interpolations, such as `${model.hidden}`, or `${.hidden}` within the same section.
OmegaConf resolves them afterwards. This file only works out what that would take.
"""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from shardsmith.config.documents import MAX_BYTES, MAX_DEPTH
from shardsmith.errors import InputError

MAX_REFERENCES = 5000  # followed in all
_MAX_CHARACTERS = 2 * MAX_BYTES
_MAX_TRAIL = 5 * MAX_DEPTH  # sections and references together, which bounds the recursion

# The groups are the dots of a relative reference, its path, and the start of another reference inside the path.
# The name of one of OmegaConf's resolvers is skipped, so that `${oc.select:a.b}` refers to `a.b`. `oc.env` is excepted,
# since its argument names a variable of the environment, and not a key of the config.
_REFERENCE = re.compile(r"""(?<!\\)\$\{\s*(?:oc\.(?!env)[\w.]+:\s*['"]?)?(\.*)([\w.\[\]-]*)(\$\{)?""")

Place = tuple[str, ...]  # the keys that lead to a value


class _Cost(NamedTuple):
    """What resolving one value would take."""

    references: int  # how many would be followed in all
    characters: int  # about how long the result would be
    longest_chain: int  # the most references in a row, each leading to the next


_TOO_DEEP = _Cost(references=0, characters=0, longest_chain=MAX_DEPTH + 1)


def _children(value: Any) -> dict[str, Any]:
    if isinstance(value, list):
        return {str(index): item for index, item in enumerate(value)}
    return value if isinstance(value, dict) else {}


def _by_place(tree: dict[str, Any]) -> dict[Place, Any]:
    """Index every section, list and value of a tree by its place."""
    nodes: dict[Place, Any] = {}
    pending: list[tuple[Place, Any]] = [((), tree)]
    while pending:
        place, value = pending.pop()
        nodes[place] = value
        pending += [((*place, str(name)), child) for name, child in _children(value).items()]
    return nodes


class _ReferenceGraph:
    """A config's values, each leading to those that it holds or refers to."""

    def __init__(self, tree: dict[str, Any], origin_of: Callable[[str], str]) -> None:
        self._nodes = _by_place(tree)
        self._origin_of = origin_of
        self._costs: dict[Place, _Cost] = {}

    def checked_cost(self, place: Place, trail: tuple[Place, ...], hops: int) -> _Cost:
        """Return what resolving a value takes, and refuse a cycle or a cost past the limits.

        `trail` has the places that led here, and `hops` counts the references among them.
        """
        if place in trail:
            cycle = " -> ".join(".".join(stop) for stop in [*trail[trail.index(place) :], place])
            raise self._refusal(place, f"has no value: its references form a cycle, {cycle}.")
        if place not in self._costs and hops <= MAX_DEPTH and len(trail) < _MAX_TRAIL:
            self._costs[place] = self._summed_cost(place, (*trail, place), hops)
        cost = self._costs.get(place, _TOO_DEEP)
        if cost.references > MAX_REFERENCES or cost.characters > _MAX_CHARACTERS or cost.longest_chain > MAX_DEPTH:
            limits = f"{MAX_REFERENCES:,} references, in chains of {MAX_DEPTH}, making {_MAX_CHARACTERS // 2**20} MiB"
            raise self._refusal(place, f"is past the limit of {limits}.")
        return cost

    def _summed_cost(self, place: Place, trail: tuple[Place, ...], hops: int) -> _Cost:
        """Add a value's own cost to those of the values that it holds or refers to."""
        value = self._nodes[place]
        if isinstance(value, str):
            references = value.count("${")
            characters = len(value)
            inner = [self.checked_cost(target, trail, hops + 1) for target in self._targets(place)]
            chains = [cost.longest_chain + 1 for cost in inner]
        else:
            references = 0
            characters = 1
            inner = [self.checked_cost((*place, str(name)), trail, hops) for name in _children(value)]
            chains = [cost.longest_chain for cost in inner]
        return _Cost(
            references=references + sum(cost.references for cost in inner),
            characters=characters + sum(cost.characters for cost in inner),
            longest_chain=max(chains, default=0),
        )

    def _targets(self, place: Place) -> list[Place]:
        """List the places that a text refers to. A path that goes on past a text leads to that text."""
        targets = []
        for dots, path, nested in _REFERENCE.findall(self._nodes[place]):
            if nested:
                raise self._refusal(place, "builds the name in a reference from another reference. Write the name out.")
            base = place[: -len(dots)] if dots else ()
            target = (*base, *re.findall(r"[\w-]+", path))
            # Shorten the path until it names something. If `${a.b}` finds a text at `a`, that text may itself refer to
            # a section that has `b`, so it is followed. Any other missing key costs nothing, and is left to OmegaConf.
            nearest = target
            while nearest not in self._nodes:
                nearest = nearest[:-1]
            exists = bool(target) and nearest == target
            if exists or isinstance(self._nodes[nearest], str):
                targets.append(nearest)
        return targets

    def _refusal(self, place: Place, problem: str) -> InputError:
        key = ".".join(place)
        return InputError(f"{self._origin_of(key)}: {key or 'the config'} {problem}")


def check_references(tree: dict[str, Any], origin_of: Callable[[str], str]) -> None:
    """Refuse a config whose references form a cycle or expand too far. `origin_of` names the file that set a key."""
    _ReferenceGraph(tree, origin_of).checked_cost(place=(), trail=(), hops=0)
