"""Looks through a job's samples for the longest, and for whether they all count alike in the loss."""

from __future__ import annotations

import time
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

_SCAN_SECONDS = 60
_FIRST_SAMPLES = 1000  # that are collated of a stream, or of a table whose lengths can be read without that
_ROWS_AT_ONCE = 10_000
_IGNORED_LABEL = -100


class Samples(NamedTuple):
    """What a look through the training data has shown."""

    total: int | None  # None for a stream
    longest: list[int]  # for each of the model's inputs whose size varies, the index of the sample where it is largest
    seq_len: int | None  # of the longest sample, if samples have `input_ids`
    are_all_seen: bool
    have_equal_targets: bool  # whether each has the same number of labels that count


def _lengths_in_table(dataset: Any) -> list[int] | None:
    """Return the length of each row's `input_ids` in a table of the datasets library, or None for any other data."""
    is_table = hasattr(dataset, "with_format") and hasattr(dataset, "num_rows")
    if not is_table or "input_ids" not in dataset.column_names or dataset.format["type"] == "custom":
        return None
    from pyarrow import compute

    lengths = []
    for rows in dataset.select_columns("input_ids").with_format("arrow").iter(_ROWS_AT_ONCE):
        lengths += compute.list_value_length(rows["input_ids"]).to_pylist()
    return lengths


def _collated(samples: Iterator[Any], collate: Any) -> Iterator[dict[str, Any]]:
    """Yield the tensors of each sample as a batch of its own, until the time for that is up."""
    deadline = time.monotonic() + _SCAN_SECONDS
    for sample in samples:
        yield {name: value for name, value in collate([sample]).items() if hasattr(value, "numel")}
        if time.monotonic() > deadline:
            return


def look_through(trainer: Any) -> Samples:
    """Look through as many of the trainer's samples as there is time for."""
    import torch

    loader = trainer.get_train_dataloader()
    count = None
    lengths = None
    if isinstance(trainer.train_dataset, torch.utils.data.IterableDataset):
        samples = islice(trainer.train_dataset, _FIRST_SAMPLES)
    else:
        count = len(loader.dataset)
        lengths = _lengths_in_table(loader.dataset)
        samples = islice(map(loader.dataset.__getitem__, range(count)), _FIRST_SAMPLES if lengths else None)

    sizes: dict[str, list[int]] = {}  # by the model's input, its elements in each sample
    target_counts = set()
    num_seen = 0
    for batch in _collated(samples, loader.collate_fn):
        num_seen += 1
        for name, tensor in batch.items():
            sizes.setdefault(name, []).append(tensor.numel())
        labels = batch.get("labels", batch.get("shift_labels"))
        if labels is not None:
            target_counts.add(int((labels != _IGNORED_LABEL).sum()))

    seq_len = max(sizes.get("input_ids", []), default=None)
    is_padded_alike = len(set(sizes.get("input_ids", []))) == 1 and len(set((lengths or [])[:num_seen])) > 1
    if lengths and not is_padded_alike:
        sizes["input_ids"] = lengths
        seq_len = max(seq_len or 0, *lengths)
    longest = {values.index(max(values)) for values in sizes.values() if len(set(values)) > 1}
    return Samples(
        total=count,
        longest=sorted(longest),
        seq_len=seq_len,
        are_all_seen=bool(lengths) or num_seen == count,
        have_equal_targets=len(target_counts) <= 1 and len(set(lengths or [])) <= 1,
    )
