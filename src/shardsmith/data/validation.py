"""The samples that a run is judged on, by the name of their source."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from shardsmith.config.settings import Config
from shardsmith.data.listing import match_held_out
from shardsmith.data.order import DataOrder, Draw
from shardsmith.data.samples import Samples, StoredSamples, open_samples
from shardsmith.data.source import Source
from shardsmith.data.sources import checked_sources
from shardsmith.data.streams import Extent, Stream
from shardsmith.errors import InputError

_LATECOMER_SHARE = 4  # a source that the validation set lacks gets a set this many times smaller


class Subset:
    def __init__(self, samples: Samples, numbers: Sequence[int]) -> None:
        self._samples, self._numbers, self.epoch_size = samples, numbers, len(numbers)

    def __getitem__(self, number: int) -> np.ndarray:
        """Those past the end only fill up a batch."""
        return self._samples[self._numbers[number % self.epoch_size]]


class NamedSet(NamedTuple):
    name: str
    samples: Samples
    is_in_val_loss: bool


def _drawn_from(streams: list[Stream], sources: Mapping[str, Source], like: Draw, most: int) -> DataOrder:
    """Make an order with a validation set of these streams alone, each by its size. `sources` are by their prefixes."""
    sizes = {number: stream.num_windows("validation", like.seq_len) for number, stream in enumerate(streams)}
    sizes = {number: size for number, size in sizes.items() if size}
    draw = Draw(
        size=min(most, sum(sizes.values())),
        seq_len=like.seq_len,
        seed=like.seed,
        streams=list(sizes),
        units=list(sizes.values()),
    )
    prefixes = dict.fromkeys(extent.prefix for stream in streams for extent in stream.extents)
    return DataOrder(sources=[sources[prefix] for prefix in prefixes], streams=streams, held_out={"validation": draw})


def set_of_files(name: str, paths: list[str], config: Config, most: int) -> DataOrder:
    """All of their tokens are held out."""
    sources = checked_sources(match_held_out(name, paths, config.data), config, is_held_out=True)
    streams = [
        Stream(
            label=source.label,
            parts=[part.digest for part in source.parts],
            extents=[Extent(source.prefix, 0, source.num_tokens)],
            key=number,
            sections=1,
            ends=[0, source.num_tokens, source.num_tokens],
            block_windows=1,
        )
        for number, source in enumerate(sources)
    ]
    order = _drawn_from(streams, {one.prefix: one for one in sources}, Draw(seq_len=config.data.seq_len), most)
    if not order.held_out["validation"].size:
        tokens = max(source.num_tokens for source in sources)
        raise config.blame(
            "data.seq_len", f"is too long for {name}, which has {tokens:,} tokens. Shorten it, or add text."
        )
    return order


def further_sets(config: Config, order: DataOrder, most: int | None) -> dict[str, DataOrder]:
    """Of `data.validation_paths`. `most` is the samples that each has had so far, if the run has begun."""
    most = most or config.run.eval_batches * config.train.global_batch
    sets = {name: set_of_files(name, paths, config, most) for name, paths in config.data.validation_paths.items()}
    _refuse_overlap(sets, order.sources)
    if taken := sets.keys() & {stream.name for stream in order.streams}:
        raise config.blame("data.validation_paths", f"uses the name of a source, {min(taken)!r}. Choose another.")
    return sets


def _refuse_overlap(sets: dict[str, DataOrder], training: list[Source]) -> None:
    trained = {part.digest: one.label for one in training if one.weight for part in one.parts if part.num_tokens}
    for name, order in sets.items():
        for digest in {digest for stream in order.streams for digest in stream.parts} & trained.keys():
            raise InputError(
                f"The validation set {name} has a copy of a file of {trained[digest]}. Remove it from one."
            )


def named_sets(order: DataOrder, further: dict[str, DataOrder], config: Config) -> list[NamedSet]:
    """The validation set in parts, then the sources that it lacks, and then the further sets."""
    whole = open_samples(order, config, "validation")
    sets = [NamedSet("synthetic", whole, True)] * config.data.synthetic
    if not config.data.synthetic:
        draw, drawn, others = order.held_out["validation"], defaultdict(list), defaultdict(list)
        for number in range(draw.size):
            stream = order.streams[draw.streams[draw.blend.locate(number)[0]]]
            drawn[stream.name or stream.label].append(number)
        sets = [NamedSet(name, Subset(whole, numbers), True) for name, numbers in drawn.items()]
        for stream in order.streams:
            if stream.extents and stream.name and stream.name not in drawn:
                others[stream.name].append(stream)
        sources = {source.prefix: source for source in order.sources}
        most = max(1, draw.size // _LATECOMER_SHARE)
        further = {name: _drawn_from(streams, sources, draw, most) for name, streams in others.items()} | further
    sets += [NamedSet(name, StoredSamples(own, config, "validation"), False) for name, own in further.items()]
    return [one for one in sets if one.samples.epoch_size]


def sets_of_files(further: dict[str, DataOrder], config: Config) -> list[NamedSet]:
    """For an evaluation on these alone, which then make up its loss."""
    return [NamedSet(name, StoredSamples(order, config, "validation"), True) for name, order in further.items()]
