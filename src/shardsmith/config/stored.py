"""Reads the config that a run wrote. It refers to the folder that holds it, wherever that folder has moved."""

import glob
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardsmith.config import native
from shardsmith.config.documents import with_changes
from shardsmith.config.effects import PATH, PATH_OR_NAME, keys_with
from shardsmith.config.secrets import without_commands
from shardsmith.config.settings import Config
from shardsmith.config.validation import complete, with_shape
from shardsmith.config.values import flatten
from shardsmith.errors import InputError
from shardsmith.run_folder import RunFolder

_PATHS = keys_with(PATH, Config)
_NAMES_OR_PATHS = keys_with(PATH_OR_NAME, Config)


def is_written_out(values: dict[str, Any]) -> bool:
    """Tell whether Shardsmith wrote these values, by a set of keys that no user would type together."""
    return flatten(values).keys() >= {"tune.chosen", "run.dir", "run.hang_long_seconds", "guard.max_rollbacks"}


def _is_there(path: Path) -> bool:
    """Tell whether an entry of `data.paths` reaches anything, as a path, a .bin/.idx prefix or a pattern."""
    return path.exists() or Path(f"{path}.idx").exists() or any(glob.iglob(str(path)))  # noqa: PTH207


def _bases(folder: Path, written: Path, started_in: str | None) -> Iterator[Path]:
    """Yield the folders from which a stored config's relative paths may start, the likeliest first.

    If all has moved together, that is as far above the run's `folder` as the `written` run.dir is deep. Next come the
    folder in which the run started, and the working directory.
    """
    if started_in and written.is_relative_to(started_in):
        written = written.relative_to(started_in)
    if not written.is_absolute() and ".." not in written.parts and len(written.parts) < len(folder.parts):
        yield [folder, *folder.parents][len(written.parts)]
    if started_in:
        yield Path(started_in)
    yield Path.cwd()


def _rebased_if_there(value: str | list[str], base: Path) -> str | list[str]:
    """Make a name into a path under `base`, if there is such a file. Do so for each name of a list."""
    if isinstance(value, list):
        return [str(_rebased_if_there(name, base)) for name in value]
    is_there = os.path.exists(base / value)  # noqa: PTH110, since a chat template is too long a name for `Path.exists`
    return str(base / value) if is_there else value


def _rebased_entries(entries: list[str], base: Path) -> list[str]:
    """Put entries of `data.paths` under `base`, keeping a slash at the end."""
    rebased = []
    for entry in entries:
        slash = "/" if entry.endswith("/") else ""
        rebased.append(f"{base / Path(entry).expanduser()}{slash}")
    return rebased


def _rebased_data(data: dict[str, Any], base: Path) -> dict[str, Any]:
    """Return the changes, by dotted key, that put the `data` section's lists of paths under `base`."""
    changes: dict[str, Any] = {}
    if paths := data.get("paths"):
        changes["data.paths"] = _rebased_entries(paths, base)
    if held_out := data.get("validation_paths"):
        changes["data.validation_paths"] = {name: _rebased_entries(entries, base) for name, entries in held_out.items()}
    if stages := data.get("stages"):
        changes["data.stages"] = []
        for stage in stages:
            stage_paths = stage.get("paths")
            if stage_paths:
                stage_paths = _rebased_entries(stage_paths, base)
            changes["data.stages"].append(stage | {"paths": stage_paths})
    return changes


def _base_with_data(flat: dict[str, Any], root: Path) -> Path:
    """Return the first of `_bases` from which all the training data is found, or else the working directory."""
    entries = [*(flat.get("data.paths") or []), flat.get("data.file_list")]
    needed = [Path(entry).expanduser() for entry in entries if entry]
    for base in _bases(root, Path(flat["run.dir"]), flat.get("run.started_in")):
        if all(_is_there(base / path) for path in needed):
            return base
    return Path.cwd()


def with_paths_rebased(values: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    """Point a stored config's `run.dir` at the folder that holds it, and make its paths work from here."""
    flat = flatten(values)
    root = folder.root.resolve()
    written = Path(flat["run.dir"])
    base = _base_with_data(flat, root)
    changes: dict[str, Any] = {"run.dir": str(written if written.resolve() == root else folder.root)}
    if base != Path.cwd():
        changes |= {key: str(base / flat[key]) for key in _PATHS if flat.get(key)}
        changes |= {key: _rebased_if_there(flat[key], base) for key in _NAMES_OR_PATHS if flat.get(key)}
        changes |= _rebased_data(values.get("data", {}), base)
    return with_changes(values, native.escaped(changes), keeps_none=True)


def as_layer(values: dict[str, Any], origin: str) -> dict[str, Any]:
    """Prepare a native file's values for merging.

    Only a run's own stored config is changed, by `with_paths_rebased`.
    """
    folder = RunFolder.holding(Path(origin))
    return with_paths_rebased(values, folder) if folder and is_written_out(values) else values


def ambiguous_run_message(values: dict[str, Any], origin: str) -> str | None:
    """Return a message if it is unclear which run a config means, or else None.

    A run's config under another name, inside a copy of that run, could mean either of the two.
    """
    holder = RunFolder(Path(origin).parent)
    if is_written_out(values) and not RunFolder.holding(Path(origin)) and holder.has_been_used:
        named = RunFolder(Path(values["run"].get("started_in") or "", values["run"]["dir"]))
        if named.has_been_used and named.root.resolve() != holder.root.resolve():
            return f"{origin} lies in one run, and its run.dir is another, {named.root}. Pass run.dir= to say which."
    return None


def run_config(folder: RunFolder, path: Path | None = None) -> Config:
    """Read a run's stored config, to look at and not to run.

    Its commands are left out, since they may refer to an environment that is not here.
    """
    path = path or folder.config
    values = native.read_file(path)
    if not is_written_out(values):
        raise InputError(f"{path} is not one that Shardsmith's trainer wrote. Give a run's run.dir.")
    values = with_paths_rebased(without_commands(values), folder)
    draft = native.merge([("", {}), (str(path), values)], origins={})
    return with_shape(complete(draft))


def read_stored(folder: RunFolder, path: Path | None = None) -> Config | None:
    """Read a run's stored config as `run_config` does, or return None if it cannot be read."""
    with suppress(InputError):
        return run_config(folder, path)
    return None
