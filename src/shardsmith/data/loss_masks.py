"""Finds loss masks: columns of a table, and files beside tokens. Training would count the tokens that they hide."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from shardsmith.data.arrays import IGNORED_LABEL, look_at
from shardsmith.data.documents import READ_IN_PLACE, DataFile, format_of
from shardsmith.data.objections import Objection
from shardsmith.data.tables import ATTENTION_MASK, open_table

_NOT_OF_THE_LOSS = (ATTENTION_MASK, "special_tokens_mask")
_UNREAD = "Shardsmith does not apply such masks, and would train on the tokens that it hides."


def masks_beside(files: list[DataFile]) -> Iterator[Objection]:
    """Find the masks in the folders of these files. A mask is an array with a value for each of a file's tokens."""
    by_folder = defaultdict(list)
    for file in files:
        if file.format in READ_IN_PLACE:
            by_folder[file.path.parent].append(file)
    for folder, members in by_folder.items():
        masks = _masks_in(folder)
        for file in members:
            if mask := _mask_of(file, masks):
                remedy = "To train on every token, move the mask to another folder."
                yield Objection([file.path], f"{mask} is a loss mask for {file.content.name}. {_UNREAD}", remedy)


def _masks_in(folder: Path) -> dict[int, Path]:
    """Return the arrays of a folder that hide tokens, by their lengths."""
    masks: dict[int, Path] = {}
    for path in sorted(folder.iterdir()) if folder.is_dir() else []:
        if path.suffix not in (".npy", ".bin"):
            continue
        file = DataFile(path.with_suffix(""), "indexed") if format_of(path) == "indexed" else DataFile(path, "tokens")
        if (array := look_at(file)).hides_tokens:
            masks |= dict.fromkeys(array.lengths, path)
    return masks


def _mask_of(file: DataFile, masks: dict[int, Path]) -> Path | None:
    for namesake in (Path(f"{file.path}.loss"), Path(f"{file.path}.mask"), file.content.with_suffix(".mask")):
        if namesake.exists():
            return namesake
    if not masks or (array := look_at(file)).is_mask or array.is_index_map:
        return None
    return next((masks[length] for length in sorted(array.lengths) if length in masks), None)


def masked_tables(files: list[DataFile], most_rows: int | None = None) -> Iterator[Objection]:
    """Find the tables that hide a token from the loss, within so many rows of each."""
    for file in files:
        if file.is_table and (column := _hiding_column(file.path, most_rows)):
            problem = f"The column {column!r} of {file.path} is a loss mask. {_UNREAD}"
            yield Objection([file.path], problem, "To train on every token, save the table without that column.")


def may_have_mask(file: DataFile) -> bool:
    """Say from its schema alone whether a file has a column that could be a loss mask."""
    if not file.is_table:
        return False
    try:
        with file.path.open("rb") as content:
            return bool(_possible_masks(open_table(content)[0]))
    except Exception:  # which reading it will meet again, and explain
        return False


def _possible_masks(schema: Any) -> dict[str, bool]:
    """Return the columns that could be masks, each with whether a 0 hides a token, and not a negative label."""
    from pyarrow import types

    found: dict[str, bool] = {}
    lists = [field for field in schema if types.is_nested(field.type) and hasattr(field.type, "value_type")]
    if len(lists) < 2:  # a mask goes with a column of ids
        return found
    for field in lists:
        inner = field.type.value_type
        if field.name in ("input_ids", *_NOT_OF_THE_LOSS):
            continue
        is_number = types.is_integer(inner) or types.is_boolean(inner) or types.is_floating(inner)
        # Zeros and ones alone do not make a mask: token_type_ids has them too.
        if is_number and any(word in field.name.lower() for word in ("mask", "weight")):
            found[field.name] = True
        elif types.is_signed_integer(inner):
            found[field.name] = False
    return found


def _hiding_column(path: Path, most_rows: int | None) -> str | None:
    try:
        with path.open("rb") as content:
            schema, batches = open_table(content)
            if not (columns := _possible_masks(schema)):
                return None
            rows = 0
            for batch in batches([name for name in schema.names if name in (*columns, ATTENTION_MASK)]):
                for name, hides_by_zero in columns.items():
                    if _hides_a_token(batch, name, hides_by_zero):
                        return name
                rows += len(batch)
                if most_rows and rows >= most_rows:
                    break
    except Exception:  # which reading it will meet again, and explain
        return None
    return None


def _hides_a_token(batch: Any, name: str, hides_by_zero: bool) -> bool:
    """Say whether a column hides more than padding and each row's first token, which nothing in the row predicts."""
    from pyarrow import compute

    column = batch.column(name)
    values = column.flatten().to_numpy(zero_copy_only=False)
    if hides_by_zero:
        is_hidden = values == 0
    else:
        is_hidden = values < 0 if "label" in name or "target" in name else values == IGNORED_LABEL
    rows = compute.list_parent_indices(column).to_numpy()
    is_hidden &= np.diff(rows, prepend=-1) == 0
    if ATTENTION_MASK in batch.schema.names:
        attended = batch.column(ATTENTION_MASK).flatten().to_numpy(zero_copy_only=False)
        if len(attended) == len(is_hidden):
            is_hidden &= attended != 0
    return bool(is_hidden.any())
