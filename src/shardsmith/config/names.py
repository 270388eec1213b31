"""What a source is called, where the user has not said."""

import glob
from collections import Counter
from pathlib import PurePath


def names_of(entries: list[str]) -> list[str]:
    """`data/web/*.jsonl` and `web.jsonl.gz` are both `web`. Entries that would share a name keep their whole paths."""

    def short(entry: str) -> str:
        plain = [part for part in PurePath(entry).parts if not glob.has_magic(part)]
        return (plain[-1].partition(".")[0] if plain else "") or entry

    counts = Counter(map(short, set(entries)))
    return [short(entry) if counts[short(entry)] == 1 else entry for entry in entries]
