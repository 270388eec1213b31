"""Matches the files of the current sources to a run's streams, and makes new streams of the files that are new.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from shardsmith.config.settings import Config
from shardsmith.data.conversation_streams import ConversationStream, SourceBounds
from shardsmith.data.naming import with_distinct_names
from shardsmith.data.order import AnyStream, DataOrder, reading_from
from shardsmith.data.packing_checks import refuse_unusable
from shardsmith.data.reading import is_unchanged
from shardsmith.data.reconciliation import shares_text
from shardsmith.data.shuffling import in_units
from shardsmith.data.source import Origin, Source
from shardsmith.data.sources import too_little_text
from shardsmith.data.streams import Extent, Stream, join_adjacent
from shardsmith.errors import InputError, some_of

log = logging.getLogger(__name__)


class _Thresholds(NamedTuple):
    """The numbers of samples with which a file, or an entry's smaller files together, become a stream."""

    file_windows: int
    entry_windows: int


# Each stream wastes part of a sample. With conversations that part is padding, which is computed, and few pack badly.
_FOR_TEXT = _Thresholds(file_windows=64, entry_windows=16)
_FOR_CONVERSATIONS = _Thresholds(file_windows=512, entry_windows=64)
_MAX_STREAMS_PER_SOURCE = 10_000
_REPEATABLE_PERCENT = 1  # of a stream's tokens, this much may be read again when its other files are gone


class SourceFile(NamedTuple):
    """The tokens of one file, and where they lie in a current source."""

    digest: str
    extent: Extent
    group: int  # the source's weight group
    origin: Origin

    @property
    def num_tokens(self) -> int:
        return self.extent.end - self.extent.start


def files_of(source: Source) -> list[SourceFile]:
    """List those of a source's files that have any tokens."""
    files = []
    start = 0
    for part, origin in zip(source.parts, source.origins, strict=True):
        end = start + part.num_tokens
        if part.num_tokens:
            extent = Extent(prefix=source.prefix, start=start, end=end)
            files.append(SourceFile(digest=part.digest, extent=extent, group=source.group, origin=origin))
        start = end
    return files


def stream_name(files: list[SourceFile]) -> str:
    """Name a stream after the entries that its files came from, as in `web+books`."""
    return "+".join(dict.fromkeys(file.origin.name for file in files))


def _total_tokens(files: list[SourceFile]) -> int:
    return sum(file.num_tokens for file in files)


def _group_into_streams(
    files: list[SourceFile], seq_len: int, thresholds: _Thresholds
) -> Iterator[tuple[str, list[SourceFile]]]:
    """Group files of one kind and weight into streams, and yield each stream's label and files.

    Smaller groups let a later stage reweight or drop more of them separately. So a large file is a stream, the smaller
    files of an entry are one together, and only entries that are too small even for that share one.
    """
    min_file_tokens = max(thresholds.file_windows * seq_len, _total_tokens(files) // _MAX_STREAMS_PER_SOURCE)
    small_files = defaultdict(list)  # by entry
    for file in files:
        if file.num_tokens >= min_file_tokens:
            yield file.origin.file, [file]
        else:
            small_files[file.origin.entry].append(file)

    # The shared pool, under None, stands where its first entry does. A stream's place decides how it is shuffled.
    pools: dict[str | None, list[SourceFile]] = defaultdict(list)
    for entry, members in small_files.items():
        if _total_tokens(members) >= thresholds.entry_windows * seq_len:
            pools[entry] = members
        else:
            pools[None] += members
    for members in pools.values():
        yield some_of([file.origin.file for file in members]), members


class Roster:
    """All the streams that a run has had, each located in the current sources if those have its files.

    A stream's number is its index in `streams`, and never changes: new streams are only appended.

    Making a roster matches the order's streams to the current files. A stream is *current* if all its files are found,
    and *dropped* otherwise. `mixing.continued` then calls `refuse_to_repeat` for the streams that have been trained on,
    `add_new_streams` for the files that no stream has claimed, `units` for the new weights, and lastly `sources`.
    """

    def __init__(self, order: DataOrder, sources: list[Source]) -> None:
        self.streams: list[AnyStream] = []
        self.edited: dict[int, str] = {}  # by a stream's number: the file at its path, which holds an edit of its text
        self._groups: dict[int, set[int]] = {}  # by the number of a stream in the current sources: its files' groups
        self._claimed: set[Extent] = set()  # the current files that belong to a stream

        self._sources = with_distinct_names(sources, order)
        self._current = {source.prefix: source for source in self._sources}
        self._recorded = {source.prefix: source for source in order.sources}
        self._source_bounds = SourceBounds([*order.sources, *self._sources])  # a current source replaces a recorded one
        self._files: dict[str, list[SourceFile]] = {}  # by digest. Several files may have equal tokens
        for source in self._sources:
            for file in files_of(source):
                self._files.setdefault(file.digest, []).append(file)

        new_files = self._new_files_by_path(order)
        for stream in order.streams:
            if all(digest in self._files for digest in stream.parts):
                files = [self._claim(digest) for digest in stream.parts]
                self._add_current(self._located(stream, files), files)
            else:
                self._add_dropped(stream, new_files)

    def _new_files_by_path(self, order: DataOrder) -> dict[str, SourceFile]:
        """Return the current files whose tokens no stream has. A new run has no use for them, and gets none."""
        known = {digest for stream in order.streams for digest in stream.parts}
        if not known:
            return {}
        new_digests = [digest for digest in self._files if digest not in known]
        return {file.origin.path: file for digest in new_digests for file in self._files[digest]}

    def _claim(self, digest: str) -> SourceFile:
        """Take a file with this digest. Of files with equal tokens, each stream gets its own while there are enough."""
        copies = self._files[digest]
        file = next((copy for copy in copies if copy.extent not in self._claimed), copies[0])
        self._claimed.add(file.extent)
        return file

    def _located(self, stream: AnyStream, files: list[SourceFile]) -> AnyStream:
        """Return a copy of a stream that is read from these current files."""
        location = {
            "extents": stream.arranged(join_adjacent(file.extent for file in files)),
            "path": files[0].origin.path,
            "name": stream_name(files),
        }
        return reading_from([stream.model_copy(update=location)], self._source_bounds)[0]

    def _add_current(self, stream: AnyStream, files: list[SourceFile]) -> None:
        """Append a stream that has been `_located` in these files."""
        self._groups[len(self.streams)] = {file.group for file in files}
        self.streams.append(stream)

    def _add_dropped(self, stream: AnyStream, new_files: dict[str, SourceFile]) -> None:
        """Append a stream of which the current sources lack some files.

        The stream keeps its extents if its tokens still lie there and no new file has taken its path, so that its
        held-out samples can still be read.

        `new_files` are by their paths. A *successor* is a new file at the path of the stream's first file.
        """
        prefixes = {extent.prefix for extent in stream.extents}
        # A current source at the same prefix replaces the recorded one, in whose tokens the extents were counted.
        is_superseded = not prefixes.isdisjoint(self._current)
        is_readable = not is_superseded and all(is_unchanged(self._recorded[prefix]) for prefix in prefixes)
        successor = new_files.get(stream.path) if stream.extents else None
        # Where the old tokens cannot be read to compare them, a new file at the same path is taken for an edit.
        if successor and (not is_readable or self._shares_text(stream, successor)):
            self.edited[len(self.streams)] = successor.origin.file
        if successor or not is_readable:
            stream = stream.model_copy(update={"extents": []})
        self.streams.append(stream)

    def _shares_text(self, stream: AnyStream, successor: SourceFile) -> bool:
        """Say whether a new file holds much of the text with which a dropped stream begins.

        Conversations under another template count as the same, since short ones share no long run of tokens.
        """
        old = stream.extents[0]
        new = successor.extent
        old_source = self._recorded[old.prefix]
        new_source = self._current[new.prefix]
        if old_source.chat_format and new_source.chat_format and old_source.chat_format != new_source.chat_format:
            return True
        return shares_text(old_source, old, new_source, new)

    def refuse_to_repeat(self, number: int, seq_len: int) -> None:
        """Refuse a change of files that would repeat the samples of a stream that has been trained on.

        A stream's position means nothing for a part of the stream, so its files must stay or go together.
        """
        stream = self.streams[number]
        if name := self.edited.get(number):
            how = "in another way"
            if isinstance(stream, ConversationStream):
                how = "with another data.chat_template, data.loss_on or tokenizer"
            raise InputError(
                f"{name} has been edited, or is read {how}, so its samples would repeat. Put it back, and add new "
                "documents at its end or in another file. To start it anew, give it another name."
            )
        is_current = number in self._groups
        if is_current and len(self._groups[number]) > 1:
            change = "giving them different weights"
        elif not is_current and self._would_repeat_much(stream, seq_len):
            change = "removing or editing some of them"
        else:
            return
        raise InputError(
            f"This run reads {stream.label} as one stream, so {change} would repeat samples. Keep them as they "
            "were, or remove them all. To start them anew, join them into one file."
        )

    def _would_repeat_much(self, stream: AnyStream, seq_len: int) -> bool:
        """Say whether a dropped stream's remaining files, which would start anew, are more than a trifle."""
        remaining = [self._files[digest][0] for digest in stream.parts if digest in self._files]
        repeated_tokens = _total_tokens([file for file in remaining if file.extent not in self._claimed])
        if isinstance(stream, ConversationStream):  # none may repeat
            return repeated_tokens > 0
        return repeated_tokens > max(seq_len, stream.num_tokens * _REPEATABLE_PERCENT // 100)

    def add_new_streams(self, config: Config) -> None:
        """Make streams of the current files that belong to no stream yet."""
        data = config.data
        # These go by weight group, and not by source, so that small datasets are packed together.
        conversation_files: dict[int, list[SourceFile]] = defaultdict(list)
        for source in self._sources:
            unclaimed = [file for file in files_of(source) if file.extent not in self._claimed]
            if source.has_conversations:
                conversation_files[source.group] += unclaimed
                continue
            for label, files in _group_into_streams(unclaimed, data.seq_len, _FOR_TEXT):
                stream = Stream.new(
                    label=label,
                    parts=[file.digest for file in files],
                    key=len(self.streams),
                    num_tokens=_total_tokens(files),
                    split=data.split,
                    seq_len=data.seq_len,
                )
                self._add_new(stream, files, data.seq_len)

        for unclaimed in conversation_files.values():
            for label, files in _group_into_streams(unclaimed, data.seq_len, _FOR_CONVERSATIONS):
                conversations = ConversationStream(
                    label=label,
                    parts=[file.digest for file in files],
                    extents=[],
                    key=len(self.streams),
                    part_tokens=[file.num_tokens for file in files],
                    split=data.split,
                )
                self._add_new(conversations, files, data.seq_len)

    def _add_new(self, stream: AnyStream, files: list[SourceFile], seq_len: int) -> None:
        """Append a new stream of these files, if it has a training sample."""
        stream = self._located(stream, files)
        if stream.num_windows("train", seq_len):
            self._add_current(stream, files)
        else:
            log.info("Left out until there is enough for a sample: %s", stream.label)

    def units(self, config: Config) -> list[int]:
        """Return each stream's weight as an integer, which is 0 for a stream that is not in the current sources.

        Within a weight group, streams count by their samples, so that their epochs end together.
        """
        group_of = {number: min(groups) for number, groups in self._groups.items()}
        samples = {number: self.streams[number].num_windows("train", config.data.seq_len) for number in group_of}
        group_samples: dict[int, int] = defaultdict(int)
        for number, group in group_of.items():
            group_samples[group] += samples[number]
        group_weights = self._group_weights(group_samples, config)

        shares = [0.0] * len(self.streams)
        for number, group in group_of.items():
            if samples[number]:
                shares[number] = group_weights[group] * samples[number] / group_samples[group]
        if len(group_weights) > 1:
            return in_units(shares)
        # In a single group the counts of samples are the weights, with no rounding.
        return [samples[number] if share else 0 for number, share in enumerate(shares)]

    def _group_weights(self, group_samples: dict[int, int], config: Config) -> dict[int, float]:
        """Sum the weights of each group that has a weight or samples. Refuse a weight that has no samples."""
        weights = {group: 0.0 for group, samples in group_samples.items() if samples}
        for source in self._sources:
            if not source.weight:
                continue
            if source.group not in weights and source.has_conversations:
                refuse_unusable(self._sources, config)
            if source.group not in weights:
                raise too_little_text(config, f"{source.label} has no run of that many for training")
            weights[source.group] += source.weight
        return weights

    def sources(self) -> list[Source]:
        """Return the current sources, and then the recorded ones in which dropped streams still lie."""
        in_use = {extent.prefix for stream in self.streams for extent in stream.extents}
        dropped = [self._recorded[prefix] for prefix in sorted(in_use - self._current.keys())]
        return [*self._current.values(), *dropped]
