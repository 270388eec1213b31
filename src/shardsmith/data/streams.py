"""A stream is tokens with a position of their own: how they are split, and the order in which an epoch visits them.

    tokens:   |  section  |  section  | ... |
    section:  |  block  |  block  |  rest  | validation | test |
    block:    | window | window | ... |

A window is one sample. It has `seq_len + 1` tokens, and its last token is the next window's first.

An epoch goes in rounds. Round r visits window r of every block, with the blocks shuffled anew. So what is left of each
block is always one run of text, which a later sequence length can cut in its own way. A section's rest is read as a
shorter block, which runs out before the others.

For example, take one section with blocks A and B of three windows each, and a rest R of one. The rounds are then
{A0, B0, R0}, {A1, B1} and {A2, B2}, each in a shuffled order. All sections of a stream are equally long.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple, Self, get_args

from pydantic import BaseModel

from shardsmith.data.shuffling import derive_key, permute

Split = Literal["train", "validation", "test"]
SPLITS: tuple[Split, ...] = get_args(Split)

_MAX_SECTIONS = 64
_MAX_BLOCK_WINDOWS = 128
_MIN_WINDOWS_PER_SPLIT = 2  # a stream has only so many sections that each split of each has room for this many
_MAX_ROUNDED_UP_SHARE = 1 / 4  # of a small stream, this much may go to giving a held-out split one whole sample


class Extent(NamedTuple):
    """A range of the tokens of one source."""

    prefix: str  # the source's
    start: int
    end: int


def join_adjacent(extents: Iterable[Extent]) -> list[Extent]:
    """Make one extent of each run of extents that follow one another in a source."""
    joined: list[Extent] = []
    for extent in extents:
        if joined and joined[-1].prefix == extent.prefix and joined[-1].end == extent.start:
            joined[-1] = joined[-1]._replace(end=extent.end)
        else:
            joined.append(extent)
    return joined


def extent_bounds(extents: list[Extent]) -> list[int]:
    """Return where each extent begins when all are laid end to end, and lastly where they end."""
    return [0, *accumulate(extent.end - extent.start for extent in extents)]


def slice_extents(extents: list[Extent], bounds: list[int], start: int, end: int) -> Iterator[Extent]:
    """Find the tokens from `start` to `end` of extents that are laid end to end. `bounds` are their `extent_bounds`."""
    while start < end:
        index = bisect(bounds, start) - 1
        extent = extents[index]
        start_in_source = extent.start + start - bounds[index]
        length = min(end, bounds[index + 1]) - start
        yield Extent(prefix=extent.prefix, start=start_in_source, end=start_in_source + length)
        start += length


class Position(NamedTuple):
    """The place of a stream's next training sample. Checkpoints store the fields in this order."""

    seq_len: int
    seed: int  # for this round's shuffle
    block_tokens: int  # the length of a block in this epoch
    epoch: int = 0
    round: int = 0  # counted over all epochs
    offset: int = 0  # where this round's windows begin in their blocks, in tokens
    taken: int = 0  # how many of this round's samples have been read

    @property
    def has_moved(self) -> bool:
        """Whether any sample has been read before this position."""
        return self.round > 0 or self.taken > 0


def split_ends(num_tokens: int, split: list[float]) -> list[int]:
    """Return where the training, validation and test splits of so many tokens end. `split` has their proportions.

    For example, 1,000 tokens and a split of [98, 1, 1] give [980, 990, 1000].
    """
    return [round(num_tokens * sum(split[: index + 1]) / sum(split)) for index in range(len(SPLITS))]


def _num_sections(num_tokens: int, split: list[float], seq_len: int) -> int:
    """Choose as many sections as the smallest split allows, so that held-out text comes from all over the stream."""
    shares = [proportion / sum(split) for proportion in split]
    min_split_tokens = _MIN_WINDOWS_PER_SPLIT * (seq_len + 1)
    limits = [num_tokens * share // min_split_tokens for share in shares if share]
    return int(max(1, min(_MAX_SECTIONS, *limits)))


def _section_ends(section_tokens: int, split: list[float], seq_len: int) -> list[int]:
    """Return where a section's splits end. A held-out split is widened to one sample, if the section can spare it."""
    train_end, validation_end, test_end = split_ends(section_tokens, split)
    sample_tokens = seq_len + 1
    if sample_tokens <= _MAX_ROUNDED_UP_SHARE * section_tokens:
        has_validation = any(split[1:2])
        has_test = any(split[2:])
        if has_test:
            validation_end = min(validation_end, section_tokens - sample_tokens)
        min_validation_tokens = sample_tokens if has_validation else 0
        train_end = min(train_end, validation_end - min_validation_tokens)
    return [train_end, validation_end, test_end]


class BaseStream(BaseModel):
    """What a stream of plain text and a stream of conversations have in common."""

    label: str  # what messages call it
    name: str = ""  # of its source, under which its validation loss is reported
    path: str = ""  # of its first file, to notice an edit
    parts: list[str]  # the digests of its files, by which a later start finds it
    extents: list[Extent]  # where those files' tokens are now; empty if they are gone
    key: int  # tells its shuffles from the other streams'

    def arranged(self, extents: list[Extent]) -> list[Extent]:
        """Put the extents of the stream's files into the order in which the stream has their tokens."""
        return extents


class Stream(BaseStream):
    """The tokens of one or more files, divided into splits, sections and blocks once and for the whole run."""

    sections: int
    ends: list[int]  # where the training, validation and test splits end within a section, in tokens
    block_windows: int  # the length of a block, in windows
    # Ranges of its files' tokens, in the order in which the stream has them. Empty means all, in the files' own order.
    arrangement: list[tuple[int, int]] = []

    @classmethod
    def new(cls, *, label: str, parts: list[str], key: int, num_tokens: int, split: list[float], seq_len: int) -> Self:
        """Choose the sections, splits and blocks of a stream of so many tokens. It has no extents yet."""
        sections = _num_sections(num_tokens, split, seq_len)
        ends = _section_ends(num_tokens // sections, split, seq_len)
        section_windows = (ends[0] - 1) // seq_len
        # With the square root, there are about as many blocks to shuffle as there are rounds in an epoch.
        balanced_windows = math.isqrt(max(0, sections * section_windows))
        block_windows = max(1, min(_MAX_BLOCK_WINDOWS, section_windows, balanced_windows))
        return cls(
            label=label, parts=parts, extents=[], key=key, sections=sections, ends=ends, block_windows=block_windows
        )

    @property
    def section_tokens(self) -> int:
        return self.ends[-1]

    @property
    def num_tokens(self) -> int:
        return self.sections * self.section_tokens

    def arranged(self, extents: list[Extent]) -> list[Extent]:
        """Put the extents of the stream's files into its `arrangement`."""
        if not self.arrangement:
            return extents
        return _select_ranges(extents, self.arrangement)

    def ranges(self, split: Split) -> list[tuple[int, int]]:
        """Return where a split lies among the tokens of the stream's files, taken in their own order."""
        start, end = self._split_bounds(split)
        section_starts = [section * self.section_tokens for section in range(self.sections)]
        ranges = [(section_start + start, section_start + end) for section_start in section_starts]
        if not self.arrangement:
            return ranges
        pieces = [Extent(prefix="", start=start, end=end) for start, end in self.arrangement]
        return [(piece.start, piece.end) for piece in _select_ranges(pieces, ranges)]

    def _split_bounds(self, split: Split) -> tuple[int, int]:
        """Return where a split starts and ends within a section."""
        index = SPLITS.index(split)
        start = self.ends[index - 1] if index else 0
        return start, self.ends[index]

    def num_windows(self, split: Split, seq_len: int) -> int:
        """Count a split's samples. Where a section has too little of a held-out split for one, sections are joined."""
        start, end = self._split_bounds(split)
        split_tokens = end - start
        if split != "train" and split_tokens <= seq_len:
            return max(0, (self.sections * split_tokens - 1) // seq_len)
        return self.sections * max(0, (split_tokens - 1) // seq_len)

    def held_out_window(self, split: Split, index: int, seq_len: int) -> int:
        """Return where a held-out split's window with this index begins in the stream."""
        start, end = self._split_bounds(split)
        split_tokens = end - start
        if split_tokens <= seq_len:  # the sections are joined
            section, offset = divmod(index * seq_len, split_tokens)
        else:
            section_windows = self.num_windows(split, seq_len) // self.sections
            section, window = divmod(index, section_windows)
            offset = window * seq_len
        return section * self.section_tokens + start + offset

    def token_ranges(self, split: Split, start: int, num_tokens: int) -> Iterator[tuple[int, int]]:
        """Yield the ranges that hold a split's next `num_tokens` from `start` on, going on into later sections."""
        split_start, split_end = self._split_bounds(split)
        section_tokens = self.section_tokens
        while num_tokens:
            section_start = start // section_tokens * section_tokens
            length = min(num_tokens, section_start + split_end - start)
            yield start, start + length
            start = section_start + section_tokens + split_start
            num_tokens -= length

    def first_position(self, seq_len: int, seed: int) -> Position:
        """Return the position at which the stream's first epoch begins."""
        return Position(seq_len=seq_len, seed=seed, block_tokens=self.block_windows * seq_len)

    def _remaining_rounds(self, position: Position) -> list[tuple[int, int]]:
        """Describe the epoch's rounds from this one on, as pairs of (samples in a round, number of such rounds).

        The first rounds also visit each section's rest, until that runs out.
        """
        # The last training token can only end a window, and so is not counted.
        blocks, rest_tokens = divmod(self.ends[0] - 1, position.block_tokens)  # in one section
        num_rounds = max(0, (position.block_tokens - position.offset) // position.seq_len)
        rounds_with_rest = max(0, (rest_tokens - position.offset) // position.seq_len)
        rounds = [
            (self.sections * (blocks + 1), rounds_with_rest),
            (self.sections * blocks, num_rounds - rounds_with_rest),
        ]
        return [(round_samples, count) for round_samples, count in rounds if round_samples and count]

    def samples_left(self, position: Position) -> int:
        """Count the samples from a position to the end of its epoch."""
        return sum(round_samples * count for round_samples, count in self._remaining_rounds(position)) - position.taken

    def advance(self, position: Position, samples: int, seed: int) -> Position:
        """Return the position so many samples later, in constant time. Rounds that begin on the way take `seed`.

        `taken` is first raised by all the samples, and then whole rounds and epochs are carried out of it, as in an
        addition. A round that has begun keeps its own seed, since another shuffle would repeat some of its samples.
        """
        round_seed = position.seed if position.taken else seed
        position = position._replace(taken=position.taken + samples, seed=round_seed)
        for round_samples, num_rounds in self._remaining_rounds(position):
            finished = min(num_rounds, position.taken // round_samples)
            if finished:
                position = position._replace(
                    seed=seed,
                    round=position.round + finished,
                    offset=position.offset + finished * position.seq_len,
                    taken=position.taken - finished * round_samples,
                )
            if finished < num_rounds:
                return position

        # This epoch is over. Skip any whole epochs, and advance within the last one.
        epoch_start = self.first_position(position.seq_len, seed)
        whole_epochs, remaining_samples = divmod(position.taken, self.num_windows("train", position.seq_len))
        epoch_rounds = sum(num_rounds for _, num_rounds in self._remaining_rounds(epoch_start))
        epoch_start = epoch_start._replace(
            epoch=position.epoch + 1 + whole_epochs,
            round=position.round + whole_epochs * epoch_rounds,
        )
        return self.advance(epoch_start, remaining_samples, seed)

    def with_seq_len(self, position: Position, seq_len: int) -> Position:
        """Convert a position to another sequence length. What is left of a begun round waits for the next epoch."""
        if seq_len == position.seq_len:
            return position
        if position.taken:
            position = position._replace(round=position.round + 1, offset=position.offset + position.seq_len, taken=0)
        if position.offset:  # an epoch that has begun keeps its blocks
            return position._replace(seq_len=seq_len)
        return position._replace(seq_len=seq_len, block_tokens=self.block_windows * seq_len)

    def training_window(self, position: Position) -> int:
        """Return where in the stream the sample at a position begins. The position must come from `advance`."""
        round_samples, _ = self._remaining_rounds(position)[0]
        key = derive_key(position.seed, "train", self.key, position.round)
        index = permute(position.taken, round_samples, key)
        # A round has one sample from each block of each section, so the shuffled index names a block.
        section, block = divmod(index, round_samples // self.sections)
        return section * self.section_tokens + block * position.block_tokens + position.offset


def _select_ranges(extents: list[Extent], ranges: list[tuple[int, int]]) -> list[Extent]:
    """Find each of several ranges of tokens in extents that are laid end to end."""
    bounds = extent_bounds(extents)
    return [piece for start, end in ranges for piece in slice_extents(extents, bounds, start, end)]
