"""The record of a source: the tokens of one dataset, or of some files of text, with their share of the samples.

`data/__init__.py` defines the terms, such as entry, part, origin, store, extent and digest.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel, field_serializer

from shardsmith.data.mask_files import BoundsRule
from shardsmith.data.provenance import ChatFormat, FilePart, Tokens
from shardsmith.data.raw_tokens import map_file
from shardsmith.data.streams import Extent, extent_bounds, slice_extents


class Origin(NamedTuple):
    """The user's file that some tokens came from."""

    entry: str  # the item of `data.paths` that named the file
    file: str
    name: str = ""  # the entry's, under which its validation loss is reported
    is_named: bool = False  # the user gave the name, which is otherwise taken from the path

    @property
    def path(self) -> str:
        """The file's absolute path, with links resolved."""
        return str(Path(self.file).resolve())


class ConversationFiles(BaseModel):
    """What a dataset of conversations has beside its tokens."""

    token_digest: str  # of the tokens alone, while the source's own digest covers the mask and the bounds too
    mask: "Source"  # the mask's file, as a source of bytes
    counts_all: bool  # the loss is on every token, whatever that file says
    bounds_rule: BoundsRule
    bounds_digest: str


class Source(BaseModel):
    """A run of tokens on disk, with its weight and what is needed to recognise it. Checkpoints store these fields.

    `parts` and `origins` say which of the user's files the tokens came from. `stores` and `extents` say where they lie,
    if not at `prefix`. Suppose that a.txt and b.txt were tokenized together, and c.txt later. A source of a.txt and
    c.txt then has two parts, two stores, and an extent in each store. A store has its own files, so stores never nest.
    """

    prefix: str  # of a .bin/.idx pair, or the whole name of a file of raw tokens
    offset: int | None = None  # the bytes before the first token of a file of raw tokens; None for a pair
    label: str  # what the user called it
    weight: float  # this source's own: its group's weight, divided among the members by their numbers of tokens
    group: int  # sources of one group share one of `data.weights`
    num_tokens: int
    dtype: str  # of the ids, as numpy writes it: "<u2" is little-endian uint16
    modified_ns: int  # the file's time of modification when it was opened; 0 if the tokens lie in stores
    digest: str  # a hash of the length and of sampled blocks, which recognises the tokens under any name
    # A CRC-32 of every token, which notices edits that the digest misses. None where the data is too large to be read
    # whole at each start.
    checksum: int | None
    parts: list[FilePart]  # the tokens of each file that it was made from
    origins: list[Origin] = []  # one for each part
    # Text that the cache already had in other datasets is read from those stores, and nothing lies at `prefix`.
    stores: dict[str, "Source"] = {}  # by their prefixes
    extents: list[Extent] = []  # where its tokens lie in the stores
    # A source of conversations has a loss mask, which `conversation_sources.py` reads. Any other is plain text.
    has_conversations: bool = False
    conversation_files: ConversationFiles | None = None  # None if they lie in stores, which have their own
    chat_format: ChatFormat | None = None  # None if no template is known to have rendered them

    @field_serializer("origins")
    def _only_files(self, origins: list[Origin]) -> list[tuple[str, str]]:
        """Serialize each origin as its file alone, with an empty entry.

        A dropped source is one that the run once trained on and that `data.paths` no longer names. Its record stays in
        the order, and its files say where it came from. Nothing restores `entry`: each start makes the current sources
        anew from `data.paths`. The empty string keeps the place of that field, so that the pair loads as an `Origin`.
        """
        return [("", origin.file) for origin in origins]

    @property
    def is_indexed(self) -> bool:
        """Whether the tokens lie in indexed datasets, and not in a file of raw tokens."""
        return self.offset is None

    @property
    def path(self) -> Path:
        """The file that holds the tokens, unless they lie in `stores`."""
        return Path(f"{self.prefix}.bin" if self.is_indexed else self.prefix)

    @property
    def token_digest(self) -> str:
        """The digest of a dataset's tokens alone."""
        return self.conversation_files.token_digest if self.conversation_files else self.digest

    @property
    def part_bounds(self) -> list[int]:
        """The positions among the source's tokens at which its parts begin, and lastly the number of tokens."""
        return [0, *accumulate(part.num_tokens for part in self.parts)]

    @cached_property
    def _extent_bounds(self) -> list[int]:
        return extent_bounds(self.extents)

    @property
    def datasets(self) -> list["Source"]:
        """The sources whose files hold the tokens: the stores, or else this source itself."""
        return list(self.stores.values()) or [self]

    def stored_as(self, start: int, end: int) -> Iterator[Extent]:
        """Find the tokens from `start` to `end` in the `stores`."""
        return slice_extents(self.extents, self._extent_bounds, start, end)

    def mapped(self) -> "np.ndarray | JoinedTokens":
        """Map the tokens into memory. The result holds a file open for as long as it is referred to."""
        if self.stores:
            return JoinedTokens(self, open_store=lambda prefix: self.stores[prefix].mapped())
        return map_file(self.path, self.dtype, self.offset or 0)

    def file_at(self, position: int) -> tuple[str, int]:
        """Return the user's file that gave the token at this position, and the token's position in that file."""
        file = self.label
        file_start = 0
        part_start = 0
        for part, origin in zip(self.parts, self.origins, strict=False):
            if part_start > position:
                break
            if origin.file != file:  # one file may have several parts
                file = origin.file
                file_start = part_start
            part_start += part.num_tokens
        return file, position - file_start


ConversationFiles.model_rebuild()


class JoinedTokens:
    """The tokens of a source that lies in several stores. `open_store` gives the tokens of the store with a prefix.

    With a `dtype`, it joins other values that the stores have for each token.
    """

    def __init__(self, source: Source, open_store: Callable[[str], Tokens], dtype: str | None = None) -> None:
        self._dtype = dtype or source.dtype
        self._source = source
        self._open_store = open_store

    def __len__(self) -> int:
        return self._source.num_tokens

    def __getitem__(self, where: slice) -> np.ndarray:
        start, end, _ = where.indices(len(self))
        extents = self._source.stored_as(start, end)
        pieces = [self._open_store(extent.prefix)[extent.start : extent.end] for extent in extents]
        if len(pieces) == 1:
            return pieces[0]
        empty = np.empty(0, self._dtype)  # gives the result its type, even if there are no pieces
        return np.concatenate([empty, *pieces])


def recorded_chat_format(sources: list[Source]) -> ChatFormat | None:
    """Return how the first of these sources that a chat template has rendered was rendered, if there is one."""
    return next((source.chat_format for source in sources if source.chat_format), None)
