"""Opens and reads what a source of conversations has beside its tokens: where each conversation lies, and the mask.

A *conversation* is a record whose tokens stay together. Its *mask* has a value for each token, which is true if the
loss counts predicting that token. A source is either all conversations or all plain text. As in `reading.py`, the
readers map no file, and raise `InputError` once a file has changed.
"""

import hashlib
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from shardsmith.data.mask_files import BoundsRule, MaskFile, read_bounds
from shardsmith.data.provenance import FilePart, Tokens, checksum_of, digest_of, spread_blocks
from shardsmith.data.raw_tokens import map_file
from shardsmith.data.reading import reader_of
from shardsmith.data.source import ConversationFiles, JoinedTokens, Source
from shardsmith.errors import InputError

# Checkpoints store digests, so these two must never change.
_HASHED_MASK_VALUES = 2**28  # a longer mask is hashed in evenly spread blocks of this total
_BLOCK_VALUES = 2**20


def conversation_bounds(source: Source) -> np.ndarray:
    """Return where each of a source's conversations begins among its tokens, and lastly where they end, as int64."""
    if source.stores:
        return _joined_bounds(source)
    files = source.conversation_files
    assert files is not None
    bounds = read_bounds(files.bounds_rule, reader_of(source))
    if _hash_of_bounds(bounds) != files.bounds_digest:
        raise InputError(f"{files.bounds_rule.path or source.path} has changed since the run started.")
    return bounds


def _joined_bounds(source: Source) -> np.ndarray:
    bounds_by_store = {prefix: conversation_bounds(store) for prefix, store in source.stores.items()}
    pieces = [np.zeros(1, np.int64)]
    position = 0
    for extent in source.extents:
        pieces.append(position + _ends_within(bounds_by_store[extent.prefix], extent.start, extent.end))
        position += extent.end - extent.start
    return np.concatenate(pieces)


def _ends_within(bounds: np.ndarray, start: int, end: int) -> np.ndarray:
    """Return the ends of the conversations between two positions, counted from the first."""
    first, last = np.searchsorted(bounds, [start, end], side="right")
    return bounds[first:last] - start


def mask_reader_of(source: Source) -> Tokens:
    """Open a source's mask for reading by slices, as `reading.reader_of` opens its tokens."""
    if not source.stores:
        return _MaskReader(source)
    readers = {prefix: _MaskReader(store) for prefix, store in source.stores.items()}
    return JoinedTokens(source, open_store=readers.__getitem__, dtype="?")


class _MaskReader:
    """Reads slices of the mask of a source that is one dataset."""

    def __init__(self, source: Source) -> None:
        assert source.conversation_files is not None
        self._bytes = reader_of(source.conversation_files.mask)
        self._counts_all = source.conversation_files.counts_all

    def __len__(self) -> int:
        return len(self._bytes)

    def __getitem__(self, where: slice) -> np.ndarray:
        return (self._bytes[where] != 0) | self._counts_all


class _Range:
    """A range of a reader's values, which can itself be read by slices."""

    def __init__(self, values: Tokens, start: int, end: int) -> None:
        self._values = values
        self._start = start
        self._length = end - start

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, where: slice) -> np.ndarray:
        start, end, _ = where.indices(self._length)
        return self._values[self._start + start : self._start + end]


def _hash_of_bounds(bounds: np.ndarray) -> str:
    return hashlib.blake2b(bounds.astype("<i8").tobytes(), digest_size=8).hexdigest()


def range_digester(source: Source, bounds: np.ndarray | None = None) -> Callable[[int, int], str]:
    """Return a function that gives the digest of a source's tokens from a start to an end.

    The digest of conversations also covers their mask and their `bounds`, which are read unless they are given.
    """
    tokens = source.mapped()
    if not source.has_conversations:
        return lambda start, end: digest_of(_Range(tokens, start, end))
    mask = mask_reader_of(source)
    all_bounds = conversation_bounds(source) if bounds is None else bounds

    def digest_of_range(start: int, end: int) -> str:
        digest = hashlib.blake2b(digest_of(_Range(tokens, start, end)).encode(), digest_size=8)
        digest.update(_hash_of_bounds(_ends_within(all_bounds, start, end)).encode())
        for _, block in spread_blocks(_Range(mask, start, end), _HASHED_MASK_VALUES, _BLOCK_VALUES):
            digest.update(block.tobytes())
        return digest.hexdigest()

    return digest_of_range


def as_conversations(source: Source, mask: MaskFile, rule: BoundsRule, counts_all: bool) -> Source:
    """Give a dataset that was opened as plain tokens its mask and its bounds, and the digests that cover those."""
    bounds = read_bounds(rule, source.mapped())
    files = ConversationFiles(
        token_digest=source.digest,
        mask=_open_mask(mask, source),
        counts_all=counts_all,
        bounds_rule=rule,
        bounds_digest=_hash_of_bounds(bounds),
    )
    source = source.model_copy(update={"has_conversations": True, "conversation_files": files})
    digest_of_range = range_digester(source, bounds)
    parts = [
        FilePart(digest=digest_of_range(start, end), num_tokens=end - start)
        for start, end in pairwise(source.part_bounds)
    ]
    digest = parts[0].digest if len(parts) == 1 else digest_of_range(0, source.num_tokens)
    return source.model_copy(update={"digest": digest, "parts": parts})


def _open_mask(mask: MaskFile, source: Source) -> Source:
    """Check a dataset's mask, and describe it as a source of bytes, so that it is read with the same care as tokens."""
    values = map_file(mask.path, "u1", mask.offset)
    is_small = len(values) <= _HASHED_MASK_VALUES
    blocks = spread_blocks(values, _HASHED_MASK_VALUES, _BLOCK_VALUES)
    if len(values) != source.num_tokens or any(block.max() > 1 for _, block in blocks):
        raise InputError(
            f"{mask.path} should be a loss mask with a byte, 0 or 1, for each of the {source.num_tokens:,} tokens of "
            f"{source.path.name}. It has {len(values):,} bytes. Copy or prepare them again."
        )
    path = str(mask.path.absolute())
    return Source(
        prefix=path,
        offset=mask.offset,
        label=path,
        weight=0,
        group=0,
        num_tokens=len(values),
        dtype=values.dtype.str,
        modified_ns=mask.path.stat().st_mtime_ns,
        digest=digest_of(values),
        checksum=checksum_of(values) if is_small else None,
        parts=[],
    )


def count_without_loss(source: Source) -> int:
    """Count the conversations in which no token but the first, which nothing predicts, has a loss."""
    bounds = conversation_bounds(source)
    mask = mask_reader_of(source)
    has_loss = np.zeros(len(bounds) - 1, bool)
    for start, block in spread_blocks(mask, len(mask), _BLOCK_VALUES):
        positions = start + np.flatnonzero(block)
        numbers = np.searchsorted(bounds, positions, side="right") - 1
        has_loss[numbers[positions > bounds[numbers]]] = True
    return int((~has_loss).sum())
