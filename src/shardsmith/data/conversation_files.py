"""Tells files of conversations from plain ones, among JSON lines and tables, and reads them."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import islice

from shardsmith.config.settings import DataSettings
from shardsmith.data.documents import DataFile, first_record, read_records
from shardsmith.data.loss_masks import hiding_column
from shardsmith.data.records import (
    MASK_KEYS,
    Conversation,
    RecordError,
    chat_form_of,
    conversation_of,
    form_of,
    masked_ids_of,
    refuse_other_masks,
)
from shardsmith.errors import InputError, some_of

log = logging.getLogger(__name__)


@contextmanager
def blaming(place: str) -> Iterator[None]:
    """Turn what is wrong with a record into an error that begins with its file and line."""
    try:
        yield
    except RecordError as error:
        raise InputError(f"{place} {error}") from None


def holds_conversations(file: DataFile, data: DataSettings, most_records: int | None = None) -> bool:
    """Say whether a file's records are conversations.

    The first record decides, except for ids. Those are conversations if a mask hides a token anywhere in the file, so a
    file whose masks hide nothing is read to its end, unless `most_records` is given.
    """
    form = form_of(first_record(file, data.text_key), data.text_key)
    if form != "ids":
        return form in ("messages", "completion")
    if file.is_table and data.is_unchecked(file.path):
        return False
    return _hides_a_token(file, data.text_key, most_records, file.path.stat().st_mtime_ns)


@lru_cache(maxsize=2**16)
def _hides_a_token(file: DataFile, text_key: str, most_records: int | None, modified_ns: int) -> bool:
    """Search a file of ids for a hidden token, other than a record's first. `modified_ns` is only for the cache."""
    if file.is_table:
        return hiding_column(file.path, most_records, among=MASK_KEYS) is not None
    for place, record in islice(read_records(file, text_key), most_records):
        if form_of(record, text_key) != "ids":  # reading the file will meet this record again, and explain it
            return False
        with blaming(place):
            refuse_other_masks(record)
            if not masked_ids_of(record, text_key).mask[1:].all():
                return True
    return False


def has_no_records(file: DataFile, text_key: str) -> bool:
    """Say whether a file is an empty shard of JSON lines or of a table, which is of neither kind."""
    if file.format != "jsonl" and not file.is_table:
        return False
    return not first_record(file, text_key) and next(read_records(file, text_key), None) is None


def read_conversations(
    file: DataFile, text_key: str, advance: Callable[[int], object]
) -> Iterator[tuple[str, Conversation]]:
    """Yield a file's conversations, each after its place. `advance` is as in `documents.read_pieces`."""
    for place, record in read_records(file, text_key, advance):
        with blaming(place):
            if not file.is_table and form_of(record, text_key) == "ids":  # a table's columns are checked as a whole
                refuse_other_masks(record)
            conversation = conversation_of(record, text_key)
        yield place, conversation


def warn_of_unread_conversations(files: list[DataFile], text_key: str) -> None:
    """Name the files that are read by their `text`, although their records have conversations too."""
    if text_key != "text":
        return
    names = []
    for file in files:
        record = first_record(file, text_key)
        if form_of(record, text_key) == "text" and chat_form_of(record):
            names.append(str(file.path))
    if names:
        log.warning(
            "The records of %s have both `text` and a conversation. They are read as plain text, with a loss on every "
            "token. To read the conversations, set data.text_key to the field of messages, or remove `text`.",
            some_of(names),
        )
