"""Which files an entry of `data.paths` stands for. A folder or a pattern gives its data, and not all that is in it."""

import glob
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.names import names_of
from shardsmith.config.settings import DataSettings
from shardsmith.data.arrays import look_at
from shardsmith.data.documents import FORMAT_NAMES, READ_IN_PLACE, DataFile, format_of
from shardsmith.data.file_list import read_file_list
from shardsmith.data.leaving_out import NOT_DATA, SPLITS, files_to_leave_out, words_of
from shardsmith.data.objections import Objection
from shardsmith.data.provenance import NOTES_SUFFIX
from shardsmith.errors import InputError, some_of
from shardsmith.run_folder import RunFolder

log = logging.getLogger(__name__)

UNLIKE_REMEDY = "Name the files of tokens with a pattern, or with one for each kind if all are tokens."
# Text has a few very common tokens. Lengths of documents, or numbers of segments, have none.
_LEAST_SKEW_OF_TEXT = 20
_MOST_SKEW_BY_CHANCE = 5


class Match(NamedTuple):
    """What one entry of `data.paths` stands for."""

    entry: str
    files: list[DataFile]  # an indexed dataset is its prefix
    weight: float | None = None
    left: tuple[tuple[Path, str], ...] = ()  # with the reason
    name: str = ""
    is_named: bool = False  # by the user, and not after its path

    @property
    def texts(self) -> list[DataFile]:
        """Those that go through the cache of tokens."""
        return [file for file in self.files if file.format not in READ_IN_PLACE]


def _folders_under(root: str) -> Iterator[str]:
    """Each once, however many links lead to it. As in a shell, hidden ones are left out."""
    seen = set()
    for folder, children, _ in os.walk(root, followlinks=True):
        if (real := os.path.realpath(folder)) in seen:
            children.clear()
            continue
        seen.add(real)
        children[:] = sorted((name for name in children if name[0] != "."), key=lambda n: Path(folder, n).is_symlink())
        yield folder


def _glob(pattern: str) -> list[str]:
    """Python's own `**` would go round a loop of links."""
    if "**" not in (steps := pattern.split("/")):
        return glob.glob(pattern)  # noqa: PTH207
    above, below = "".join(f"{step}/" for step in steps[: steps.index("**")]), steps[steps.index("**") + 1 :]
    folders = (folder for root in glob.glob(above or ".") for folder in _folders_under(root))  # noqa: PTH207
    return [name for folder in folders for name in _glob(f"{glob.escape(folder)}/{'/'.join(below) or '*'}")]


def as_files(paths: list[Path], data: DataSettings) -> list[DataFile]:
    found = (DataFile(path, data.stated_format(path) or format_of(path)) for path in paths)
    return list(dict.fromkeys(f._replace(path=f.path.with_suffix("")) if f.format == "indexed" else f for f in found))


def pair_at(path: Path) -> list[Path]:
    return [file for suffix in (".idx", ".bin") if (file := Path(f"{path}{suffix}")).is_file()]


def _is_megatrons_cache(path: Path) -> bool:
    """Megatron keeps a dataset's index maps in `PREFIX/cache/`, and so makes a folder of the dataset's name."""
    return path.is_dir() and (path / "cache").is_dir() and len(list(path.iterdir())) == 1


def list_entry(entry: str, data: DataSettings, ignores_datasets: bool = False) -> Match:
    path = Path(entry).expanduser()
    if (pair := pair_at(path)) and not ignores_datasets:
        if not path.exists() or data.stated_format(pair[0]) or _is_megatrons_cache(path):
            return Match(entry, [DataFile(path, "indexed")])
        if not entry.endswith("/"):
            other = f"{entry}/" if path.is_dir() else f"a pattern that matches {path.name} alone"
            raise InputError(f"{entry} is both a dataset's prefix and a name of its own. Write {pair[0]}, or {other}.")
    if path.is_file() and not (ignores_datasets and format_of(path) in READ_IN_PLACE):
        return Match(entry, as_files([path], data))
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    root = path if path.is_dir() else next(one for one in [*path.parents, Path()] if not glob.has_magic(str(one)))
    paths = [Path(name) for name in sorted(set(_glob(pattern) or _glob(f"{pattern}.idx"))) if Path(name).is_file()]
    paths = [one for one in paths if not one.name.endswith(NOTES_SUFFIX)]
    folders = {up for one in {path.parent for path in paths} for up in (one, *one.parents) if up.is_relative_to(root)}
    runs = [run for run in map(RunFolder, folders) if run.has_been_used]
    left = {one: "a run's own files" for one in paths if any(run.owns(one) for run in runs)}
    files = as_files([one for one in paths if one not in left], data)
    files = [file for file in files if file.format not in READ_IN_PLACE or not ignores_datasets]
    left |= files_to_leave_out(files, root, "" if path.is_dir() else str(path.relative_to(root)), data)
    for stated in [one for one in left if data.stated_format(one) or data.stated_format(Path(f"{one}.idx"))]:
        del left[stated]
    return Match(entry, [file for file in files if file.path not in left], left=tuple(left.items()))


def _inode(file: DataFile) -> object:
    if not file.content.exists():
        return file.content
    stat = file.content.stat()
    return stat.st_dev, stat.st_ino


def _each_once(matches: list[Match]) -> list[Match]:
    """A file that is reached twice belongs to the entry that names the fewest. Equal entries add up their weights."""
    merged: dict[frozenset[object], Match] = {}
    for match in matches:
        if (same := merged.setdefault(key := frozenset(map(_inode, match.files)), match)) is not match:
            merged[key] = same._replace(weight=None if same.weight is None else same.weight + (match.weight or 0))
    seen = set()
    for key in sorted(merged, key=len):
        match, files, twice = merged[key], [], []
        for file in match.files:
            twice.append((file.path, "reached twice")) if (inode := _inode(file)) in seen else files.append(file)
            seen.add(inode)
        if not files and match.weight:
            raise InputError(f"Other entries name all that {match.entry} holds, so its weight has no data. Remove it.")
        merged[key] = match._replace(files=files, left=(*match.left, *twice))
    return list(merged.values())


def entries(data: DataSettings) -> list[tuple[str, float | None, str]]:
    """Each with its weight and its name."""
    if not data.file_list:
        named = enumerate(zip(data.paths, data.names or names_of(data.paths), strict=True))
        return [(entry, data.weights[number] if data.weights else None, name) for number, (entry, name) in named]
    lines = read_file_list(listing := Path(data.file_list))
    base = next((up for up in (Path(), *listing.absolute().parents) if lines and pair_at(up / lines[0][0])), Path())
    return [(str(base / prefix), weight, corpus or listing.stem) for prefix, weight, corpus in lines]


def match_held_out(name: str, paths: list[str], data: DataSettings) -> list[Match]:
    """Of a folder that has such splits, it takes only those."""
    matches = []
    for entry in paths:
        match = list_entry(entry, data)
        splits = [Path(f"{one}.idx") if pair_at(one) else one for one, why in match.left if why == SPLITS]
        is_training = any("train" in words_of(f"{file.path.name} {file.path.parent.name}") for file in match.files)
        files = as_files([one for one in splits if not NOT_DATA.fullmatch(one.name)], data)
        if not (files := files if files and is_training else match.files + files):
            raise InputError(f"{entry}, of the validation set {name}, names no data (looked from {Path.cwd()}).")
        matches.append(Match(entry, files, name=name))
    return _each_once(matches)


def _without_held_out(matches: list[Match], data: DataSettings) -> list[Match]:
    sets = (match_held_out(name, paths, data) for name, paths in data.validation_paths.items())
    if not (held_out := {_inode(file) for of_set in sets for match in of_set for file in match.files}):
        return matches
    kept = []
    for match in matches:
        left = {file: (file.path, "in data.validation_paths") for file in match.files if _inode(file) in held_out}
        kept.append(
            match._replace(files=[one for one in match.files if one not in left], left=(*match.left, *left.values()))
        )
    return kept


def match_paths(data: DataSettings, ignores_datasets: bool = False) -> list[Match]:
    if data.synthetic:
        return []
    key = "data.file_list" if data.file_list else "data.paths"
    is_named = bool(data.names or data.file_list)
    matches = [
        list_entry(entry, data, ignores_datasets)._replace(weight=weight, name=name, is_named=is_named)
        for entry, weight, name in entries(data)
    ]
    matches = _without_held_out(matches, data)
    if not matches:
        raise InputError(f"{key} names no data. List some files, or set data.synthetic=true.")
    for match in matches:
        problem = f"{key} has {match.entry!r}"
        if not match.files and match.left:
            raise InputError(f"{problem}, which holds only {_left(match)}. To train on such a file, name it.")
        if not match.files:
            lack = "which names nothing that needs tokenizing" if ignores_datasets else "and there is no such file"
            raise InputError(f"{problem}, {lack} (looked from {Path.cwd()}).")
        if 0 < len(match.texts) < len(match.files):  # most likely the very text that the datasets were made from
            problem += f", which holds both files of tokens and other files, such as {match.texts[0].path.name}."
            tokens = next(file for file in match.files if file.format in READ_IN_PLACE)
            suffix = ".idx" if tokens.format == "indexed" else tokens.path.suffix
            raise InputError(f"{problem} Choose one kind with a pattern, such as *{suffix}.")
    return _each_once(matches)


def _left(*matches: Match) -> str:
    by_reason = defaultdict(list)
    for path, reason in (one for match in matches for one in match.left):
        by_reason[reason].append(str(path))
    return "; ".join(f"{reason} ({some_of(names)})" for reason, names in by_reason.items())


def unlike_arrays(matches: list[Match], data: DataSettings) -> Iterator[Objection]:
    """Find the entries that hold arrays of several kinds, of which some cannot be the dataset's tokens."""
    for match in matches:
        files = [file for file in match.files if file.format in READ_IN_PLACE and not data.stated_format(file.path)]
        arrays = {file: look_at(file) for file in files} if len(files) > 1 else {}
        has_text = any((array.skew or 0) >= _LEAST_SKEW_OF_TEXT for array in arrays.values())
        by_kind = defaultdict(list)
        for file, array in arrays.items():
            is_even = has_text and array.skew is not None and array.skew < _MOST_SKEW_BY_CHANCE
            if array.kind:
                by_kind[f"evenly spread values as {array.kind}" if is_even else array.kind].append(file.content.name)
        if len(by_kind) > 1:
            kinds = "; ".join(f"{kind} ({some_of(names)})" for kind, names in by_kind.items())
            yield Objection(
                [file.path for file in files], f"{match.entry} holds unlike arrays: {kinds}.", UNLIKE_REMEDY
            )


def tell_of(matches: list[Match]) -> None:
    files = [file for match in matches for file in match.files]
    kinds = Counter(file.format for file in files)
    counts = " and ".join(f"{count:,} file(s) of {FORMAT_NAMES[kind]}" for kind, count in kinds.items())
    log.info("Reading %s: %s", counts, some_of([str(file.path) for file in files]))
    if left := _left(*matches):
        log.info("Left out: %s", left)
