"""Reads Parquet and Arrow files that have a document in each row: as text, or already as token ids."""

from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from shardsmith.errors import InputError

KEY_REMEDY = "Set data.text_key, or --text-key."
INPUT_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"

_ARROW_FILE_MAGIC = b"ARROW1"
_ARROW_STREAM_MAGIC = b"\xff\xff\xff\xff"  # Hugging Face writes streams
_PARQUET_BATCH_ROWS = 256
_PARQUET_BUFFER_BYTES = 2**20
_ID_LIMIT = 2**31  # ids are stored as int32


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
                yield _text_of(cell, name, where)


def _ids_of(cell: Any, attention_mask: Any, where: str) -> np.ndarray:
    """Return a cell's ids, without the padding that the row's attention mask marks. `where` names the row."""
    if not cell.is_valid or cell.values.null_count:
        raise InputError(f"{where} has a null among its ids. Mend or drop that row.")
    ids = cell.values.to_numpy()
    if attention_mask is not None and attention_mask.is_valid and len(attention_mask) == len(ids):
        ids = ids[attention_mask.values.to_numpy(zero_copy_only=False).astype(bool)]
    if len(ids) and not 0 <= ids.min() <= ids.max() < _ID_LIMIT:
        raise InputError(f"{where} has ids from {ids.min()} to {ids.max()}, which no vocabulary has.")
    return ids


def _text_of(cell: Any, column: str, where: str) -> str:
    """Return a cell's text, and refuse any other value. `where` names the row."""
    text = cell.as_py()
    if not isinstance(text, str):
        type_name = "null" if text is None else type(text).__name__
        raise InputError(f"{where} has no text under {column!r}: it is {type_name}. Mend or drop that row.")
    return text
