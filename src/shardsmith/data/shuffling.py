"""Shuffling and blending as functions of a number, so that no index is built and any step is as near as the first."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np

GOLDEN_STEP = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio, whose multiples spread evenly over 64 bits
_MASK_64 = 2**64 - 1
_FEISTEL_ROUNDS = 6
_ROUND_SHIFT = 56  # puts a round's number into the top byte of its key
_WEIGHT_UNITS = 2**40  # weights become integers, so that the blend is exact at any sample number

_Bits = TypeVar("_Bits", int, np.ndarray)


def derive_key(*parts: int | str) -> int:
    """Hash a seed and some names or coordinates into 64 bits, which are the same on every machine."""
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _scramble(value: _Bits) -> _Bits:
    """Mix the bits of a 64-bit value, or of each in an array of uint64, with SplitMix64's finalizer and constants."""
    value = ((value ^ (value >> 30)) * 0xBF58476D1CE4E5B9) & _MASK_64
    value = ((value ^ (value >> 27)) * 0x94D049BB133111EB) & _MASK_64
    return value ^ (value >> 31)


def permute(index: int, size: int, key: int) -> int:
    """Return where the shuffle of `range(size)` with this key puts `index`.

    A Feistel network permutes all numbers of an even count of bits. It is repeated until the result lies inside the
    range, which is known as cycle walking.
    """
    index_bits = (size - 1).bit_length()
    half_bits = max(1, (index_bits + 1) // 2)
    half_mask = (1 << half_bits) - 1
    while True:
        left = index >> half_bits
        right = index & half_mask
        for round_number in range(_FEISTEL_ROUNDS):
            round_key = key + (round_number << _ROUND_SHIFT)
            mixed = left ^ (_scramble((round_key + right) & _MASK_64) & half_mask)
            left = right
            right = mixed
        index = (left << half_bits) | right
        if index < size:
            return index


def shuffled_range(size: int, key: int) -> np.ndarray:
    """Return a whole shuffle of `range(size)`, as uint32. Unlike numpy's own, it is the same in every release."""
    indices = np.arange(size, dtype=np.uint64)
    # Random upper halves decide the order. The lower halves carry the indices along, and leave no ties.
    keyed = _scramble(indices * np.uint64(GOLDEN_STEP) + np.uint64(key))
    keyed <<= np.uint64(32)
    keyed |= indices
    keyed.sort()
    return keyed.astype(np.uint32)


def in_units(weights: Sequence[float]) -> list[int]:
    """Turn weights into integers in the same proportions. Only a weight of 0 becomes 0."""
    total = sum(weights)
    return [max(1, round(weight / total * _WEIGHT_UNITS)) if weight else 0 for weight in weights]


class Blend:
    """Deals sample numbers out to streams, in proportion to their integer weights, or `units`.

    The streams are halved again and again. Of the first n samples of any range of them, the left half takes
    floor(n x its share). So each stream stays within log2(streams) samples of its share at all times, and has had
    exactly its units after their sum.

    For example, `Blend([1, 3])` gives samples 0, 1 and 2 to stream 1, and sample 3 to stream 0, and then repeats. So
    its `counts(8)` is [2, 6], and its `locate(4)` is (1, 3).
    """

    def __init__(self, units: Sequence[int]) -> None:
        self._cumulative = [0, *accumulate(units)]

    def counts(self, number: int) -> list[int]:
        """Return how many of the first `number` samples each stream gives."""
        return self._deal(number, first=0, end=len(self._cumulative) - 1)

    def _deal(self, count: int, first: int, end: int) -> list[int]:
        """Divide `count` samples among the streams from `first` up to `end`."""
        total_units = self._cumulative[end] - self._cumulative[first]
        if not total_units:
            return [0] * (end - first)
        if end - first == 1:
            return [count]
        middle = (first + end) // 2
        left_units = self._cumulative[middle] - self._cumulative[first]
        left_count = count * left_units // total_units
        return self._deal(left_count, first, middle) + self._deal(count - left_count, middle, end)

    def locate(self, number: int) -> tuple[int, int]:
        """Return the stream that gives this sample, and how many samples that stream has given before it."""
        first = 0
        end = len(self._cumulative) - 1
        while end - first > 1:
            middle = (first + end) // 2
            left_units = self._cumulative[middle] - self._cumulative[first]
            total_units = self._cumulative[end] - self._cumulative[first]
            left_before = number * left_units // total_units
            left_after = (number + 1) * left_units // total_units
            if left_after > left_before:  # the left half takes this sample
                end = middle
                number = left_before
            else:
                first = middle
                number -= left_before
        return first, number
