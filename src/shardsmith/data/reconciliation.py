"""Reconciles the current sources with those that a run has on record, by their content and not by their names.

The same tokens may have been packed into other files, and a file may have grown or been edited.

`data/__init__.py` defines the terms, such as entry, source, part, stream, digest and dropped.
"""

import mmap
from collections.abc import Callable

import numpy as np

from shardsmith.data.conversation_sources import range_digester
from shardsmith.data.order import DataOrder
from shardsmith.data.provenance import FilePart
from shardsmith.data.reading import reader_of
from shardsmith.data.source import Origin, Source
from shardsmith.data.streams import Extent

_MAX_COMPARED_PAIRS = 2500  # each pair is a missing file and a new one
_NUM_PROBES = 16
_PROBE_TOKENS = 32
_MIN_SHARE_OF_PROBES = 1 / 4  # that are found again, for two files to count as versions of one text


def reconcile_sources(sources: list[Source], order: DataOrder) -> list[Source]:
    """Divide the sources into the parts that the run first saw, so that their digests match those in its order.

    So text and the dataset that was prepared from it are the same data, and a file that has only grown is the part
    that the run knows, followed by a new one.
    """
    # First, a source with exactly the tokens of a recorded one takes over that one's division into parts.
    recorded_parts = {source.digest: source.parts for source in order.sources}
    sources = [_with_parts(source, recorded_parts.get(source.digest, source.parts)) for source in sources]

    # Then, a recorded part that is missing may be the beginning of a new file. Each such pair costs a digest, so the
    # search is skipped where there are too many.
    known = _parts_of(order.sources)
    current = _parts_of(sources)
    missing = known - current
    num_pairs = len(missing) * len(current - known)
    if not 0 < num_pairs <= _MAX_COMPARED_PAIRS:
        return sources
    return [_with_additions_apart(source, known, sorted(missing)) for source in sources]


def _parts_of(sources: list[Source]) -> set[FilePart]:
    return {part for source in sources for part in source.parts}


def _with_parts(source: Source, parts: list[FilePart]) -> Source:
    """Divide a source's tokens into other parts. Each takes the origin of the file in which it begins."""
    if parts == source.parts:
        return source
    file_ends = np.cumsum([part.num_tokens for part in source.parts])
    part_starts = np.cumsum([0, *(part.num_tokens for part in parts[:-1])])
    file_numbers = np.searchsorted(file_ends, part_starts, side="right")
    last_file = len(file_ends) - 1
    origins = [source.origins[min(number, last_file)] for number in file_numbers]
    return source.model_copy(update={"parts": parts, "origins": origins})


def _with_additions_apart(source: Source, known: set[FilePart], missing: list[FilePart]) -> Source:
    """Divide each file that begins with `missing` parts into those parts and what was appended to them."""
    digest_of_range = range_digester(source)
    parts: list[FilePart] = []
    origins: list[Origin] = []
    start = 0
    for part, origin in zip(source.parts, source.origins, strict=True):
        end = start + part.num_tokens
        pieces = [part] if part in known else _split_grown_file(part, start, digest_of_range, missing)
        parts += pieces
        origins += [origin] * len(pieces)
        start = end
    return source.model_copy(update={"parts": parts, "origins": origins})


def _split_grown_file(
    part: FilePart, start: int, digest_of_range: Callable[[int, int], str], missing: list[FilePart]
) -> list[FilePart]:
    """Return the missing parts that a file begins with and then its rest, or `part` alone if it begins with none."""
    end = start + part.num_tokens
    pieces = []
    while leading := _leading_part(start, end, digest_of_range, missing):
        pieces.append(leading)
        start += leading.num_tokens
    if not pieces:
        return [part]
    if start < end:
        pieces.append(FilePart(digest=digest_of_range(start, end), num_tokens=end - start))
    return pieces


def _leading_part(
    start: int, end: int, digest_of_range: Callable[[int, int], str], candidates: list[FilePart]
) -> FilePart | None:
    """Return the first of the candidates that a range of tokens begins with."""
    for part in candidates:
        if 0 < part.num_tokens <= end - start and digest_of_range(start, start + part.num_tokens) == part.digest:
            return part
    return None


def shares_text(old_source: Source, old: Extent, new_source: Source, new: Extent) -> bool:
    """Say whether the new tokens are an edit of the old, by searching them for some short runs of the old tokens.

    `old` and `new` are ranges of tokens in `old_source` and `new_source`. Each run that is searched for is a probe.
    """
    last_start = max(old.start, old.end - _PROBE_TOKENS)
    probe_starts = np.linspace(old.start, last_start, _NUM_PROBES, dtype=np.int64).tolist()
    if new_source.stores:  # a file's tokens all lie in one store
        new = next(new_source.stored_as(new.start, new.end))
        new_source = new_source.stores[new.prefix]
    old_tokens = reader_of(old_source)
    dtype = np.dtype(new_source.dtype)
    probes = [old_tokens[start : start + _PROBE_TOKENS].astype(dtype).tobytes() for start in probe_starts]

    header_bytes = new_source.offset or 0
    start_byte = header_bytes + new.start * dtype.itemsize
    end_byte = header_bytes + new.end * dtype.itemsize
    with new_source.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        matches = [probe for probe in probes if content.find(probe, start_byte, end_byte) >= 0]
    return len(matches) >= _MIN_SHARE_OF_PROBES * _NUM_PROBES
