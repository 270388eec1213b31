"""Builds a data order from the current sources, for a new run or for a run that goes on with another mix.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.

`new_order` begins a run. `continued` serves a resume or a new stage, and may add streams and a phase. `relocated` only
finds the tokens again, for commands that look at a run. `plain_order` is for trials and rehearsals.
"""

from shardsmith.config.settings import Config
from shardsmith.data.conversation_streams import whole_source_stream
from shardsmith.data.order import AnyStream, DataOrder, Draw, Phase
from shardsmith.data.packing_checks import refuse_unusable
from shardsmith.data.reconciliation import reconcile_sources
from shardsmith.data.roster import Roster, files_of, stream_name
from shardsmith.data.shuffling import Blend, in_units
from shardsmith.data.source import Source
from shardsmith.data.sources import mix_digest
from shardsmith.data.streams import Extent, Split, Stream, split_ends

_HELD_OUT_SPLITS: tuple[Split, ...] = ("validation", "test")


def new_order(sources: list[Source], config: Config) -> DataOrder:
    """Make the order of a run that starts at its first sample."""
    return with_held_out(continued(DataOrder(), sources, config), config)


def continued(order: DataOrder, sources: list[Source], config: Config, first_sample: int = 0) -> DataOrder:
    """Return an order that is `order` up to `first_sample`, and has the config's mix from there on.

    The held-out sets are left as they are.
    """
    seq_len = config.data.seq_len
    sources = reconcile_sources(sources, order)
    roster = Roster(order, sources)
    mix = mix_digest(sources) if sources else "synthetic"

    if mix != order.mix:
        for number, position in enumerate(order.positions_at(first_sample)):
            if position.has_moved:
                roster.refuse_to_repeat(number, seq_len)
    if order.phases and mix == order.mix and seq_len == order.phases[-1].seq_len:
        # Nothing that the weights depend on has changed, so the last phase's weights stay as they are.
        units = order.phases[-1].units
    else:
        roster.add_new_streams(config)
        units = roster.units(config)

    order = order.model_copy(update={"mix": mix, "sources": roster.sources(), "streams": roster.streams})
    # Only the template's length, seed and weights are used. `continued_from` works out the rest.
    template = Phase(first_sample=0, seq_len=seq_len, seed=config.train.seed, units=units)
    return order.continued_from(template, first_sample)


def relocated(order: DataOrder, sources: list[Source]) -> DataOrder:
    """Return the same order, with its streams read from wherever these sources have their tokens."""
    roster = Roster(order, reconcile_sources(sources, order))
    return order.model_copy(update={"sources": roster.sources(), "streams": roster.streams})


def edited_files(order: DataOrder, sources: list[Source]) -> list[str]:
    """Return the files among these sources that hold text of the order's, but no longer as the same tokens."""
    roster = Roster(order, reconcile_sources(sources, order))
    return list(roster.edited.values())


def with_held_out(order: DataOrder, config: Config) -> DataOrder:
    """Return the order with its validation and test sets drawn anew."""
    draws = {split: _draw_held_out(order, split, config) for split in _HELD_OUT_SPLITS}
    return order.model_copy(update={"held_out": draws})


def lost_held_out(order: DataOrder) -> list[str]:
    """Return the labels of the streams that a held-out set draws on, and whose tokens are gone."""
    drawn = {number for draw in order.held_out.values() for number in draw.streams}
    streams = [order.streams[number] for number in sorted(drawn)]
    return [stream.label for stream in streams if not stream.extents]


def _max_held_out_samples(config: Config) -> int:
    return config.run.eval_batches * config.train.global_batch


def _draw_held_out(order: DataOrder, split: Split, config: Config) -> Draw:
    """Choose how many held-out samples each stream gives: by the run's first mix, as far as its samples reach.

    Going by the first mix keeps the set from following later changes of the weights. A stream whose tokens are gone
    gives no samples. The draw's `units` are exact counts of samples, so none is repeated.
    """
    seq_len = config.data.seq_len
    available = [stream.num_windows(split, seq_len) if stream.extents else 0 for stream in order.streams]
    units = _first_usable_mix(order.phases, available)
    limits = [samples if weight else 0 for samples, weight in zip(available, units, strict=True)]
    size = min(sum(limits), _max_held_out_samples(config))
    counts = _apportion(size, units, limits)
    streams = [number for number, count in enumerate(counts) if count]
    return Draw(
        size=size,
        seq_len=seq_len,
        seed=config.train.seed,
        streams=streams,
        units=[counts[number] for number in streams],
    )


def _first_usable_mix(phases: list[Phase], available: list[int]) -> list[int]:
    """Return every stream's weight in the first phase that draws on a stream with `available` samples, or zeros."""
    zeros = [0] * len(available)
    for phase in phases:
        units = (phase.units + zeros)[: len(available)]  # streams that joined later have no weight in this phase
        if any(weight and samples for weight, samples in zip(units, available, strict=True)):
            return units
    return zeros


def _apportion(total: int, units: list[int], limits: list[int]) -> list[int]:
    """Divide `total` samples among streams by their weights, giving none more than its limit.

    Each stream gets at least one, if there are enough for all. What a full stream cannot take goes to the others.
    """
    counts = [min(1, limit) for limit in limits]
    if sum(counts) > total:
        counts = [0] * len(limits)
    while remaining := total - sum(counts):
        open_units = [weight if counts[number] < limits[number] else 0 for number, weight in enumerate(units)]
        for number, extra in enumerate(Blend(open_units).counts(remaining)):
            counts[number] = min(limits[number], counts[number] + extra)
    return counts


def plain_order(sources: list[Source], config: Config) -> DataOrder:
    """Make the simple order that trials read.

    Each source is one stream, which is held out at its end and shuffled window by window. Conversations are
    held out and packed as in a run.
    """
    streams = [_plain_stream(source, key, config.data.split) for key, source in enumerate(sources)]
    order = DataOrder(sources=sources, streams=streams)
    for split in _HELD_OUT_SPLITS:
        order.held_out[split] = _plain_draw(sources, order.streams, split, config)
    weights = []
    for source, stream in zip(sources, order.streams, strict=True):
        is_unusable = source.has_conversations and not stream.num_windows("train", config.data.seq_len)
        weights.append(0 if is_unusable else source.weight)
    if sources and not any(weights):
        refuse_unusable(sources, config)
    units = in_units(weights)
    template = Phase(first_sample=0, seq_len=config.data.seq_len, seed=config.train.seed, units=units)
    return order.continued_from(template, first_sample=0)


def _plain_stream(source: Source, key: int, split: list[float]) -> AnyStream:
    """Make one stream of a whole source, with one section and one window to a block."""
    files = files_of(source)
    if source.has_conversations:
        return whole_source_stream(source, key, split).model_copy(update={"name": stream_name(files)})
    return Stream(
        label=source.label,
        name=stream_name(files),
        path=source.origins[0].path,
        parts=[file.digest for file in files],
        extents=[Extent(prefix=source.prefix, start=0, end=source.num_tokens)],
        key=key,
        sections=1,
        ends=split_ends(source.num_tokens, split),
        block_windows=1,
    )


def _plain_draw(sources: list[Source], streams: list[AnyStream], split: Split, config: Config) -> Draw:
    """Draw a held-out set by the sources' weights alone, even if a small source then repeats its samples."""
    sizes = {}  # by the number of the source and its stream
    for number, stream in enumerate(streams):
        size = stream.num_windows(split, config.data.seq_len)
        if size and sources[number].weight:
            sizes[number] = size
    return Draw(
        size=min(sum(sizes.values()), _max_held_out_samples(config)),
        seq_len=config.data.seq_len,
        seed=config.train.seed,
        streams=list(sizes),
        units=in_units([sources[number].weight for number in sizes]),
    )
