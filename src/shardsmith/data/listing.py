"""Finds the files that each entry of `data.paths` stands for.

A folder or a pattern stands for the training data in it, and not for every file. `exclusion` decides what is left out.
"""

import glob
import logging
import os
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.names import names_of
from shardsmith.config.settings import DataSettings
from shardsmith.data.documents import FORMAT_NAMES, READ_IN_PLACE, DataFile, format_of
from shardsmith.data.exclusion import HELD_OUT_REASON, METADATA_NAME, files_to_leave_out, words_of
from shardsmith.data.file_list import read_file_list
from shardsmith.data.indexed import MASK_SUFFIX
from shardsmith.data.provenance import NOTES_SUFFIX
from shardsmith.errors import InputError, some_of
from shardsmith.run_folder import RunFolder

log = logging.getLogger(__name__)


class PathEntry(NamedTuple):
    """One item of `data.paths`, or one line of `data.file_list`."""

    path: str  # a file, a folder, a pattern or an indexed dataset's prefix
    weight: float | None  # None if the config gives no weights
    name: str  # under which its validation loss is reported


class Match(NamedTuple):
    """The files that one entry of `data.paths` stands for."""

    entry: str  # as the user wrote it, such as `corpus/*.jsonl`
    files: list[DataFile]  # an indexed dataset is listed by its prefix
    weight: float | None = None
    left: tuple[tuple[Path, str], ...] = ()  # the files that were left out, each with the reason
    name: str = ""
    is_named: bool = False  # the user gave the name, which is otherwise taken from the path

    @property
    def texts(self) -> list[DataFile]:
        """The files that go through the cache of tokens, because they cannot be read in place."""
        return [file for file in self.files if file.format not in READ_IN_PLACE]


def match_paths(data: DataSettings, ignores_datasets: bool = False) -> list[Match]:
    """List the training files of every entry. With `ignores_datasets`, files that are already tokens do not count.

    `data prepare` sets that, since a folder of text may also hold the datasets that were made from it.
    """
    if data.synthetic:
        return []
    is_named = bool(data.names or data.file_list)
    matches = []
    for entry in entries(data):
        match = list_entry(entry.path, data, ignores_datasets)
        matches.append(match._replace(weight=entry.weight, name=entry.name, is_named=is_named))
    matches = _without_validation_files(matches, data)

    setting = "data.file_list" if data.file_list else "data.paths"
    if not matches:
        raise InputError(f"{setting} names no data. List some files, or set data.synthetic=true.")
    for match in matches:
        _check_match(match, setting, ignores_datasets)
    return _without_duplicates(matches)


def _check_match(match: Match, setting: str, ignores_datasets: bool) -> None:
    """Refuse an entry that has no files, or that has both tokens and text."""
    subject = f"{setting} has {match.entry!r}"
    if not match.files and match.left:
        raise InputError(
            f"{subject}, which holds only {_describe_left_out([match])}. To train on such a file, name it."
        )
    if not match.files:
        lack = "which names nothing that needs tokenizing" if ignores_datasets else "and there is no such file"
        raise InputError(f"{subject}, {lack} (looked from {Path.cwd()}).")
    if 0 < len(match.texts) < len(match.files):  # most likely the very text that the datasets were made from
        token_file = next(file for file in match.files if file.format in READ_IN_PLACE)
        suffix = ".idx" if token_file.format == "indexed" else token_file.path.suffix
        raise InputError(
            f"{subject}, which holds both files of tokens and other files, such as {match.texts[0].path.name}. "
            f"Choose one kind with a pattern, such as *{suffix}."
        )


def entries(data: DataSettings) -> list[PathEntry]:
    """Return the entries of `data.file_list` if that is set, and otherwise those of `data.paths`."""
    if data.file_list:
        return _entries_of_file_list(Path(data.file_list))
    names = data.names or names_of(data.paths)
    listed = []
    for number, (path, name) in enumerate(zip(data.paths, names, strict=True)):
        weight = data.weights[number] if data.weights else None
        listed.append(PathEntry(path=path, weight=weight, name=name))
    return listed


def _entries_of_file_list(file_list: Path) -> list[PathEntry]:
    """Read a list of datasets, whose prefixes are relative to the working folder or to a folder above the list."""
    datasets = read_file_list(file_list)
    if not datasets:
        return []
    folders = (Path(), *file_list.absolute().parents)
    base = next((folder for folder in folders if pair_at(folder / datasets[0].prefix)), Path())
    return [
        PathEntry(path=str(base / dataset.prefix), weight=dataset.weight, name=dataset.corpus or file_list.stem)
        for dataset in datasets
    ]


def list_entry(entry: str, data: DataSettings, ignores_datasets: bool = False) -> Match:
    """List the files of one entry, which is an indexed dataset's prefix, a file, a folder or a pattern."""
    path = Path(entry).expanduser()
    if not ignores_datasets and _names_indexed_dataset(entry, path, data):
        return Match(entry=entry, files=[DataFile(path, "indexed")])
    if path.is_file() and not (ignores_datasets and format_of(path) in READ_IN_PLACE):
        return Match(entry=entry, files=_as_data_files([path], data))
    return _list_folder_or_pattern(entry, path, data, ignores_datasets)


def pair_at(path: Path) -> list[Path]:
    """Return those of an indexed dataset's two files, the .idx and the .bin, that exist with this prefix."""
    pair = (Path(f"{path}.idx"), Path(f"{path}.bin"))
    return [file for file in pair if file.is_file()]


def _names_indexed_dataset(entry: str, path: Path, data: DataSettings) -> bool:
    """Say whether an entry is a dataset's prefix. Refuse an entry that could as well mean a file or a folder."""
    pair = pair_at(path)
    if not pair:
        return False
    if not path.exists() or data.stated_format(pair[0]) or _is_megatrons_cache(path):
        return True
    if entry.endswith("/"):
        return False
    alternative = f"{entry}/" if path.is_dir() else f"a pattern that matches {path.name} alone"
    raise InputError(f"{entry} is both a dataset's prefix and a name of its own. Write {pair[0]}, or {alternative}.")


def _is_megatrons_cache(path: Path) -> bool:
    """Recognise the folder of a dataset's name that Megatron makes, to keep index maps in `PREFIX/cache/`."""
    return path.is_dir() and (path / "cache").is_dir() and len(list(path.iterdir())) == 1


def _list_folder_or_pattern(entry: str, path: Path, data: DataSettings, ignores_datasets: bool) -> Match:
    """List the training data in a folder or among a pattern's matches, and say why each other file is left out."""
    if path.is_dir():
        root = path
        pattern_below_root = ""
        paths = _matching_files(f"{glob.escape(str(path))}/**")
    else:
        root = next(folder for folder in [*path.parents, Path()] if not glob.has_magic(str(folder)))
        pattern_below_root = str(path.relative_to(root))
        paths = _matching_files(str(path))

    left_out = dict.fromkeys(_files_of_runs(paths, root), "a run's own files")
    files = _as_data_files([candidate for candidate in paths if candidate not in left_out], data)
    if ignores_datasets:
        files = [file for file in files if file.format not in READ_IN_PLACE]
    left_out |= files_to_leave_out(files, root, pattern_below_root, data)
    left_out = {candidate: reason for candidate, reason in left_out.items() if not _has_stated_format(candidate, data)}
    return Match(entry=entry, files=[file for file in files if file.path not in left_out], left=tuple(left_out.items()))


def _has_stated_format(path: Path, data: DataSettings) -> bool:
    """Say whether `data.formats` names a file or an indexed dataset, which shows that the user means it as data."""
    return bool(data.stated_format(path) or data.stated_format(Path(f"{path}.idx")))


def _matching_files(pattern: str) -> list[Path]:
    """Return the files that match a pattern, or else the indexes whose prefixes do, without notes and masks."""
    names = _glob(pattern) or _glob(f"{pattern}.idx")
    paths = [Path(name) for name in sorted(set(names))]
    return [path for path in paths if path.is_file() and not _is_companion(path)]


def _is_companion(path: Path) -> bool:
    is_mask = path.suffix == MASK_SUFFIX and path.with_suffix(".idx").exists()
    return is_mask or path.name.endswith(NOTES_SUFFIX)


def _glob(pattern: str) -> list[str]:
    """Expand a pattern. `**` is expanded here, since Python's own would go round a loop of links."""
    components = pattern.split("/")
    if "**" not in components:
        return glob.glob(pattern)  # noqa: PTH207
    stars = components.index("**")
    above = "".join(f"{component}/" for component in components[:stars]) or "."
    below = "/".join(components[stars + 1 :]) or "*"
    names = []
    for root in glob.glob(above):  # noqa: PTH207
        for folder in _folders_under(root):
            names += _glob(f"{glob.escape(folder)}/{below}")
    return names


def _folders_under(root: str) -> Iterator[str]:
    """Yield each folder once, however many links lead to it. As in a shell, hidden folders are left out."""
    seen = set()
    for folder, children, _ in os.walk(root, followlinks=True):
        real_path = os.path.realpath(folder)
        if real_path in seen:
            children.clear()
            continue
        seen.add(real_path)
        # os.walk goes on into what is left in `children`. Links go last, so that a folder gets its real name.
        children[:] = [name for name in children if not name.startswith(".")]
        children.sort(key=lambda name: Path(folder, name).is_symlink())
        yield folder


def _files_of_runs(paths: list[Path], root: Path) -> list[Path]:
    """Find the files that Shardsmith itself wrote, in the folders of runs under `root`."""
    folders: set[Path] = set()
    for parent in {path.parent for path in paths}:
        folders.update(folder for folder in (parent, *parent.parents) if folder.is_relative_to(root))
    runs = [run for run in map(RunFolder, folders) if run.has_been_used]
    return [path for path in paths if any(run.owns(path) for run in runs)]


def _as_data_files(paths: list[Path], data: DataSettings) -> list[DataFile]:
    """Give each path its format. The two files of an indexed dataset become one item, its prefix."""
    return list(dict.fromkeys(DataFile.of(path, data) for path in paths))


def _identity(file: DataFile) -> Hashable:
    """Return a value that is equal for all paths and links to one file: its inode, or its path if it is missing."""
    if not file.content.exists():
        return file.content
    stat = file.content.stat()
    return stat.st_dev, stat.st_ino


def _merge_equal_matches(matches: list[Match]) -> dict[frozenset[Hashable], Match]:
    """Merge the matches that have the same files, adding up their weights. The keys are those files' identities."""
    merged: dict[frozenset[Hashable], Match] = {}
    for match in matches:
        identities = frozenset(map(_identity, match.files))
        earlier = merged.get(identities)
        if earlier is None:
            merged[identities] = match
        elif earlier.weight is not None:
            merged[identities] = earlier._replace(weight=earlier.weight + (match.weight or 0))
    return merged


def _without_duplicates(matches: list[Match]) -> list[Match]:
    """Give a file that several entries reach to the entry with the fewest files. Equal entries add up their weights.

    So with the entries `corpus/` and `corpus/books/`, the books belong to the second, and the first has the rest.
    """
    merged = _merge_equal_matches(matches)
    seen = set()
    for identities in sorted(merged, key=len):
        match = merged[identities]
        files = []
        duplicates = []
        for file in match.files:
            identity = _identity(file)
            if identity in seen:
                duplicates.append((file.path, "reached twice"))
            else:
                files.append(file)
                seen.add(identity)
        if not files and match.weight:
            raise InputError(f"Other entries name all that {match.entry} holds, so its weight has no data. Remove it.")
        merged[identities] = match._replace(files=files, left=(*match.left, *duplicates))
    return list(merged.values())


def match_held_out(name: str, paths: list[str], data: DataSettings) -> list[Match]:
    """List the files of a validation set. Of a folder with training and held-out splits, only the latter count."""
    matches = []
    for entry in paths:
        match = list_entry(entry, data)
        files = _held_out_splits(match, data)
        has_training_split = any(
            "train" in words_of(f"{file.path.name} {file.path.parent.name}") for file in match.files
        )
        if not (files and has_training_split):
            files = match.files + files
        if not files:
            raise InputError(f"{entry}, of the validation set {name}, names no data (looked from {Path.cwd()}).")
        matches.append(Match(entry=entry, files=files, name=name))
    return _without_duplicates(matches)


def _held_out_splits(match: Match, data: DataSettings) -> list[DataFile]:
    """Return the files that a match left out for being test or validation splits."""
    paths = []
    for path, reason in match.left:
        if reason != HELD_OUT_REASON:
            continue
        file_path = Path(f"{path}.idx") if pair_at(path) else path
        if not METADATA_NAME.fullmatch(file_path.name):
            paths.append(file_path)
    return _as_data_files(paths, data)


def _without_validation_files(matches: list[Match], data: DataSettings) -> list[Match]:
    """Take the files of `data.validation_paths` out of the training data's matches."""
    held_out: set[Hashable] = set()
    for name, paths in data.validation_paths.items():
        for match in match_held_out(name, paths, data):
            held_out.update(map(_identity, match.files))
    if not held_out:
        return matches

    trimmed = []
    for match in matches:
        files = []
        left_out = list(match.left)
        for file in match.files:
            if _identity(file) in held_out:
                left_out.append((file.path, "in data.validation_paths"))
            else:
                files.append(file)
        trimmed.append(match._replace(files=files, left=tuple(left_out)))
    return trimmed


def _describe_left_out(matches: list[Match]) -> str:
    """Word the reasons for which files were left out, with a few of the files for each."""
    by_reason = defaultdict(list)
    for match in matches:
        for path, reason in match.left:
            by_reason[reason].append(str(path))
    return "; ".join(f"{reason} ({some_of(names)})" for reason, names in by_reason.items())


def log_matches(matches: list[Match]) -> None:
    """Log which files will be read, and which were left out."""
    files = [file for match in matches for file in match.files]
    formats = Counter(file.format for file in files)
    counts = " and ".join(f"{count:,} file(s) of {FORMAT_NAMES.get(name, name)}" for name, count in formats.items())
    log.info("Reading %s: %s", counts, some_of([str(file.path) for file in files]))
    if left_out := _describe_left_out(matches):
        log.info("Left out: %s", left_out)
