"""What torchtitan is told: the settings of a file or a function, and the flags over them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardsmith.config.documents import with_changes
from shardsmith.config.values import flatten
from shardsmith.trainers.torchtitan import arguments, recipe_fields
from shardsmith.trainers.torchtitan.flavours import FLAVOURS, Flavour
from shardsmith.trainers.torchtitan.tables import (
    CONFIG_FILE,
    DEFAULTS,
    MODEL_FLAVOR,
    MODEL_NAME,
    RECIPE_FLAGS,
    RENAMED,
    renamed,
)

PROBED_FLAVOUR = "model_spec"  # the key among a job's settings that holds the flavour, if the installation was asked
_OLD_PREFIXES = {new: old for old, new in RENAMED.items()}


def backend_settings(native_values: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the keys under `backend.settings` out of dotted native keys, and return them without that prefix."""
    prefix = "backend.settings."
    return {key.removeprefix(prefix): value for key, value in native_values.items() if key.startswith(prefix)}


@dataclass(frozen=True)
class TitanJob:
    """A torchtitan job's settings and flags. `job[key]` gives the value in effect, under 0.2's name for the key."""

    settings: dict[str, Any]  # nested, from a TOML file or from asking the installation
    args: list[str]

    @cached_property
    def flags(self) -> dict[str, Any]:
        """The values that the job's arguments set, by dotted key."""
        return arguments.parse(self.args)

    @property
    def is_function(self) -> bool:
        """Whether the job's config is a Python function, as it is from 0.3 on."""
        return "module" in self.flags

    @property
    def is_recipe(self) -> bool:
        """Whether the job's function is one of 0.4, which has no flags for settings. Only asking tells that."""
        return self.is_function and "optim" in self.settings

    @property
    def _has_renamed_flags(self) -> bool:
        return self.is_function and not self.is_recipe

    @property
    def changes(self) -> dict[str, Any]:
        """The values of the flags that torchtitan 0.4 would not take, and that a generated recipe must set."""
        return {key: value for key, value in self.flags.items() if key not in RECIPE_FLAGS}

    @property
    def file_settings(self) -> dict[str, Any]:
        """The settings that torchtitan itself takes, which are all but the probed flavour."""
        return with_changes(self.settings, {PROBED_FLAVOUR: None})

    def old_name(self, key: str) -> str:
        """Return 0.2's name for one of this job's keys."""
        return renamed(key, _OLD_PREFIXES) if self._has_renamed_flags else key

    @cached_property
    def stated(self) -> dict[str, Any]:
        """Every value that the settings or the flags state, under 0.2's names. Empty sections are left out."""
        if self.is_recipe:
            values = recipe_fields.as_keys(flatten(self.file_settings)) | self.changes
            values["config"] = self.flags.get("config")
        else:
            values = flatten(self.file_settings) | self.flags
        return {self.old_name(key): value for key, value in values.items() if value != {}}

    def __getitem__(self, key: str) -> Any:
        return self.stated.get(key, DEFAULTS.get(key))

    @property
    def flavour(self) -> Flavour | None:
        """The job's model: what the installation answered, or else the stock model of 0.2 that the job names."""
        if probed := self.settings.get(PROBED_FLAVOUR):
            return probed
        if self.is_function:
            return None
        return FLAVOURS.get(str(self[MODEL_NAME]), {}).get(str(self[MODEL_FLAVOR]))

    def _effective_changes(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the changes that differ from the values in effect. A switch that is not set counts as off."""
        effective = {}
        for key, value in changes.items():
            is_off_already = value is False and not self[key]
            if value != self[key] and not is_off_already:
                effective[key] = value
        return effective

    def with_flags(self, changes: Mapping[str, Any]) -> "TitanJob":
        """Return the job with changes made by flags. No flag can say an empty list, so that goes into the settings.

        `changes` are dotted keys under 0.2's names, such as `{"training.steps": 100}`. This form of the job is for
        starting it and for writing a script, while `as_file` is for writing a TOML file.
        """
        flag_values = {}
        emptied = {}
        for old_name, value in self._effective_changes(changes).items():
            key = renamed(old_name, RENAMED) if self._has_renamed_flags else old_name
            if value == []:
                emptied[key] = value
            else:
                flag_values[key] = value
        args = arguments.without(self.args, *emptied)
        args = arguments.with_values(args, flag_values, has_choices=self.is_function)
        return TitanJob(settings=with_changes(self.settings, emptied), args=args)

    def as_file(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings of a TOML file that says the whole job, with its flags and these changes worked in."""
        return with_changes(self.file_settings, self.flags | self._effective_changes(changes) | {CONFIG_FILE: None})
