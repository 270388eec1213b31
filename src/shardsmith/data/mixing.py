"""From today's sources to a data order, for a new run or for one that goes on with another mix."""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from shardsmith.config.settings import Config
from shardsmith.data.kinship import as_known, shares_text
from shardsmith.data.naming import with_distinct_names
from shardsmith.data.order import DataOrder, Draw, Phase
from shardsmith.data.reading import is_unchanged
from shardsmith.data.shuffling import Blend, in_units
from shardsmith.data.source import Origin, Source
from shardsmith.data.sources import mix_digest, too_little_text
from shardsmith.data.streams import Extent, Split, Stream, joined, split_ends
from shardsmith.errors import InputError, some_of

log = logging.getLogger(__name__)

HELD_OUT: tuple[Split, ...] = ("validation", "test")
# A file, or an entry's smaller files, become a stream with this many samples. Each stream wastes part of one.
_FILE_WINDOWS, _ENTRY_WINDOWS = 64, 16
_MOST_STREAMS = 10_000  # of one source


class _File(NamedTuple):
    digest: str
    extent: Extent
    group: int
    origin: Origin

    @property
    def num_tokens(self) -> int:
        return self.extent.end - self.extent.start


def _files(source: Source) -> Iterator[_File]:
    start = 0
    for part, origin in zip(source.parts, source.origins, strict=True):
        if part.num_tokens:
            yield _File(part.digest, Extent(source.prefix, start, start + part.num_tokens), source.group, origin)
        start += part.num_tokens


def _name(files: list[_File]) -> str:
    return "+".join(dict.fromkeys(file.origin.name for file in files))


def _bundles(files: list[_File], seq_len: int) -> Iterator[tuple[str, list[_File]]]:
    """Of one source. The finer they are, the more can later be reweighted or removed alone."""
    least = max(_FILE_WINDOWS * seq_len, sum(file.num_tokens for file in files) // _MOST_STREAMS)
    by_entry = defaultdict(list)
    for file in files:
        if file.num_tokens >= least:
            yield file.origin.file, [file]
        else:
            by_entry[file.origin.entry].append(file)
    pools: dict[object, list[_File]] = defaultdict(list)
    for entry, members in by_entry.items():
        pools[sum(file.num_tokens for file in members) >= _ENTRY_WINDOWS * seq_len and entry] += members
    for members in pools.values():
        yield some_of([file.origin.file for file in members]), members


class _Roster:
    """The run's streams, with those of today's sources that are new to it."""

    def __init__(self, order: DataOrder, sources: list[Source]) -> None:
        sources = with_distinct_names(sources, order)
        self.streams: list[Stream] = []
        self.groups: dict[int, set[int]] = {}  # of each stream that is among today's sources
        self._sources, self._files, self._claimed = sources, defaultdict(list), set[Extent]()
        for file in (file for source in sources for file in _files(source)):
            self._files[file.digest].append(file)
        self._earlier = {source.prefix: source for source in order.sources}
        today, known = {source.prefix: source for source in sources}, {one for s in order.streams for one in s.parts}
        new = {file.origin.path: file for digest in self._files.keys() - known for file in self._files[digest] if known}
        self.edited: dict[int, str] = {}  # streams whose text is now in a new file at their path
        for stream in order.streams:
            if all(digest in self._files for digest in stream.parts):
                self._add(stream, [self._claim(digest) for digest in stream.parts])
                continue
            needed = {prefix for prefix, _, _ in stream.extents}
            is_there = today.keys().isdisjoint(needed) and all(is_unchanged(self._earlier[prefix]) for prefix in needed)
            if successor := stream.extents and new.get(stream.path):
                old = stream.extents[0]
                if not is_there or shares_text(
                    self._earlier[old.prefix], old, today[successor.extent.prefix], successor.extent
                ):
                    self.edited[len(self.streams)] = successor.origin.file
            self.streams.append(stream if is_there and not successor else stream.model_copy(update={"extents": []}))

    def _claim(self, digest: str) -> _File:
        """Of files with equal tokens, each stream gets its own while there are enough."""
        file = next((one for one in self._files[digest] if one.extent not in self._claimed), self._files[digest][0])
        self._claimed.add(file.extent)
        return file

    def _add(self, stream: Stream, files: list[_File]) -> None:
        self.groups[len(self.streams)] = {file.group for file in files}
        extents = stream.arranged(joined(file.extent for file in files))
        found = {"extents": extents, "path": files[0].origin.path, "name": _name(files)}
        self.streams.append(stream.model_copy(update=found))

    def refuse_to_repeat(self, number: int, seq_len: int) -> None:
        """For a stream that has been trained on. Its position means nothing for a part of it."""
        stream = self.streams[number]
        if name := self.edited.get(number):
            raise InputError(
                f"{name} has been edited, or is read in another way, so its samples would repeat. Put it back, and add "
                "new documents at its end or in another file. To start it anew, give it another name."
            )
        present = [self._files[digest][0] for digest in stream.parts if digest in self._files]
        if number in self.groups:
            change = "giving them different weights" if len(self.groups[number]) > 1 else None
        else:
            again = sum(file.num_tokens for file in present if file.extent not in self._claimed)
            is_much = again > max(seq_len, stream.sections * stream.ends[-1] // 100)
            change = "removing or editing some of them" if is_much else None
        if change:
            raise InputError(
                f"This run reads {stream.label} as one stream, so {change} would repeat samples. Keep them as they "
                "were, or remove them all. To start them anew, join them into one file."
            )

    def take_new(self, config: Config) -> None:
        data = config.data
        for source in self._sources:
            new = [file for file in _files(source) if file.extent not in self._claimed]
            for label, files in _bundles(new, data.seq_len):
                cut = Stream.cut(sum(file.num_tokens for file in files), data.split, data.seq_len)
                named = {"label": label, "parts": [file.digest for file in files], "key": len(self.streams)}
                if (stream := Stream.model_validate(named | cut | {"extents": []})).num_windows("train", data.seq_len):
                    self._add(stream, files)
                else:
                    log.info("Left out until there is enough for a sample: %s", label)

    def units(self, config: Config) -> list[int]:
        """Within a group, streams count by their samples, so that their epochs end together."""
        sizes = {number: self.streams[number].num_windows("train", config.data.seq_len) for number in self.groups}
        weights, totals = defaultdict[int, float](float), defaultdict[int, int](int)
        for number, size in sizes.items():
            totals[min(self.groups[number])] += size
        for source in [source for source in self._sources if source.weight]:
            weights[source.group] += source.weight
            if not totals[source.group]:
                raise too_little_text(config, f"{source.label} has no run of that many for training")
        shares = [0.0] * len(self.streams)
        for number, group in ((number, min(self.groups[number])) for number in sizes if sizes[number]):
            shares[number] = weights[group] * sizes[number] / totals[group]
        return in_units(shares) if len(weights) > 1 else [sizes[n] if share else 0 for n, share in enumerate(shares)]

    def sources(self) -> list[Source]:
        today = {source.prefix: source for source in self._sources}
        needed = {prefix for stream in self.streams for prefix, _, _ in stream.extents} - today.keys()
        return [*today.values(), *(self._earlier[prefix] for prefix in sorted(needed))]


def _draw(order: DataOrder, split: Split, config: Config) -> Draw:
    """By the run's first mix, as far as each stream's held-out samples reach, with at least one of each if all fit."""
    seq_len, counts = config.data.seq_len, [0] * len(order.streams)
    room = [stream.num_windows(split, seq_len) * bool(stream.extents) for stream in order.streams]
    mixes = ([*phase.units, *counts][: len(room)] for phase in order.phases)
    units = next((mix for mix in mixes if any(map(min, mix, room))), counts)
    room = [size * bool(weight) for size, weight in zip(room, units, strict=True)]
    size = min(sum(room), config.run.eval_batches * config.train.global_batch)
    if sum(map(bool, room)) <= size:
        counts = [min(1, one) for one in room]
    while wanted := size - sum(counts):
        more = Blend([weight * (count < most) for weight, count, most in zip(units, counts, room, strict=True)])
        counts = [min(most, count + n) for most, count, n in zip(room, counts, more.counts(wanted), strict=True)]
    streams = [number for number, count in enumerate(counts) if count]
    return Draw(size=size, seq_len=seq_len, seed=config.train.seed, streams=streams, units=[counts[n] for n in streams])


def lost_held_out(order: DataOrder) -> list[str]:
    """The streams that a held-out set draws on, and whose tokens are gone."""
    drawn = {number for draw in order.held_out.values() for number in draw.streams}
    return [order.streams[number].label for number in sorted(drawn) if not order.streams[number].extents]


def relocated(order: DataOrder, sources: list[Source]) -> DataOrder:
    """The same order, with its streams where these sources have them."""
    roster = _Roster(order, as_known(sources, order))
    return order.model_copy(update={"sources": roster.sources(), "streams": roster.streams})


def edited_files(order: DataOrder, sources: list[Source]) -> list[str]:
    """Return the files among these sources that hold text of the order's, but no longer as the same tokens."""
    return list(_Roster(order, as_known(sources, order)).edited.values())


def continued(order: DataOrder, sources: list[Source], config: Config, first_sample: int = 0) -> DataOrder:
    """`order` up to this sample, and from there the config's mix. The held-out sets are left as they are."""
    sources = as_known(sources, order)
    roster, mix = _Roster(order, sources), mix_digest(sources) if sources else "synthetic"
    last = order.phases[-1] if order.phases else None
    if last and (mix, config.data.seq_len) == (order.mix, last.seq_len):
        units = last.units
    else:
        for number, at in enumerate(order.positions_at(first_sample) if mix != order.mix else []):
            if at.round or at.taken:
                roster.refuse_to_repeat(number, config.data.seq_len)
        roster.take_new(config)
        units = roster.units(config)
    order = order.model_copy(update={"mix": mix, "sources": roster.sources(), "streams": roster.streams})
    like = Phase(first_sample=0, seq_len=config.data.seq_len, seed=config.train.seed, units=units)
    return order.going_on(like, first_sample)


def with_held_out(order: DataOrder, config: Config) -> DataOrder:
    return order.model_copy(update={"held_out": {split: _draw(order, split, config) for split in HELD_OUT}})


def new_order(sources: list[Source], config: Config) -> DataOrder:
    return with_held_out(continued(DataOrder(), sources, config), config)


def plain_order(sources: list[Source], config: Config) -> DataOrder:
    """Each source is one stream, held out at its end and shuffled window by window. Trials read this one."""
    seq_len, seed = config.data.seq_len, config.train.seed
    streams = [
        Stream(
            label=source.label,
            name=_name(list(_files(source))),
            path=source.origins[0].path,
            parts=[file.digest for file in _files(source)],
            extents=[Extent(source.prefix, 0, source.num_tokens)],
            key=number,
            sections=1,
            ends=split_ends(source.num_tokens, config.data.split),
            block_windows=1,
        )
        for number, source in enumerate(sources)
    ]
    order = DataOrder(sources=sources, streams=streams)
    for split in HELD_OUT:
        sizes = {number: stream.num_windows(split, seq_len) for number, stream in enumerate(streams)}
        sizes = {number: size for number, size in sizes.items() if size and sources[number].weight}
        size = min(sum(sizes.values()), config.run.eval_batches * config.train.global_batch)
        units = in_units([sources[number].weight for number in sizes])
        order.held_out[split] = Draw(size=size, seq_len=seq_len, seed=seed, streams=list(sizes), units=units)
    units = in_units([source.weight for source in sources])
    return order.going_on(Phase(first_sample=0, seq_len=seq_len, seed=seed, units=units), 0)
