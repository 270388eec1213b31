"""A sample is `seq_len + 1` tokens, and a pure function of the seed and its number."""

from typing import Literal, NamedTuple, Protocol

import numpy as np

from shardsmith.config.job import Source
from shardsmith.config.settings import Config
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.order import Blend, derive_key, permute
from shardsmith.errors import InputError

Part = Literal["train", "validation"]


class Samples(Protocol):
    @property
    def epoch_size(self) -> int:
        """How many different samples there are. Numbers beyond it go on into further epochs."""

    def __getitem__(self, number: int) -> np.ndarray: ...


def split_bounds(num_tokens: int, split: list[float], part: Part) -> tuple[int, int]:
    index = 0 if part == "train" else 1
    return round(num_tokens * sum(split[:index]) / sum(split)), round(num_tokens * sum(split[: index + 1]) / sum(split))


def check_token_range(tokens: np.ndarray, vocab: int, label: str, start: int) -> None:
    if tokens.max() >= vocab or (tokens.dtype.kind == "i" and tokens.min() < 0):
        wide = tokens.astype(np.int64)
        at = int(np.flatnonzero((wide >= vocab) | (wide < 0))[0])
        raise InputError(
            f"{label} has token id {wide[at]} at position {start + at:,}, beyond the vocabulary of {vocab}. "
            "Set model.vocab to the size of the tokenizer that made this data."
        )


class _Stream(NamedTuple):
    source: Source
    tokens: np.ndarray
    start: int  # where this part of the split begins
    num_samples: int


class StoredSamples:
    """Each source is cut into windows that overlap by one token, and visited in a new order every epoch."""

    def __init__(self, sources: list[Source], config: Config, part: Part) -> None:
        assert config.model.vocab is not None
        self._vocab, self._seq_len = config.model.vocab, config.data.seq_len
        self._seed, self._part = config.train.seed, part
        self._streams = []
        for source in sources:
            tokens = IndexedDataset(source.prefix).tokens
            start, end = split_bounds(len(tokens), config.data.split, part)
            if (num_samples := (end - start - 1) // self._seq_len) > 0:
                self._streams.append(_Stream(source, tokens, start, num_samples))
        self._blend = Blend([stream.source.weight for stream in self._streams])
        self.epoch_size = sum(stream.num_samples for stream in self._streams)

    def __getitem__(self, number: int) -> np.ndarray:
        which, taken = self._blend.locate(number)
        stream = self._streams[which]
        epoch, index = divmod(taken, stream.num_samples)
        window = permute(index, stream.num_samples, derive_key(self._seed, self._part, which, epoch))
        start = stream.start + window * self._seq_len
        tokens = np.asarray(stream.tokens[start : start + self._seq_len + 1])
        check_token_range(tokens, self._vocab, stream.source.label, start)
        return tokens.astype(np.int64)


class SyntheticSamples:
    epoch_size = 2**62

    def __init__(self, config: Config, part: Part) -> None:
        assert config.model.vocab is not None
        self._vocab, self._seq_len = config.model.vocab, config.data.seq_len
        self._seed, self._part = config.train.seed, part

    def __getitem__(self, number: int) -> np.ndarray:
        generator = np.random.default_rng(derive_key(self._seed, self._part, number))
        return generator.integers(self._vocab, size=self._seq_len + 1)


def open_samples(sources: list[Source], config: Config, part: Part) -> Samples:
    return SyntheticSamples(config, part) if config.data.synthetic else StoredSamples(sources, config, part)
