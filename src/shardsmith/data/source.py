"""A source is the tokens of one dataset, or of some files of text, with their share of the samples."""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, field_serializer

from shardsmith.data.provenance import Part, Tokens
from shardsmith.data.raw_tokens import mapped
from shardsmith.data.streams import Extent, within


class Origin(NamedTuple):
    """Where the user has some tokens."""

    entry: str  # of `data.paths`
    file: str
    name: str = ""
    is_named: bool = False  # by the user

    @property
    def path(self) -> str:
        return str(Path(self.file).resolve())


class Source(BaseModel):
    prefix: str  # of a .bin/.idx pair, or the whole name of another file
    offset: int | None = None  # in such a file, of its first token
    label: str  # what the user called it
    weight: float
    group: int  # sources of one group share one of `data.weights`
    num_tokens: int
    dtype: str
    modified_ns: int
    digest: str
    checksum: int | None
    parts: list[Part]
    origins: list[Origin] = []  # of each part
    # Text that the cache already had in other datasets is read from those, and nothing lies at `prefix`.
    stores: dict[str, "Source"] = {}  # by their prefixes
    extents: list[Extent] = []  # of its tokens in them

    @field_serializer("origins")
    def _only_files(self, origins: list[Origin]) -> list[tuple[str, str]]:
        """Each start lists the entries anew. The files are kept, to say where a source that was dropped came from."""
        return [("", origin.file) for origin in origins]

    @property
    def path(self) -> Path:
        return Path(f"{self.prefix}.bin" if self.offset is None else self.prefix)

    @cached_property
    def _extent_starts(self) -> list[int]:
        return [0, *accumulate(one.end - one.start for one in self.extents)]

    @property
    def datasets(self) -> list["Source"]:
        """The sources whose files hold its tokens."""
        return list(self.stores.values()) or [self]

    def stored_as(self, start: int, end: int) -> Iterator[Extent]:
        """Find the tokens from `start` to `end` in the `stores`."""
        return within(self.extents, self._extent_starts, start, end)

    def mapped(self) -> "np.ndarray | JoinedTokens":
        """Map the tokens into memory. The result holds a file open for as long as it is referred to."""
        if self.stores:
            return JoinedTokens(self, lambda prefix: self.stores[prefix].mapped())
        return mapped(self.path, self.dtype, self.offset or 0)

    def file_at(self, position: int) -> tuple[str, int]:
        """Return the user's file that gave the token at this position, and the token's position in that file."""
        file, file_start, part_start = self.label, 0, 0
        for part, origin in zip(self.parts, self.origins, strict=False):
            if part_start > position:
                break
            if origin.file != file:
                file, file_start = origin.file, part_start
            part_start += part.num_tokens
        return file, position - file_start


class JoinedTokens:
    """The tokens of a source that lies in several stores. `open_store` gives those of the store with a prefix."""

    def __init__(self, source: Source, open_store: Callable[[str], Tokens]) -> None:
        self._source = source
        self._open_store = open_store

    def __len__(self) -> int:
        return self._source.num_tokens

    def __getitem__(self, where: slice) -> np.ndarray:
        start, end, _ = where.indices(len(self))
        runs = [self._open_store(one.prefix)[one.start : one.end] for one in self._source.stored_as(start, end)]
        if len(runs) == 1:
            return runs[0]
        return np.concatenate([np.empty(0, self._source.dtype), *runs])
