"""Parses and edits torchtitan's command line: `--section.key value`, `--section.no-key`, and 0.3's `section:choice`.

A choice is a word such as `activation-checkpoint:full`. It stands for what 0.2 says with the section's `mode` key.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardsmith.trainers.common.keys import normal, tidy
from shardsmith.trainers.torchtitan.tables import RECOMPUTE, STAGE_MODULES

_FLAG = re.compile(r"--[A-Za-z]")
_CHOICE = re.compile(r"activation[-_]checkpoint:([\w-]+)")
# Parts of the names of the `activation_checkpoint` keys that belong to one choice, and must go when it is replaced.
_OPTIONS_OF_ONE_CHOICE = re.compile("memory_budget|force_recompute")
_REPEATABLE = "override"  # 0.4 applies each of these flags, and not only the last
# The keys whose value is one word that lists items between commas.
_LIST_KEYS = re.compile(r".*\.(converters|components|exclude_from_loading|imports|\w*fqns)")
# The keys whose value is text, even where it looks like a number.
_TEXT_KEYS = re.compile(r"(.*\.)?(flavor|description|dataset|selective_ac_option|\w*folder|\w*prefix|config|module)")


def _groups(words: Sequence[str]) -> list[list[str]]:
    """Split a command line into groups, each of which is a flag with its values, or a choice.

    For example, `--training.steps 10 --compile.enable` gives `[["--training.steps", "10"], ["--compile.enable"]]`.
    """
    groups: list[list[str]] = []
    for word in words:
        starts_setting = _FLAG.match(word) or _CHOICE.fullmatch(word)
        if starts_setting or not groups:
            groups.append([])
        groups[-1].append(word)
    return groups


def typed(key: str, value: Any) -> Any:
    """Convert a value from the command line to the type that the key has in a TOML file."""
    if value in (None, "None"):
        return None
    if _TEXT_KEYS.fullmatch(key):
        return str(value)
    if key == STAGE_MODULES and isinstance(value, str | list):  # a word for each stage
        stages = value.split() if isinstance(value, str) else value
        return [stage.split(",") if isinstance(stage, str) else stage for stage in stages]
    if _LIST_KEYS.fullmatch(key) and isinstance(value, str):
        return value.split(",")
    return tidy(value, key)


def _setting(group: list[str]) -> tuple[str, Any]:
    """Return the dotted key that a group of words sets, and its value."""
    if choice := _CHOICE.fullmatch(group[0]):
        return RECOMPUTE, normal(choice[1])
    flag, *attached_values = group[0].split("=", 1)
    key = normal(flag)
    values = attached_values + group[1:]
    if not values:  # a switch, which `no_` before its last name turns off
        key, negations = re.subn(r"(^|\.)no_(?=\w+$)", r"\1", key)
        return key, not negations
    return key, typed(key, values[0] if len(values) == 1 else values)


def _key_of(group: list[str]) -> str:
    key, _ = _setting(group)
    return key


def parse(words: Sequence[str]) -> dict[str, Any]:
    """Return the values that a command line sets, by dotted key. The last of a repeated flag counts."""
    return dict(_setting(group) for group in _groups(words))


def _words(key: str, value: Any, has_choices: bool) -> list[str]:
    """Return the words that set a key to a value."""
    if key == RECOMPUTE and has_choices:
        return [f"activation-checkpoint:{value.replace('_', '-')}"]
    if isinstance(value, bool):
        section, dot, name = key.rpartition(".")
        negation = "" if value else "no_"
        return [f"--{section}{dot}{negation}{name}"]
    if key == STAGE_MODULES and value:
        return [f"--{key}", *(",".join(stage) for stage in value)]
    if not isinstance(value, list):
        return [f"--{key}", str(value)]
    if _LIST_KEYS.fullmatch(key):
        return [f"--{key}", ",".join(value)]
    return [f"--{key}", *map(str, value)]


def without(words: Sequence[str], *keys: str) -> list[str]:
    """Return a command line without the words that set these keys."""
    remaining = []
    for group in _groups(words):
        if _key_of(group) not in keys:
            remaining += group
    return remaining


def with_values(words: Sequence[str], changes: Mapping[str, Any], has_choices: bool) -> list[str]:
    """Return a command line with these keys set. A flag keeps its place, and a new one goes last.

    `has_choices` is true for 0.3, where a choice takes all the flags that follow it, and so must end the line.
    """
    groups: dict[str, list[str]] = {}
    for group in _groups(words):
        key = _key_of(group)
        earlier_words = groups.get(key, []) if key == _REPEATABLE else []
        groups[key] = earlier_words + group
    if has_choices and RECOMPUTE in changes:  # the options of the old choice are not the new one's
        groups = {key: group for key, group in groups.items() if not _OPTIONS_OF_ONE_CHOICE.search(key)}
    for key, value in changes.items():
        groups[key] = _words(key, value, has_choices)
    keys = sorted(groups, key=_place_in_line) if has_choices else list(groups)
    return [word for key in keys for word in groups[key]]


def _place_in_line(key: str) -> int:
    """Order the keys of a line that has a choice: ordinary flags, then the choice, then the choice's options."""
    if not key.startswith("activation_checkpoint."):
        return 0
    return 1 if key == RECOMPUTE else 2
