"""The search. It launches nothing: `ask` proposes a candidate, and `tell` reports what came of it."""

from collections.abc import Sequence

from shardsmith.config.layout import Layout
from shardsmith.measurement import Measurement


class Search:
    """Starts from the first candidate, and then tries the one most like the best so far."""

    def __init__(self, candidates: Sequence[Layout]) -> None:
        self._untried = list(candidates)
        self.results: dict[Layout, Measurement] = {}

    @property
    def best(self) -> Layout | None:
        finished = {
            layout: result.step_seconds or 0 for layout, result in self.results.items() if result.status == "ok"
        }
        return min(finished, key=finished.__getitem__, default=None)

    def ask(self) -> Layout | None:
        if (best := self.best) is None:  # nothing fits yet: go for the least memory
            frugal = sorted(self._untried, key=lambda c: (c.micro_batch, c.recompute != "full", -c.zero))
            return next(iter(frugal if self.results else self._untried), None)
        return min(self._untried, key=lambda c: sum(a != b for a, b in zip(c, best, strict=True)), default=None)

    def tell(self, candidate: Layout, measurement: Measurement) -> None:
        self._untried.remove(candidate)
        self.results[candidate] = measurement
