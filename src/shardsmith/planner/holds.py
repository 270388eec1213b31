"""Tells the user which layout keys a search leaves alone, and what that costs.

A hold keeps some keys at their values, because another trainer's learning or its checkpoint depends on them.
"""

from shardsmith.architecture.holds import Values, listed, within
from shardsmith.architecture.rules import TrainerRules
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.planner.predictor import Predictor
from shardsmith.planner.survey import survey

_MIN_SPEEDUP = 1.02  # that is worth converting a checkpoint for; the planner cannot tell closer layouts apart


def explain_holds(config: AnyConfig, trainer: TrainerRules, predictor: Predictor | None) -> list[str]:
    """Return a few sentences for each hold, and for a checkpoint what the layouts that cannot load it would gain.

    A hold is either for what the job learns, or for its checkpoint, which the trainer can load only in some layouts.
    The second kind can be lifted by converting the checkpoint, so the last sentence says whether that would pay.
    `predictor` is None where the config has no `model` section.
    """
    holds = trainer.holds(config)
    lines = [str(hold) for hold in holds]
    lines += trainer.freed_holds(config)
    checkpoint_holds = [hold for hold in holds if hold.is_for_checkpoint]
    if not checkpoint_holds:
        return lines
    if predictor is None:
        keys = listed(key for hold in checkpoint_holds for key in hold.values)
        lines.append(
            f"What other values of {keys} would gain cannot be predicted without a `model` section. To measure it, "
            "tune a copy of the job that saves to an empty folder."
        )
        return lines
    space = trainer.space_values(config)
    learning_holds = [hold for hold in holds if not hold.is_for_checkpoint]
    held = _fastest_that_fits(predictor, within(space, holds))
    converted = _fastest_that_fits(predictor, within(space, learning_holds))
    if converted is not None:
        lines.append(_describe_gain(predictor, held, converted))
    return lines


def _fastest_that_fits(predictor: Predictor, allowed: Values) -> Layout | None:
    fitting = (layout for layout, prediction in survey(predictor, allowed).items() if prediction.fits)
    return next(fitting, None)


def _describe_gain(predictor: Predictor, held: Layout | None, converted: Layout) -> str:
    """Compare the best layout that loads the checkpoint as it is, if any fits, with the best after converting it."""
    if held is None:
        return f"With the checkpoint converted, {converted} is predicted to fit."
    speedup = predictor.predict(held).step_seconds / predictor.predict(converted).step_seconds
    if speedup < _MIN_SPEEDUP:
        return "Converting the checkpoint is predicted to gain nothing: no other layout is clearly faster."
    return (
        f"With the checkpoint converted, {converted} is predicted to be {speedup:.2f} times as fast as the best layout "
        "that loads it."
    )
