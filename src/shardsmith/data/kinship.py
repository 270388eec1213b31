"""How today's tokens are related to those that a run has read."""

import mmap

import numpy as np

from shardsmith.data.order import DataOrder
from shardsmith.data.provenance import Part, digest_of
from shardsmith.data.reading import reader_of
from shardsmith.data.source import Origin, Source
from shardsmith.data.streams import Extent

_MOST_PAIRS = 2500  # of a missing file and a new one, that are compared
_PROBES, _PROBE_TOKENS = 16, 32


def _head(tokens: np.ndarray, parts: list[Part]) -> Part | None:
    return next((one for one in parts if one.num_tokens and digest_of(tokens[: one.num_tokens]) == one.digest), None)


def _with_additions_apart(source: Source, known: set[Part], missing: list[Part]) -> Source:
    """A file that has only grown is the part that the run knows, and a new one."""
    tokens, start = source.mapped(), 0
    parts: list[Part] = []
    origins: list[Origin] = []
    for part, origin in zip(source.parts, source.origins, strict=True):
        rest, start = tokens[start : start + part.num_tokens], start + part.num_tokens
        pieces: list[Part] = []
        while part not in known and (head := _head(rest, missing)):
            pieces, rest = [*pieces, head], rest[head.num_tokens :]
        pieces = [*pieces, *[Part(digest_of(rest), len(rest))] * bool(len(rest))] if pieces else [part]
        parts += pieces
        origins += [origin] * len(pieces)
    return source.model_copy(update={"parts": parts, "origins": origins})


def as_known(sources: list[Source], order: DataOrder) -> list[Source]:
    """In the parts that the run first saw. So text and the dataset that was prepared from it are the same data."""
    parts = {source.digest: source.parts for source in order.sources}

    def recut(one: Source) -> Source:
        if (known := parts.get(one.digest, one.parts)) == one.parts:
            return one
        ends, starts = (np.cumsum([part.num_tokens for part in its]) for its in (one.parts, [Part("", 0), *known[:-1]]))
        origins = [one.origins[min(at, len(ends) - 1)] for at in np.searchsorted(ends, starts, side="right")]
        return one.model_copy(update={"parts": known, "origins": origins})

    sources = list(map(recut, sources))
    known, today = ({part for source in some for part in source.parts} for some in (order.sources, sources))
    if not 0 < len(known - today) * len(today - known) <= _MOST_PAIRS:
        return sources
    return [_with_additions_apart(source, known, sorted(known - today)) for source in sources]


def shares_text(source: Source, old: Extent, successor: Source, new: Extent) -> bool:
    """Whether a quarter of some short runs of the old tokens, of that source, are among the new."""
    starts = np.linspace(old.start, max(old.start, old.end - _PROBE_TOKENS), _PROBES, dtype=np.int64).tolist()
    if successor.stores:  # a file's tokens all lie in one
        new = next(successor.stored_as(new.start, new.end))
        successor = successor.stores[new.prefix]
    reader, dtype = reader_of(source), np.dtype(successor.dtype)
    probes = [reader[start : start + _PROBE_TOKENS].astype(dtype).tobytes() for start in starts]
    start, end = ((successor.offset or 0) + place * dtype.itemsize for place in new[1:])
    with successor.path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        found = sum(content.find(probe, start, end) >= 0 for probe in probes)
    return found >= _PROBES / 4
