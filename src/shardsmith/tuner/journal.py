"""Every finished run of a trial, appended to a file that a restart replays.

`tuner/__init__.py` defines the terms, such as candidate, trial, contest, finals and rehearsal.
"""

import json
import os
from collections.abc import Callable
from dataclasses import asdict, replace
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
_MAX_FIGURE = 1e30  # a time or size beyond this shows that the file is damaged


class Entry(NamedTuple):
    """One finished run of a trial, which is one line of the journal."""

    # The trial's number, which all runs of one layout share.
    trial: int
    repeat: int  # 0 in the search, and then the round of the finals
    layout: Layout
    result: Measurement
    seconds: float  # from start to end
    max_seconds: float  # the time limit that it had
    started_at: float = 0  # seconds since the epoch

    @property
    def was_cut_short(self) -> bool:
        """Whether the run was ended by its time limit, so that with a longer one it might finish."""
        return self.result.status == "timeout" and self.seconds >= self.max_seconds


_ENTRY = TypeAdapter(Entry, config=ConfigDict(allow_inf_nan=False))
# Takes a version 1 identity and the search's folder, and returns the identity in today's terms.
Upgrade = Callable[[dict[str, Any], Path], dict[str, Any]]


def _changes(key: str, old: Any, new: Any) -> list[str]:
    """Describe each difference between the old and the new value of a key of the identity."""
    if isinstance(old, dict) and isinstance(new, dict):
        changes = []
        for name in old | new:
            changes += _changes(f"{name} in {key}", old.get(name), new.get(name))
        return changes
    if new is None and isinstance(old, str) and with_marks(old, secret_variables(os.environ)) != old:
        return []  # a secret under a harmless name, which a stored journal may hold and today's identity leaves out
    if old == new:
        return []
    return [f"{key} was {old}, and is {new}"]


def _parse_entry(line: dict[str, Any], folder: TuneFolder) -> Entry:
    """Validate a line of the journal, and return its entry, with the path of its log joined to the folder."""
    entry = _ENTRY.validate_python(line)
    LayoutSettings(**entry.layout.settings())  # raises if a key has a value that no layout can have
    hash(entry.layout)  # raises if an option's value has become a list
    figures = [entry.seconds, entry.result.peak_gib or 0, *entry.result.timings]
    if not all(0 <= figure < _MAX_FIGURE for figure in figures) or 0 in entry.result.timings:
        raise ValueError(f"trial {entry.trial} has a time or a size that cannot be")
    if not entry.result.log:
        return entry
    return entry._replace(result=replace(entry.result, log=str(folder.root / entry.result.log)))


def _parse(folder: TuneFolder, header: Any, lines: list[dict[str, Any]]) -> tuple[dict[str, Any], list[Entry]]:
    """Return the identity in a journal's header and the entries in its other lines, or refuse a damaged journal."""
    check_format_version(header, FORMAT_VERSION, folder.journal)
    try:
        entries = [_parse_entry(line, folder) for line in lines]
        identity = dict(header["identity"])
    except (KeyError, TypeError, ValueError) as error:
        first_lines = str(error).splitlines()[:3]  # pydantic's messages are long
        cause = " ".join(first_lines)[:200]
        raise InputError(f"{folder.journal} is damaged ({cause}). Delete it to start afresh.") from error
    searched = {entry.layout for entry in entries if not entry.repeat}
    if any(entry.layout not in searched for entry in entries):
        raise InputError(f"{folder.journal} is damaged: it repeats a trial that it lacks. Delete it to start afresh.")
    return identity, entries


def read_journal(folder: TuneFolder) -> tuple[dict[str, Any], list[Entry]]:
    """Return a journal's identity and its entries, without changing its file."""
    header, *lines = LineFollower(folder.journal).read_new() or [{}]
    return _parse(folder, header, lines)


class Journal:
    """A search's journal, open for appending. The caller must hold the lock on its folder.

    The first line holds the identity: the settings that the results depend on. `changes` describes how those differ
    from today's. If there are any, `entries` are of another search, and the caller should `set_aside` them.
    """

    def __init__(self, folder: TuneFolder, identity: dict[str, Any], upgrade: Upgrade = lambda saved, _: saved) -> None:
        """Read the journal, or start one. `upgrade` is applied to the identity of a version 1 journal."""
        self._folder = folder
        self._identity = json.loads(json.dumps(identity))  # as it would be read back, so that the two compare
        self.changes: list[str] = []
        follower = LineFollower(folder.journal)
        header, *lines = follower.read_new() or [self._header()]
        saved_identity, self.entries = _parse(folder, header, lines)
        is_version_1 = header["format_version"] == 1
        if is_version_1:
            saved_identity = upgrade(saved_identity, folder.root)
        changes = self._changes_since(saved_identity)
        if not lines:  # without results, it does not matter what has changed
            self._start()
            return
        self.changes = changes
        if is_version_1 and not changes:
            records = [self._header(saved_identity), *lines]
            write_atomically(folder.journal, "".join(json.dumps(record) + "\n" for record in records))
        else:
            os.truncate(folder.journal, follower.offset)  # drops a last line that was cut off

    def _changes_since(self, saved_identity: dict[str, Any]) -> list[str]:
        """Compare a saved identity with today's. A key that it leaves out had its default, if there is one."""
        unrecorded = unrecorded_identity(self._folder.root)
        defaults = {
            key: value for key, value in unrecorded.items() if key in self._identity and key not in saved_identity
        }
        changes = []
        for key, old in (saved_identity | defaults).items():
            changes += _changes(key, old, self._identity.get(key, old))
        return changes

    @property
    def spent_seconds(self) -> float:
        """How much of the budget all entries have used."""
        return sum(entry.seconds for entry in self.entries)

    def append(self, entry: Entry) -> None:
        """Add an entry, and return once it is on the disk."""
        result = entry.result
        if result.log:  # stored as a relative path, since the folder may be moved
            result = replace(result, log=os.path.relpath(result.log, self._folder.root))
        record = entry._asdict() | {"layout": entry.layout._asdict(), "result": asdict(result)}
        with self._folder.journal.open("a", encoding="utf-8") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())
        self.entries.append(entry)

    def set_aside(self) -> Path:
        """Move the results so far into a new folder, start an empty journal, and return that folder."""
        folder = self._folder
        number = 1
        while (archive := folder.root / f"earlier-{number}").exists():
            number += 1
        archive.mkdir()
        for path in (folder.best, folder.results, folder.report, folder.trials, folder.journal):
            if path.exists():
                path.rename(archive / path.name)
        self.entries = []
        self.changes = []
        self._start()
        return archive

    def _header(self, saved_identity: dict[str, Any] | None = None) -> dict[str, Any]:
        """Return the journal's first line. It keeps any keys that only `saved_identity` has."""
        return {"format_version": FORMAT_VERSION, "identity": (saved_identity or {}) | self._identity}

    def _start(self) -> None:
        """Replace the file by a journal without entries."""
        write_atomically(self._folder.journal, json.dumps(self._header()) + "\n")
