"""Layout keys that a search must leave alone, because what the job learns or can resume depends on them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from shardsmith.config.layout import DECLARED, Layout, spelled
from shardsmith.errors import InputError

Values = dict[str, list[Any]]  # layout key: the only values that it may take


def held_at_current_values(layout: Layout, *keys: str) -> Values:
    """Hold each of these keys at its value in the layout."""
    return {key: [getattr(layout, key)] for key in keys}


def listed(words: Iterable[str]) -> str:
    """Join words as in `tp, pp and zero`."""
    *others, last = words
    return f"{', '.join(others)} and {last}" if others else last


class Hold(NamedTuple):
    """Some layout keys with the values that they must keep, and the reason."""

    values: Values  # such as {"tp": [4], "pp": [2]}
    cause: str  # why the keys must stay: the words after the colon in `tp stays 4: ...`
    remedy: str = ""  # whole sentences, on how to free the keys
    # True if other values could not load the checkpoint; false if they would change what the job learns.
    is_for_checkpoint: bool = False

    def __str__(self) -> str:
        stays = (f"{key} stays {' or '.join(map(spelled, values))}" for key, values in self.values.items())
        return f"{listed(stays)}: {self.cause}. {self.remedy}"

    @property
    def consequence(self) -> str:
        """What is wrong with a layout that breaks this hold, as the end of a sentence."""
        return "cannot load the job's checkpoint" if self.is_for_checkpoint else "would change what the job learns"

    def broken_keys(self, layout: Layout) -> list[str]:
        """Return the held keys that apply to the layout and have a value there that is not allowed."""
        applying = [key for key in self.values if DECLARED[key].applies(layout)]
        return [key for key in applying if getattr(layout, key) not in self.values[key]]


def refusal(problem: str, holds: Iterable[Hold]) -> InputError:
    """Build the error for a job whose held keys leave it no layout."""
    return InputError("\n".join([problem, *map(str, holds)]))


def within(space: Values, holds: list[Hold]) -> Values:
    """Return the part of a search space that keeps every hold. Refuse a space in which a key has no value left."""
    narrowed = dict(space)
    for hold in holds:
        for key, values in hold.values.items():
            narrowed[key] = [value for value in narrowed.get(key, values) if value in values]
            if not narrowed[key]:
                holding = [other for other in holds if key in other.values]
                raise refusal(f"tune.space.{key} has no value that this job may take.", holding)
        if "virtual_stages" in hold.values:
            narrowed.pop("stage_layers", None)  # which would replace it
    return narrowed
