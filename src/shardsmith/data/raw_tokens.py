"""Reads files of token ids back to back, perhaps after a header: .npy, datatrove's .ds, llm.c's or nanoGPT's .bin.

A file's *width* is the number of bytes in each of its integers. `packing_of` takes it from a header, or else from
`data.token_dtype`, or else infers it from the values.
"""

import mmap
import os
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from shardsmith.data.provenance import sample_of
from shardsmith.errors import InputError

SUFFIXES = (".ds", ".npy", ".bin")

_LLM_C_FIELDS = struct.Struct("<iiI")  # magic number, version, number of tokens
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}  # by the magic number
_LLM_C_HEADER_BYTES = 1024
_DATATROVE_NO_TOKENIZER = "Unknown Tokenizer"
_PROBED_TOKENS = 2**14
_MAX_VOCAB_SHARE = 0.99  # a vocabulary that fills more of a width's range would let any file pass
_BYTE_VALUES = 256
_ASCII_VALUES = 128


class Header(NamedTuple):
    """What a file states about its tokens, in its first bytes or in a companion file."""

    dtype: str  # as numpy writes it: "<u2" is little-endian uint16
    num_bytes: int  # before the first token
    num_tokens: int | None


class Packing(NamedTuple):
    """How a file's tokens are to be read."""

    dtype: str
    offset: int  # bytes before the first token
    is_stated: bool = True  # the file or the user gave the type, which is otherwise inferred from the values


class DatatroveMetadata(NamedTuple):
    """What the .metadata file beside a datatrove shard says. A field that it lacks is None."""

    tokenizer: str | None
    width: int | None  # in bytes
    num_tokens: int | None


def datatrove_metadata(path: Path) -> DatatroveMetadata | None:
    """Read the file that datatrove writes beside a shard: `tokenizer|width` on one line, and the count on the next."""
    if path.suffix != ".ds":
        return None
    metadata_path = Path(f"{path}.metadata")
    if not metadata_path.is_file():
        return None
    lines = iter(metadata_path.read_text(encoding="utf-8-sig", errors="replace").splitlines())
    first_line = next(lines, "").strip()
    count = next(lines, "")

    tokenizer, bar, width = first_line.rpartition("|")
    has_width = bool(bar) and width in ("2", "4")
    if not has_width:
        tokenizer = first_line
    has_tokenizer = bool(tokenizer) and not tokenizer.startswith(_DATATROVE_NO_TOKENIZER)
    return DatatroveMetadata(
        tokenizer=tokenizer if has_tokenizer else None,
        width=int(width) if has_width else None,
        num_tokens=int(count) if count.isdecimal() else None,
    )


def map_file(path: Path, dtype: str, offset: int = 0) -> np.ndarray:
    """Map a file into memory as a read-only array that begins `offset` bytes in."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if size else b""  # mmap refuses an empty file
    return np.frombuffer(content, dtype, offset=offset)


def _read_npy_header(file: BinaryIO, path: Path) -> Header:
    """Read a .npy header, and refuse an array that is not integers stored row by row."""
    try:
        if np.lib.format.read_magic(file) == (1, 0):
            shape, is_by_columns, dtype = np.lib.format.read_array_header_1_0(file)
        else:
            shape, is_by_columns, dtype = np.lib.format.read_array_header_2_0(file)
    except ValueError as error:
        raise InputError(f"{path} has a damaged .npy header: {error}. Copy it again.") from None
    if dtype.kind not in "iu" or (is_by_columns and len(shape) > 1):
        raise InputError(f"{path} should hold integer token ids, row by row. It is a {shape} array of {dtype}.")
    return Header(dtype=dtype.str, num_bytes=file.tell(), num_tokens=int(np.prod(shape)))


def read_header(path: Path) -> Header | None:
    """Return what a file or its companion states about its tokens, or None if neither states their type."""
    with path.open("rb") as file:
        first_bytes = file.read(_LLM_C_FIELDS.size)
        if first_bytes.startswith(np.lib.format.MAGIC_PREFIX):
            file.seek(0)
            return _read_npy_header(file, path)
    if path.suffix == ".bin" and len(first_bytes) == _LLM_C_FIELDS.size:
        magic, _, num_tokens = _LLM_C_FIELDS.unpack(first_bytes)
        if magic in _LLM_C_DTYPES:
            return Header(dtype=_LLM_C_DTYPES[magic], num_bytes=_LLM_C_HEADER_BYTES, num_tokens=num_tokens)
    metadata = datatrove_metadata(path)
    if metadata and metadata.width:
        return Header(dtype=f"<u{metadata.width}", num_bytes=0, num_tokens=metadata.num_tokens)
    return None


def _sample_at_widest_fit(path: Path, size: int, vocab: int) -> np.ndarray | None:
    """Sample a file in the widest type in which its values are ids of the vocabulary, if there is such a type.

    Read too wide, ids are beyond the vocabulary, so the widest reading in which they are not is right.
    """
    content = map_file(path, "u1")
    for width in (8, 4, 2):
        if size % width == 0 and vocab <= _BYTE_VALUES**width:
            sample = sample_of(content.view(f"<u{width}"), _PROBED_TOKENS)
            if 0 < sample.max() < vocab:
                return sample
    return None


def _headerless_dtype(path: Path, size: int, token_dtype: str | None, vocab: int) -> str:
    """Return the type of a file with no header: `token_dtype` unless the values contradict it, or what they show."""
    if not size:
        return token_dtype or "<u2"
    sample = _sample_at_widest_fit(path, size, vocab)
    if not token_dtype:
        return _inferred_dtype(path, sample, vocab)
    # Ids of 32 bits that are read as 16 alternate with their upper halves, which are 0 or very small.
    if sample is not None and 1 < np.dtype(token_dtype).itemsize < sample.itemsize:
        raise InputError(
            f"{path} holds {sample.dtype}: as data.token_dtype = {token_dtype}, every second id would be about 0. "
            "Correct that key, or remove it if the files differ."
        )
    return token_dtype


def _inferred_dtype(path: Path, sample: np.ndarray | None, vocab: int) -> str:
    """Return the type of the sample that `_sample_at_widest_fit` gave, or refuse the file if that leaves a doubt."""
    problem = f"{path} does not state the width of its integers"
    if sample is None:
        raise InputError(
            f"{problem}, and at 16, 32 or 64 bits they are not ids of a vocabulary of {vocab:,}. "
            "Set data.token_dtype, and model.vocab to the size of the tokenizer that made it."
        )
    if vocab > _MAX_VOCAB_SHARE * _BYTE_VALUES**sample.itemsize:
        doubt = f"nearly any {8 * sample.itemsize} bits are an id of a vocabulary of {vocab:,}"
    elif sample.itemsize == 2 and sample.min() >= _BYTE_VALUES and sample.view("u1").max() < _ASCII_VALUES:
        doubt = "it could be ASCII bytes as well as uint16"
    else:
        return sample.dtype.str
    raise InputError(f"{problem}, and {doubt}. Set data.token_dtype.")


def packing_of(path: Path, token_dtype: str | None, vocab: int) -> Packing:
    """Find how to read a file of raw tokens, and check that its size agrees. `token_dtype` is `data.token_dtype`."""
    try:
        size = path.stat().st_size
        header = read_header(path)
        is_stated = bool(header or token_dtype or not size)
        if header is None:
            header = Header(dtype=_headerless_dtype(path, size, token_dtype, vocab), num_bytes=0, num_tokens=None)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None

    dtype = np.dtype(header.dtype)
    num_tokens, spare_bytes = divmod(size - header.num_bytes, dtype.itemsize)
    if spare_bytes or header.num_tokens not in (None, num_tokens):
        if header.num_tokens is None:
            mismatch = f"are no whole number of {dtype}"
        else:
            mismatch = f"should have {header.num_tokens:,} tokens"
        raise InputError(f"{path} is truncated or of another kind: its {size:,} bytes {mismatch}. Copy it again.")
    return Packing(dtype=dtype.str, offset=header.num_bytes, is_stated=is_stated)
