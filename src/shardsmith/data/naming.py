"""Keeps the names of a run's sources apart over all its stages and starts, since its losses go by those names."""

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
        origins = [one if one.is_named else one._replace(name=names[one.entry]) for one in source.origins]
        renamed.append(source.model_copy(update={"origins": origins}))
    return renamed


def _names_by_entry(sources: list[Source], order: DataOrder) -> dict[str, str]:
    origins = {origin.entry: origin for source in sources for origin in source.origins}
    entry_of = {
        part.digest: origin.entry
        for source in sources
        for part, origin in zip(source.parts, source.origins, strict=True)
    }
    names_so_far: dict[str, str] = {}  # by entry
    dropped: dict[str, str] = {}  # the name of data that no entry has today, and a path of it
    for stream in order.streams:
        entries = {entry_of.get(digest) for digest in stream.parts}
        if None in entries:
            dropped[stream.name] = stream.path
        elif len(entries) == 1 and stream.name:
            names_so_far.setdefault(entry_of[stream.parts[0]], stream.name)

    disputed = [origin for origin in origins.values() if _is_disputed(origin, dropped)]
    names = {entry: origin.name for entry, origin in origins.items()}
    for origin in disputed:
        del names[origin.entry]
    in_use = set(names.values())
    for origin in disputed:  # an entry that has had a name keeps it
        if (name := names_so_far.get(origin.entry)) and name not in in_use:
            names[origin.entry] = name
            in_use.add(name)
    in_use |= dropped.keys()
    for origin in disputed:
        if origin.entry not in names:
            names[origin.entry] = free_name(origin.name, origin.entry, in_use)
            in_use.add(names[origin.entry])
    return names


def _is_disputed(origin: Origin, dropped: dict[str, str]) -> bool:
    if origin.is_named:
        return False
    if origin.name != short_name(origin.entry):  # another of today's entries has the same short name
        return True
    if origin.name not in dropped:
        return False
    is_from_the_same_place = Path(dropped[origin.name]).is_relative_to(Path(origin.entry).expanduser().resolve())
    return not is_from_the_same_place
