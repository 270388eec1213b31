"""The layouts that a search chooses from, and the one that they have to beat."""

from collections.abc import Iterable

from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.planner.choice import choose_layout, pick, search_space
from shardsmith.planner.predictor import Predictor
from shardsmith.tuner.agreement import Tolerance
from shardsmith.tuner.forecast import Forecast
from shardsmith.tuner.standings import MEMORY_MARGIN, Contest

_EFFORT = 10_000  # layouts; of a larger space, the planner offers the promising parts


def enter(config: Config, predictor: Predictor, tried: Iterable[Layout]) -> tuple[dict[Layout, Forecast], Contest]:
    """In the grid's order: what should fit, fastest first, and then the rest, smallest first."""
    found = search_space(config, predictor, _EFFORT)
    own = choose_layout(config, predictor) if config.layout.model_dump(exclude_none=True) else pick(found)
    allowed = config.tune.space.model_dump(exclude_none=True)
    others = [layout for layout in dict.fromkeys([own, *tried]) if layout not in found]
    barred = {layout for layout in others if any(getattr(layout, key) not in allowed[key] for key in allowed)}
    room_gib = predictor.room_gib * (1 - MEMORY_MARGIN)
    forecasts = [(layout, Forecast.of(layout, predictor)) for layout in [*found, *others]]
    forecasts.sort(key=lambda item: (max(item[1].peak_gib, room_gib), item[1].step_seconds))
    return dict(forecasts), Contest(own, barred, room_gib, Tolerance.of(config))
