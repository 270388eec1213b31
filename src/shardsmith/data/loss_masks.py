"""Objects to the loss masks that are not applied, in the columns of tables and in files beside tokens.

Training would count the tokens that such a mask hides. `records.py` and `mask_files.py` read those that are applied.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np

from shardsmith.config.settings import DataSettings
from shardsmith.data.arrays import IGNORED_LABEL, profile_array
from shardsmith.data.documents import READ_IN_PLACE, DataFile, format_of
from shardsmith.data.mask_files import label_masks_in, mask_beside
from shardsmith.data.objections import Objection
from shardsmith.data.records import ATTENTION_MASK, MASK_KEYS, NEVER_LOSS_MASKS, is_named_as_weights
from shardsmith.data.tables import open_table

# How a column hides a token: by a weight of 0, or by a negative label.
_MaskStyle = Literal["weights", "labels"]

_NOT_APPLIED = "It is not applied here, so training would count the tokens that it hides."
_IN_NEW_RUNS = "would apply the mask or be refused"


def masks_beside(files: list[DataFile], data: DataSettings) -> Iterator[Objection]:
    """Object to the masks in these files' folders. A mask is an array with a value for each of a file's tokens."""
    by_folder = defaultdict(list)
    for file in files:
        if file.format in READ_IN_PLACE:
            by_folder[file.path.parent].append(file)
    for folder, token_files in by_folder.items():
        masks = _masks_by_length(folder)
        label_masks = set(label_masks_in(folder).values())
        for file in token_files:
            if file.path in label_masks and profile_array(file).hides_tokens:
                yield Objection(
                    files=[file.path],
                    problem=f"{file.path} is a loss mask, and not tokens.",
                    remedy="Name only the files of tokens, whose masks are then found.",
                )
            elif not mask_beside(file, data) and (mask := _mask_of(file, masks)):
                yield Objection(
                    files=[file.path],
                    problem=f"{mask} is a loss mask for {file.content.name}. {_NOT_APPLIED}",
                    remedy="To train on every token, move the mask to another folder.",
                    for_new_runs=_IN_NEW_RUNS,
                )


def _masks_by_length(folder: Path) -> dict[int, Path]:
    """Return the arrays of a folder that hide tokens, by their lengths."""
    if not folder.is_dir():
        return {}
    masks: dict[int, Path] = {}
    for path in sorted(folder.iterdir()):
        if path.suffix not in (".npy", ".bin"):
            continue
        is_indexed = format_of(path) == "indexed"
        file = DataFile(path.with_suffix(""), "indexed") if is_indexed else DataFile(path, "tokens")
        profile = profile_array(file)
        if profile.hides_tokens:
            masks |= dict.fromkeys(profile.lengths, path)
    return masks


def _mask_of(file: DataFile, masks_by_length: dict[int, Path]) -> Path | None:
    """Find the mask of a file of tokens: a file that is named after it, or else a mask of the same length."""
    for namesake in (Path(f"{file.path}.loss"), Path(f"{file.path}.mask"), file.content.with_suffix(".mask")):
        if namesake.exists() and not (file.format == "indexed" and namesake.suffix == ".mask"):
            return namesake
    if not masks_by_length:
        return None
    profile = profile_array(file)
    if profile.is_mask or profile.is_index_map:
        return None
    for length in sorted(profile.lengths):
        if length in masks_by_length:
            return masks_by_length[length]
    return None


def masked_tables(files: list[DataFile], data: DataSettings, most_rows: int | None = None) -> Iterator[Objection]:
    """Object to the tables with a mask that is not applied. With `most_rows`, only about so many rows are searched."""
    for file in files:
        if not file.is_table:
            continue
        applies_masks = file.holds_ids(data.text_key) and not data.is_unchecked(file.path)
        if column := hiding_column(file.path, most_rows, except_for=MASK_KEYS if applies_masks else ()):
            yield Objection(
                files=[file.path],
                problem=f"The column {column!r} of {file.path} is a loss mask. {_NOT_APPLIED}",
                remedy=f"To apply it, name it one of {', '.join(MASK_KEYS)}, and set data.text_key to the column of "
                "ids. To train on every token, save the table without it.",
                for_new_runs=_IN_NEW_RUNS,
            )


def may_have_mask(file: DataFile) -> bool:
    """Say from its schema alone whether a file has a column that could be a loss mask."""
    if not file.is_table:
        return False
    try:
        with file.path.open("rb") as content:
            return bool(_possible_masks(open_table(content).schema))
    except Exception:  # reading the file will meet the error again, and explain it
        return False


def _possible_masks(schema: Any) -> dict[str, _MaskStyle]:
    """Return the columns of an Arrow schema that could be masks, each with the way in which it would hide a token."""
    from pyarrow import types

    list_fields = [field for field in schema if types.is_nested(field.type) and hasattr(field.type, "value_type")]
    if len(list_fields) < 2:  # a mask goes with a column of ids
        return {}
    styles: dict[str, _MaskStyle] = {}
    for field in list_fields:
        if field.name in NEVER_LOSS_MASKS:
            continue
        item_type = field.type.value_type
        # Zeros and ones alone do not make a mask: token_type_ids has them too.
        if _is_number_type(item_type) and is_named_as_weights(field.name):
            styles[field.name] = "weights"
        elif types.is_signed_integer(item_type):
            styles[field.name] = "labels"
    return styles


def _is_number_type(arrow_type: Any) -> bool:
    from pyarrow import types

    return types.is_integer(arrow_type) or types.is_boolean(arrow_type) or types.is_floating(arrow_type)


def hiding_column(
    path: Path, most_rows: int | None = None, among: Collection[str] | None = None, except_for: Collection[str] = ()
) -> str | None:
    """Return the name of a table's first column that is seen to hide a token, if there is one."""
    try:
        with path.open("rb") as content:
            table = open_table(content)
            styles = _possible_masks(table.schema)
            wanted = set(styles if among is None else among).difference(except_for)
            styles = {name: style for name, style in styles.items() if name in wanted}
            if not styles:
                return None
            columns = [name for name in table.schema.names if name in styles or name == ATTENTION_MASK]
            num_rows = 0
            for batch in table.read_batches(columns):
                for name, style in styles.items():
                    if _hides_a_token(batch, name, style):
                        return name
                num_rows += len(batch)
                if most_rows and num_rows >= most_rows:
                    break
    except Exception:  # reading the file will meet the error again, and explain it
        return None
    return None


def _hides_a_token(batch: Any, name: str, style: _MaskStyle) -> bool:
    """Say whether a column hides more than padding and each row's first token, which nothing in the row predicts."""
    from pyarrow import compute

    column = batch.column(name)
    values = column.flatten().to_numpy(zero_copy_only=False)
    if style == "weights":
        is_hidden = values != 1 if name in MASK_KEYS else values == 0
    elif "label" in name or "target" in name:
        is_hidden = values < 0
    else:
        is_hidden = values == IGNORED_LABEL

    # With rows of 3 and 2 values, `row_numbers` is [0, 0, 0, 1, 1], and `continues_row` is [F, T, T, F, T].
    row_numbers = compute.list_parent_indices(column).to_numpy()  # of each value
    continues_row = np.diff(row_numbers, prepend=-1) == 0
    is_hidden &= continues_row
    if ATTENTION_MASK in batch.schema.names:
        attended = batch.column(ATTENTION_MASK).flatten().to_numpy(zero_copy_only=False)
        if len(attended) == len(is_hidden):
            is_hidden &= attended != 0
    return bool(is_hidden.any())
