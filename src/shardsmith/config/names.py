"""Default names for sources of data, where the user has given none."""

import glob
from collections import Counter
from collections.abc import Collection
from itertools import count
from pathlib import Path, PurePath


def short_name(entry: str) -> str:
    """Name an entry of `data.paths` by its last plain part: `data/web/*.jsonl` and `web.jsonl.gz` are both `web`."""
    plain_parts = [part for part in PurePath(entry).parts if not glob.has_magic(part)]
    if not plain_parts:
        return entry
    return plain_parts[-1].partition(".")[0] or entry


def names_of(entries: list[str]) -> list[str]:
    """Give each entry its short name. Entries that would share one keep their whole paths."""
    counts = Counter(map(short_name, set(entries)))
    return [short_name(entry) if counts[short_name(entry)] == 1 else entry for entry in entries]


def free_name(name: str, entry: str, taken: Collection[str]) -> str:
    """Return `name`. If another source has that, return the entry's whole path, with a number if that is taken too."""
    for candidate in (name, entry):
        if candidate not in taken:
            return candidate
    numbered = (f"{entry} ({number})" for number in count(2))
    return next(candidate for candidate in numbered if candidate not in taken)


def folder_and_name(path: Path) -> str:
    """Tell a file from its namesakes in other splits, in a way that holds when the data is moved."""
    return f"{path.absolute().parent.name}/{path.name}"
