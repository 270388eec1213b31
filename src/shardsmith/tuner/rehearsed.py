"""What a rehearsed search hands to a real one."""

import math
import statistics
from collections.abc import Mapping

from shardsmith.config.layout import Layout
from shardsmith.measurement import Measurement
from shardsmith.tuner.forecast import Forecast

_FAVOURITES = 2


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


def favourites(rehearsed: Mapping[Layout, Measurement], room_gib: float | None) -> list[Layout]:
    """Those to measure first."""
    fitting = [layout for layout, result in rehearsed.items() if result.can_win(room_gib)]
    return sorted(fitting, key=lambda layout: rehearsed[layout].step_seconds or math.inf)[:_FAVOURITES]
