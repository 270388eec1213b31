"""Reads what a source of conversations has beside its tokens: where each conversation lies, and the loss mask.

A *conversation* is a record whose tokens stay together. Its *mask* has a value for each token, which is true if the
loss counts predicting that token. A source is either all conversations or all plain text.
"""

from pathlib import Path

import numpy as np

from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.provenance import Tokens
from shardsmith.data.source import Source

MASK_SUFFIX = ".mask"  # PREFIX.mask has a byte for each token of PREFIX.bin, and a conversation is a document


def conversation_bounds(source: Source) -> np.ndarray:
    """Return where each of a source's conversations begins among its tokens, and lastly where they end, as int64."""
    dataset = IndexedDataset(source.prefix)
    sequence_bounds = np.concatenate([[0], dataset.lengths.cumsum(dtype=np.int64)])
    return sequence_bounds[dataset.document_bounds]


def mask_reader_of(source: Source) -> Tokens:
    """Open a source's mask for reading by slices, as `reading.reader_of` opens its tokens."""
    return np.memmap(Path(f"{source.prefix}{MASK_SUFFIX}"), np.bool_, mode="r")
