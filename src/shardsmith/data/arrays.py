"""What a file of integers is, judged by its header and its values: token ids, an index map, or a mask."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from shardsmith.data.documents import DataFile
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.provenance import sample_of, spread_blocks
from shardsmith.data.raw_tokens import mapped, stated_packing
from shardsmith.errors import InputError

IGNORED_LABEL = -100  # PyTorch's mark for a token that has no loss
_IGNORED_LABELS = (IGNORED_LABEL, -1)
_WIDTHS = (1, 2, 4, 8)  # in bytes, that the integers of a file with no header may have
_READINGS = ("<i8", "<i4", "<f4", "<i2", "i1")  # of such a file. Read too narrow, a mask of ones would have zeros
_LEAST_TELLING_VALUES = 2**11  # for how often they repeat to mean anything
_SAMPLED_VALUES = 2**12
_BLOCK_VALUES = 2**22
_LEAST_JUDGED_BYTES = 256  # of a file with no header. A shorter one could be anything
_LARGEST_VOCABULARY = 2**21  # eight times any published one
_MOST_COUNTED_VALUES = 2**26
# The commonest token of any text is several percent of it. An index map with many different values has no such one.
_COMMON_SHARE = 0.01
_CHANCE_REPEATS = 3  # in a sample of millions of different numbers
_COUNTING_SHARE = 0.9  # of positions within packed documents, each is the one before it plus 1


class Array(NamedTuple):
    form: str  # its type and shape in words. The shards of one dataset all have the same
    lengths: frozenset[int]  # the number of its values. With no header, there is one for each possible width
    is_index_map: bool = False
    is_mask: bool = False  # it has only zeros and ones, or it has ignored labels
    hides_tokens: bool = False  # as a mask, it would take the loss from some
    skew: float | None = None  # how many times as frequent as the average value the commonest is, where that is known

    @property
    def kind(self) -> str:
        if self.is_index_map:
            return f"index maps as {self.form}"
        return f"masks as {self.form}" if self.is_mask else self.form


def look_at(file: DataFile) -> Array:
    """Judge a dataset or a file of raw integers. One that cannot be read passes for tokens, until it is opened."""
    try:
        stat = file.content.stat()
        return _look_at(file, stat.st_size, stat.st_mtime_ns)
    except (InputError, OSError, ValueError):
        return Array(form="", lengths=frozenset())


@lru_cache(maxsize=2**16)
def _look_at(file: DataFile, num_bytes: int, modified_ns: int) -> Array:
    if file.format == "indexed":
        return _as_mask(IndexedDataset(file.path).tokens, "Megatron's .bin with its .idx")
    with file.path.open("rb") as content:
        is_numpy = content.read(len(np.lib.format.MAGIC_PREFIX)) == np.lib.format.MAGIC_PREFIX
    if is_numpy:
        return _of_numpy(np.load(file.path, mmap_mode="r"))
    if stated := stated_packing(file.path):
        dtype, header_bytes, _ = stated
        length = (num_bytes - header_bytes) // np.dtype(dtype).itemsize
        return Array(form=f"{file.path.suffix} of {np.dtype(dtype)}", lengths=frozenset([length]))
    return _without_header(file.path, num_bytes)


def _of_numpy(values: np.ndarray) -> Array:
    form = f".npy of {values.dtype.name}"
    if values.ndim > 1:
        form += f" in rows of {values.shape[-1]:,}"
    flat = values.reshape(-1, order="A")
    found = _as_mask(flat, form)
    if values.dtype.kind not in "iu" or not values.size:
        return found
    if values.ndim > 1:  # a mask may be for each row's labels, which are one fewer than its ids
        found = found._replace(lengths=found.lengths | {values.size - values.size // values.shape[-1]})
    # Megatron's index of samples has a row for each: its document, which only rises, and its offset there.
    is_sample_index = values.shape[1:] == (2,) and _only_rises(sample_of(values[:, 0], _SAMPLED_VALUES))
    return found._replace(is_index_map=is_sample_index or _is_index_map(flat), skew=_skew(flat))


def _without_header(path: Path, num_bytes: int) -> Array:
    lengths = frozenset(num_bytes // width for width in _WIDTHS if num_bytes % width == 0)
    found = Array(form=f"{path.suffix} with no header", lengths=lengths)
    if num_bytes < _LEAST_JUDGED_BYTES:
        return found
    content = mapped(path, "u1")
    if not sample_of(content, _SAMPLED_VALUES).any():
        return found
    readings = [content.view(dtype) for dtype in _READINGS if num_bytes % np.dtype(dtype).itemsize == 0]
    for values in readings:
        sample = sample_of(values, _SAMPLED_VALUES)
        if values.dtype.kind == "i" and values.itemsize > 1 and (sample == IGNORED_LABEL).mean() > _COMMON_SHARE:
            return found._replace(is_mask=True, hides_tokens=True)
        if np.isfinite(sample).all() and np.isin(sample, (0, 1)).all():
            return _as_mask(values, found.form)._replace(lengths=lengths)
    integers = (values for values in readings if values.dtype.kind == "i" and values.itemsize > 1)
    return found._replace(is_index_map=any(map(_is_index_map, integers)))


def _as_mask(values: np.ndarray, form: str) -> Array:
    found = Array(form=form, lengths=frozenset([len(values)]))
    if not len(values) or values.dtype.kind not in "biuf":
        return found
    sample = sample_of(values, _SAMPLED_VALUES)
    if values.dtype.kind == "i" and np.isin(sample, _IGNORED_LABELS).mean() > _COMMON_SHARE:
        return found._replace(is_mask=True, hides_tokens=True)
    is_only_zeros = values.dtype.kind != "b" and not sample.any()  # as a file is whose space was only set aside
    is_weights = values.dtype.kind == "f" and sample.min() >= 0 and sample.max() <= 1
    if is_only_zeros or not (is_weights or np.isin(sample, (0, 1)).all()):
        return found
    is_all_ones = all((block == 1).all() for _, block in spread_blocks(values, len(values), _BLOCK_VALUES))
    return found._replace(is_mask=True, hides_tokens=not is_all_ones)


def _skew(values: np.ndarray) -> float | None:
    if len(values) < _LEAST_TELLING_VALUES:
        return None
    counts = np.unique(sample_of(values, _SAMPLED_VALUES), return_counts=True)[1]
    return float(counts.max() / counts.mean())


def _only_rises(values: np.ndarray) -> bool:
    return bool((values[1:] >= values[:-1]).all())


def _is_index_map(values: np.ndarray) -> bool:
    """Recognise offsets, positions, and the numbers of documents or samples in any order. No text is like these."""
    sample = sample_of(values, _SAMPLED_VALUES).astype(np.int64)
    counts_up = len(sample) > 1 and (np.diff(sample) == 1).mean() > _COUNTING_SHARE
    never_repeats = len(sample) >= _LEAST_TELLING_VALUES and len(np.unique(sample)) == len(sample)
    is_a_selection = never_repeats and 0 <= sample.min() <= sample.max() < _LARGEST_VOCABULARY
    return bool(counts_up or is_a_selection) or _only_rises(sample) or _has_each_equally_often(values)


def _has_each_equally_often(values: np.ndarray) -> bool:
    """Say whether the values are a range of numbers, shuffled once or for each of several epochs."""
    sample = sample_of(values, _SAMPLED_VALUES).astype(np.int64)
    sampled_counts = np.unique(sample, return_counts=True)[1]
    if sampled_counts.max() > max(_COMMON_SHARE * len(sample), 3 * sampled_counts.mean()) or sample.min() < 0:
        return False
    if sample.max() >= len(values) + sample.min() + _SAMPLED_VALUES:  # too few to hold each of so many
        return False
    if sample.max() - sample.min() > _LARGEST_VOCABULARY:
        return bool(sampled_counts.max() <= _CHANCE_REPEATS)  # pairs of narrow ids are as large, and repeat
    if len(values) > _MOST_COUNTED_VALUES:
        return False
    numbers, times = np.unique(values, return_counts=True)
    is_range = int(numbers[-1]) - int(numbers[0]) + 1 == len(numbers)
    return bool(is_range and times.min() == times.max())
