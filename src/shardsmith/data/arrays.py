"""Classifies a file of numbers as token ids, an index map or a loss mask, by its header and a sample of its values.

Other tools leave two kinds of arrays beside their tokens, and neither must be trained on as if it were text. An *index
map* holds offsets, positions or a shuffled order of documents, as Megatron's cached .npy files do. A *loss mask* has a
value for each token, which says whether that token counts in the loss. `exclusion` leaves such files out, and
`loss_masks` and `token_checks` object to them. The tests here are heuristics on a sample of the values.
"""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardsmith.data.documents import DataFile
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.provenance import sample_of, spread_blocks
from shardsmith.data.raw_tokens import map_file, read_header
from shardsmith.errors import InputError

IGNORED_LABEL = -100  # PyTorch's mark for a token that has no loss
_IGNORED_LABELS = (IGNORED_LABEL, -1)

_HEADERLESS_WIDTHS = (1, 2, 4, 8)  # in bytes
# The widest come first, since a mask of ones would seem to have zeros if it were read too narrow.
_HEADERLESS_DTYPES = ("<i8", "<i4", "<f4", "<i2", "i1")
_MIN_HEADERLESS_BYTES = 256  # a shorter file could be anything

_SAMPLED_VALUES = 2**12
_BLOCK_VALUES = 2**22  # read at a time, where every value is looked at
_MIN_VALUES_FOR_STATISTICS = 2**11  # among fewer, how often values repeat means nothing
_MAX_COUNTED_VALUES = 2**26  # the values of a longer array are not all counted
_MAX_VOCABULARY = 2**21  # eight times any published one
# The commonest token of any text is several percent of it. An index map with many different values has no such value.
_COMMON_SHARE = 0.01
_MAX_EVEN_SKEW = 3  # a value that is sampled up to this many times as often as the average is not a common one
_CHANCE_REPEATS = 3  # how often a value may recur in a sample of millions of different numbers
_COUNTING_SHARE = 0.9  # of positions within packed documents, at least this share are the previous position plus 1


class ArrayProfile(NamedTuple):
    """What a look at a file's header and values has shown about the array in it."""

    form: str  # its type and shape in words. The shards of one dataset all have the same form
    lengths: frozenset[int]  # the number of its values. With no header, there is a length for each possible width
    is_index_map: bool = False
    is_mask: bool = False  # it has only zeros and ones, or it has ignored labels
    hides_tokens: bool = False  # as a mask, it would take the loss from some tokens
    skew: float | None = None  # how many times as frequent as the average value the commonest is, where that is known

    @property
    def description(self) -> str:
        """The array's role and form, as a message words them. It is empty for a file that could not be read."""
        if self.is_index_map:
            return f"index maps as {self.form}"
        if self.is_mask:
            return f"masks as {self.form}"
        return self.form


def profile_array(file: DataFile) -> ArrayProfile:
    """Classify an indexed dataset or a file of raw numbers. An unreadable file passes for tokens until it is opened."""
    try:
        stat = file.content.stat()
        return _cached_profile(file, stat.st_size, stat.st_mtime_ns)
    except (InputError, OSError, ValueError):
        return ArrayProfile(form="", lengths=frozenset())


@lru_cache(maxsize=2**16)
def _cached_profile(file: DataFile, num_bytes: int, modified_ns: int) -> ArrayProfile:
    """Classify a file. `modified_ns` is only part of the cache's key, so that a changed file is read again."""
    if file.format == "indexed":
        return _profile_as_mask(IndexedDataset(file.path).tokens, "Megatron's .bin with its .idx")
    with file.path.open("rb") as content:
        is_numpy = content.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    if is_numpy:
        return _profile_npy(np.load(file.path, mmap_mode="r"))
    if header := read_header(file.path):
        dtype = np.dtype(header.dtype)
        length = (num_bytes - header.num_bytes) // dtype.itemsize
        return ArrayProfile(form=f"{file.path.suffix} of {dtype}", lengths=frozenset([length]))
    return _profile_headerless(file.path, num_bytes)


def _profile_npy(values: np.ndarray) -> ArrayProfile:
    """Classify the array of a .npy file, which may have any type and shape."""
    form = f".npy of {values.dtype.name}"
    if values.ndim > 1:
        form += f" in rows of {values.shape[-1]:,}"
    flat = values.reshape(-1, order="A")
    profile = _profile_as_mask(flat, form)
    if values.dtype.kind not in "iu" or not values.size:
        return profile
    if values.ndim > 1:  # a mask may be for each row's labels, which are one fewer than its ids
        num_rows = values.size // values.shape[-1]
        profile = profile._replace(lengths=profile.lengths | {values.size - num_rows})
    # Megatron's index of samples has a row for each sample: its document, which only rises, and its offset there.
    is_sample_index = values.shape[1:] == (2,) and _never_falls(sample_of(values[:, 0], _SAMPLED_VALUES))
    return profile._replace(is_index_map=is_sample_index or _is_index_map(flat), skew=_skew(flat))


def _profile_headerless(path: Path, num_bytes: int) -> ArrayProfile:
    """Classify a file that does not state its type, by reading it as each type that its size allows."""
    lengths = frozenset(num_bytes // width for width in _HEADERLESS_WIDTHS if num_bytes % width == 0)
    profile = ArrayProfile(form=f"{path.suffix} with no header", lengths=lengths)
    if num_bytes < _MIN_HEADERLESS_BYTES:
        return profile
    content = map_file(path, "u1")
    if not sample_of(content, _SAMPLED_VALUES).any():
        return profile

    views = [content.view(dtype) for dtype in _HEADERLESS_DTYPES if num_bytes % np.dtype(dtype).itemsize == 0]
    for values in views:
        sample = sample_of(values, _SAMPLED_VALUES)
        if _has_multibyte_integers(values) and (sample == IGNORED_LABEL).mean() > _COMMON_SHARE:
            return profile._replace(is_mask=True, hides_tokens=True)
        if np.isfinite(sample).all() and np.isin(sample, (0, 1)).all():
            return _profile_as_mask(values, profile.form)._replace(lengths=lengths)
    is_index_map = any(_is_index_map(values) for values in views if _has_multibyte_integers(values))
    return profile._replace(is_index_map=is_index_map)


def _has_multibyte_integers(values: np.ndarray) -> bool:
    return values.dtype.kind == "i" and values.itemsize > 1


def _profile_as_mask(values: np.ndarray, form: str) -> ArrayProfile:
    """Profile a flat array, judging only whether it is a mask and whether that mask hides any token."""
    profile = ArrayProfile(form=form, lengths=frozenset([len(values)]))
    if not len(values) or values.dtype.kind not in "biuf":
        return profile
    sample = sample_of(values, _SAMPLED_VALUES)
    if values.dtype.kind == "i" and np.isin(sample, _IGNORED_LABELS).mean() > _COMMON_SHARE:
        return profile._replace(is_mask=True, hides_tokens=True)
    if values.dtype.kind != "b" and not sample.any():  # a file whose space was only set aside is all zeros
        return profile
    is_weights = values.dtype.kind == "f" and sample.min() >= 0 and sample.max() <= 1
    if not is_weights and not np.isin(sample, (0, 1)).all():
        return profile
    is_all_ones = all((block == 1).all() for _, block in spread_blocks(values, len(values), _BLOCK_VALUES))
    return profile._replace(is_mask=True, hides_tokens=not is_all_ones)


def _skew(values: np.ndarray) -> float | None:
    """Return how many times as frequent as the average value the commonest is, or None for too few values."""
    if len(values) < _MIN_VALUES_FOR_STATISTICS:
        return None
    _, counts = np.unique(sample_of(values, _SAMPLED_VALUES), return_counts=True)
    return float(counts.max() / counts.mean())


def _never_falls(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def _is_index_map(values: np.ndarray) -> bool:
    """Recognise offsets, positions, and the numbers of documents or samples in any order. No text is like these."""
    sample = sample_of(values, _SAMPLED_VALUES).astype(np.int64)
    counts_up = len(sample) > 1 and (np.diff(sample) == 1).mean() > _COUNTING_SHARE
    never_repeats = len(sample) >= _MIN_VALUES_FOR_STATISTICS and len(np.unique(sample)) == len(sample)
    is_a_selection = never_repeats and 0 <= sample.min() <= sample.max() < _MAX_VOCABULARY
    return bool(counts_up or is_a_selection) or _never_falls(sample) or _is_shuffled_range(values)


def _is_shuffled_range(values: np.ndarray) -> bool:
    """Say whether the values are a range of numbers, shuffled once or for each of several epochs.

    An example is [2, 0, 1, 1, 2, 0], in which every number of the range occurs equally often. The tests on a sample
    come first, so that all values are counted only where those leave it open.
    """
    sample = sample_of(values, _SAMPLED_VALUES).astype(np.int64)
    _, sampled_counts = np.unique(sample, return_counts=True)
    common_count = max(_COMMON_SHARE * len(sample), _MAX_EVEN_SKEW * sampled_counts.mean())
    # Text has a common token, and a shuffled range has no common number.
    if sampled_counts.max() > common_count or sample.min() < 0:
        return False
    if sample.max() >= len(values) + sample.min() + _SAMPLED_VALUES:  # too few values to cover so wide a range
        return False
    if sample.max() - sample.min() > _MAX_VOCABULARY:
        return bool(sampled_counts.max() <= _CHANCE_REPEATS)  # pairs of narrow ids are as large, but they repeat
    if len(values) > _MAX_COUNTED_VALUES:
        return False
    numbers, counts = np.unique(values, return_counts=True)
    is_range = int(numbers[-1]) - int(numbers[0]) + 1 == len(numbers)
    return bool(is_range and counts.min() == counts.max())
