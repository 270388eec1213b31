"""Reads Parquet and Arrow files that have a document in each row: as text, as token ids, or as a conversation."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardsmith.data.records import (
    ATTENTION_MASK,
    CHAT_KEYS,
    ID_LIMIT,
    INPUT_IDS,
    MASK_KEYS,
    MIXED_FILE,
    Record,
    without_nulls,
)
from shardsmith.errors import InputError

KEY_REMEDY = "Set data.text_key, or --text-key."

_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"  # Hugging Face writes streams
_PARQUET_BATCH_ROWS = 256
_PARQUET_BUFFER_BYTES = 2**20


class OpenTable(NamedTuple):
    """A Parquet or Arrow file that is ready to be read once."""

    schema: Any  # pyarrow's
    read_batches: Callable[[list[str]], Iterable[Any]]  # gives record batches that have at least the named columns


def open_table(file: BinaryIO) -> OpenTable:
    """Open an Arrow file, an Arrow stream or a Parquet file, as its first bytes show it to be."""
    from pyarrow import ipc, parquet

    magic = file.read(len(_ARROW_FILE_MAGIC))
    file.seek(0)
    if magic == _ARROW_FILE_MAGIC:
        reader = ipc.open_file(file)
        return OpenTable(
            schema=reader.schema,
            read_batches=lambda _: map(reader.get_batch, range(reader.num_record_batches)),
        )
    if magic.startswith(_ARROW_STREAM_MAGIC):
        stream = ipc.open_stream(file)
        return OpenTable(schema=stream.schema, read_batches=lambda _: stream)
    # With its defaults, the reader would hold a whole row group in memory.
    table = parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
    return OpenTable(
        schema=table.schema_arrow,
        read_batches=lambda columns: table.iter_batches(_PARQUET_BATCH_ROWS, columns=columns, use_threads=False),
    )


def _document_column(schema: Any, text_key: str) -> str:
    """Name the column of documents. With the default key and no such column, `input_ids` stands in for it."""
    if text_key == "text" and text_key not in schema.names and INPUT_IDS in schema.names:
        return INPUT_IDS
    return text_key


def _is_column_of_ids(schema: Any, name: str) -> bool:
    """Say whether a column exists and holds lists of integers."""
    from pyarrow import types

    if name not in schema.names:
        return False
    item_type = getattr(schema.field(name).type, "value_type", None)
    return item_type is not None and types.is_integer(item_type)


@lru_cache(maxsize=2**16)
def holds_ids(path: Path, text_key: str, modified_ns: int) -> bool:
    """Say whether a table's documents are token ids. `modified_ns` is only part of the cache's key."""
    try:
        with path.open("rb") as file:
            schema = open_table(file).schema
            return _is_column_of_ids(schema, _document_column(schema, text_key))
    except Exception:  # reading the file will meet the error again, and explain it
        return False


def read_rows(file: BinaryIO, path: Path, text_key: str) -> Iterator[str | np.ndarray]:
    """Yield each row's document, as text or as ids. `path` names the open `file` in messages."""
    table = open_table(file)
    name = _document_column(table.schema, text_key)
    if name not in table.schema.names:
        raise InputError(f"{path} has no column {name!r}: it has {table.schema.names[:10]}. {KEY_REMEDY}")
    has_ids = _is_column_of_ids(table.schema, name)
    has_mask = has_ids and ATTENTION_MASK in table.schema.names
    has_chat_columns = any(key in table.schema.names for key in CHAT_KEYS)
    columns = [name, ATTENTION_MASK] if has_mask else [name]

    row_number = 0
    for batch in table.read_batches(columns):
        masks = batch.column(ATTENTION_MASK) if has_mask else [None] * len(batch)
        for cell, mask in zip(batch.column(name), masks, strict=True):
            row_number += 1
            where = f"{path}, row {row_number}"
            if has_ids:
                yield _ids_of(cell, mask, where)
            else:
                yield _text_of(cell, name, where, has_chat_columns)


def _ids_of(cell: Any, attention_mask: Any, where: str) -> np.ndarray:
    """Return a cell's ids, without the padding that the row's attention mask marks. `where` names the row."""
    if not cell.is_valid or cell.values.null_count:
        raise InputError(f"{where} has a null among its ids. Mend or drop that row.")
    ids = cell.values.to_numpy()
    if attention_mask is not None and attention_mask.is_valid and len(attention_mask) == len(ids):
        ids = ids[attention_mask.values.to_numpy(zero_copy_only=False).astype(bool)]
    if len(ids) and not 0 <= ids.min() <= ids.max() < ID_LIMIT:
        raise InputError(f"{where} has ids from {ids.min()} to {ids.max()}, which no vocabulary has.")
    return ids


def _text_of(cell: Any, column: str, where: str, has_chat_columns: bool) -> str:
    """Return a cell's text, and refuse any other value. `where` names the row."""
    text = cell.as_py()
    if not isinstance(text, str):
        type_name = "null" if text is None else type(text).__name__
        remedy = MIXED_FILE if has_chat_columns else "Mend or drop that row."
        raise InputError(f"{where} has no text under {column!r}: it is {type_name}. {remedy}")
    return text


def read_row_records(file: BinaryIO, text_key: str) -> Iterator[Record]:
    """Yield each row as a record of those columns that a document or a conversation can be in."""
    table = open_table(file)
    wanted = {text_key, INPUT_IDS, ATTENTION_MASK, *MASK_KEYS, *CHAT_KEYS}
    types = {field.name: field.type for field in table.schema if field.name in wanted}
    json_columns = [name for name, column_type in types.items() if "arrow.json" in str(column_type)]
    for batch in table.read_batches(list(types)):
        for start in range(0, len(batch), _PARQUET_BATCH_ROWS):  # an Arrow file may be one batch
            for row in batch.select(list(types)).slice(start, _PARQUET_BATCH_ROWS).to_pylist():
                for name in json_columns:
                    row[name] = _with_json_decoded(row[name], types[name])
                yield without_nulls(row)


def _with_json_decoded(value: Any, arrow_type: Any) -> Any:
    """Decode the values of Arrow's JSON type, in which the datasets library stores objects with differing keys."""
    if isinstance(value, str) and getattr(arrow_type, "extension_name", None) == "arrow.json":
        return json.loads(value)
    if isinstance(value, list) and hasattr(arrow_type, "value_type"):
        return [_with_json_decoded(item, arrow_type.value_type) for item in value]
    if isinstance(value, dict):
        return {key: _with_json_decoded(item, arrow_type.field(key).type) for key, item in value.items()}
    return value


def has_only_text(file: BinaryIO, text_key: str) -> bool:
    """Say from its schema whether a table has nothing to read but a column of text."""
    from pyarrow import types

    schema = open_table(file).schema
    if text_key not in schema.names or types.is_nested(schema.field(text_key).type):
        return False
    return not any(key in schema.names for key in CHAT_KEYS)
