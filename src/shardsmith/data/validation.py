"""Builds the sets of samples that a run is validated on, each under the name by which its loss is reported.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.

There are three kinds of sets. The run's own validation set is the order's `Draw`, which is divided by source, and alone
makes up `val_loss`. An *undrawn* source, which has no sample in that draw, gets a small set of its own. The *further*
sets are those of `data.validation_paths`. Each set of the last two kinds is a `DataOrder` without phases.
"""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from shardsmith.config.settings import Config
from shardsmith.data.conversation_streams import whole_source_stream
from shardsmith.data.listing import match_held_out
from shardsmith.data.order import AnyStream, DataOrder, Draw
from shardsmith.data.packing_checks import check_conversations
from shardsmith.data.samples import Samples, StoredSamples, open_samples
from shardsmith.data.source import Source, recorded_chat_format
from shardsmith.data.sources import checked_sources
from shardsmith.data.streams import Extent, Stream
from shardsmith.data.targets import Sample
from shardsmith.errors import InputError

log = logging.getLogger(__name__)

_UNDRAWN_SET_DIVISOR = 4  # a source that the validation set lacks gets a set this many times smaller


class Subset:
    """The samples with some of the numbers of a larger set, numbered anew from 0."""

    def __init__(self, samples: Samples, numbers: Sequence[int]) -> None:
        self._samples = samples
        self._numbers = numbers
        self.epoch_size = len(numbers)
        self.has_conversations = samples.has_conversations

    def read(self, number: int) -> Sample:
        """Return a sample. Numbers past the end wrap round, since they only fill up a batch."""
        return self._samples.read(self._numbers[number % self.epoch_size])


class NamedSet(NamedTuple):
    """Validation samples whose loss is reported under one name."""

    name: str
    samples: Samples
    is_in_val_loss: bool  # they also count towards the overall validation loss


def _validation_order(
    streams: list[AnyStream], sources: Mapping[str, Source], seq_len: int, seed: int, max_samples: int
) -> DataOrder:
    """Make an order with a validation set of these streams alone, each by its size. `sources` are by their prefixes."""
    sizes = {number: stream.num_windows("validation", seq_len) for number, stream in enumerate(streams)}
    sizes = {number: size for number, size in sizes.items() if size}
    draw = Draw(
        size=min(max_samples, sum(sizes.values())),
        seq_len=seq_len,
        seed=seed,
        streams=list(sizes),
        units=list(sizes.values()),
    )
    prefixes = dict.fromkeys(extent.prefix for stream in streams for extent in stream.extents)
    return DataOrder(sources=[sources[prefix] for prefix in prefixes], streams=streams, held_out={"validation": draw})


def set_of_files(name: str, paths: list[str], config: Config, most: int) -> DataOrder:
    """Make an order whose validation set draws at most `most` samples from all the tokens of some files."""
    sources = checked_sources(match_held_out(name, paths, config.data), config, is_held_out=True)
    check_conversations(sources, config, is_held_out=True)
    streams = [_all_validation_stream(source, key) for key, source in enumerate(sources)]
    sources_by_prefix = {source.prefix: source for source in sources}
    order = _validation_order(streams, sources_by_prefix, seq_len=config.data.seq_len, seed=0, max_samples=most)
    if not order.held_out["validation"].size:
        tokens = max(source.num_tokens for source in sources)
        raise config.blame(
            "data.seq_len", f"is too long for {name}, which has {tokens:,} tokens. Shorten it, or add text."
        )
    return order


def _all_validation_stream(source: Source, key: int) -> AnyStream:
    """Make a stream whose validation split is a whole source."""
    if source.has_conversations:
        return whole_source_stream(source, key, split=[0, 1])
    return Stream(
        label=source.label,
        parts=[part.digest for part in source.parts],
        extents=[Extent(prefix=source.prefix, start=0, end=source.num_tokens)],
        key=key,
        sections=1,
        ends=[0, source.num_tokens, source.num_tokens],
        block_windows=1,
    )


def further_sets(config: Config, order: DataOrder, most: int | None) -> dict[str, DataOrder]:
    """Open the sets of `data.validation_paths`, and check them against the training data in `order`.

    `most` is the limit on each set's samples that the run has had so far, or None if the run has not begun.
    """
    most = most or config.run.eval_batches * config.train.global_batch
    sets = {name: set_of_files(name, paths, config, most) for name, paths in config.data.validation_paths.items()}
    _refuse_overlap(sets, order.sources)
    warn_of_untrained_templates(sets, order.sources)
    if clashes := sets.keys() & {stream.name for stream in order.streams}:
        raise config.blame("data.validation_paths", f"uses the name of a source, {min(clashes)!r}. Choose another.")
    return sets


def warn_of_untrained_templates(sets: dict[str, DataOrder], training_sources: list[Source]) -> None:
    """Name each set whose conversations have another chat template than those that the run trains on."""
    trained = recorded_chat_format(training_sources)
    for name, order in sets.items():
        rendered = recorded_chat_format(order.sources)
        if trained and rendered and rendered.templates != trained.templates:
            log.warning("%s has another chat template than the training data. See data.chat_template.", name)


def _refuse_overlap(sets: dict[str, DataOrder], training_sources: list[Source]) -> None:
    """Refuse a validation set that has a file with the same tokens as a file that is trained on."""
    trained_labels = {}  # by a file's digest
    for source in training_sources:
        if source.weight:
            trained_labels.update({part.digest: source.label for part in source.parts if part.num_tokens})
    for name, order in sets.items():
        if copies := set(order.digests) & trained_labels.keys():
            label = trained_labels[copies.pop()]
            raise InputError(f"The validation set {name} has a copy of a file of {label}. Remove it from one.")


def named_sets(order: DataOrder, further: dict[str, DataOrder], config: Config) -> list[NamedSet]:
    """List all that a run validates on: the validation set by source, the sources that it lacks, and `further`."""
    validation_set = open_samples(order, config, "validation")
    if config.data.synthetic:
        sets = [NamedSet(name="synthetic", samples=validation_set, is_in_val_loss=True)]
    else:
        drawn = _sample_numbers_by_name(order)
        sets = [
            NamedSet(name=name, samples=Subset(validation_set, numbers), is_in_val_loss=True)
            for name, numbers in drawn.items()
        ]
        further = _orders_of_undrawn_sources(order, set(drawn)) | further
    sets += _open_sets(further, config, is_in_val_loss=False)
    return [named_set for named_set in sets if named_set.samples.epoch_size]


def _sample_numbers_by_name(order: DataOrder) -> dict[str, list[int]]:
    """Group the numbers of the validation set's samples by the names of their sources."""
    draw = order.held_out["validation"]
    numbers = defaultdict(list)
    for number in range(draw.size):
        place_in_draw, _ = draw.blend.locate(number)
        stream = order.streams[draw.streams[place_in_draw]]
        numbers[stream.name or stream.label].append(number)
    return numbers


def _orders_of_undrawn_sources(order: DataOrder, drawn_names: set[str]) -> dict[str, DataOrder]:
    """Make a small validation set for each source that the run's own set lacks, such as one that joined later."""
    undrawn = defaultdict(list)
    for stream in order.streams:
        if stream.extents and stream.name and stream.name not in drawn_names:
            undrawn[stream.name].append(stream)
    sources = {source.prefix: source for source in order.sources}
    draw = order.held_out["validation"]
    max_samples = max(1, draw.size // _UNDRAWN_SET_DIVISOR)
    return {
        name: _validation_order(streams, sources, seq_len=draw.seq_len, seed=draw.seed, max_samples=max_samples)
        for name, streams in undrawn.items()
    }


def sets_of_files(further: dict[str, DataOrder], config: Config) -> list[NamedSet]:
    """Open sets of files for an evaluation on those alone, so that they make up its overall loss."""
    return _open_sets(further, config, is_in_val_loss=True)


def _open_sets(orders: dict[str, DataOrder], config: Config, is_in_val_loss: bool) -> list[NamedSet]:
    """Open the validation set of each order, under that order's name."""
    return [
        NamedSet(name=name, samples=StoredSamples(order, config, "validation"), is_in_val_loss=is_in_val_loss)
        for name, order in orders.items()
    ]
