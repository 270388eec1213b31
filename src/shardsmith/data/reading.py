"""Reads tokens while a run lasts. A mapped file that is truncated would kill the process, so nothing is mapped."""

import os

import numpy as np

from shardsmith.data.provenance import Tokens, checksum_of, digest_of
from shardsmith.data.source import JoinedTokens, Source
from shardsmith.errors import InputError

_NEVER_VERIFIED = -1  # no file has this time of modification


def reader_of(source: Source) -> Tokens:
    """Open a source for reading. The reader raises `InputError` once the files no longer hold its tokens."""
    if not source.stores:
        return _FileReader(source)
    readers = {prefix: _FileReader(store) for prefix, store in source.stores.items()}
    return JoinedTokens(source, open_store=readers.__getitem__)


def is_unchanged(source: Source) -> bool:
    """Say whether a source's files can still be read, and still hold the tokens that it recorded."""
    try:
        for store in source.datasets:
            _FileReader(store)[:1]  # any read checks the file
            if store.conversation_files:
                _FileReader(store.conversation_files.mask)[:1]
    except InputError:
        return False
    return True


class _FileReader:
    """Reads slices of the tokens of a source that is one file, and checks at each read that the file is unchanged.

    A read compares only the file's size and its time of modification. The tokens are hashed again if that time is new.
    """

    def __init__(self, source: Source) -> None:
        self._source = source
        self._path = source.path
        self._dtype = np.dtype(source.dtype)
        self._verified_ns = source.modified_ns  # the file's time of modification when its tokens were last checked

    def __len__(self) -> int:
        return self._source.num_tokens

    def __getitem__(self, where: slice) -> np.ndarray:
        start, end, _ = where.indices(len(self))
        token_bytes = self._dtype.itemsize
        header_bytes = self._source.offset or 0
        wanted_bytes = (end - start) * token_bytes
        try:
            with self._path.open("rb", buffering=0) as file:  # opened each time, since a list may name thousands
                content = os.pread(file.fileno(), wanted_bytes, header_bytes + start * token_bytes)
                stat = os.fstat(file.fileno())
        except OSError as error:
            raise self._error(f"has become unreadable ({error.strerror})") from None
        if stat.st_size != header_bytes + len(self) * token_bytes or len(content) != wanted_bytes:
            raise self._error("has changed")
        if stat.st_mtime_ns != self._verified_ns:  # as after `touch`, or on a node that has its own copy
            self._verify(stat.st_mtime_ns)
        return np.frombuffer(content, self._dtype)

    def _verify(self, modified_ns: int) -> None:
        """Check that a file with a new time of modification still has the source's digest and checksum."""
        self._verified_ns = modified_ns  # set first, since hashing reads through this reader
        source = self._source
        has_digest = digest_of(self) == source.token_digest
        if not has_digest or (source.checksum is not None and checksum_of(self) != source.checksum):
            self._verified_ns = _NEVER_VERIFIED
            raise self._error("has changed")

    def _error(self, what_happened: str) -> InputError:
        """Word an error about the file, with the user's name for its data if the path does not show that."""
        subject = str(self._path)
        if not self._source.prefix.endswith(self._source.label):
            subject += f", the tokens of {self._source.label},"
        return InputError(f"{subject} {what_happened} since the run started.")
