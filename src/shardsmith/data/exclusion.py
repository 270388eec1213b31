"""Decides which files of a folder or a pattern are not training data, such as notes, held-out splits and index maps."""

import json
import re
from pathlib import Path

from shardsmith.config.settings import DataSettings
from shardsmith.data.arrays import ArrayProfile, profile_array
from shardsmith.data.documents import DataFile, holds_json_lines, kind_of
from shardsmith.data.mask_files import label_masks_in
from shardsmith.errors import InputError, some_of

METADATA_NAME = re.compile(
    r"""
      (readme|licen[cs]e|copying|notice|changelog|citation|dataset_?card)(\.(md|txt|rst|cff)|[-_].*\.md)?
    | (dataset_infos?|dataset_dict|state|meta(data)?|manifest|stats|index)\.jsonl?
    | _success
    | (md5|sha\d+)sums(\.txt)?
    | .*\.(md5|sha256|crc|lock|ds\.(index|metadata|loss))
    | cache-[0-9a-f]{16}\w*\.arrow
    """,
    re.VERBOSE | re.IGNORECASE,
)
HELD_OUT_REASON = "test or validation splits"

_SETTINGS_AND_TABLE_SUFFIXES = {".yaml", ".yml", ".toml", ".ini", ".cfg", ".csv", ".tsv", ".log"}
_PROSE_SUFFIXES = {"", ".txt", ".text", ".raw", ".tokens"}
_HELD_OUT_WORDS = {"test", "valid", "validation", "val", "dev", "eval", "heldout"}
# These say nothing of a file's split. Without them, `test-00000-of-00004.parquet` has the one word `test`.
_FILLER_WORDS = {"of", "text", "document", "part", "split", "set", "data", "shard", "chunk", "gz", "zst", "bz", "xz"}
_ATTACHED_FILLER = re.compile("(?<=.)(set|data|split)$")  # as in `testset`
_SMALL_JSON_BYTES = 2**20  # a smaller .json is data only if it begins with a document
_MIN_INDEX_MAP_VALUES = 7  # a last shard with fewer tokens may happen to rise, as an index map does


def files_to_leave_out(files: list[DataFile], root: Path, pattern: str, data: DataSettings) -> dict[Path, str]:
    """Find the files under `root` that are not to be trained on, each with the reason.

    `pattern` is what the user wrote below `root`: for `corpus/*/test-*`, the root is `corpus` and the pattern is
    `*/test-*`. It is empty for a plain folder. A split that it names, as `test` here, is not left out.
    """
    arrow_folders = {file.path.parent for file in files if file.format == "arrow"}
    saved_shards = {folder: _saved_shards(folder) for folder in arrow_folders}
    splits = _SplitDetector(files, root, pattern, data)

    reasons = {}
    for file in files:
        if METADATA_NAME.fullmatch(file.path.name):
            reasons[file.path] = "notes and metadata"
        elif _is_stale_shard(file, saved_shards):
            reasons[file.path] = "shards of an earlier save"
        elif splits.is_held_out(file):
            reasons[file.path] = HELD_OUT_REASON

    reasons |= _beside_label_masks(files, data)
    remaining = [file for file in files if file.path not in reasons]
    for file in _stray_files(remaining, data.text_key):
        reasons[file.path] = "not of the data's kind"

    remaining = [file for file in files if file.path not in reasons]
    return reasons | _auxiliary_arrays(remaining, data)


def _beside_label_masks(files: list[DataFile], data: DataSettings) -> dict[Path, str]:
    """Find OLMo's label masks, which are read with their tokens, and the notes that its converter left by them."""
    folders = {file.path.parent for file in files if file.path.suffix == ".npy"}
    masks = {mask for folder in folders for mask in label_masks_in(folder).values()}
    masked_folders = {mask.parent for mask in masks}
    reasons = {}
    for path in (file.path for file in files if not data.is_unchecked(file.path)):
        is_statistics = path.stem == "dataset_statistics" and path.parent in masked_folders
        is_of_tokenizer = path.parent.name == "tokenizer" and path.parent.parent in masked_folders
        if path in masks:
            reasons[path] = "label masks, which are read with their tokens"
        elif is_statistics or is_of_tokenizer:
            reasons[path] = "notes and metadata"
    return reasons


def words_of(name: str) -> set[str]:
    """Return the runs of letters in a name, in lower case."""
    return set(_words_in_order(name))


def _words_in_order(name: str) -> list[str]:
    return re.findall("[a-z]+", name.lower())


def _is_code_or_markup(file: DataFile) -> bool:
    """Say whether a file is text with a suffix that prose does not have."""
    return file.format == "text" and kind_of(file.path) not in _PROSE_SUFFIXES


class _SplitDetector:
    """Recognises the test and validation splits among the files under a root, by their names and their folders'."""

    def __init__(self, files: list[DataFile], root: Path, pattern: str, data: DataSettings) -> None:
        self._root = root
        self._data = data
        self._held_out_words = _HELD_OUT_WORDS - words_of(pattern)
        relative_paths = [file.path.relative_to(root) for file in files]
        self._has_training_split = any("train" in words_of(str(path)) for path in relative_paths)
        folders = {root / parent for path in relative_paths for parent in path.parents[:-1]}
        self._held_out_folders = {folder for folder in folders if self._is_held_out_folder(folder)}

    def is_held_out(self, file: DataFile) -> bool:
        """Say whether a file belongs to a test or validation split that the pattern did not ask for."""
        if _is_code_or_markup(file):  # source code has tests too
            return False
        if self._is_in_held_out_folder(file) and not self._data.is_unchecked(file.path):
            return True
        return self._has_held_out_name(file)

    def _is_in_held_out_folder(self, file: DataFile) -> bool:
        return bool(self._held_out_folders) and not self._held_out_folders.isdisjoint(file.path.parents)

    def _is_held_out_folder(self, folder: Path) -> bool:
        """Recognise a split with a longer name, such as `test_sft`: in a saved dataset, or beside `train_sft`."""
        words = words_of(folder.name)
        if "train" in words or words.isdisjoint(self._held_out_words):
            return False
        if (folder.parent / "dataset_dict.json").is_file():
            return True
        # A split's name has the word where that usually stands. A subject's name may have such a word anywhere.
        in_order = _words_in_order(folder.name)
        is_like_a_split = len(in_order) == 2 and (in_order[0] == "test" or in_order[1] in _HELD_OUT_WORDS)
        training_twin = {"train"} | (words - _HELD_OUT_WORDS)
        for sibling in folder.parent.iterdir():
            sibling_words = words_of(sibling.name)
            if sibling_words == training_twin or (is_like_a_split and "train" in sibling_words):
                return True
        return False

    def _has_held_out_name(self, file: DataFile) -> bool:
        """Say whether a held-out split is named in a file's name, or by the whole name of one of its folders."""
        suffix = kind_of(file.path)
        name_words = _meaningful_words(file.path.name, suffix)
        if "train" in name_words:
            return False
        candidates = self._words_that_may_name_a_split(name_words, file)
        for folder_name in file.path.relative_to(self._root).parent.parts:
            folder_words = _meaningful_words(folder_name, suffix)
            if len(folder_words) == 1:
                candidates.add(folder_words[0])
        return not candidates.isdisjoint(self._held_out_words)

    def _words_that_may_name_a_split(self, words: list[str], file: DataFile) -> set[str]:
        """Choose among a file name's words. With no training split in sight, only a split's usual places count.

        The usual places are the first word and the last. So `wiki_valid.jsonl` is held out, and `my_test_corpus.jsonl`
        is held out only if some path under the root has the word `train`.
        """
        if self._has_training_split or len(words) <= 1:
            return set(words)
        if file.format == "text" and len(words) > 2:  # the name is a title, which may have any word
            return set()
        if words[0] in ("dev", "eval"):
            return {words[-1]}
        return {words[0], words[-1]}


def _meaningful_words(name: str, suffix: str) -> list[str]:
    """Return a name's words in order, without fillers and without the suffix of the file's format."""
    words = (_ATTACHED_FILLER.sub("", word) for word in _words_in_order(name))
    return [word for word in words if word not in _FILLER_WORDS and f".{word}" != suffix]


def _saved_shards(folder: Path) -> set[str] | None:
    """Return the names of the shards that a `save_to_disk` folder lists, or None for any other folder.

    `save_to_disk` is how Hugging Face's datasets library writes a dataset: as Arrow files, listed in a state.json.
    """
    state = folder / "state.json"
    if not state.is_file() or not (folder / "dataset_info.json").is_file():
        return None
    try:
        names = {shard["filename"] for shard in json.loads(state.read_bytes())["_data_files"]}
    except (OSError, ValueError, LookupError, TypeError):
        raise InputError(f"{state} does not list the dataset's shards. Save the dataset again.") from None
    if missing := sorted(name for name in names if not (folder / name).is_file()):
        raise InputError(f"{state} lists shards that are not there: {some_of(missing)}. Copy the dataset again.")
    return names


def _is_stale_shard(file: DataFile, saved_shards: dict[Path, set[str] | None]) -> bool:
    """Say whether a file is a shard that was left behind when a dataset was saved to the same folder again."""
    if file.format != "arrow":
        return False
    listed = saved_shards[file.path.parent]
    if not listed:
        return False
    return file.path.name not in listed


def _looks_like_data(file: DataFile, text_key: str) -> bool:
    """Say whether a file is prose or of a format for datasets, and not code, markup or a small JSON of settings."""
    if kind_of(file.path) == ".json" and file.path.stat().st_size < _SMALL_JSON_BYTES:
        return holds_json_lines(file.path, text_key)
    return not _is_code_or_markup(file)


def _stray_files(files: list[DataFile], text_key: str) -> list[DataFile]:
    """Find the code, markup and settings that lie among the data. If there is nothing else, they are the data."""
    strays = [file for file in files if not _looks_like_data(file, text_key)]
    data_files = set(files) - set(strays)
    if all(file.format == "text" for file in data_files):  # then code and Markdown are text too
        strays = [file for file in strays if file.format != "text" or _is_settings_or_table(file)]
    return strays if len(strays) < len(files) else []


def _is_settings_or_table(file: DataFile) -> bool:
    return kind_of(file.path) in _SETTINGS_AND_TABLE_SUFFIXES


def _auxiliary_arrays(files: list[DataFile], data: DataSettings) -> dict[Path, str]:
    """Find the arrays that lie beside the data and only serve it, each with the reason to leave it out."""
    profiles = {}
    for file in files:
        if file.format == "tokens" and not data.is_unchecked(file.path):
            profiles[file.path] = profile_array(file)
    # A mask of all ones hides nothing, so it can be left out. `loss_masks` objects to those that hide a token.
    idle_masks = {path for path, profile in profiles.items() if profile.is_mask and not profile.hides_tokens}
    index_maps = _index_maps(profiles, idle_masks)

    remaining = [file for file in files if file.path not in idle_masks and file.path not in index_maps]
    if all(file.format == "text" for file in remaining):  # there is nothing for the arrays to serve
        return {}
    descriptions = _descriptions_of(index_maps, remaining)
    reasons = dict.fromkeys(sorted(index_maps | descriptions), "index maps")
    return reasons | dict.fromkeys(sorted(idle_masks), "masks of all ones")


def _index_maps(profiles: dict[Path, ArrayProfile], idle_masks: set[Path]) -> set[Path]:
    """Find the index maps among some arrays. A tiny array with the same form as the tokens is a last shard."""
    candidates = {path for path, profile in profiles.items() if profile.is_index_map} - idle_masks
    token_forms = {profile.form for path, profile in profiles.items() if path not in candidates}
    index_maps = set()
    for path in candidates:
        profile = profiles[path]
        is_last_shard = max(profile.lengths) < _MIN_INDEX_MAP_VALUES and profile.form in token_forms
        if not is_last_shard:
            index_maps.add(path)
    return index_maps


def _descriptions_of(index_maps: set[Path], other_files: list[DataFile]) -> set[Path]:
    """Find the text files in Megatron's caches, which are folders of index maps and their descriptions alone."""
    data_folders = {file.path.parent for file in other_files if file.format != "text"}
    caches = {path.parent for path in index_maps} - data_folders
    return {file.path for file in other_files if file.path.parent in caches}
