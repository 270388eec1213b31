"""What came in a dialect is written back as it was, except where the config now differs."""

import json
from collections.abc import Callable
from typing import Any

import yaml

from shardsmith.config.documents import nest
from shardsmith.config.validation import Draft, complete
from shardsmith.errors import InputError
from shardsmith.trainers.common.reading import Groups, Reading, Untold

_FROM_OUTSIDE = ("train.global_batch", "cluster.nodes", "cluster.devices_per_node")  # where the files are silent


def changed_groups(
    config: Any, read: Callable[[Reading], object], write: Callable[[Any], Groups], is_new: bool
) -> dict[str, Any]:
    """The groups of keys that `write` gives otherwise for the config than for what `read` finds in the files."""
    before: Groups = {}
    outside = {key: config.value(key) for key in _FROM_OUTSIDE if config.value(key)}
    if not is_new:
        try:
            read(reading := Reading(outside))
            before = write(complete(Draft(nest(outside | reading.values), needs_model=False)))
        except InputError:  # the files make a config only with the native settings, so all of those are written
            pass
    groups = [group for name, group in write(config).items() if group != before.get(name)]
    changes = {key: value for group in groups for key, value in group.items()}
    for value in changes.values():
        if isinstance(value, Untold):
            raise config.blame(value.key, value.problem)
    return changes


def json_text(settings: dict[str, Any]) -> str:
    return json.dumps(settings, indent=2) + "\n"


def yaml_text(settings: dict[str, Any]) -> str:
    """PyYAML writes a float in the one form that NeoX reads as a number, which JSON's `1e-08` is not."""
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True, width=1000)
