"""Reads and writes Megatron's indexed datasets.

PREFIX.bin holds token ids back to back. PREFIX.idx has a header and then three columns:

    lengths    int32, for each sequence: its number of tokens
    pointers   int64, for each sequence: where it begins in the .bin, in bytes
    bounds     int64, for each document and one more: the number of its first sequence

A document is one or more consecutive sequences. For two documents of 2 and 1 sequences, the bounds are [0, 2, 3].
Shardsmith writes a sequence for each piece in which it read a document.

A dataset of conversations has one document for each, and a third file, which Megatron does not read. PREFIX.mask has a
byte for each token: 1 if the loss counts predicting it, and otherwise 0.
"""

import os
import shutil
import struct
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Self

import filelock
import numpy as np

from shardsmith import locks
from shardsmith.errors import InputError

MASK_SUFFIX = ".mask"

_MAGIC = b"MMIDIDX\x00\x00"
_RETIRED_MAGIC = b"TNTIDX\x00\x00"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPES = {1: "<u1", 2: "<i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats, not token ids
_LENGTH_BYTES = 4
_POINTER_BYTES = 8
_BOUND_BYTES = 8
_UINT16_VOCAB_LIMIT = 65500  # Megatron's threshold, so that the files come out the same
_SCRATCH_FILES = ("bin", "idx", "mask", "pointers", "bounds")


def dtype_for(vocab: int) -> np.dtype:
    """Return the type in which Megatron stores the ids of a vocabulary of this size."""
    return np.dtype("<u2" if vocab < _UINT16_VOCAB_LIMIT else "<i4")


class IndexedDataset:
    """A .bin/.idx pair, memory-mapped so that opening takes constant time and a machine's ranks share the pages."""

    def __init__(self, prefix: str | Path) -> None:
        index_path = Path(f"{prefix}.idx")
        data_path = Path(f"{prefix}.bin")
        try:
            with index_path.open("rb") as file:
                header = file.read(_HEADER.size)
            index_bytes = index_path.stat().st_size
            data_bytes = data_path.stat().st_size
        except OSError as error:
            raise InputError(
                f"Cannot read {error.filename}: {error.strerror}. A dataset is a .bin and an .idx."
            ) from None
        dtype, num_sequences, num_bounds = _parse_header(header, index_path)
        self._index_path = index_path

        pointers_start = _HEADER.size + _LENGTH_BYTES * num_sequences
        bounds_start = pointers_start + _POINTER_BYTES * num_sequences
        index_end = bounds_start + _BOUND_BYTES * num_bounds
        if index_bytes not in (index_end, index_end + num_sequences):  # multimodal files add a byte per sequence
            state = "truncated" if index_bytes < index_end else "damaged"
            raise InputError(
                f"{index_path} is {state}: it has {index_bytes:,} bytes "
                f"and its header promises {index_end:,}. Copy or prepare it again."
            )
        index = np.memmap(index_path, mode="r")
        self.lengths = index[_HEADER.size : pointers_start].view("<i4")  # tokens, per sequence
        self.pointers = index[pointers_start:bounds_start].view("<i8")  # bytes into the .bin
        self.document_bounds = index[bounds_start:index_end].view("<i8")  # in sequences

        promised_bytes = 0
        if num_sequences:
            promised_bytes = int(self.pointers[-1]) + int(self.lengths[-1]) * dtype.itemsize
        if data_bytes != promised_bytes or data_bytes % dtype.itemsize:
            raise InputError(
                f"{data_path} has {data_bytes:,} bytes and {index_path.name} promises {promised_bytes:,}: one is "
                "truncated, or they are not a pair. Copy or prepare them again."
            )
        self.tokens: np.ndarray = np.memmap(data_path, dtype, mode="r") if data_bytes else np.empty(0, dtype)

    @property
    def num_documents(self) -> int:
        return max(0, len(self.document_bounds) - 1)

    def document(self, number: int) -> np.ndarray:
        """Return a document's tokens. Only that document's part of the index is checked, as the index may be huge."""
        first_sequence, end_sequence = self.document_bounds[number : number + 2].tolist()
        if 0 <= first_sequence == end_sequence:
            return self.tokens[:0]
        if 0 <= first_sequence < end_sequence <= len(self.lengths):
            start = int(self.pointers[first_sequence]) // self.tokens.itemsize
            end = start + int(self.lengths[first_sequence:end_sequence].sum())
            if 0 <= start <= end <= len(self.tokens):
                return self.tokens[start:end]
        raise InputError(f"{self._index_path} is damaged at document {number:,}. Copy or prepare it again.")


def read_document_bounds(index_path: Path) -> np.ndarray:
    """Return where each document begins among the tokens, and lastly where they end, without mapping the index."""
    with index_path.open("rb") as file:
        _, num_sequences, num_bounds = _parse_header(file.read(_HEADER.size), index_path)
        lengths = np.frombuffer(file.read(_LENGTH_BYTES * num_sequences), "<i4", num_sequences)
        file.seek(_POINTER_BYTES * num_sequences, os.SEEK_CUR)
        first_sequences = np.frombuffer(file.read(_BOUND_BYTES * num_bounds), "<i8", num_bounds)
    sequence_bounds = np.concatenate([[0], lengths.cumsum(dtype=np.int64)])
    return sequence_bounds[first_sequences]


def _parse_header(header: bytes, path: Path) -> tuple[np.dtype, int, int]:
    """Check an index's header. Return the tokens' type, the number of sequences and the number of document bounds."""
    if header.startswith(_RETIRED_MAGIC):
        raise InputError(f"{path} is in Megatron's retired lazy/cached format. Prepare it again as mmap.")
    if not _MAGIC.startswith(header[: len(_MAGIC)]):
        raise InputError(f"{path} is not a Megatron index: it does not start with MMIDIDX.")
    if len(header) < _HEADER.size:
        raise InputError(f"{path} is truncated: it has only {len(header)} bytes. Copy or prepare it again.")
    _, version, code, num_sequences, num_bounds = _HEADER.unpack(header)
    if version != _VERSION:
        raise InputError(f"{path} has index version {version}, and only version 1 exists. It is probably damaged.")
    if code not in _DTYPES:
        raise InputError(f"{path} has dtype code {code}, which is not an integer type, so it holds no token ids.")
    return np.dtype(_DTYPES[code]), num_sequences, num_bounds


class IndexedWriter:
    """A context manager that writes a .bin/.idx pair in constant memory, and with `has_mask` its .mask.

    Everything goes to a scratch folder first. The files appear only when all are whole, the .idx last.
    """

    def __init__(self, prefix: Path, dtype: np.dtype, has_mask: bool = False) -> None:
        self._prefix = prefix
        self._has_mask = has_mask
        self._dtype = dtype
        # The name is fixed, so that the next try reuses what a killed one left.
        self._scratch = prefix.with_name(f".{prefix.name}.partial")
        self._num_bytes = 0
        self._num_sequences = 0
        self._num_documents = 0

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self._scratch.mkdir(parents=True, exist_ok=True)
            try:
                lock = locks.acquire(self._scratch / "lock")
            except filelock.Timeout:
                raise InputError(f"Another process is writing {self._prefix}.") from None
            stack.callback(lock.release)
            stack.callback(shutil.rmtree, self._scratch, ignore_errors=True)
            self._files = {name: stack.enter_context((self._scratch / name).open("w+b")) for name in _SCRATCH_FILES}
            self._stack = stack.pop_all()
        self._files["idx"].write(bytes(_HEADER.size))  # room for the header, which the lengths follow directly
        self._files["bounds"].write(bytes(_BOUND_BYTES))  # the first document begins at sequence 0
        return self

    def add(
        self, tokens: np.ndarray, lengths: np.ndarray, ends_document: np.ndarray, mask: np.ndarray | None = None
    ) -> None:
        """Append sequences. `tokens` and `mask` have them back to back, and the other two have a value for each."""
        if mask is not None:
            self._files["mask"].write(mask.astype(bool, copy=False).tobytes())
        sequence_bytes = lengths.astype("<i8") * self._dtype.itemsize
        pointers = self._num_bytes + sequence_bytes.cumsum() - sequence_bytes
        bounds = self._num_sequences + 1 + np.flatnonzero(ends_document)
        self._files["bin"].write(tokens.astype(self._dtype, copy=False).tobytes())
        self._files["idx"].write(lengths.astype("<i4").tobytes())
        self._files["pointers"].write(pointers.astype("<i8").tobytes())
        self._files["bounds"].write(bounds.astype("<i8").tobytes())
        self._num_bytes += int(sequence_bytes.sum())
        self._num_sequences += len(lengths)
        self._num_documents += len(bounds)

    def __exit__(self, failure: type[BaseException] | None, _: object, __: TracebackType | None) -> None:
        with self._stack:
            if failure is None:
                self._finish()

    def _finish(self) -> None:
        """Complete the index, flush the files to the disk, and move them into place."""
        index = self._files["idx"]
        for column in (self._files["pointers"], self._files["bounds"]):
            column.seek(0)
            shutil.copyfileobj(column, index)
        dtype_code = next(code for code, name in _DTYPES.items() if np.dtype(name) == self._dtype)
        index.seek(0)
        index.write(_HEADER.pack(_MAGIC, _VERSION, dtype_code, self._num_sequences, self._num_documents + 1))
        for file in (self._files["bin"], self._files["mask"], index):
            file.flush()
            os.fsync(file.fileno())
        Path(f"{self._prefix}.idx").unlink(missing_ok=True)  # an old index must never describe the new tokens
        if self._has_mask:
            (self._scratch / "mask").replace(f"{self._prefix}{MASK_SUFFIX}")
        else:
            Path(f"{self._prefix}{MASK_SUFFIX}").unlink(missing_ok=True)
        for suffix in ("bin", "idx"):
            (self._scratch / suffix).replace(f"{self._prefix}.{suffix}")
