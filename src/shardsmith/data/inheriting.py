"""Builds the data order of a run that starts afresh from a parent run's weights.

Such a run must not validate on tokens that the parent trained on, so it takes over the parent's splits.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.
"""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any

from shardsmith.config.settings import Config
from shardsmith.data.conversation_streams import ConversationStream
from shardsmith.data.mixing import continued, edited_files, with_held_out
from shardsmith.data.order import AnyStream, DataOrder
from shardsmith.data.reconciliation import reconcile_sources
from shardsmith.data.source import Source
from shardsmith.data.streams import SPLITS, Stream
from shardsmith.errors import InputError, some_of

_NO_SPLIT_REMEDY = "set data.split=[1] and validate on data.validation_paths"


def inherited_order(parent: DataOrder, sources: list[Source], config: Config) -> DataOrder:
    """Begin all data anew, holding out the tokens that the parent held out in the data that the two runs share."""
    holds_out = any(config.data.split[1:])
    if holds_out and (edited := edited_files(parent, sources)):
        raise InputError(
            f"{some_of(edited)} has been edited since the parent trained on it, or is read in another way, so this run "
            f"would validate on the parent's training text. Read it as the parent did, or {_NO_SPLIT_REMEDY}. If "
            "it is other text, give it another name."
        )
    sources = reconcile_sources(sources, parent)
    streams = _inherited_streams(parent, sources, config.data.seq_len) if holds_out else []
    order = continued(DataOrder(streams=streams), sources, config)
    return with_held_out(order, config)


def _inherited_streams(parent: DataOrder, sources: list[Source], seq_len: int) -> list[AnyStream]:
    """Return the parent's streams, divided where this run has only some of their files or weighs them apart.

    The streams of data that this run lacks are kept too, for a later stage or a branch of this run that has it.
    """
    group_of = {part.digest: source.group for source in sources for part in source.parts}
    streams: list[AnyStream] = []
    to_divide: list[AnyStream] = []
    for stream in parent.streams:
        if _can_stay_whole(stream, group_of, seq_len):
            streams.append(stream)
        else:
            to_divide.append(stream)

    sizes = {part.digest: part.num_tokens for source in [*parent.sources, *sources] for part in source.parts}
    placed = {digest for stream in streams for digest in stream.parts}
    for stream in to_divide:
        if substreams := _divided_by_group(stream, group_of, sizes, placed):
            streams += substreams
            placed.update(stream.parts)
    # The names and extents are the parent's. `Roster` finds this run's own, by the digests.
    return [stream.model_copy(update={"key": key, "name": "", "extents": []}) for key, stream in enumerate(streams)]


def _can_stay_whole(stream: AnyStream, group_of: dict[str, int], seq_len: int) -> bool:
    """Say whether this run lacks all of a stream's files, or has them under one weight with room for a sample."""
    groups = {group_of.get(digest) for digest in stream.parts}
    if groups == {None}:
        return True
    if isinstance(stream, ConversationStream):  # which has no sections that could be too short
        return len(groups) == 1
    return len(groups) == 1 and stream.num_windows("train", seq_len) > 0


def _divided_by_group(
    stream: AnyStream, group_of: dict[str, int], sizes: dict[str, int], placed: set[str]
) -> list[AnyStream]:
    """Divide those of a stream's files that are not yet `placed` into a stream for each weight group.

    The files that this run lacks form one more stream. Nothing is returned if this run has none of the files.
    `group_of`, `sizes` (in tokens) and `placed` all go by the files' digests.
    """
    numbers_by_group = defaultdict(list)
    for number, digest in enumerate(stream.parts):
        if digest not in placed:
            numbers_by_group[group_of.get(digest)].append(number)
    if all(group is None for group in numbers_by_group):
        return []
    if isinstance(stream, ConversationStream):
        return [_conversation_substream(stream, numbers) for numbers in numbers_by_group.values()]
    if any(digest not in sizes for digest in stream.parts):
        raise InputError(
            f"The parent read {stream.label} as one stream, and some of those files are no longer on record, "
            f"so its held-out tokens are not known. Name them all, or {_NO_SPLIT_REMEDY}."
        )
    return [_substream(stream, numbers, sizes) for numbers in numbers_by_group.values()]


def _files_of_substream(stream: AnyStream, file_numbers: list[int]) -> dict[str, Any]:
    """Return the `label` and the `parts` of a stream of some of a stream's files."""
    has_all_files = len(file_numbers) == len(stream.parts)
    return {
        "label": stream.label if has_all_files else f"part of {stream.label}",
        "parts": [stream.parts[number] for number in file_numbers],
    }


def _conversation_substream(stream: ConversationStream, file_numbers: list[int]) -> ConversationStream:
    """Make a stream of some of a stream's files. What a file holds out does not depend on the others."""
    part_tokens = [stream.part_tokens[number] for number in file_numbers]
    return stream.model_copy(update=_files_of_substream(stream, file_numbers) | {"part_tokens": part_tokens})


def _substream(stream: Stream, file_numbers: list[int], sizes: dict[str, int]) -> Stream:
    """Make a stream of some of a stream's files, in which every token is in the split that it was in.

    The new stream has one section, for which each split's pieces are laid end to end.

    For example, the two sections `train1 valid1 train2 valid2` become `train1 train2 valid1 valid2`. The stream's
    `arrangement` records that order. `file_numbers` are indices into `stream.parts`.
    """
    old_starts = [0, *accumulate(sizes[digest] for digest in stream.parts)]
    shifts = {}  # by a file's number: how far its tokens move when the other files are taken out
    new_start = 0
    for number in file_numbers:
        shifts[number] = new_start - old_starts[number]
        new_start += sizes[stream.parts[number]]

    arrangement = []
    ends = []
    for split in SPLITS:
        for number, start, end in _cut_at_files(stream.ranges(split), old_starts):
            if number in shifts:
                arrangement.append((start + shifts[number], end + shifts[number]))
        ends.append(sum(end - start for start, end in arrangement))

    division = {"sections": 1, "ends": ends, "block_windows": 1, "arrangement": arrangement}
    return stream.model_copy(update=_files_of_substream(stream, file_numbers) | division)


def _cut_at_files(ranges: list[tuple[int, int]], file_starts: list[int]) -> Iterator[tuple[int, int, int]]:
    """Cut ranges of tokens where files meet. Yield each piece as its file's number, its start and its end."""
    for start, end in ranges:
        while start < end:
            number = bisect(file_starts, start) - 1
            piece_end = min(end, file_starts[number + 1])
            yield number, start, piece_end
            start = piece_end
