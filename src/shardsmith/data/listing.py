"""Which files an entry of `data.paths` stands for. A folder or a pattern gives its data, and not all that is in it."""

import glob
import json
import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.names import names_of
from shardsmith.config.settings import DataSettings
from shardsmith.config.values import FileFormat
from shardsmith.data.documents import FORMAT_NAMES, READ_IN_PLACE, DataFile, format_of, holds_json_lines, kind_of
from shardsmith.data.file_list import read_file_list
from shardsmith.data.provenance import NOTES_SUFFIX
from shardsmith.errors import InputError
from shardsmith.run_folder import RunFolder

log = logging.getLogger(__name__)

_NOT_DATA = re.compile(
    r"""(readme|licen[cs]e|copying|notice|changelog|citation|dataset_?card)(\.(md|txt|rst|cff)|[-_].*\.md)?
    | (dataset_infos?|dataset_dict|state|meta(data)?|manifest|stats|index)\.jsonl? | _success | (md5|sha\d+)sums(\.txt)?
    | .*\.(md5|sha256|crc|lock|ds\.(index|metadata|loss)) | cache-[0-9a-f]{16}\w*\.arrow""",
    re.VERBOSE | re.IGNORECASE,
)
_SETTINGS_AND_TABLES = {".yaml", ".yml", ".toml", ".ini", ".cfg", ".csv", ".tsv", ".log"}
_PROSE = {"", ".txt", ".text", ".raw", ".tokens"}
_HELD_OUT = {"test", "valid", "validation", "val", "dev", "eval", "heldout"}
_FILLERS = {"of", "text", "document", "part", "split", "set", "data", "shard", "chunk", "gz", "zst", "bz", "xz"}
_SPLITS = "test or validation splits"
_SMALL_BYTES = 2**20
_NAMES_SHOWN = 3


class Match(NamedTuple):
    """What one entry of `data.paths` stands for."""

    entry: str
    files: list[DataFile]  # an indexed dataset is its prefix
    weight: float | None = None
    left: tuple[tuple[Path, str], ...] = ()  # with the reason
    name: str = ""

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


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _is_held_out(file: DataFile, root: Path, asked: set[str], has_training_split: bool) -> bool:
    """`asked` are the words of a pattern. Source code has tests too, and a title may have any word."""
    if file.format == "text" and kind_of(file.path) not in _PROSE:
        return False

    def telling(name: str) -> list[str]:
        words = (re.sub("(?<=.)(set|data|split)$", "", word) for word in re.findall("[a-z]+", name.lower()))
        return [word for word in words if word not in _FILLERS and f".{word}" != kind_of(file.path)]

    names = telling(file.path.name)
    if not has_training_split and len(names) > 1:  # only where a split's name is usually put
        is_title = file.format == "text" and len(names) > 2
        names = [] if is_title else [names[-1], *{names[0]} - {"dev", "eval"}]
    folders = [words[0] for words in map(telling, file.path.relative_to(root).parent.parts) if len(words) == 1]
    return bool({*names, *folders} & _HELD_OUT - asked) and "train" not in telling(file.path.name)


def _saved_shards(folder: Path) -> set[str] | None:
    """Of a `save_to_disk` folder. Saving there again leaves the earlier shards behind."""
    if not (state := folder / "state.json").is_file() or not (folder / "dataset_info.json").is_file():
        return None
    try:
        names = {one["filename"] for one in json.loads(state.read_bytes())["_data_files"]}
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{state} does not list the dataset's shards. Save the dataset again.") from None
    if missing := sorted(name for name in names if not (folder / name).is_file()):
        raise InputError(f"{state} lists shards that are not there: {some_of(missing)}. Copy the dataset again.")
    return names


def _sorted_out(files: list[DataFile], root: Path, pattern: str, data: DataSettings) -> dict[Path, str]:
    """Those that are not to be trained on, each with the reason."""
    has_training_split = any("train" in _words(str(file.path.relative_to(root))) for file in files)
    asked, left = _words(pattern), {}
    saved = {up: _saved_shards(up) for up in {file.path.parent for file in files if file.format == "arrow"}}
    for file in files:
        path = file.path
        if _NOT_DATA.fullmatch(path.name):
            left[path] = "notes and metadata"
        elif file.format == "arrow" and path.name not in (saved[path.parent] or [path.name]):
            left[path] = "shards of an earlier save"
        elif _is_held_out(file, root, asked, has_training_split):
            left[path] = _SPLITS
    rest = [file for file in files if file.path not in left]

    def is_data(file: DataFile) -> bool:
        if kind_of(file.path) == ".json" and file.path.stat().st_size < _SMALL_BYTES:
            return holds_json_lines(file.path, data.text_key)
        return file.format != "text" or kind_of(file.path) in _PROSE

    others = [file for file in rest if not is_data(file)]
    if not any(file.format != "text" for file in set(rest) - set(others)):  # then code and Markdown are text too
        others = [file for file in others if file.format != "text" or kind_of(file.path) in _SETTINGS_AND_TABLES]
    return left | ({file.path: "not of the data's kind" for file in others} if len(others) < len(rest) else {})


def as_files(paths: list[Path], formats: dict[str, FileFormat]) -> list[DataFile]:
    found = (DataFile(path, formats.get(path.name) or format_of(path)) for path in paths)
    return list(dict.fromkeys(f._replace(path=f.path.with_suffix("")) if f.format == "indexed" else f for f in found))


def pair_at(path: Path) -> list[Path]:
    return [file for suffix in (".idx", ".bin") if (file := Path(f"{path}{suffix}")).is_file()]


def list_entry(entry: str, data: DataSettings, ignores_datasets: bool = False) -> Match:
    path = Path(entry).expanduser()
    if (pair := pair_at(path)) and not ignores_datasets:
        if not path.exists() or pair[0].name in data.formats:
            return Match(entry, [DataFile(path, "indexed")])
        if not entry.endswith("/"):
            other = f"{entry}/" if path.is_dir() else f"a pattern that matches {path.name} alone"
            raise InputError(f"{entry} is both a dataset's prefix and a name of its own. Write {pair[0]}, or {other}.")
    if path.is_file() and not (ignores_datasets and format_of(path) in READ_IN_PLACE):
        return Match(entry, as_files([path], data.formats))
    pattern = f"{glob.escape(str(path))}/**" if path.is_dir() else str(path)
    root = path if path.is_dir() else next(one for one in [*path.parents, Path()] if not glob.has_magic(str(one)))
    paths = [Path(name) for name in sorted(set(_glob(pattern) or _glob(f"{pattern}.idx"))) if Path(name).is_file()]
    paths = [one for one in paths if not one.name.endswith(NOTES_SUFFIX)]
    folders = {up for one in {path.parent for path in paths} for up in (one, *one.parents) if up.is_relative_to(root)}
    runs = [run for run in map(RunFolder, folders) if run.has_been_used]
    left = {one: "a run's own files" for one in paths if any(run.owns(one) for run in runs)}
    files = as_files([one for one in paths if one not in left], data.formats)
    files = [file for file in files if file.format not in READ_IN_PLACE or not ignores_datasets]
    left |= _sorted_out(files, root, "" if path.is_dir() else str(path.relative_to(root)), data)
    left = {one: why for one, why in left.items() if not {one.name, f"{one.name}.idx"} & data.formats.keys()}
    return Match(entry, [file for file in files if file.path not in left], left=tuple(left.items()))


def _inode(file: DataFile) -> object:
    path = Path(f"{file.path}.bin") if file.format == "indexed" else file.path
    return ((stat := path.stat()).st_dev, stat.st_ino) if path.exists() else path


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
        splits = [Path(f"{one}.idx") if pair_at(one) else one for one, why in match.left if why == _SPLITS]
        is_training = any("train" in _words(f"{file.path.name} {file.path.parent.name}") for file in match.files)
        files = as_files([one for one in splits if not _NOT_DATA.fullmatch(one.name)], data.formats)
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
    matches = [
        list_entry(entry, data, ignores_datasets)._replace(weight=weight, name=name)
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


def some_of(names: list[str]) -> str:
    return ", ".join(names[:_NAMES_SHOWN]) + f" and {len(names) - _NAMES_SHOWN:,} more" * (len(names) > _NAMES_SHOWN)


def tell_of(matches: list[Match]) -> None:
    files = [file for match in matches for file in match.files]
    kinds = Counter(file.format for file in files)
    counts = " and ".join(f"{count:,} file(s) of {FORMAT_NAMES[kind]}" for kind, count in kinds.items())
    log.info("Reading %s: %s", counts, some_of([str(file.path) for file in files]))
    if left := _left(*matches):
        log.info("Left out: %s", left)
