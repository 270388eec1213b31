"""What torchtitan is told: the settings of a file or a function, and the flags over them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from shardsmith.config.documents import with_changes
from shardsmith.config.values import flatten
from shardsmith.trainers.torchtitan import arguments
from shardsmith.trainers.torchtitan.flavours import FLAVOURS, Flavour
from shardsmith.trainers.torchtitan.tables import CONFIG_FILE, DEFAULTS, RENAMED

ASKED = "model_spec"  # among the settings: the flavour, if the installation was asked for it


def _renamed(key: str, starts: Mapping[str, str]) -> str:
    return next((new + key.removeprefix(old) for old, new in starts.items() if key.startswith(old)), key)


@dataclass(frozen=True)
class TitanJob:
    settings: dict[str, Any]
    args: list[str]

    @cached_property
    def flags(self) -> dict[str, Any]:
        return arguments.parse(self.args)

    @property
    def is_function(self) -> bool:
        """Whether its config is one, as from 0.3 on."""
        return "module" in self.flags

    @property
    def file_settings(self) -> dict[str, Any]:
        return with_changes(self.settings, {ASKED: None})

    def old_name(self, key: str) -> str:
        return _renamed(key, {new: old for old, new in RENAMED.items()}) if self.is_function else key

    @cached_property
    def stated(self) -> dict[str, Any]:
        """Under 0.2's names."""
        values = flatten(self.file_settings) | self.flags
        return {self.old_name(key): value for key, value in values.items() if value != {}}  # an empty section

    def __getitem__(self, key: str) -> Any:
        return self.stated.get(key, DEFAULTS.get(key))

    @property
    def flavour(self) -> Flavour | None:
        stock = {} if self.is_function else FLAVOURS.get(str(self["model.name"]), {})
        return self.settings.get(ASKED) or stock.get(str(self["model.flavor"]))

    def _news(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """A switch that is not set is off."""
        return {key: new for key, new in changes.items() if new != self[key] and (new is not False or self[key])}

    def with_flags(self, changes: Mapping[str, Any]) -> "TitanJob":
        """A flag cannot say an empty list, so that changes the settings."""
        names = RENAMED if self.is_function else {}
        news = {_renamed(key, names): value for key, value in self._news(changes).items()}
        emptied = {key: news.pop(key) for key, value in list(news.items()) if value == []}
        args = arguments.with_values(arguments.without(self.args, *emptied), news, self.is_function)
        return TitanJob(with_changes(self.settings, emptied), args)

    def as_file(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """With the flags worked in."""
        return with_changes(self.file_settings, self.flags | self._news(changes) | {CONFIG_FILE: None})
