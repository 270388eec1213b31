"""A config that a run wrote. It is about the folder that holds it, wherever that and the working directory now are."""

import glob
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
    """As only Shardsmith does it."""
    return flatten(values).keys() >= {"tune.chosen", "run.dir", "run.hang_long_seconds", "guard.max_rollbacks"}


def _is_there(path: Path) -> bool:
    return path.exists() or Path(f"{path}.idx").exists() or any(glob.iglob(str(path)))  # noqa: PTH207


def _bases(folder: Path, written: Path, started_in: str | None) -> Iterator[Path]:
    """Where its relative paths may start: the same way up from it, if all has moved together, or where they did."""
    if started_in and written.is_relative_to(started_in):
        written = written.relative_to(started_in)
    if not written.is_absolute() and ".." not in written.parts and len(written.parts) < len(folder.parts):
        yield [folder, *folder.parents][len(written.parts)]
    yield from [Path(started_in)] if started_in else []
    yield Path.cwd()


def _rebased_if_there(value: str | list[str], base: Path) -> str | list[str]:
    """Make a name into a path under `base`, if there is such a file. Do so for each name of a list."""
    if isinstance(value, list):
        return [str(_rebased_if_there(name, base)) for name in value]
    return str(base / value) if (base / value).exists() else value


def at_home(values: dict[str, Any], folder: RunFolder) -> dict[str, Any]:
    flat, root = flatten(values), folder.root.resolve()
    paths, written = list(flat.get("data.paths") or []), Path(flat["run.dir"])
    needed = [one for one in [*paths, flat.get("data.file_list")] if one]
    bases = list(_bases(root, written, flat.get("run.started_in")))
    base = next((one for one in bases if all(_is_there(one / Path(path).expanduser()) for path in needed)), bases[-1])
    changes: dict[str, Any] = {"run.dir": str(written if written.resolve() == root else folder.root)}
    if base != Path.cwd():
        changes |= {key: str(base / flat[key]) for key in _PATHS if flat.get(key)}
        changes |= {key: _rebased_if_there(flat[key], base) for key in _NAMES_OR_PATHS if flat.get(key)}

        def based(entries: list[str]) -> list[str]:
            return [str(base / Path(one).expanduser()) + "/" * one.endswith("/") for one in entries]

        data = values.get("data", {})
        changes |= {"data.paths": based(paths)} if paths else {}
        if held_out := data.get("validation_paths"):
            changes["data.validation_paths"] = {name: based(entries) for name, entries in held_out.items()}
        if stages := data.get("stages"):
            changes["data.stages"] = [one | {"paths": one.get("paths") and based(one["paths"])} for one in stages]
    return with_changes(values, native.escaped(changes), keeps_none=True)


def as_layer(values: dict[str, Any], origin: str) -> dict[str, Any]:
    """Of any native file."""
    folder = RunFolder.holding(Path(origin))
    return at_home(values, folder) if folder and is_written_out(values) else values


def doubt_about(values: dict[str, Any], origin: str) -> str | None:
    """A run's config under another name, inside a copy of that run, could mean either of the two."""
    holder = RunFolder(Path(origin).parent)
    if is_written_out(values) and not RunFolder.holding(Path(origin)) and holder.has_been_used:
        named = RunFolder(Path(values["run"].get("started_in") or "", values["run"]["dir"]))
        if named.has_been_used and named.root.resolve() != holder.root.resolve():
            return f"{origin} lies in one run, and its run.dir is another, {named.root}. Pass run.dir= to say which."
    return None


def run_config(folder: RunFolder, path: Path | None = None) -> Config:
    """To look at, and not to run: its commands may refer to an environment that is not here."""
    if not is_written_out(values := native.read_file(path := path or folder.config)):
        raise InputError(f"{path} is not one that Shardsmith's trainer wrote. Give a run's run.dir.")
    return with_shape(complete(native.merge([("", {}), (str(path), at_home(without_commands(values), folder))], {})))


def read_stored(folder: RunFolder, path: Path | None = None) -> Config | None:
    """The same, for where a run can do without."""
    with suppress(InputError):
        return run_config(folder, path)
    return None
