"""Reads samples. A sample is `seq_len + 1` tokens, and a pure function of the run's data order and its number."""

from typing import Protocol

import numpy as np

from shardsmith.config.settings import Config
from shardsmith.data.conversation_sources import mask_reader_of
from shardsmith.data.mixing import new_order
from shardsmith.data.order import DataOrder, Window, require_tokens
from shardsmith.data.reading import reader_of
from shardsmith.data.shuffling import derive_key
from shardsmith.data.source import Source
from shardsmith.data.sources import check_token_range
from shardsmith.data.streams import Extent, Split, Stream, extent_bounds, slice_extents
from shardsmith.data.targets import PADDING_ID, Sample, targets_of

_SURVEYED_SAMPLES = 64
_ENDLESS_EPOCH = 2**62  # more samples than any run reads


class Samples(Protocol):
    """The samples of one split, by their numbers."""

    @property
    def epoch_size(self) -> int:
        """The number of different samples. Training numbers beyond it go on into further epochs."""

    @property
    def has_conversations(self) -> bool:
        """Whether any of the samples may be of conversations."""

    def read(self, number: int) -> Sample: ...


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
        self._masks = {source.prefix: mask_reader_of(source) for source in order.sources if source.has_conversations}
        self._extent_bounds = [extent_bounds(stream.extents) for stream in order.streams]
        self.epoch_size = order.training_samples if split == "train" else order.held_out[split].size
        self.has_conversations = order.has_conversations(split)

    def _find(self, number: int) -> tuple[Window, list[Extent]]:
        """Find a sample's tokens. Conversations lie apart, and so may files that once were neighbours."""
        window = self._order.locate(self._split, number)
        stream = self._order.streams[window.stream]
        require_tokens(stream, number)
        ranges = window.conversations
        if isinstance(stream, Stream):
            ranges = tuple(stream.token_ranges(self._split, window.start, window.seq_len + 1))
        bounds = self._extent_bounds[window.stream]
        return window, [extent for start, end in ranges for extent in slice_extents(stream.extents, bounds, start, end)]

    def locate(self, number: int) -> tuple[Source, int]:
        """Return a sample's source, and the position of its first token there."""
        _, extents = self._find(number)
        return self._sources[extents[0].prefix], extents[0].start

    def read(self, number: int) -> Sample:
        window, extents = self._find(number)
        pieces = []
        for prefix, start, end in extents:
            tokens = self._readers[prefix][start:end]
            check_token_range(tokens, self._vocab, self._sources[prefix].label, start)
            pieces.append(tokens)
        tokens = np.concatenate(pieces).astype(np.int64)
        if not window.conversations:
            return Sample(tokens)
        return Sample(
            tokens=np.pad(tokens, (0, window.seq_len + 1 - len(tokens)), constant_values=PADDING_ID),
            mask=np.concatenate([self._masks[prefix][start:end] for prefix, start, end in extents]),
            lengths=tuple(end - start for start, end in window.conversations),
        )

    def __getitem__(self, number: int) -> np.ndarray:
        """Return a sample's tokens alone."""
        return self.read(number).tokens


class SyntheticSamples:
    """Samples of uniformly random tokens, each of which follows from the seed, the split and its number."""

    has_conversations = False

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

    def read(self, number: int) -> Sample:
        return Sample(self[number])


def open_samples(data: DataOrder | list[Source], config: Config, split: Split) -> Samples:
    """Open a split's samples, which are synthetic if the config says so."""
    if config.data.synthetic:
        return SyntheticSamples(config, split)
    return StoredSamples(data, config, split)


def document_tokens(order: DataOrder, config: Config) -> int:
    """Estimate the length of the average token's document, within its sample. Attention's work goes with that."""
    samples = open_samples(order, config, "train")
    first_sample = order.phases[-1].first_sample if order.phases else 0
    surveyed = [samples.read(first_sample + number) for number in range(_SURVEYED_SAMPLES)]
    starts = np.stack([targets_of(sample, config.data).starts for sample in surveyed])
    positions_in_document = np.arange(starts.shape[1]) - starts
    # The mean position in a document of n tokens is (n - 1) / 2.
    return round(2 * positions_in_document.mean() + 1)
