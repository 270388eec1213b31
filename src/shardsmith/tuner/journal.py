"""Every finished run of a trial, appended to a file that a restart replays."""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ConfigDict, TypeAdapter

from shardsmith.config.layout import Layout, LayoutSettings
from shardsmith.config.secrets import secret_variables, with_marks
from shardsmith.errors import InputError
from shardsmith.files import LineFollower, check_format_version, write_atomically
from shardsmith.measurement import Measurement
from shardsmith.run_folder import TuneFolder
from shardsmith.tuner.identity import unrecorded_identity

FORMAT_VERSION = 2
_MAX_FIGURE = 1e30


class Entry(NamedTuple):
    trial: int
    repeat: int  # 0 in the search, and then the round of the finals
    layout: Layout
    result: Measurement
    seconds: float  # from start to end
    max_seconds: float
    started_at: float = 0  # seconds since the epoch

    @property
    def was_cut_short(self) -> bool:
        """By its time limit, so that with a longer one it might finish."""
        return self.result.status == "timeout" and self.seconds >= self.max_seconds


_ENTRY = TypeAdapter(Entry, config=ConfigDict(allow_inf_nan=False))
Upgrade = Callable[[dict[str, Any], Path], dict[str, Any]]


def _changes(key: str, old: Any, new: Any) -> list[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        return [one for name in old | new for one in _changes(f"{name} in {key}", old.get(name), new.get(name))]
    if new is None and isinstance(old, str) and with_marks(old, secret_variables(os.environ)) != old:
        return []  # a secret under a harmless name, which earlier journals kept
    return [f"{key} was {old}, and is {new}"] * (old != new)


def _entry(line: dict[str, Any], folder: TuneFolder) -> Entry:
    entry = _ENTRY.validate_python(line)
    LayoutSettings(**entry.layout.settings())
    hash(entry.layout)  # an option's value may have become a list
    figures = [entry.seconds, entry.result.peak_gib or 0, *entry.result.timings]
    if not all(0 <= figure < _MAX_FIGURE for figure in figures) or 0 in entry.result.timings:
        raise ValueError(f"trial {entry.trial} has a time or a size that cannot be")
    log = entry.result.log and str(folder.root / entry.result.log)
    return entry._replace(result=replace(entry.result, log=log))


def _parsed(folder: TuneFolder, header: Any, lines: list[dict[str, Any]]) -> tuple[dict[str, Any], list[Entry]]:
    check_format_version(header, FORMAT_VERSION, folder.journal)
    try:
        entries, identity = [_entry(line, folder) for line in lines], dict(header["identity"])
    except (KeyError, TypeError, ValueError) as error:
        cause = " ".join(str(error).splitlines()[:3])[:200]
        raise InputError(f"{folder.journal} is damaged ({cause}). Delete it to start afresh.") from error
    searched = {entry.layout for entry in entries if not entry.repeat}
    if any(entry.layout not in searched for entry in entries):
        raise InputError(f"{folder.journal} is damaged: it repeats a trial that it lacks. Delete it to start afresh.")
    return identity, entries


def read_journal(folder: TuneFolder) -> tuple[dict[str, Any], list[Entry]]:
    """Its identity and its entries, to look at."""
    header, *lines = LineFollower(folder.journal).read_new() or [{}]
    return _parsed(folder, header, lines)


class Journal:
    """The first line holds `identity`: the settings that the results depend on. The caller holds the folder."""

    def __init__(self, folder: TuneFolder, identity: dict[str, Any], upgrade: Upgrade = lambda saved, _: saved) -> None:
        """`upgrade` gives a version 1 identity in today's terms. A key that it leaves out had its default, if any."""
        self._folder, self._identity = folder, json.loads(json.dumps(identity))
        follower = LineFollower(folder.journal)
        header, *lines = follower.read_new() or [self._header()]
        saved, self.entries = _parsed(folder, header, lines)
        now, is_old = self._identity, header["format_version"] == 1
        saved = upgrade(saved, folder.root) if is_old else saved
        then = {key: value for key, value in unrecorded_identity(folder.root).items() if key in now} | saved
        self.changes = [change for key, old in then.items() for change in _changes(key, old, now.get(key, old))]
        if lines and is_old and not self.changes:
            write_atomically(folder.journal, "".join(json.dumps(one) + "\n" for one in (self._header(saved), *lines)))
        elif lines:
            os.truncate(folder.journal, follower.offset)  # a line that was cut off
        else:
            self.changes = []
            self._start()

    @property
    def spent_seconds(self) -> float:
        return sum(entry.seconds for entry in self.entries)

    def append(self, entry: Entry) -> None:
        log = entry.result.log and os.path.relpath(entry.result.log, self._folder.root)  # the folder may be moved
        record = entry._asdict() | {"layout": entry.layout._asdict(), "result": asdict(replace(entry.result, log=log))}
        with self._folder.journal.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self.entries.append(entry)

    def set_aside(self) -> Path:
        """Starts afresh, and returns where the results so far are kept."""
        folder = self._folder
        kept = next(path for number in count(1) if not (path := folder.root / f"earlier-{number}").exists())
        kept.mkdir()
        for path in (folder.best, folder.results, folder.report, folder.trials, folder.journal):
            if path.exists():
                path.rename(kept / path.name)
        self.entries, self.changes = [], []
        self._start()
        return kept

    def _header(self, earlier: dict[str, Any] | None = None) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "identity": (earlier or {}) | self._identity}

    def _start(self) -> None:
        write_atomically(self._folder.journal, json.dumps(self._header()) + "\n")
