"""Reads samples. A sample is `seq_len + 1` tokens, and a pure function of the run's data order and its number."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from shardsmith.config.settings import Config
from shardsmith.data.mixing import new_order
from shardsmith.data.order import DataOrder
from shardsmith.data.reading import reader_of
from shardsmith.data.shuffling import derive_key
from shardsmith.data.source import Source
from shardsmith.data.sources import check_token_range
from shardsmith.data.streams import Extent, Split, extent_bounds, slice_extents
from shardsmith.errors import InputError

_SURVEYED_SAMPLES = 64
_ENDLESS_EPOCH = 2**62  # more samples than any run reads


class Samples(Protocol):
    """The samples of one split, by their numbers."""

    @property
    def epoch_size(self) -> int:
        """The number of different samples. Training numbers beyond it go on into further epochs."""

    def __getitem__(self, number: int) -> np.ndarray: ...


class StoredSamples:
    """The samples of one split, read from files. Sources given in place of an order stand for a new run's order."""

    def __init__(self, data: DataOrder | list[Source], config: Config, split: Split) -> None:
        assert config.model.vocab is not None
        order = data if isinstance(data, DataOrder) else new_order(data, config)
        self._order = order
        self._split = split
        self._vocab = config.model.vocab
        self._sources = {source.prefix: source for source in order.sources}
        self._readers = {source.prefix: reader_of(source) for source in order.sources}
        self._extent_bounds = [extent_bounds(stream.extents) for stream in order.streams]
        self.epoch_size = order.training_samples if split == "train" else order.held_out[split].size

    def _extents_of(self, number: int) -> Iterator[Extent]:
        """Find a sample's tokens. There are several extents where files that were neighbours no longer are."""
        window = self._order.locate(self._split, number)
        stream = self._order.streams[window.stream]
        if not stream.extents:
            raise InputError(f"Sample {number:,} came from {stream.label}, whose tokens are no longer there.")
        for start, end in stream.token_ranges(self._split, window.start, window.seq_len + 1):
            yield from slice_extents(stream.extents, self._extent_bounds[window.stream], start, end)

    def locate(self, number: int) -> tuple[Source, int]:
        """Return a sample's source, and the position of its first token there."""
        first_extent = next(self._extents_of(number))
        return self._sources[first_extent.prefix], first_extent.start

    def __getitem__(self, number: int) -> np.ndarray:
        pieces = []
        for prefix, start, end in self._extents_of(number):
            tokens = self._readers[prefix][start:end]
            check_token_range(tokens, self._vocab, self._sources[prefix].label, start)
            pieces.append(tokens)
        return np.concatenate(pieces).astype(np.int64)


class SyntheticSamples:
    """Samples of uniformly random tokens, each of which follows from the seed, the split and its number."""

    def __init__(self, config: Config, split: Split) -> None:
        assert config.model.vocab is not None
        self._vocab = config.model.vocab
        self._seq_len = config.data.seq_len
        self._seed = config.train.seed
        self._split = split
        sizes = {"train": _ENDLESS_EPOCH, "validation": config.run.eval_batches * config.train.global_batch, "test": 0}
        self.epoch_size = sizes[split]

    def __getitem__(self, number: int) -> np.ndarray:
        generator = np.random.default_rng(derive_key(self._seed, self._split, number))
        return generator.integers(self._vocab, size=self._seq_len + 1)


def open_samples(data: DataOrder | list[Source], config: Config, split: Split) -> Samples:
    """Open a split's samples, which are synthetic if the config says so."""
    if config.data.synthetic:
        return SyntheticSamples(config, split)
    return StoredSamples(data, config, split)


def document_starts(tokens: np.ndarray, eod_id: int | None) -> np.ndarray:
    """Return where in its sample each token's document begins, or 0. The input and the result are (samples, seq).

    With E for `eod_id`, the tokens [a, b, E, c, d] give [0, 0, 0, 3, 3]: an end token belongs to the document that it
    ends. With an `eod_id` of None, each sample is one document.
    """
    follows_end = tokens[:, :-1] == eod_id  # (samples, seq - 1), for the tokens from position 1 on
    new_starts = np.where(follows_end, np.arange(1, tokens.shape[1]), 0)
    starts = np.zeros(tokens.shape, np.int32)
    starts[:, 1:] = np.maximum.accumulate(new_starts, axis=1)
    return starts


def document_tokens(order: DataOrder, config: Config) -> int:
    """Estimate the length of the average token's document, within its sample. Attention's work goes with that."""
    samples = open_samples(order, config, "train")
    first_sample = order.phases[-1].first_sample if order.phases else 0
    tokens = np.stack([samples[first_sample + number][:-1] for number in range(_SURVEYED_SAMPLES)])
    positions_in_document = np.arange(tokens.shape[1]) - document_starts(tokens, config.data.eod_id)
    # The mean position in a document of n tokens is (n - 1) / 2.
    return round(2 * positions_in_document.mean() + 1)
