"""A sample is `seq_len + 1` tokens, and a pure function of the run's data order and its number."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Protocol

import numpy as np

from shardsmith.config.settings import Config
from shardsmith.data.mixing import new_order
from shardsmith.data.order import DataOrder
from shardsmith.data.reading import reader_of
from shardsmith.data.shuffling import derive_key
from shardsmith.data.source import Source
from shardsmith.data.sources import check_token_range
from shardsmith.data.streams import Extent, Split, within
from shardsmith.errors import InputError

_SURVEYED_SAMPLES = 64


class Samples(Protocol):
    @property
    def epoch_size(self) -> int:
        """How many different samples there are. Training numbers beyond it go on into further epochs."""

    def __getitem__(self, number: int) -> np.ndarray: ...


class StoredSamples:
    def __init__(self, data: DataOrder | list[Source], config: Config, split: Split) -> None:
        """Sources stand for the order of a new run."""
        assert config.model.vocab is not None
        order = data if isinstance(data, DataOrder) else new_order(data, config)
        self._order, self._split, self._vocab = order, split, config.model.vocab
        self._sources = {source.prefix: (source, reader_of(source)) for source in order.sources}
        self._starts = [[0, *accumulate(end - start for _, start, end in one.extents)] for one in order.streams]
        self.epoch_size = order.training_samples if split == "train" else order.held_out[split].size

    def _runs(self, number: int) -> Iterator[Extent]:
        """Find a sample's tokens. There are several runs of them where files that were neighbours no longer are."""
        which, first, seq_len = self._order.locate(self._split, number)
        stream = self._order.streams[which]
        if not stream.extents:
            raise InputError(f"Sample {number:,} came from {stream.label}, whose tokens are no longer there.")
        for start, end in stream.stretches(self._split, first, seq_len + 1):
            yield from within(stream.extents, self._starts[which], start, end)

    def locate(self, number: int) -> tuple[Source, int]:
        """The sample's source, and the position of its first token there."""
        prefix, start, _ = next(self._runs(number))
        return self._sources[prefix][0], start

    def __getitem__(self, number: int) -> np.ndarray:
        runs = []
        for prefix, start, end in self._runs(number):
            source, reader = self._sources[prefix]
            runs.append(reader[start:end])
            check_token_range(runs[-1], self._vocab, source.label, start)
        return np.concatenate(runs).astype(np.int64)


class SyntheticSamples:
    def __init__(self, config: Config, split: Split) -> None:
        assert config.model.vocab is not None
        self._vocab, self._seq_len = config.model.vocab, config.data.seq_len
        self._seed, self._split = config.train.seed, split
        sizes = {"train": 2**62, "validation": config.run.eval_batches * config.train.global_batch, "test": 0}
        self.epoch_size = sizes[split]

    def __getitem__(self, number: int) -> np.ndarray:
        generator = np.random.default_rng(derive_key(self._seed, self._split, number))
        return generator.integers(self._vocab, size=self._seq_len + 1)


def document_starts(tokens: np.ndarray, eod_id: int | None) -> np.ndarray:
    """(samples, seq) -> the position at which each token's document, or else its sample, begins."""
    starts = np.zeros(tokens.shape, np.int32)
    starts[:, 1:] = np.maximum.accumulate(np.where(tokens[:, :-1] == eod_id, np.arange(1, tokens.shape[1]), 0), axis=1)
    return starts


def document_tokens(order: DataOrder, config: Config) -> int:
    """The length of the average token's document, as far as it lies inside a sample. Attention's work goes with it."""
    samples, first = open_samples(order, config, "train"), order.phases[-1].first_sample if order.phases else 0
    tokens = np.stack([samples[first + number][:-1] for number in range(_SURVEYED_SAMPLES)])
    return round(2 * (np.arange(tokens.shape[1]) - document_starts(tokens, config.data.eod_id)).mean() + 1)


def open_samples(data: DataOrder | list[Source], config: Config, split: Split) -> Samples:
    return SyntheticSamples(config, split) if config.data.synthetic else StoredSamples(data, config, split)
