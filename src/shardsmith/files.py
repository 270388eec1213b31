"""Files that survive being killed: atomic writes, format versions, append-only JSON lines."""

import csv
import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from shardsmith.errors import InputError


def cache_folder() -> Path:
    """Where things that can be made again are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "shardsmith"


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """A reader sees the old file or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{os.urandom(4).hex()}.partial")  # a signal's handler may write it too
    try:
        with partial.open("w", encoding="utf-8", newline="") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        error.filename = str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, text: str) -> None:
    with replacing(path) as file:
        file.write(text)


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    # A spreadsheet would run this as a formula.
    if isinstance(value, str) and re.match(r"\s*[=+@-]|[\t\r]", value) and not re.fullmatch(r"[+-][\d.eE+-]*", value):
        return f"'{value}"
    return value


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    with replacing(path) as file:
        csv.writer(file).writerows(map(_cell, row) for row in chain([columns], rows))


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    write_table(path, columns, (map(row.get, columns) for row in rows))


def check_format_version(record: Any, newest: int, path: Path) -> None:
    version = record.get("format_version") if isinstance(record, dict) else None
    if not isinstance(version, int):
        raise InputError(f"{path} is damaged: it has no format_version.")
    if version > newest:
        raise InputError(f"{path} has format version {version}; this release reads up to {newest}. Upgrade Shardsmith.")


def append_line(path: Path, record: Mapping[str, Any]) -> None:
    """Appends one JSON line. JSON has no NaN or infinity, so such a field is written as null."""

    def finite(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: finite(item) for key, item in value.items()}
        return None if isinstance(value, float) and not math.isfinite(value) else value

    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(finite(record)) + "\n")


class LineFollower:
    """Reads a growing JSON-lines file. A last line without its newline is unfinished, and is left unread."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.offset = 0

    def read_new(self) -> list[dict[str, Any]]:
        return list(self)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            file.seek(self.offset)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                try:
                    if line.strip():
                        yield json.loads(line)
                except ValueError as error:
                    raise InputError(
                        f"{self.path} is damaged: the line at byte {self.offset} is not JSON. Mend or delete that line."
                    ) from error
                self.offset += len(line)


def last_lines(path: Path, max_bytes: int = 2**17) -> list[dict[str, Any]]:
    """Of a JSON-lines file, however long it is."""
    lines = LineFollower(path)
    if path.exists():
        with path.open("rb") as file:
            if (start := os.fstat(file.fileno()).st_size - max_bytes) > 0:
                file.seek(start)
                lines.offset = start + len(file.readline())
    return lines.read_new()
