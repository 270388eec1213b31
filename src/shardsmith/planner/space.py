"""The layouts worth considering for a workload."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.config.rules import Workload, violations

Allowed = Mapping[str, Sequence[Any]]  # layout key: the only values that it may take


@cache
def divisors(number: int) -> list[int]:
    small = [factor for factor in range(1, math.isqrt(number) + 1) if number % factor == 0]
    return sorted({*small, *(number // factor for factor in small)})


def valid_layouts(work: Workload, allowed: Allowed) -> Iterator[Layout]:
    """A key that `allowed` leaves out takes each value that makes a difference."""
    for dp in allowed.get("dp", [work.num_devices]):
        micro_batches = allowed.get("micro_batch", divisors(max(1, work.global_batch // dp)))
        for micro_batch, sharding, recompute in product(micro_batches, _shardings(dp, allowed), _recomputes(allowed)):
            layout = Layout(dp=dp, micro_batch=micro_batch, **sharding, **recompute)
            if not any(violations(layout, work)):
                yield layout


def _shardings(ranks: int, allowed: Allowed) -> list[dict[str, Any]]:
    choices = []
    for zero in allowed.get("zero", range(4) if ranks > 1 else [0]):
        choices += [
            {"zero": zero, "shard_size": size} for size in (allowed.get("shard_size", [None]) if zero else [None])
        ]
    return choices


def _recomputes(allowed: Allowed) -> list[dict[str, Any]]:
    choices: list[dict[str, Any]] = []
    for recompute in allowed.get("recompute", ["none", "selective", "full"]):
        if recompute != "full":
            choices.append({"recompute": recompute})
            continue
        for method, layers in product(
            allowed.get("recompute_method", ["uniform"]), allowed.get("recompute_layers", [1])
        ):
            choices.append({"recompute": recompute, "recompute_method": method, "recompute_layers": layers})
    return choices
