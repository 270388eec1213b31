"""What is expected of a candidate before it runs."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

from shardsmith.config.layout import Layout
from shardsmith.measurement import Measurement
from shardsmith.planner.memory import MemoryUse
from shardsmith.planner.predictor import GIB, Predictor

# Kinds of work that one wrong assumption, such as the links' speed, makes dearer or cheaper together.
_TIME_GROUPS = (
    ("tensor_parallel", "context_parallel", "expert_parallel"),
    ("data_parallel", "pipeline_transfers"),
    ("memory_bound", "optimizer"),
    ("launch",),
)
# The standard deviations of what a trainer's traits make of other parts, in units of the doubt about that trainer.
_TIME_TRAITS = {"attention": 1.2, "recompute": 0.8, "pipeline_idle": 0.8}
_MEMORY_TRAITS = MemoryUse(weights=1, gradients=2.5, optimizer=1.2, activations=2, logits=4, buffers=4)


class Forecast(NamedTuple):
    step_seconds: float
    peak_gib: float
    # Parts of the step that may be far off: traffic inside layers, other traffic, memory-bound work, the host.
    doubtful_seconds: Sequence[float] = (0, 0, 0, 0)
    # Amounts of each kind of memory. A candidate with no less of any kind than one that ran out will run out too.
    needs: Sequence[float] = ()
    is_rough: bool = False  # it only suggests an order, and its units mean nothing
    # For each of the trainer's traits: the share by which one standard deviation of it moves the time, and the peak.
    time_loadings: Sequence[float] = ()
    memory_loadings: Sequence[float] = ()

    @classmethod
    def of(cls, layout: Layout, predictor: Predictor) -> Self:
        parts, use = predictor.time_breakdown(layout), predictor.peak_use(layout)
        doubtful = [sum(parts[name] for name in group) for group in _TIME_GROUPS]
        seconds, peak, traits = sum(parts.values()), sum(use), predictor.setting.traits
        by_time = [traits.time_doubt * scale * parts[name] / seconds for name, scale in _TIME_TRAITS.items()]
        by_memory = [traits.memory_doubt * scale * size / peak for size, scale in zip(use, _MEMORY_TRAITS, strict=True)]
        return cls(seconds, peak / GIB, doubtful, use, time_loadings=by_time, memory_loadings=by_memory)


def informed(
    forecasts: Mapping[Layout, Forecast], rehearsed: Mapping[Layout, Measurement], room_gib: float | None
) -> list[Forecast]:
    """A rehearsed layout should do as it did, and any other be as far off its forecast as those usually were."""
    timed = {layout: one.step_seconds for layout, one in rehearsed.items() if one.step_seconds}
    usual = statistics.median([seconds / forecasts[layout].step_seconds for layout, seconds in timed.items()] or [1])

    def corrected(layout: Layout, forecast: Forecast) -> Forecast:
        factor = timed[layout] / forecast.step_seconds if layout in timed else usual
        peak = forecast.peak_gib
        if result := rehearsed.get(layout):
            peak = max(peak, 2 * (room_gib or peak)) if result.status == "oom" else result.peak_gib or peak
        doubtful = [factor * seconds for seconds in forecast.doubtful_seconds]
        return forecast._replace(step_seconds=factor * forecast.step_seconds, peak_gib=peak, doubtful_seconds=doubtful)

    return [corrected(*pair) for pair in forecasts.items()] if rehearsed else list(forecasts.values())
