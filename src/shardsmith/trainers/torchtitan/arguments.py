"""torchtitan's command line: `--section.key value`, `--section.no-key`, and 0.3's `section:choice`."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardsmith.trainers.common.keys import normal, tidy
from shardsmith.trainers.torchtitan.tables import OWN_STAGES

_CHOICE = re.compile(r"activation[-_]checkpoint:([\w-]+)")
_CHOSEN = "activation_checkpoint.mode"
_LISTS = re.compile(r".*\.(converters|components|exclude_from_loading|imports|\w*fqns)")
_TEXTS = re.compile(r"(.*\.)?(flavor|description|dataset|selective_ac_option|\w*folder|\w*prefix|config|module)")


def _groups(words: Sequence[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in words:
        groups += [[]] * bool(not groups or re.match(r"--[A-Za-z]", word) or _CHOICE.fullmatch(word))
        groups[-1].append(word)
    return groups


def typed(key: str, value: Any) -> Any:
    """As a TOML file would have it."""
    if value in (None, "None") or _TEXTS.fullmatch(key):
        return None if value in (None, "None") else str(value)
    if key == OWN_STAGES and isinstance(value, str | list):  # a word for each stage
        parts = value.split() if isinstance(value, str) else value
        return [part.split(",") if isinstance(part, str) else part for part in parts]
    return value.split(",") if _LISTS.fullmatch(key) and isinstance(value, str) else tidy(value, key)


def _setting(group: list[str]) -> tuple[str, Any]:
    if choice := _CHOICE.fullmatch(group[0]):
        return _CHOSEN, normal(choice[1])
    flag, *values = *group[0].split("=", 1), *group[1:]
    if not values:
        key, negations = re.subn(r"(^|\.)no_(?=\w+$)", r"\1", normal(flag))
        return key, not negations
    return normal(flag), typed(normal(flag), values[0] if len(values) == 1 else values)


def parse(words: Sequence[str]) -> dict[str, Any]:
    """By dotted key. The last of a repeated flag counts."""
    return dict(map(_setting, _groups(words)))


def _words(key: str, value: Any, has_choices: bool) -> list[str]:
    if key == _CHOSEN and has_choices:
        return [f"activation-checkpoint:{value.replace('_', '-')}"]
    if isinstance(value, bool):
        section, dot, name = key.rpartition(".")
        return [f"--{section}{dot}{'' if value else 'no_'}{name}"]
    if key == OWN_STAGES and value:
        return [f"--{key}", *map(",".join, value)]
    if isinstance(value, list):
        return [f"--{key}", *([",".join(value)] if _LISTS.fullmatch(key) else map(str, value))]
    return [f"--{key}", str(value)]


def without(words: Sequence[str], *keys: str) -> list[str]:
    return [word for group in _groups(words) if _setting(group)[0] not in keys for word in group]


def with_values(words: Sequence[str], changes: Mapping[str, Any], has_choices: bool) -> list[str]:
    """A flag keeps its place, and a new one goes last. A choice takes all that follows it, so it ends the line."""
    groups = {_setting(group)[0]: group for group in _groups(words)}
    if has_choices and _CHOSEN in changes:  # the options of the old choice are not the new one's
        groups = {key: group for key, group in groups.items() if not re.search("memory_budget|force_recompute", key)}
    groups |= {key: _words(key, value, has_choices) for key, value in changes.items()}
    keys = sorted(
        groups, key=lambda key: has_choices and key.startswith("activation_checkpoint.") * (1 + (key != _CHOSEN))
    )
    return [word for key in keys for word in groups[key]]
