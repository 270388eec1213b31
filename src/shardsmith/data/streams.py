"""A stream is tokens with a position of their own: how they are split, and the order in which an epoch visits them.

    tokens:   |  section  |  section  | ... |
    section:  |  block  |  block  |  rest  | validation | test |
    block:    | window | window | ... |

An epoch goes in rounds. Round r visits window r of every block, with the blocks shuffled anew. So what is left of each
block is always one run of text, which a later sequence length can cut in its own way.
"""

import math
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Literal, NamedTuple, get_args

from pydantic import BaseModel

from shardsmith.data.shuffling import derive_key, permute

Split = Literal["train", "validation", "test"]

_MOST_SECTIONS, _MOST_BLOCK_WINDOWS = 64, 128
_MOST_ROUNDED_UP = 1 / 4  # of a small stream, to give a held-out part one whole sample


class Extent(NamedTuple):
    prefix: str  # of a source
    start: int
    end: int


def joined(extents: Iterable[Extent]) -> list[Extent]:
    """Make one extent of each run of them that follow one another in a source."""
    result: list[Extent] = []
    for prefix, start, end in extents:
        if result and (result[-1].prefix, result[-1].end) == (prefix, start):
            start = result.pop().start
        result.append(Extent(prefix, start, end))
    return result


def within(extents: list[Extent], starts: list[int], start: int, end: int) -> Iterator[Extent]:
    """Find a range of tokens in extents that are laid end to end. `starts` are their bounds, from 0 on."""
    while start < end:
        index = bisect(starts, start) - 1
        first = extents[index].start + start - starts[index]
        length = min(end, starts[index + 1]) - start
        yield Extent(extents[index].prefix, first, first + length)
        start += length


class Position(NamedTuple):
    """Of a stream's next sample."""

    seq_len: int
    seed: int  # of this round's shuffle
    block_tokens: int  # in this epoch
    epoch: int = 0
    round: int = 0  # counted over all epochs
    offset: int = 0  # of this round's windows, in their blocks
    taken: int = 0  # in this round


def split_ends(num_tokens: int, split: list[float]) -> list[int]:
    """Where the training, validation and test parts end."""
    return [round(num_tokens * sum(split[: index + 1]) / sum(split)) for index in range(3)]


class Stream(BaseModel):
    label: str
    name: str = ""  # of its source
    path: str = ""  # of its first file, to notice an edit
    parts: list[str]  # the digests of its files, by which a later start finds it
    extents: list[Extent]  # where those are now; empty if they are gone
    key: int  # tells its shuffles from the other streams'
    sections: int
    ends: list[int]  # within a section
    block_windows: int
    # Ranges of its files' tokens, in the order in which the stream has them. Empty means all, in the files' own order.
    arrangement: list[tuple[int, int]] = []

    @staticmethod
    def cut(num_tokens: int, split: list[float], seq_len: int) -> dict[str, int | list[int]]:
        """`sections`, `ends` and `block_windows` for a new one."""
        shares = [share / sum(split) for share in split]
        sections = int(max(1, min(_MOST_SECTIONS, *(num_tokens * s // (2 * seq_len + 2) for s in shares if s))))
        ends = split_ends(size := num_tokens // sections, split)
        if seq_len + 1 <= _MOST_ROUNDED_UP * size:
            ends[1] = min(ends[1], size - seq_len - 1) if any(split[2:]) else ends[1]
            ends[0] = min(ends[0], ends[1] - seq_len - 1) if any(split[1:2]) else min(ends[:2])
        windows = (ends[0] - 1) // seq_len
        block_windows = max(1, min(_MOST_BLOCK_WINDOWS, windows, math.isqrt(max(0, sections * windows))))
        return {"sections": sections, "ends": ends, "block_windows": block_windows}

    def arranged(self, extents: list[Extent]) -> list[Extent]:
        """Put the extents of the stream's files into its `arrangement`."""
        if not self.arrangement:
            return extents
        starts = [0, *accumulate(one.end - one.start for one in extents)]
        return [piece for start, end in self.arrangement for piece in within(extents, starts, start, end)]

    def ranges(self, split: Split) -> list[tuple[int, int]]:
        """Return where a split lies among the tokens of the stream's files, taken in their own order."""
        start, end = self._bounds(split)
        ranges = [(section * self.ends[-1] + start, section * self.ends[-1] + end) for section in range(self.sections)]
        if not self.arrangement:
            return ranges
        pieces = [Extent("", *one) for one in self.arrangement]
        starts = [0, *accumulate(one.end - one.start for one in pieces)]
        return [(piece.start, piece.end) for one in ranges for piece in within(pieces, starts, *one)]

    def _bounds(self, split: Split) -> tuple[int, int]:
        index = get_args(Split).index(split)
        return [0, *self.ends][index], self.ends[index]

    def num_windows(self, split: Split, seq_len: int) -> int:
        """They have `seq_len + 1` tokens, and overlap by one. Held-out parts shorter than that are joined."""
        start, end = self._bounds(split)
        if split != "train" and end - start <= seq_len:
            return max(0, (self.sections * (end - start) - 1) // seq_len)
        return self.sections * max(0, (end - start - 1) // seq_len)

    def held_out_window(self, split: Split, index: int, seq_len: int) -> int:
        """Its first token."""
        start, end = self._bounds(split)
        if end - start <= seq_len:
            section, offset = divmod(index * seq_len, end - start)
            return section * self.ends[-1] + start + offset
        section, window = divmod(index, self.num_windows(split, seq_len) // self.sections)
        return section * self.ends[-1] + start + window * seq_len

    def stretches(self, split: Split, at: int, count: int) -> Iterator[tuple[int, int]]:
        """Where so many tokens of a split lie, from this one on: the start and end of each run of them."""
        start, end = self._bounds(split)
        while count:
            section = at // self.ends[-1] * self.ends[-1]
            yield at, at + (length := min(count, section + end - at))
            at, count = section + self.ends[-1] + start, count - length

    def beginning(self, seq_len: int, seed: int) -> Position:
        return Position(seq_len, seed, self.block_windows * seq_len)

    def _rounds(self, at: Position) -> list[tuple[int, int]]:
        """(samples in each, how many) of the epoch's rounds from this one on. A section's rest runs out first."""
        blocks, rest = divmod(self.ends[0] - 1, at.block_tokens)
        with_rest, in_all = (max(0, (tokens - at.offset) // at.seq_len) for tokens in (rest, at.block_tokens))
        rounds = [(self.sections * (blocks + 1), with_rest), (self.sections * blocks, in_all - with_rest)]
        return [(size, count) for size, count in rounds if size and count]

    def after(self, at: Position, samples: int, seed: int) -> Position:
        """In constant time. Rounds that begin on the way are shuffled by `seed`."""
        at = at._replace(taken=at.taken + samples, seed=at.seed if at.taken else seed)
        for size, count in self._rounds(at):
            if done := min(count, at.taken // size):
                moved = at.round + done, at.offset + done * at.seq_len, at.taken - done * size
                at = Position(at.seq_len, seed, at.block_tokens, at.epoch, *moved)
            if done < count:
                return at
        start = self.beginning(at.seq_len, seed)
        epochs, taken = divmod(at.taken, self.num_windows("train", at.seq_len))
        rounds = epochs * sum(count for _, count in self._rounds(start))
        return self.after(start._replace(epoch=at.epoch + 1 + epochs, round=at.round + rounds), taken, seed)

    def recut(self, at: Position, seq_len: int) -> Position:
        """For another length. What is left of a round that has begun waits for the next epoch."""
        if seq_len == at.seq_len:
            return at
        if at.taken:
            at = at._replace(round=at.round + 1, offset=at.offset + at.seq_len, taken=0)
        return at._replace(seq_len=seq_len, block_tokens=at.block_tokens if at.offset else self.block_windows * seq_len)

    def window(self, at: Position) -> int:
        """The first token of the sample at a position that `after` gave."""
        size, _ = self._rounds(at)[0]
        index = permute(at.taken, size, derive_key(at.seed, "train", self.key, at.round))
        section, block = divmod(index, size // self.sections)
        return section * self.ends[-1] + block * at.block_tokens + at.offset
