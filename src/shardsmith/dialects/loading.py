"""From a command's arguments to one draft of a config."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shardsmith.config.validation import Draft
from shardsmith.dialects import native

ConfigSource = str | Path | Mapping[str, Any]


def read_draft(sources: Iterable[ConfigSource]) -> Draft:
    """Files and mappings merge left to right, and then the overrides."""
    layers, overrides = [], []
    for source in sources:
        if isinstance(source, Mapping):
            layers.append(("", dict(source)))
        elif native.is_override(source):
            overrides.append((native.COMMAND_LINE, native.read_override(str(source))))
        else:
            layers.append((str(source), native.read_file(Path(source))))
    return native.merge(layers + overrides)
