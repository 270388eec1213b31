"""Writes a config back in the dialect that it came in, changing only the keys in which it now differs.

A group is a set of foreign keys that are written together (`reading.Groups`). The groups are worked out twice: for the
config, and for what the user's files alone would mean. Those that come out the same are left as the user typed them.
"""

import json
from collections.abc import Callable
from typing import Any

import yaml

from shardsmith.config.documents import nest
from shardsmith.config.validation import Draft, complete
from shardsmith.errors import InputError
from shardsmith.trainers.common.reading import Groups, Reading, Untold

_FROM_OUTSIDE = ("train.global_batch", "cluster.nodes", "cluster.devices_per_node")  # where the files are silent
_YAML_LINE_WIDTH = 1000  # so that no value is folded


def _groups_in_files(config: Any, read: Callable[[Reading], object], write: Callable[[Any], Groups]) -> Groups:
    """Return the groups that `write` gives for the user's files alone, or none if those make no config."""
    outside = {key: config.value(key) for key in _FROM_OUTSIDE if config.value(key)}
    reading = Reading(outside)
    try:
        read(reading)
        return write(complete(Draft(nest(outside | reading.values), needs_model=False)))
    except InputError:  # the files make a config only with the native settings, so all of those are written
        return {}


def changed_groups(
    config: Any, read: Callable[[Reading], object], write: Callable[[Any], Groups], is_new: bool
) -> dict[str, Any]:
    """Return the foreign keys to set: those of each group that differs between the config and the user's files.

    `read` reads those files, and `write` gives a config's groups. With `is_new` there are no files, so all are set.
    """
    groups_in_files = {} if is_new else _groups_in_files(config, read, write)
    changes: dict[str, Any] = {}
    for name, group in write(config).items():
        if group != groups_in_files.get(name):
            changes |= group
    for value in changes.values():
        if isinstance(value, Untold):
            raise config.blame(value.key, value.problem)
    return changes


def json_text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2) + "\n"


def yaml_text(settings: dict[str, Any]) -> str:
    """Return settings as YAML. PyYAML writes a float in the one form that NeoX reads as a number, unlike `1e-08`."""
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=_YAML_LINE_WIDTH)
