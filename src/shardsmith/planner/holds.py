"""Tells the user which layout keys a search leaves alone, and what that costs."""

from shardsmith.architecture.holds import Values, listed, within
from shardsmith.architecture.rules import TrainerRules
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.planner.predictor import Predictor
from shardsmith.planner.survey import survey

_WORTH_CONVERTING = 1.02  # the planner cannot tell closer layouts apart


def explain_holds(config: AnyConfig, trainer: TrainerRules, predictor: Predictor | None) -> list[str]:
    """A few sentences for each hold, and for a checkpoint what the layouts that cannot load it would gain."""
    holds = trainer.holds(config)
    lines = [str(hold) for hold in holds]
    lines += trainer.freed_holds(config)
    of_checkpoints = [hold for hold in holds if hold.is_for_checkpoint]
    if not of_checkpoints:
        return lines
    if predictor is None:
        keys = listed(key for hold in of_checkpoints for key in hold.values)
        lines.append(
            f"What other values of {keys} would gain cannot be predicted without a `model` section. To measure it, "
            "tune a copy of the job that saves to an empty folder."
        )
        return lines
    space = trainer.space_values(config)
    of_learning = [hold for hold in holds if not hold.is_for_checkpoint]
    held = _fastest(predictor, within(space, holds))
    free = _fastest(predictor, within(space, of_learning))
    return lines + _gain(predictor, held, free)


def _fastest(predictor: Predictor, allowed: Values) -> Layout | None:
    fitting = (layout for layout, prediction in survey(predictor, allowed).items() if prediction.fits)
    return next(fitting, None)


def _gain(predictor: Predictor, held: Layout | None, free: Layout | None) -> list[str]:
    if free is None:
        return []
    if held is None:
        return [f"With the checkpoint converted, {free} is predicted to fit."]
    gain = predictor.predict(held).step_seconds / predictor.predict(free).step_seconds
    if gain < _WORTH_CONVERTING:
        return ["Converting the checkpoint is predicted to gain nothing: no other layout is clearly faster."]
    return [
        f"With the checkpoint converted, {free} is predicted to be {gain:.2f} times as fast as the best layout "
        "that loads it."
    ]
