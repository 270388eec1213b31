"""Which files of a folder or a pattern are not its training data: notes, held-out splits, and index maps."""

import json
import re
from pathlib import Path

from shardsmith.config.settings import DataSettings
from shardsmith.data.arrays import look_at
from shardsmith.data.documents import DataFile, holds_json_lines, kind_of
from shardsmith.errors import InputError, some_of

NOT_DATA = re.compile(
    r"""(readme|licen[cs]e|copying|notice|changelog|citation|dataset_?card)(\.(md|txt|rst|cff)|[-_].*\.md)?
    | (dataset_infos?|dataset_dict|state|meta(data)?|manifest|stats|index)\.jsonl? | _success | (md5|sha\d+)sums(\.txt)?
    | .*\.(md5|sha256|crc|lock|ds\.(index|metadata|loss)) | cache-[0-9a-f]{16}\w*\.arrow""",
    re.VERBOSE | re.IGNORECASE,
)
_SETTINGS_AND_TABLES = {".yaml", ".yml", ".toml", ".ini", ".cfg", ".csv", ".tsv", ".log"}
_PROSE = {"", ".txt", ".text", ".raw", ".tokens"}
_HELD_OUT = {"test", "valid", "validation", "val", "dev", "eval", "heldout"}
_FILLERS = {"of", "text", "document", "part", "split", "set", "data", "shard", "chunk", "gz", "zst", "bz", "xz"}
SPLITS = "test or validation splits"
_SMALL_BYTES = 2**20
_FEW_VALUES = 7  # a last shard with fewer tokens may happen to rise


def words_of(name: str) -> set[str]:
    return set(re.findall("[a-z]+", name.lower()))


def _is_held_out(file: DataFile, root: Path, asked: set[str], has_training_split: bool) -> bool:
    """Judge a file by its name and its folders'. `asked` are the words of a pattern. A title may have any word."""

    def telling(name: str) -> list[str]:
        words = (re.sub("(?<=.)(set|data|split)$", "", word) for word in re.findall("[a-z]+", name.lower()))
        return [word for word in words if word not in _FILLERS and f".{word}" != kind_of(file.path)]

    names = telling(file.path.name)
    if not has_training_split and len(names) > 1:  # only where a split's name is usually put
        is_title = file.format == "text" and len(names) > 2
        names = [] if is_title else [names[-1], *{names[0]} - {"dev", "eval"}]
    folders = [words[0] for words in map(telling, file.path.relative_to(root).parent.parts) if len(words) == 1]
    return bool({*names, *folders} & _HELD_OUT - asked) and "train" not in telling(file.path.name)


def _is_held_out_folder(folder: Path, asked: set[str]) -> bool:
    """Recognise a split with a longer name, such as `test_sft`: one of a saved dataset, or one beside `train_sft`."""
    words = words_of(folder.name)
    if "train" in words or not words & _HELD_OUT - asked:
        return False
    if (folder.parent / "dataset_dict.json").is_file():
        return True
    in_order = re.findall("[a-z]+", folder.name.lower())
    # Its name has the split where that usually stands. A subject's name may have such a word anywhere.
    is_like_a_split = len(in_order) == 2 and (in_order[0] == "test" or in_order[1] in _HELD_OUT)
    for other in map(words_of, (sibling.name for sibling in folder.parent.iterdir())):
        if other == {"train", *words - _HELD_OUT} or (is_like_a_split and "train" in other):
            return True
    return False


def _not_tokens(files: list[DataFile], data: DataSettings) -> dict[Path, str]:
    """Find the arrays that lie beside the data and only serve it, each with the reason to leave it out."""
    arrays = {
        file.path: look_at(file) for file in files if file.format == "tokens" and not data.is_unchecked(file.path)
    }
    idle = {path for path, array in arrays.items() if array.is_mask and not array.hides_tokens}
    maps = {path for path, array in arrays.items() if array.is_index_map} - idle
    token_forms = {array.form for path, array in arrays.items() if path not in maps}
    maps -= {path for path in maps if max(arrays[path].lengths) < _FEW_VALUES and arrays[path].form in token_forms}
    rest = [file for file in files if file.path not in idle and file.path not in maps]
    with_data = {file.path.parent for file in rest if file.format != "text"}
    if not with_data:  # there is nothing for them to serve
        return {}
    # Megatron's cache is a folder of index maps, with their descriptions in text files.
    caches = {path.parent for path in maps} - with_data
    descriptions = {file.path for file in rest if file.path.parent in caches}
    return dict.fromkeys(sorted(maps | descriptions), "index maps") | dict.fromkeys(sorted(idle), "masks of all ones")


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


def files_to_leave_out(files: list[DataFile], root: Path, pattern: str, data: DataSettings) -> dict[Path, str]:
    """Find the files that are not to be trained on, each with the reason."""
    has_training_split = any("train" in words_of(str(file.path.relative_to(root))) for file in files)
    asked, left = words_of(pattern), {}
    saved = {up: _saved_shards(up) for up in {file.path.parent for file in files if file.format == "arrow"}}
    folders = {root / up for file in files for up in file.path.relative_to(root).parents[:-1]}
    held_out_folders = {folder for folder in folders if _is_held_out_folder(folder, asked)}

    def is_split(file: DataFile) -> bool:
        if file.format == "text" and kind_of(file.path) not in _PROSE:  # source code has tests too
            return False
        if held_out_folders and not held_out_folders.isdisjoint(file.path.parents) and not data.is_unchecked(file.path):
            return True
        return _is_held_out(file, root, asked, has_training_split)

    for file in files:
        path = file.path
        if NOT_DATA.fullmatch(path.name):
            left[path] = "notes and metadata"
        elif file.format == "arrow" and path.name not in (saved[path.parent] or [path.name]):
            left[path] = "shards of an earlier save"
        elif is_split(file):
            left[path] = SPLITS
    rest = [file for file in files if file.path not in left]

    def is_data(file: DataFile) -> bool:
        if kind_of(file.path) == ".json" and file.path.stat().st_size < _SMALL_BYTES:
            return holds_json_lines(file.path, data.text_key)
        return file.format != "text" or kind_of(file.path) in _PROSE

    others = [file for file in rest if not is_data(file)]
    if not any(file.format != "text" for file in set(rest) - set(others)):  # then code and Markdown are text too
        others = [file for file in others if file.format != "text" or kind_of(file.path) in _SETTINGS_AND_TABLES]
    if len(others) < len(rest):
        left |= {file.path: "not of the data's kind" for file in others}
    return left | _not_tokens([file for file in files if file.path not in left], data)
