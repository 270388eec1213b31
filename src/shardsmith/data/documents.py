"""Reads documents a piece at a time: a text file is one, and so is a line of JSON or a row of a table."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

import numpy as np
from xopen import xopen

from shardsmith.data import raw_tokens
from shardsmith.data.tables import KEY_REMEDY, holds_ids, read_rows
from shardsmith.errors import InputError, in_one_line

FORMAT_NAMES = {"text": "plain text", "jsonl": "JSON lines", "parquet": "Parquet", "arrow": "Arrow"}
FORMAT_NAMES |= {"indexed": "indexed tokens", "tokens": "raw tokens"}
READ_IN_PLACE = ("indexed", "tokens")
_KNOWN = "UTF-8 text, JSON lines, Parquet, Arrow, Megatron's .bin with its .idx, and tokens as .ds, .npy or .bin"
_CONTROL, _BINARY_SHARE = re.compile("[\x01-\x08\x0e-\x1a\x1c-\x1f]"), 0.01
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_PACKED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
PIECE_CHARACTERS = 2**18
MAX_LINE_CHARACTERS = 2**26  # a document is tokenized whole, in about a hundred times its size of memory
# A long text is cut just before a space between two words, where tokenizers split it anyway.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


class DataFile(NamedTuple):
    path: Path
    format: str

    @property
    def content(self) -> Path:
        """The file that holds the data. An indexed dataset's `path` is only its prefix."""
        return Path(f"{self.path}.bin") if self.format == "indexed" else self.path

    @property
    def is_table(self) -> bool:
        return self.format in ("parquet", "arrow")

    def holds_ids(self, text_key: str) -> bool:
        if self.is_table:
            return holds_ids(self.path, text_key, self.path.stat().st_mtime_ns)
        return self.format in READ_IN_PLACE


class Piece(NamedTuple):
    text: str | np.ndarray  # or its ids
    ends_document: bool = True
    begins_document: bool = True


def read_pieces(data: DataFile, text_key: str, advance: Callable[[int], object] = lambda _: None) -> Iterator[Piece]:
    """Empty documents are left out. `advance` hears of each further number of the file's bytes that has been read."""
    path = data.path
    try:
        with path.open("rb") as file:
            position = 0
            for piece in _pieces(file, data, text_key):
                if (now := file.tell()) > position:
                    advance(now - position)
                    position = now
                if len(piece.text):
                    yield piece
        advance(path.stat().st_size - position)
    except InputError:
        raise
    except Exception as error:  # each way of packing has errors of its own
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({in_one_line(error)})"
        raise InputError(f"Cannot read {path}: {reason}.") from None


def kind_of(path: Path) -> str:
    """The suffix that says what a file holds, which is not that of its packing, nor a part's number."""
    suffixes = [one for one in Path(path.name.lower()).suffixes if one not in _PACKED_SUFFIXES]
    return next((one for one in reversed(suffixes) if one[1:2].isalpha()), "")


def holds_json_lines(path: Path, text_key: str | None = None) -> bool:
    """Whether it begins with a JSON object that has this key. Without one, whether it begins with any kind of JSON."""
    try:
        with xopen(path, "rt", encoding="utf-8-sig", threads=0) as text:
            if text_key is None:  # after a comment or a bracket too, which reading it then names
                return bool(re.match(r"(\s*(\[|(#|//|```).*\n))*\s*\{\s*\"", text.read(1000)))
            record = json.loads(next(filter(str.strip, iter(lambda: text.readline(MAX_LINE_CHARACTERS), "")), ""))
    except Exception:  # which reading it will meet again, and explain
        return False
    return isinstance(record, dict) and text_key in record


def format_of(path: Path) -> str:
    if path.suffix == ".idx" or (path.suffix == ".bin" and path.with_suffix(".idx").exists()):
        return "indexed"
    if path.suffix in raw_tokens.SUFFIXES:
        return "tokens"
    if path.suffix in (".arrow", ".feather"):
        return "arrow"
    if (kind := kind_of(path)) in (".parquet", ".pq"):
        return "parquet"
    return "jsonl" if kind in _JSON_SUFFIXES or (not kind and holds_json_lines(path)) else "text"


def _pieces(file: BinaryIO, data: DataFile, text_key: str) -> Iterator[Piece]:
    if data.is_table:
        yield from map(Piece, read_rows(file, data.path, text_key))
        return
    # Bytes that are not UTF-8 become lone surrogates, so that their line can be named.
    with xopen(file, "rt", encoding="utf-8-sig", errors="surrogateescape", threads=0) as text:
        yield from _json_pieces(text, data.path, text_key) if data.format == "jsonl" else _text_pieces(text, data.path)


def _first_surrogate(text: str) -> int | None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _check_utf8(text: str, path: Path, first_line: int) -> None:
    at = text.find("\0") if (at := _first_surrogate(text)) is None else at  # UTF-16 has a zero beside each letter
    if at >= 0:
        head = text[:4096]
        is_utf16 = head.startswith(("\udcff\udcfe", "\udcfe\udcff"))
        if (
            first_line == 1
            and not is_utf16
            and (len(_CONTROL.findall(head)) > _BINARY_SHARE * len(head) or "\0\0\0\0" in head)
        ):
            raise InputError(
                f"{path} is a binary file of no known kind. Shardsmith reads {_KNOWN}. If it is token ids back to "
                f"back, list it in data.formats as `tokens`."
            )
        line = first_line + text.count("\n", 0, at)
        raise InputError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8, or leave it out.")


def _text_pieces(file: TextIO, path: Path) -> Iterator[Piece]:
    text, line, is_first = "", 1, True
    while more := file.read(PIECE_CHARACTERS):
        _check_utf8(more, path, line)
        line += more.count("\n")
        if text:
            cut = gap.end() if (gap := _LAST_GAP.match(text)) else len(text)
            yield Piece(text[:cut], False, is_first)
            text, is_first = text[cut:], False
        text += more
    yield Piece(text, True, is_first)


def _json_pieces(file: TextIO, path: Path, text_key: str) -> Iterator[Piece]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{path}, line {number} is past the limit of {MAX_LINE_CHARACTERS:,} characters. Split it."
            )
        _check_utf8(line, path, number)
        if not (line := line.strip().removeprefix("\ufeff")):  # files joined end to end keep their marks
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deep")
            raise InputError(
                f"{path}, line {number} is not JSON ({reason}). Each line must be one whole object."
            ) from None
        text = record.get(text_key) if isinstance(record, dict) else None
        if not isinstance(text, str):
            found, remedy = "is not an object", "Write one object on each line."
            if isinstance(record, dict) and text_key in record:
                found, remedy = f"is {json.dumps(text)[:40]}", "Mend or drop that line."
            elif isinstance(record, dict):
                found = f"has the fields {list(record)[:10]}"
                remedy = "Mend or drop that line." if number > 1 else KEY_REMEDY
            raise InputError(f"{path}, line {number} has no text under {text_key!r}: it {found}. {remedy}")
        if _first_surrogate(text) is not None:
            raise InputError(f"{path}, line {number} has half of a \\u surrogate pair. Mend or drop that line.")
        yield Piece(text)
