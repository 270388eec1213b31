"""A stream of conversations: which of them are held out, and which share each sample of an epoch.

Each conversation belongs to one split, by its file's digest and its number in that file. So neither the sequence length
nor the other files of its stream change what is held out.

An epoch is a `Packing` of all the training conversations that fit into a sample. If the sequence length changes within
an epoch, those that have not been read yet are packed anew.
"""

from collections.abc import Iterable, Iterator
from functools import cache, lru_cache
from typing import Self

import numpy as np
from pydantic import BaseModel, PrivateAttr

from shardsmith.data.conversation_sources import conversation_bounds
from shardsmith.data.packing import Packing, Pattern, patterns_for
from shardsmith.data.shuffling import GOLDEN_STEP, derive_key
from shardsmith.data.source import Source
from shardsmith.data.streams import SPLITS, BaseStream, Extent, Split, split_ends

_CACHED_PACKINGS = 4  # of a stream: two epochs that meet in a batch, and the held-out splits
_LOT_BITS = 32  # a conversation's lot is a number of so many bits, which decides its split

Stretches = tuple[tuple[int, int], ...]  # pairs of a sequence length and the number of samples that were read at it


class PackedPosition(BaseModel, frozen=True):
    """The place of the next training sample in a stream of conversations.

    It has the sizes of its packings, so that it can advance even when the stream's files are gone.
    """

    seq_len: int  # 0 until the stream's files have been seen
    seed: int  # for this epoch's packings
    epoch: int = 0
    earlier: Stretches = ()  # what this epoch read before the sequence length last changed
    taken: int = 0  # how many samples of the present packing have been read
    packed_samples: int = 0  # in the present packing, which lacks what was read `earlier`
    epoch_samples: int = 0  # in a whole epoch at this sequence length

    @property
    def has_moved(self) -> bool:
        """Whether any sample has been read before this position."""
        return bool(self.epoch or self.earlier or self.taken)


class SourceBounds:
    """Finds the conversations in some sources. It reads each source's index once, and only when it is needed."""

    def __init__(self, sources: Iterable[Source]) -> None:
        by_prefix = {source.prefix: source for source in sources}
        self._bounds_of = cache(lambda prefix: conversation_bounds(by_prefix[prefix]))

    def within(self, extents: list[Extent]) -> np.ndarray:
        """Return where each conversation begins when the extents are laid end to end, and lastly where they end."""
        pieces = [np.zeros(1, np.int64)]
        offset = 0
        for prefix, start, end in extents:
            bounds = self._bounds_of(prefix)
            first, last = np.searchsorted(bounds, [start, end], side="right")
            pieces.append(bounds[first:last] + (offset - start))
            offset += end - start
        joined = np.concatenate(pieces)
        has_tokens = np.concatenate([[True], joined[1:] > joined[:-1]])
        return joined[has_tokens]


class _Conversations:
    """A stream's conversations, numbered from 0, with the packings of them that were used last."""

    def __init__(self, stream: "ConversationStream", bounds: np.ndarray) -> None:
        self.bounds = bounds
        self._lengths = np.diff(bounds).astype(np.int32)
        self._splits = np.empty(len(self._lengths), np.uint8)  # indices into `SPLITS`
        lot_ends = np.array(split_ends(2**_LOT_BITS, stream.split), np.uint64)
        firsts = np.searchsorted(bounds, np.cumsum([0, *stream.part_tokens])).tolist()  # of each file
        for digest, first, end in zip(stream.parts, firsts, firsts[1:], strict=False):
            # Steps of the golden ratio spread each split evenly over the file, and give it very nearly its share.
            lots = np.arange(end - first, dtype=np.uint64) * np.uint64(GOLDEN_STEP) + np.uint64(derive_key(digest))
            self._splits[first:end] = np.searchsorted(lot_ends, lots >> np.uint64(64 - _LOT_BITS), side="right")
        self.patterns = lru_cache(_CACHED_PACKINGS)(self._patterns)
        self.packing = lru_cache(_CACHED_PACKINGS)(self._packing)

    def _fitting(self, split: Split, seq_len: int) -> np.ndarray:
        """Say of each conversation whether it belongs to a split, and fits into a sample."""
        return (self._splits == SPLITS.index(split)) & (self._lengths <= seq_len + 1)

    def _patterns(self, split: Split, seq_len: int) -> list[Pattern]:
        return patterns_for(self._lengths[self._fitting(split, seq_len)], seq_len + 1)

    def _packing(self, split: Split, seq_len: int, key: int, earlier: Stretches) -> Packing:
        """Pack a split's conversations, but for those that were read in the `earlier` stretches."""
        is_unread = np.ones(len(self._lengths), bool)

        def pack_unread(length: int, stretch: int) -> Packing:
            numbers = np.flatnonzero(is_unread & self._fitting(split, length)).astype(np.uint32)
            lengths = self._lengths[numbers]
            patterns = patterns_for(lengths, length + 1) if stretch else self.patterns(split, length)
            return Packing(numbers, lengths, patterns, derive_key(key, stretch))

        for stretch, (length, taken) in enumerate(earlier):
            is_unread[pack_unread(length, stretch).conversations_before(taken)] = False
        return pack_unread(seq_len, len(earlier))


class ConversationStream(BaseStream):
    """The conversations of one or more files. It reads their bounds from the sources that `reading_from` gave it."""

    part_tokens: list[int]  # the size of each of its files
    split: list[float]  # the proportions of its training, validation and test splits

    _source_bounds: SourceBounds | None = PrivateAttr(None)
    _loaded: _Conversations | None = PrivateAttr(None)

    def reading_from(self, source_bounds: SourceBounds) -> Self:
        """Return a copy that finds its `extents` in these sources."""
        stream = self.model_copy()
        stream._source_bounds = source_bounds
        stream._loaded = None
        return stream

    @property
    def _conversations(self) -> _Conversations:
        if self._loaded is None:
            assert self._source_bounds
            self._loaded = _Conversations(self, self._source_bounds.within(self.extents))
        return self._loaded

    @property
    def num_tokens(self) -> int:
        return sum(self.part_tokens)

    def num_windows(self, split: Split, seq_len: int) -> int:
        """Count a split's samples. There are none if the stream's files are gone."""
        if not self.extents:
            return 0
        return sum(pattern.num_samples for pattern in self._conversations.patterns(split, seq_len))

    def first_position(self, seq_len: int, seed: int) -> PackedPosition:
        """Return the position at which the stream's first epoch begins."""
        return self.with_seq_len(PackedPosition(seq_len=0, seed=seed), seq_len)

    def samples_left(self, position: PackedPosition) -> int:
        """Count the samples from a position to the end of its epoch."""
        return position.packed_samples - position.taken

    def advance(self, position: PackedPosition, samples: int, seed: int) -> PackedPosition:
        """Return the position so many samples later, in constant time. Epochs that begin on the way take `seed`."""
        taken = position.taken + samples
        if taken < position.packed_samples:
            has_begun = position.taken or position.earlier
            return position.model_copy(update={"taken": taken, "seed": position.seed if has_begun else seed})
        whole_epochs, taken = divmod(taken - position.packed_samples, position.epoch_samples)
        return PackedPosition(
            seq_len=position.seq_len,
            seed=seed,
            epoch=position.epoch + 1 + whole_epochs,
            taken=taken,
            packed_samples=position.epoch_samples,
            epoch_samples=position.epoch_samples,
        )

    def with_seq_len(self, position: PackedPosition, seq_len: int) -> PackedPosition:
        """Convert a position to another sequence length. That of a stream whose files are gone waits for them."""
        if seq_len == position.seq_len or not self.extents:
            return position
        earlier = position.earlier
        if position.taken:
            earlier += ((position.seq_len, position.taken),)
        epoch_samples = self.num_windows("train", seq_len)
        changed = position.model_copy(update={"seq_len": seq_len, "earlier": earlier, "taken": 0})
        packed_samples = len(self._training_packing(changed)) if earlier else epoch_samples
        return changed.model_copy(update={"packed_samples": packed_samples, "epoch_samples": epoch_samples})

    def _training_packing(self, position: PackedPosition) -> Packing:
        key = derive_key(position.seed, "train", self.key, position.epoch)
        return self._conversations.packing("train", position.seq_len, key, position.earlier)

    def training_ranges(self, position: PackedPosition) -> Iterator[tuple[int, int]]:
        """Yield where in the stream each conversation of a sample lies. The position must come from `advance`."""
        yield from self._ranges_of(self._training_packing(position)[position.taken])

    def held_out_ranges(self, split: Split, index: int, seq_len: int) -> Iterator[tuple[int, int]]:
        """Yield where in the stream each conversation of a held-out split's sample with this index lies."""
        yield from self._ranges_of(self._conversations.packing(split, seq_len, 0, ())[index])

    def _ranges_of(self, numbers: list[int]) -> list[tuple[int, int]]:
        bounds = self._conversations.bounds
        return [(int(bounds[number]), int(bounds[number + 1])) for number in numbers]


def whole_source_stream(source: Source, key: int, split: list[float]) -> ConversationStream:
    """Make one stream of all of a source's conversations."""
    parts = [part for part in source.parts if part.num_tokens]
    stream = ConversationStream(
        label=source.label,
        parts=[part.digest for part in parts],
        extents=[Extent(prefix=source.prefix, start=0, end=source.num_tokens)],
        key=key,
        part_tokens=[part.num_tokens for part in parts],
        split=split,
    )
    return stream.reading_from(SourceBounds([source]))
