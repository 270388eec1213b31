"""Keeps the names of a run's sources apart over all its stages and starts, since its losses go by those names.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.

An entry's default name comes from its path. If a later stage replaces `2023/web` with `2024/web`, both would be called
`web`, and the curve under that name would jump from one text to the other. So the newcomer gets another name.
"""

from pathlib import Path

from shardsmith.config.names import free_name, short_name
from shardsmith.data.order import DataOrder
from shardsmith.data.source import Origin, Source


def with_distinct_names(sources: list[Source], order: DataOrder) -> list[Source]:
    """Rename the entries whose default name the run has already given to other data. The user's own names stay."""
    if not order.streams:
        return sources
    names = _names_by_entry(sources, order)
    renamed = []
    for source in sources:
        origins = [_with_name(origin, names[origin.entry]) for origin in source.origins]
        renamed.append(source.model_copy(update={"origins": origins}))
    return renamed


def _with_name(origin: Origin, name: str) -> Origin:
    return origin if origin.is_named else origin._replace(name=name)


def _names_by_entry(sources: list[Source], order: DataOrder) -> dict[str, str]:
    """Choose a name for each current entry."""
    origins = {origin.entry: origin for source in sources for origin in source.origins}
    earlier_names, dropped_paths = _recorded_names(sources, order)

    names = {}
    disputed = []
    for entry, origin in origins.items():
        if _is_disputed(origin, dropped_paths):
            disputed.append(origin)
        else:
            names[entry] = origin.name

    in_use = set(names.values())
    for origin in disputed:  # an entry that has had a name keeps it
        name = earlier_names.get(origin.entry)
        if name and name not in in_use:
            names[origin.entry] = name
            in_use.add(name)

    in_use.update(dropped_paths)
    for origin in disputed:
        if origin.entry not in names:
            name = free_name(origin.name, origin.entry, in_use)
            names[origin.entry] = name
            in_use.add(name)
    return names


def _recorded_names(sources: list[Source], order: DataOrder) -> tuple[dict[str, str], dict[str, str]]:
    """Read the names of a run's streams.

    Return the name that each current entry has had, and a path for each name whose data no current entry has.
    """
    entry_of = {}  # by a file's digest
    for source in sources:
        for part, origin in zip(source.parts, source.origins, strict=True):
            entry_of[part.digest] = origin.entry

    earlier_names: dict[str, str] = {}
    dropped_paths: dict[str, str] = {}
    for stream in order.streams:
        entries = {entry_of.get(digest) for digest in stream.parts}
        if None in entries:
            dropped_paths[stream.name] = stream.path
        elif len(entries) == 1 and stream.name:
            earlier_names.setdefault(entry_of[stream.parts[0]], stream.name)
    return earlier_names, dropped_paths


def _is_disputed(origin: Origin, dropped_paths: dict[str, str]) -> bool:
    """Say whether an entry's default name also belongs to another entry, or to dropped data from another place."""
    if origin.is_named:
        return False
    if origin.name != short_name(origin.entry):  # another current entry has the same short name
        return True
    if origin.name not in dropped_paths:
        return False
    entry_path = Path(origin.entry).expanduser().resolve()
    return not Path(dropped_paths[origin.name]).is_relative_to(entry_path)
