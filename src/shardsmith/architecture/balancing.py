"""Cuts a row of unlike layers into pipeline stages of even cost.

Stage s runs on rank s % pp. The last stage has the output layer's cost besides its layers'. The first and the last
stage may have no layer, and every other has at least one.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

# About this many partial splits are kept in all. That is every one for a small model, and bounds a large one's time.
_KEPT_SPLITS = 2048


class _Partial(NamedTuple):
    """A split of the first layers into the first stages. Of two with the same layers, the better sorts first."""

    unevenness: int  # the sum of the squares of `rank_costs`
    counts: tuple[int, ...]  # between equals, early stages get fewer layers, since they keep more activations
    rank_costs: tuple[int, ...]

    def extended(self, layers: int, cost: int) -> "_Partial":
        """Return the split with one more stage, which has so many layers at this cost."""
        rank_costs = list(self.rank_costs)
        rank = len(self.counts) % len(rank_costs)
        growth = cost * (2 * rank_costs[rank] + cost)
        rank_costs[rank] += cost
        return _Partial(self.unevenness + growth, (*self.counts, layers), tuple(rank_costs))


def balanced_split(costs: Sequence[int], output_cost: int, pp: int, virtual_stages: int) -> tuple[int, ...]:
    """Count each stage's layers so that the costliest stage is as cheap as it can be, and then the ranks are even.

    The stages are added one by one, and for each layer at which they may end, only the most even splits are kept. With
    one stage on each rank that loses nothing. With several, a deep model's ranks may be a little short of the evenest.
    """
    num_layers = len(costs)
    num_stages = pp * virtual_stages
    cost_before = [0, *accumulate(costs)]
    limit = _least_limit(cost_before, output_cost, num_stages)
    earliest_ends = [*_earliest_starts(cost_before, output_cost, num_stages, limit)[1:], num_layers]
    num_kept = 1 if virtual_stages == 1 else max(1, _KEPT_SPLITS // (num_stages * num_layers))

    no_stages = _Partial(unevenness=output_cost**2, counts=(), rank_costs=(*[0] * (pp - 1), output_cost))
    splits_by_end = {0: [no_stages]}
    for stage in range(num_stages):
        fewest_layers = 1 if 0 < stage < num_stages - 1 else 0
        later_middle_stages = max(0, num_stages - 2 - stage)
        longer: dict[int, list[_Partial]] = {}
        for start, splits in splits_by_end.items():
            farthest_end = bisect_right(cost_before, cost_before[start] + limit) - 1
            first_end = max(start + fewest_layers, earliest_ends[stage])
            last_end = min(farthest_end, num_layers - later_middle_stages)
            for end in range(first_end, last_end + 1):
                cost = cost_before[end] - cost_before[start]
                longer.setdefault(end, []).extend(split.extended(end - start, cost) for split in splits)
        splits_by_end = {end: sorted(splits)[:num_kept] for end, splits in longer.items()}
    return min(longer[num_layers], key=lambda split: (max(split.rank_costs), split)).counts


def _least_limit(cost_before: list[int], output_cost: int, num_stages: int) -> int:
    """Find the least cost that no stage need exceed, by bisection."""

    def suffices(limit: int) -> bool:
        return _earliest_starts(cost_before, output_cost, num_stages, limit)[0] == 0

    too_low = output_cost - 1
    enough = output_cost + cost_before[-1]
    while enough - too_low > 1:
        middle = (too_low + enough) // 2
        if suffices(middle):
            enough = middle
        else:
            too_low = middle
    return enough


def _earliest_starts(cost_before: list[int], output_cost: int, num_stages: int, limit: int) -> list[int]:
    """Return the layer at which each stage starts, if they are filled up to the limit from the last one backwards."""
    starts = [bisect_left(cost_before, cost_before[-1] + output_cost - limit)]
    for _ in range(num_stages - 1):
        starts.append(bisect_left(cost_before, cost_before[starts[-1]] - limit))
    return starts[::-1]
