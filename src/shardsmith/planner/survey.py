"""Predicts the layouts worth predicting: all of a small space, and the promising parts of a large one.

A large cluster has millions. There, every mesh gets one sensible layout; the better meshes then change one choice at a
time for as long as that helps; and what is left of the effort goes to all layouts of the very best.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import cache, partial
from itertools import accumulate, islice, product
from typing import Any

from shardsmith.architecture.rules import violations
from shardsmith.config.layout import Allowed, Layout
from shardsmith.planner.predictor import NARROW_SHARE, Prediction, Predictor
from shardsmith.planner.space import Choices, combinations, meshes, options

DEFAULT_EFFORT = 4000  # layouts
_FEW_MESHES = 250
_MIN_TOKENS = 128  # of a sequence per rank, counting tp and cp; finer meshes are tried only when no other fits

Cost = tuple[float, float]  # by how much it is not a safe fit, and then its seconds


def survey(predictor: Predictor, allowed: Allowed, effort: int = DEFAULT_EFFORT) -> dict[Layout, Prediction]:
    """Valid layouts, fastest first, whether they fit or not."""
    work, search = predictor.setting.work, _Survey(predictor, allowed, effort)
    finest = max(work.shape.seq_len // _MIN_TOKENS, 2 * work.devices_per_node)
    every = list(meshes(work, allowed))
    search.cover([mesh for mesh in every if mesh.tp * mesh.cp <= finest])
    if not any(prediction.fits for prediction in search.found.values()):
        search.cover([mesh for mesh in every if mesh.tp * mesh.cp > finest])
    return dict(sorted(search.found.items(), key=lambda item: item[1]))


def _distance(layout: Layout, keys: dict[str, Any]) -> int:
    return sum(getattr(layout, key) != value for key, value in keys.items())


class _Survey:
    def __init__(self, predictor: Predictor, allowed: Allowed, effort: int) -> None:
        self._predictor, self._work, self._allowed, self._effort = predictor, predictor.setting.work, allowed, effort
        self.found: dict[Layout, Prediction] = {}

    def cover(self, candidates: list[Layout]) -> None:
        choices = cache(partial(options, work=self._work, allowed=self._allowed))
        sizes = accumulate(math.prod(map(len, choices(mesh).values())) for mesh in candidates)
        if all(size <= self._effort for size in sizes):
            for mesh in candidates:
                self._best(combinations(mesh, choices(mesh).values()))
            return
        leaders = self._leaders(candidates, choices)
        limit = len(self.found) + self._effort
        for mesh in sorted(leaders, key=lambda mesh: self._cost(leaders[mesh])):
            if len(self.found) > limit - self._effort // 4:
                break
            leaders[mesh] = self._descend(leaders[mesh], choices(mesh))
        for mesh in sorted(leaders, key=lambda mesh: self._cost(leaders[mesh])):
            if len(self.found) > limit:
                break
            nearest_first = (sorted(group, key=partial(_distance, leaders[mesh])) for group in choices(mesh).values())
            self._best(islice(combinations(mesh, nearest_first), self._effort // 4))

    def _leaders(
        self, candidates: list[Layout], choices: Callable[[Layout], dict[str, Choices]]
    ) -> dict[Layout, Layout]:
        """A first guess for each mesh. Of many that differ only in the experts' keys, two speak for the rest."""
        alike: dict[tuple[int, ...], list[Layout]] = defaultdict(list)
        for mesh in candidates:
            alike[mesh[:4]].append(mesh)

        def guesses(meshes: Iterable[Layout]) -> dict[Layout, Layout]:
            return {mesh: first for mesh in meshes if (first := self._first_guess(mesh, choices(mesh)))}

        if len(candidates) <= _FEW_MESHES:
            return guesses(candidates)
        node = self._work.devices_per_node
        leaders = guesses(
            {
                min(meshes, key=lambda one: (one.expert_parts, abs(math.log(one.ep / ep)))): None
                for meshes in alike.values()
                for ep in (node, 8 * node)
            }
        )
        best = list({mesh[:4]: None for mesh in sorted(leaders, key=lambda mesh: self._cost(leaders[mesh]))})
        rest = [mesh for key in best for mesh in alike[key] if mesh not in leaders]
        return leaders | guesses(rest[:_FEW_MESHES] if leaders else candidates)

    def _cost(self, layout: Layout) -> Cost:
        if (prediction := self.found.get(layout)) is None:
            prediction = self.found[layout] = self._predictor.predict(layout)
        return max(0, prediction.fullness - NARROW_SHARE), prediction.step_seconds

    def _valid(self, layouts: Iterable[Layout]) -> Iterator[Layout]:
        return (layout for layout in layouts if layout in self.found or not any(violations(layout, self._work)))

    def _best(self, layouts: Iterable[Layout]) -> Layout | None:
        return min(self._valid(layouts), key=self._cost, default=None)

    def _first_guess(self, mesh: Layout, groups: dict[str, Choices]) -> Layout | None:
        """The smallest micro batch, with ZeRO-1 if that fits, or else with more sharding, recomputation and offload."""
        shardings = sorted(groups["zero"], key=lambda keys: keys["zero"] != 1)
        guess = next(self._valid(combinations(mesh, (groups | {"zero": shardings}).values())), None)
        if guess is None:
            return None
        most_sharded = max(shardings, key=lambda keys: keys["zero"])
        most_recomputed = max(groups["recompute"], key=lambda keys: keys["recompute"] == "full")
        changes = [more | also for more, also in product([{}, most_recomputed], [{}, most_sharded])]
        thriftier = [guess._replace(**keys) for keys in (*changes, changes[-1] | groups["offload"][-1])]
        for guess in self._valid(thriftier):
            if self._predictor.peak_gib(guess) <= NARROW_SHARE * self._predictor.room_gib_for(guess):
                break
        return guess

    def _descend(self, layout: Layout, groups: dict[str, Choices]) -> Layout:
        while True:
            before = layout
            for group in reversed(groups.values()):
                plain = {key: Layout._field_defaults[key] for keys in group for key in keys}
                layout = self._best([layout, *(layout._replace(**plain | keys) for keys in group)]) or layout
            if layout == before:
                return layout
