"""Finds out whether a job's files hold conversations, without tokenizing them.

Files that are missing or cannot be read are passed over: whatever trains on them will report that.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice

from shardsmith.config.settings import DataSettings
from shardsmith.data.conversation_files import holds_conversations
from shardsmith.data.documents import READ_IN_PLACE, DataFile
from shardsmith.data.glancing import paths_reached_by
from shardsmith.data.listing import PathEntry, entries, list_entry
from shardsmith.data.mask_files import has_conversations
from shardsmith.errors import InputError

# The limits of a quick look, which takes about as long for a corpus of any size.
_MOST_FILES = 256  # of all entries together
_FEWEST_FILES = 4  # of each entry, however many entries there are
_MOST_RECORDS = 100  # of a file of ids
_MOST_TOKENS = 2**16  # of a mask beside tokens


def first_file_of_conversations(data: DataSettings) -> DataFile | None:
    """Search all of a job's files, and all of their masks, for conversations."""
    for entry in _readable_entries(data):
        with suppress(InputError):
            if file := _first_among(list_entry(entry.path, data).files, data):
                return file
    return None


def shows_conversations(data: DataSettings) -> bool:
    """Say whether a quick look at some files of each entry that is trained on finds conversations."""
    trained = [entry for entry in _readable_entries(data) if entry.weight != 0]
    for entry in trained:
        most_files = max(_FEWEST_FILES, _MOST_FILES // len(trained))
        with suppress(InputError, OSError):
            if _first_among(_some_files(entry.path, data, most_files), data, _MOST_RECORDS, _MOST_TOKENS):
                return True
    return False


def _readable_entries(data: DataSettings) -> list[PathEntry]:
    try:
        return entries(data)
    except InputError:
        return []


def _some_files(entry: str, data: DataSettings, most_files: int) -> Iterator[DataFile]:
    """Yield an entry's files. One that has more than `most_files` is not listed, and gives the first that are found."""
    paths = list(islice(paths_reached_by(entry), most_files + 1))
    if len(paths) <= most_files:
        yield from list_entry(entry, data).files
    else:
        yield from (DataFile.of(path, data) for path in paths if path.is_file())


def _first_among(
    files: Iterable[DataFile], data: DataSettings, most_records: int | None = None, most_tokens: int | None = None
) -> DataFile | None:
    for file in files:
        if file.format in READ_IN_PLACE:
            is_of_conversations = has_conversations(file, data, most_tokens)
        else:
            is_of_conversations = holds_conversations(file, data, most_records)
        if is_of_conversations:
            return file
    return None
