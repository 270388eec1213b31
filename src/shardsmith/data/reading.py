"""Reading tokens while a run lasts. A mapped file that is truncated would kill the process, so nothing is mapped."""

import os

import numpy as np

from shardsmith.data.provenance import Tokens, checksum_of, digest_of
from shardsmith.data.source import JoinedTokens, Source
from shardsmith.errors import InputError


def reader_of(source: Source) -> Tokens:
    """Open a source for reading. The reader raises `InputError` once the files no longer hold its tokens."""
    if source.stores:
        return JoinedTokens(source, {prefix: _FileReader(one) for prefix, one in source.stores.items()}.__getitem__)
    return _FileReader(source)


class _FileReader:
    def __init__(self, source: Source) -> None:
        self._source, self._path, self._dtype = source, source.path, np.dtype(source.dtype)
        self._modified_ns = source.modified_ns

    def __len__(self) -> int:
        return self._source.num_tokens

    def _changed(self, how: str = "has changed") -> InputError:
        tokens_of = f", the tokens of {self._source.label}," * (not self._source.prefix.endswith(self._source.label))
        return InputError(f"{self._path}{tokens_of} {how} since the run started.")

    def __getitem__(self, where: slice) -> np.ndarray:
        start, end, _ = where.indices(len(self))
        size, offset = self._dtype.itemsize, self._source.offset or 0
        try:
            with self._path.open("rb", buffering=0) as file:  # each time, since a list may name thousands
                content = os.pread(file.fileno(), (end - start) * size, offset + start * size)
                stat = os.fstat(file.fileno())
        except OSError as error:
            raise self._changed(f"has become unreadable ({error.strerror})") from None
        if stat.st_size != offset + len(self) * size or len(content) != (end - start) * size:
            raise self._changed()
        if stat.st_mtime_ns != self._modified_ns:  # as after `touch`, or on a node that has its own copy
            self._modified_ns, source = stat.st_mtime_ns, self._source
            if digest_of(self) != source.digest or (source.checksum and checksum_of(self) != source.checksum):
                self._modified_ns = -1
                raise self._changed()
        return np.frombuffer(content, self._dtype)


def is_unchanged(source: Source) -> bool:
    try:
        for store in source.datasets:
            _FileReader(store)[:1]
    except InputError:
        return False
    return True
