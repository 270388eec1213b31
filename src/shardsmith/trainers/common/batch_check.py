"""Checks that another trainer's trial ran the batch that it was given. A trial that ran less would look faster."""

import json
from pathlib import Path
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.errors import WrongBatchError
from shardsmith.files import write_atomically

_RECORD = "batch.json"  # in a trial's folder, for later trials to compare with


def _can_hold(shape: list[int], micro_batch: int) -> bool:
    """Return whether an input of this shape could be one micro batch."""
    has_sample_dim = micro_batch in shape[:2]  # the samples may come second
    has_rows_per_sample = shape[0] % micro_batch == 0  # as when they come in pairs
    is_packed_into_one_row = len(shape) == 2 and shape[0] == 1
    return has_sample_dim or has_rows_per_sample or is_packed_into_one_row


def _was_seen_with_another_micro_batch(shape: list[int], micro_batch: int, trials_folder: Path) -> bool:
    """Return whether an earlier trial had this same shape at another micro batch, so the script ignores that."""
    for path in trials_folder.glob(f"*/{_RECORD}"):
        record = json.loads(path.read_bytes())
        if record["shape"] == shape and record["micro_batch"] != micro_batch:
            return True
    return False


def check_batch(seen: dict[str, Any], layout: Layout, wanted: int, folder: Path, remedy: str = "") -> None:
    """Raise WrongBatchError unless the trial in `folder` ran the `wanted` global batch and the layout's micro batch.

    `seen` is what the trial showed, if anything: its `global_batch`, and the `shape` of its model's first input.
    """
    global_batch = seen.get("global_batch", wanted)
    if global_batch != wanted:
        raise WrongBatchError(f"The trial of {layout} ran a global batch of {global_batch}, not {wanted}.{remedy}")
    shape = seen.get("shape")
    if not shape:
        return
    ignores_micro_batch = _was_seen_with_another_micro_batch(shape, layout.micro_batch, folder.parent)
    if ignores_micro_batch or not _can_hold(shape, layout.micro_batch):
        problem = f"With a micro batch of {layout.micro_batch}, the script gave its model a batch of shape {shape}"
        if ignores_micro_batch:
            problem += ", as it did with another"
        raise WrongBatchError(f"{problem}, so trials cannot be compared.{remedy}")
    write_atomically(folder / _RECORD, json.dumps({"micro_batch": layout.micro_batch, "shape": shape}))
