"""Token ids back to back, perhaps after a header: datatrove's .ds, .npy, and llm.c's or nanoGPT's .bin."""

import mmap
import struct
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np

from shardsmith.data.provenance import sample_of
from shardsmith.errors import InputError

SUFFIXES = (".ds", ".npy", ".bin")
_LLM_C_DTYPES, _LLM_C_HEADER = {20240520: "<u2", 20240801: "<u4"}, 1024  # by its magic number; bytes
_NO_TOKENIZER = "Unknown Tokenizer"  # in datatrove's metadata
_PROBED_TOKENS = 2**14
_TELLING_SHARE = 0.99  # a vocabulary that fills more of a width would let any file pass
_REMEDY = "Set data.token_dtype, and model.vocab to the size of the tokenizer that made it."


class Packing(NamedTuple):
    dtype: str
    offset: int  # bytes before the first token
    is_stated: bool = True  # by the file or the user, and not worked out


class DatatroveMetadata(NamedTuple):
    tokenizer: str | None
    width: int | None  # in bytes
    num_tokens: int | None


def datatrove_metadata(path: Path) -> DatatroveMetadata | None:
    """Read the file that datatrove writes beside a shard: `tokenizer|width` on one line, and the count on the next."""
    if path.suffix != ".ds" or not (notes := Path(f"{path}.metadata")).is_file():
        return None
    first, count, *_ = *notes.read_text(encoding="utf-8-sig", errors="replace").splitlines(), "", ""
    tokenizer, bar, width = first.strip().rpartition("|")
    if not bar or width not in ("2", "4"):
        tokenizer, width = first.strip(), ""
    return DatatroveMetadata(
        tokenizer=tokenizer if tokenizer and not tokenizer.startswith(_NO_TOKENIZER) else None,
        width=int(width) if width else None,
        num_tokens=int(count) if count.isdecimal() else None,
    )


def mapped(path: Path, dtype: str, offset: int = 0) -> np.ndarray:
    with path.open("rb") as file:
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if file.seek(0, 2) else b""
    return np.frombuffer(content, dtype, offset=offset)


def _npy_header(file: BinaryIO, path: Path) -> tuple[str, int, int]:
    try:
        read = np.lib.format.read_array_header_1_0 if np.lib.format.read_magic(file) == (1, 0) else None
        shape, is_by_columns, dtype = (read or np.lib.format.read_array_header_2_0)(file)
    except ValueError as error:
        raise InputError(f"{path} has a damaged .npy header: {error}. Copy it again.") from None
    if dtype.kind not in "iu" or (is_by_columns and len(shape) > 1):
        raise InputError(f"{path} should hold integer token ids, row by row. It is a {shape} array of {dtype}.")
    return dtype.str, file.tell(), int(np.prod(shape))


def stated_packing(path: Path) -> tuple[str, int, int | None] | None:
    """Return the type, the header's size and the number of tokens, as far as the file or its companion states them."""
    with path.open("rb") as file:
        head = file.read(12)
        file.seek(0)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            return _npy_header(file, path)
    if path.suffix == ".bin" and len(head) == 12 and (fields := struct.unpack("<iiI", head))[0] in _LLM_C_DTYPES:
        return _LLM_C_DTYPES[fields[0]], _LLM_C_HEADER, fields[2]
    if (metadata := datatrove_metadata(path)) and metadata.width:
        return f"<u{metadata.width}", 0, metadata.num_tokens
    return None


def _widest_reading(path: Path, size: int, vocab: int) -> np.ndarray | None:
    """A sample. Read too wide, ids are beyond the vocabulary, so the widest reading in which they are not is right."""
    content = mapped(path, "u1")
    for width in (8, 4, 2):
        if size % width == 0 and vocab <= 256**width:
            sample = sample_of(content.view(f"<u{width}"), _PROBED_TOKENS)
            if 0 < sample.max() < vocab:
                return sample
    return None


def _unstated(path: Path, size: int, token_dtype: str | None, vocab: int) -> str:
    if not size:
        return token_dtype or "<u2"
    sample, problem = _widest_reading(path, size, vocab), f"{path} does not state the width of its integers"
    if token_dtype:
        if sample is not None and 1 < np.dtype(token_dtype).itemsize < sample.itemsize:
            found = (
                f"{path} holds {sample.dtype}: as data.token_dtype = {token_dtype}, every second id would be about 0."
            )
            raise InputError(f"{found} Correct that key, or remove it if the files differ.")
        return token_dtype
    if sample is None:
        raise InputError(
            f"{problem}, and at 16, 32 or 64 bits they are not ids of a vocabulary of {vocab:,}. {_REMEDY}"
        )
    if vocab > _TELLING_SHARE * 256**sample.itemsize:
        doubt = f"nearly any {8 * sample.itemsize} bits are an id of a vocabulary of {vocab:,}"
    elif sample.itemsize == 2 and sample.min() > 255 and sample.view("u1").max() < 128:
        doubt = "it could be ASCII bytes as well as uint16"
    else:
        return sample.dtype.str
    raise InputError(f"{problem}, and {doubt}. Set data.token_dtype.")


def packing_of(path: Path, token_dtype: str | None, vocab: int) -> Packing:
    try:
        size, stated = path.stat().st_size, stated_packing(path)
        is_stated = bool(stated or token_dtype or not size)
        dtype, offset, count = stated or (_unstated(path, size, token_dtype, vocab), 0, None)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    found, rest = divmod(size - offset, np.dtype(dtype).itemsize)
    if rest or count not in (None, found):
        promise = f"should have {count:,} tokens" if count is not None else f"are no whole number of {np.dtype(dtype)}"
        raise InputError(f"{path} is truncated or of another kind: its {size:,} bytes {promise}. Copy it again.")
    return Packing(np.dtype(dtype).str, offset, is_stated)
