"""Tells cheaply what an entry of `data.paths` has on this machine. Unlike `listing`, it does not import numpy."""

import glob
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from shardsmith.config.settings import DataSettings


def paths_reached_by(entry: str) -> Iterator[Path]:
    """Yield the files and folders that an entry reaches as they are found, whether or not they are data."""
    with suppress(OSError, ValueError, RuntimeError):  # an unreadable folder, a bad pattern or an unknown `~user`
        path = Path(entry).expanduser()
        yield from (file for file in (path, Path(f"{path}.idx")) if file.is_file())
        if path.is_dir():
            yield from path.rglob("*")
        elif glob.has_magic(entry):
            root = Path(path.anchor)
            pattern = path / "*" if path.name == "**" else path
            yield from root.glob(str(pattern.relative_to(root)))
            yield from root.glob(f"{pattern.relative_to(root)}.idx")


def is_any_at_hand(data: DataSettings) -> bool:
    """Say whether this machine has any of a job's training files, or the list of them."""
    if data.synthetic:
        return False
    entries = [str(data.file_list)] if data.file_list else data.paths
    return any(next(paths_reached_by(entry), None) for entry in entries)
