"""The data order of a run that starts afresh from another's weights. It must not validate on what those have seen."""

from bisect import bisect
from collections import defaultdict
from itertools import accumulate
from typing import get_args

from shardsmith.config.settings import Config
from shardsmith.data.kinship import as_known
from shardsmith.data.mixing import continued, edited_files, with_held_out
from shardsmith.data.order import DataOrder
from shardsmith.data.source import Source
from shardsmith.data.streams import Split, Stream
from shardsmith.errors import InputError, some_of

_WITHOUT_VALIDATION = "set data.split=[1] and validate on data.validation_paths"


def inherited_order(parent: DataOrder, sources: list[Source], config: Config) -> DataOrder:
    """Begin all data anew, with the tokens that the parent held out for the data that the two runs share."""
    validates = any(config.data.split[1:])
    if validates and (edited := edited_files(parent, sources)):
        raise InputError(
            f"{some_of(edited)} has been edited since the parent trained on it, or is read in another way, so this run "
            f"would validate on the parent's training text. Read it as the parent did, or {_WITHOUT_VALIDATION}. If "
            "it is other text, give it another name."
        )
    sources = as_known(sources, parent)
    streams = _streams(parent, sources, config.data.seq_len) if validates else []
    return with_held_out(continued(DataOrder(streams=streams), sources, config), config)


def _streams(parent: DataOrder, sources: list[Source], seq_len: int) -> list[Stream]:
    """Return the parent's streams, divided where today's sources have only some of their files or weigh them apart.

    Those of data that this run lacks are kept too, for a later stage or a branch of this run that has it.
    """
    sizes = {part.digest: part.num_tokens for source in [*parent.sources, *sources] for part in source.parts}
    group_of = {part.digest: source.group for source in sources for part in source.parts}
    streams: list[Stream] = []
    to_divide: list[Stream] = []
    for stream in parent.streams:
        groups = {group_of.get(digest) for digest in stream.parts}
        is_whole = len(groups) == 1 and (groups == {None} or stream.num_windows("train", seq_len))
        (streams if is_whole else to_divide).append(stream)
    placed = {digest for stream in streams for digest in stream.parts}
    for stream in to_divide:
        by_group = defaultdict(list)
        for number, digest in enumerate(stream.parts):
            if digest not in placed:
                by_group[group_of.get(digest)].append(number)
        if by_group.keys() <= {None}:
            continue
        if not sizes.keys() >= set(stream.parts):
            problem = f"The parent read {stream.label} as one stream, and some of those files are no longer on record"
            raise InputError(
                f"{problem}, so its held-out tokens are not known. Name them all, or {_WITHOUT_VALIDATION}."
            )
        streams += [_of_some_files(stream, numbers, sizes) for numbers in by_group.values()]
        placed.update(stream.parts)
    return [
        stream.model_copy(update={"key": number, "name": "", "extents": []}) for number, stream in enumerate(streams)
    ]


def _of_some_files(stream: Stream, numbers: list[int], sizes: dict[str, int]) -> Stream:
    """Make a stream of the files with these numbers, in which every token is in the split that it was in.

    It has one section, for which each split's pieces are laid end to end.
    """
    old_starts = [0, *accumulate(sizes[digest] for digest in stream.parts)]
    parts = [stream.parts[number] for number in numbers]
    new_starts = dict(zip(numbers, accumulate((sizes[digest] for digest in parts), initial=0), strict=False))
    arrangement = []
    ends = []
    for split in get_args(Split):
        for start, end in stream.ranges(split):
            while start < end:
                file = bisect(old_starts, start) - 1
                stop = min(end, old_starts[file + 1])
                if file in new_starts:
                    shift = new_starts[file] - old_starts[file]
                    arrangement.append((start + shift, stop + shift))
                start = stop
        ends.append(sum(end - start for start, end in arrangement))
    label = stream.label if len(parts) == len(stream.parts) else f"part of {stream.label}"
    changes = {"label": label, "parts": parts, "sections": 1, "ends": ends, "block_windows": 1}
    return stream.model_copy(update=changes | {"arrangement": arrangement})
