"""Packs whole conversations into samples, as a pure function of their lengths and a key.

The work is done on the histogram of lengths. A *pattern* says how many conversations of which lengths a sample holds,
and serves as many samples as the histogram allows. So the patterns grow with the number of different lengths, and not
with the number of conversations. The key then decides which conversations of a length go where, and the samples' order.

Checkpoints count samples of these packings, so the arithmetic here must never change.
"""

from bisect import bisect, bisect_left
from collections import Counter
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from shardsmith.data.shuffling import derive_key, shuffled_range

_PAIRS_TRIED = 32  # in the search for two conversations that fill the end of a sample


class Pattern(NamedTuple):
    """The lengths that some samples have in common."""

    copies: dict[int, int]  # by a length: how many such conversations each of the samples holds
    num_samples: int


class _Stock:
    """The lengths of the conversations that are still to be packed."""

    def __init__(self, histogram: np.ndarray) -> None:
        self.lengths: list[int] = np.flatnonzero(histogram).tolist()  # rising, and each only once
        self.counts: dict[int, int] = dict(zip(self.lengths, histogram[self.lengths].tolist(), strict=True))

    def longest_within(self, room: int) -> int:
        """Return the longest length that fits into `room` tokens, or 0 if none does."""
        index = bisect(self.lengths, room)
        return self.lengths[index - 1] if index else 0

    def remove(self, length: int, count: int) -> None:
        self.counts[length] -= count
        if count and not self.counts[length]:
            del self.lengths[bisect_left(self.lengths, length)]

    def best_ending(self, room: int) -> int:
        """Return the longer length of the pair that fills `room` best, or the one length that does as well alone."""
        best = self.longest_within(room)
        most_filled = best
        end = bisect(self.lengths, room - self.lengths[0])
        for first in reversed(self.lengths[max(0, end - _PAIRS_TRIED) : end]):
            if most_filled == room:
                break
            longest_second = first if self.counts[first] > 1 else first - 1
            filled = first + self.longest_within(min(room - first, longest_second))
            if filled > most_filled:
                best = first
                most_filled = filled
        return best


def _fill_sample(stock: _Stock, capacity: int) -> dict[int, int]:
    """Take one sample's conversations from the stock: the longest first, and at the end the pair that fits best."""
    copies: Counter[int] = Counter()
    room = capacity
    while length := stock.longest_within(room):
        count = 1
        if room > 2 * length:
            count = min(stock.counts[length], (room - 1) // length - 1)  # which leaves room for a pair
        elif copies:
            length = stock.best_ending(room)
        stock.remove(length, count)
        copies[length] += count
        room -= length * count
    return copies


def patterns_for(lengths: np.ndarray, capacity: int) -> list[Pattern]:
    """Divide conversations of these lengths among samples of `capacity` tokens. Each length must fit, and not be 0."""
    stock = _Stock(np.bincount(lengths))
    patterns = []
    while stock.lengths:
        copies = _fill_sample(stock, capacity)
        repeats = min(stock.counts[length] // count for length, count in copies.items())
        for length, count in copies.items():
            stock.remove(length, count * repeats)
        patterns.append(Pattern(copies=copies, num_samples=1 + repeats))
    return patterns


class _Run(NamedTuple):
    """The slots that a pattern's samples have for one length. Each sample has `copies` of them, one after another."""

    first_slot: int
    copies: int


class Packing:
    """Some conversations, packed into samples that are in a shuffled order.

    The conversations are shuffled and then sorted by length, and a place in that list is a *slot*.
    """

    def __init__(self, numbers: np.ndarray, lengths: np.ndarray, patterns: list[Pattern], key: int) -> None:
        """Pack the conversations with these `numbers` and `lengths`, by the `patterns_for` those lengths."""
        shuffled = shuffled_range(len(numbers), derive_key(key, "conversations"))
        narrow_lengths = lengths.astype(np.min_scalar_type(lengths.max(initial=0)))  # 16 bits sort in linear time
        self._slots = numbers[shuffled[np.argsort(narrow_lengths[shuffled], kind="stable")]]
        self._first_samples = [0, *accumulate(pattern.num_samples for pattern in patterns)]
        self._sample_order = shuffled_range(self._first_samples[-1], derive_key(key, "samples"))

        histogram = np.bincount(lengths)
        free_slots = (histogram.cumsum() - histogram).tolist()  # by a length: the first that no pattern has yet
        self._runs: list[list[_Run]] = []  # by pattern
        for pattern in patterns:
            runs = []
            for length, copies in pattern.copies.items():
                runs.append(_Run(first_slot=free_slots[length], copies=copies))
                free_slots[length] += copies * pattern.num_samples
            self._runs.append(runs)

    def __len__(self) -> int:
        return len(self._sample_order)

    def __getitem__(self, index: int) -> list[int]:
        """Return the numbers of the conversations in a sample."""
        sample = int(self._sample_order[index])
        pattern = bisect(self._first_samples, sample) - 1
        repeat = sample - self._first_samples[pattern]
        numbers = []
        for first_slot, copies in self._runs[pattern]:
            start = first_slot + repeat * copies
            numbers += self._slots[start : start + copies].tolist()
        return numbers

    def conversations_before(self, index: int) -> np.ndarray:
        """Return the numbers of all the conversations in the first `index` samples."""
        is_sample_taken = np.zeros(len(self), bool)
        is_sample_taken[self._sample_order[:index]] = True
        is_slot_taken = np.zeros(len(self._slots), bool)
        for pattern, runs in enumerate(self._runs):
            of_pattern = is_sample_taken[self._first_samples[pattern] : self._first_samples[pattern + 1]]
            for first_slot, copies in runs:
                is_slot_taken[first_slot : first_slot + copies * len(of_pattern)] = of_pattern.repeat(copies)
        return self._slots[is_slot_taken]
