"""What a setting affects.

Each field declares that once, and resumes, searches, exports and stored files all read it.
"""

from enum import Flag, auto
from typing import Any

from pydantic import BaseModel, Field
from pydantic.fields import FieldInfo

from shardsmith.config.values import Section


class Effect(Flag):
    """Every setting has at least one of the first six. The others say how it is handled.

    A resume goes on from a run's checkpoint. A search is the tuner's, and a trial is one of its short measurements. A
    search that starts afresh does not reuse the trials that it has already recorded.
    """

    WEIGHTS = auto()  # a checkpoint's tensors would be another model's, so a resume refuses a change
    LEARNING = auto()  # it changes what is learned from then on, so a resume needs --allow-changes
    TOKENS = auto()  # it decides the tokens. A resume and a search compare those, and not this setting
    SPEED = auto()  # it changes a step's time or memory, so a search starts afresh
    NUMBERS = auto()  # it changes the losses or gradients of a trial, so a search starts afresh
    OPERATION = auto()  # it changes none of those

    FREE_FOR_PRETRAINED = auto()  # published weights may be trained on with another value
    PER_CHECKPOINT = auto()  # an export or an evaluation takes the value that the checkpoint had
    EVAL_OVERRIDE = auto()  # `eval` accepts another value
    NOT_IN_TRIALS = auto()  # a trial has the default
    DETAIL = auto()  # a trainer that has another value still builds the same parts, so that gets only a warning
    NOT_EXPORTED = auto()  # another trainer's config has no need to say it
    PATH = auto()  # in a run's own config, it is relative to where the run was started
    PATH_OR_NAME = auto()  # the same, if there is such a file
    COMMAND = auto()  # it may hold a secret, so what it takes from the environment is stored as the reference


WEIGHTS = Effect.WEIGHTS
LEARNING = Effect.LEARNING
TOKENS = Effect.TOKENS
SPEED = Effect.SPEED
NUMBERS = Effect.NUMBERS
OPERATION = Effect.OPERATION
FREE_FOR_PRETRAINED = Effect.FREE_FOR_PRETRAINED
PER_CHECKPOINT = Effect.PER_CHECKPOINT
EVAL_OVERRIDE = Effect.EVAL_OVERRIDE
NOT_IN_TRIALS = Effect.NOT_IN_TRIALS
DETAIL = Effect.DETAIL
NOT_EXPORTED = Effect.NOT_EXPORTED
PATH = Effect.PATH
PATH_OR_NAME = Effect.PATH_OR_NAME
COMMAND = Effect.COMMAND

_KINDS_OF_EFFECT = WEIGHTS | LEARNING | TOKENS | SPEED | NUMBERS | OPERATION
REQUIRED: Any = ...  # in place of a default


def setting(default: Any, effects: Effect, needs: str | None = None, **options: Any) -> Any:
    """Declare a field of the config. `options` go to pydantic's `Field`.

    `needs` names a key of the same section without which this one means nothing: `router` needs "experts". In the
    `model` section it may also name a mixer that `layer_types` must have.
    """
    declared: dict[str, Any] = {"effects": effects, "needs": needs}
    return Field(default, json_schema_extra=declared, **options)


def _declared(field: FieldInfo, name: str) -> Any:
    extra = field.json_schema_extra
    return extra.get(name) if isinstance(extra, dict) else None


def effects_of(field: FieldInfo) -> Effect:
    return _declared(field, "effects") or Effect(0)


def keys_with(effects: Effect, section: type[BaseModel]) -> list[str]:
    """List the keys of a section that have any of these effects. Those of a whole config are dotted."""
    keys = []
    for name, field in section.model_fields.items():
        if effects_of(field) & effects:
            keys.append(name)
        elif not effects_of(field) and isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            keys += [f"{name}.{key}" for key in keys_with(effects, field.annotation)]
    return keys


def prerequisites(section: type[BaseModel]) -> dict[str, str]:
    """Map each key that means nothing without another key of its section to that other key."""
    needs = {name: _declared(field, "needs") for name, field in section.model_fields.items()}
    return {name: needed for name, needed in needs.items() if needed}


class Settings(Section):
    """A section of the config. A key that does not say what it affects is an error as soon as it is defined."""

    @classmethod
    def __pydantic_init_subclass__(cls, **options: Any) -> None:
        for name, field in cls.model_fields.items():
            if not effects_of(field) & _KINDS_OF_EFFECT:
                raise TypeError(f"{cls.__name__}.{name} does not say what it affects. Declare it with `setting`.")
