"""Parquet and Arrow files, with a document in each row: as text, or already as token ids."""

from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from shardsmith.errors import InputError

KEY_REMEDY = "Set data.text_key, or --text-key."
_ROWS = 256
_IDS = "input_ids"
ATTENTION_MASK = "attention_mask"


def open_table(file: BinaryIO) -> tuple[Any, Any]:
    """Return a table's schema, and a function from some columns to their batches."""
    from pyarrow import ipc, parquet

    magic = file.read(6)
    file.seek(0)
    if magic == b"ARROW1":
        reader = ipc.open_file(file)
        return reader.schema, lambda _: map(reader.get_batch, range(reader.num_record_batches))
    if magic.startswith(b"\xff\xff\xff\xff"):  # a stream, as Hugging Face writes it
        return (stream := ipc.open_stream(file)).schema, lambda _: stream
    table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)  # or it would hold a whole row group
    return table.schema_arrow, lambda columns: table.iter_batches(_ROWS, columns=columns, use_threads=False)


def _column(schema: Any, text_key: str) -> tuple[str, bool]:
    """Its name, and whether it holds ids."""
    from pyarrow import types

    name = _IDS if text_key == "text" and text_key not in schema.names and _IDS in schema.names else text_key
    inner = getattr(schema.field(name).type, "value_type", None) if name in schema.names else None
    return name, inner is not None and types.is_integer(inner)


@lru_cache(maxsize=2**16)
def holds_ids(path: Path, text_key: str, modified_ns: int) -> bool:
    try:
        with path.open("rb") as file:
            return _column(open_table(file)[0], text_key)[1]
    except Exception:  # which reading it will meet again, and explain
        return False


def _ids(row: Any, mask: Any, where: str) -> np.ndarray:
    if not row.is_valid or row.values.null_count:
        raise InputError(f"{where} has a null among its ids. Mend or drop that row.")
    ids = row.values.to_numpy()
    if mask is not None and mask.is_valid and len(mask) == len(ids):  # padding is no text
        ids = ids[mask.values.to_numpy(zero_copy_only=False).astype(bool)]
    if len(ids) and not 0 <= ids.min() <= ids.max() < 2**31:
        raise InputError(f"{where} has ids from {ids.min()} to {ids.max()}, which no vocabulary has.")
    return ids


def read_rows(file: BinaryIO, path: Path, text_key: str) -> Iterator[str | np.ndarray]:
    schema, batches = open_table(file)
    name, is_ids = _column(schema, text_key)
    if name not in schema.names:
        raise InputError(f"{path} has no column {name!r}: it has {schema.names[:10]}. {KEY_REMEDY}")
    has_mask, number = is_ids and ATTENTION_MASK in schema.names, 0
    for batch in batches([name, *[ATTENTION_MASK] * has_mask]):
        masks = batch.column(ATTENTION_MASK) if has_mask else [None] * len(batch)
        for row, mask in zip(batch.column(name), masks, strict=True):
            where = f"{path}, row {(number := number + 1)}"
            if is_ids:
                yield _ids(row, mask, where)
            elif isinstance(text := row.as_py(), str):
                yield text
            else:
                found = "null" if text is None else type(text).__name__
                raise InputError(f"{where} has no text under {name!r}: it is {found}. Mend or drop that row.")
