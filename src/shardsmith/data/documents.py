"""Reads documents a piece at a time: a text file is one, and so is a line of JSON or a row of a table."""

import json
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO, TypeVar

import numpy as np
from xopen import xopen

from shardsmith.config.settings import DataSettings
from shardsmith.data import raw_tokens
from shardsmith.data.records import MIXED_FILE, Record, RecordError, chat_form_of, form_of, masked_ids_of, without_nulls
from shardsmith.data.tables import KEY_REMEDY, has_only_text, holds_ids, read_row_records, read_rows
from shardsmith.errors import InputError, in_one_line
from shardsmith.registry import DATA_FORMATS

FORMAT_NAMES = {
    "text": "plain text",
    "jsonl": "JSON lines",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "indexed": "indexed tokens",
    "tokens": "raw tokens",
}
# Training reads files of these formats where they lie. All others are first written into the token cache.
READ_IN_PLACE = ("indexed", "tokens")
# A plain text file is one document, and is read and tokenized in pieces of about this length.
PIECE_CHARACTERS = 2**18
MAX_LINE_CHARACTERS = 2**26  # a document is tokenized whole, in about a hundred times its size of memory

_KNOWN = "UTF-8 text, JSON lines, Parquet, Arrow, Megatron's .bin with its .idx, and tokens as .ds, .npy or .bin"
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_COMPRESSED_SUFFIXES = (".gz", ".zst", ".zstd", ".bz2", ".xz")
_CONTROL_CHARACTER = re.compile("[\x01-\x08\x0e-\x1a\x1c-\x1f]")
_BINARY_SHARE = 0.01  # of control characters, above which a file is no text
# JSON, perhaps after a comment or an opening bracket, which reading it then names.
_STARTS_AS_JSON = re.compile(r"(\s*(\[|(#|//|```).*\n))*\s*\{\s*\"")
# A long text is cut just before a space between two words, where tokenizers split it anyway.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)

_Item = TypeVar("_Item")


class DataFile(NamedTuple):
    """A file of data, and how to read it."""

    path: Path
    # A key of `FORMAT_NAMES`, or the name of a plug-in's format.
    format: str
    options: str | None = None  # for a plug-in's format, its settings as JSON

    @classmethod
    def of(cls, path: Path, data: DataSettings) -> "DataFile":
        """Give a path the format that `data.formats` states, or else the one that its suffix or its content shows."""
        file_format = data.stated_format(path) or _plugin_format_of(path, data) or format_of(path)
        if file_format in data.format_options:
            return cls(path, file_format, options=json.dumps(data.format_options[file_format], sort_keys=True))
        return cls(path.with_suffix("") if file_format == "indexed" else path, file_format)

    @property
    def content(self) -> Path:
        """The file that holds the data. An indexed dataset's `path` is only its prefix."""
        return Path(f"{self.path}.bin") if self.format == "indexed" else self.path

    @property
    def is_table(self) -> bool:
        return self.format in ("parquet", "arrow")

    def holds_ids(self, text_key: str) -> bool:
        """Say whether its documents are token ids, and not text."""
        if self.options is not None:
            return DATA_FORMATS[self.format].gives_ids
        if self.is_table:
            return holds_ids(self.path, text_key, self.path.stat().st_mtime_ns)
        return self.format in READ_IN_PLACE or form_of(first_record(self, text_key), text_key) == "ids"


class TextPiece(NamedTuple):
    """A document, or a part of a long one."""

    text: str | np.ndarray  # or its ids
    ends_document: bool = True
    begins_document: bool = True


def kind_of(path: Path) -> str:
    """Return the suffix that says what a file holds, which is not that of its compression, nor a part's number.

    For example, `a.jsonl.gz` and `a.jsonl.001` both give `.jsonl`. A name with no such suffix gives an empty string.
    """
    suffixes = [suffix for suffix in Path(path.name.lower()).suffixes if suffix not in _COMPRESSED_SUFFIXES]
    return next((suffix for suffix in reversed(suffixes) if suffix[1:2].isalpha()), "")


def _plugin_format_of(path: Path, data: DataSettings) -> str | None:
    return next((name for name in data.format_options if path.name.lower().endswith(DATA_FORMATS[name].suffixes)), None)


def format_of(path: Path) -> str:
    """Name the built-in format of a file."""
    if path.suffix == ".idx" or (path.suffix == ".bin" and path.with_suffix(".idx").exists()):
        return "indexed"
    if path.suffix in raw_tokens.SUFFIXES:
        return "tokens"
    if path.suffix in (".arrow", ".feather"):
        return "arrow"
    kind = kind_of(path)
    if kind in (".parquet", ".pq"):
        return "parquet"
    if kind in _JSON_SUFFIXES or (not kind and holds_json_lines(path)):
        return "jsonl"
    return "text"


def holds_json_lines(path: Path, text_key: str | None = None) -> bool:
    """Say whether a file begins with a JSON object that has this key, or without a key, with any kind of JSON."""
    try:
        with xopen(path, "rt", encoding="utf-8-sig", threads=0) as text:
            if text_key is None:
                return bool(_STARTS_AS_JSON.match(text.read(1000)))
            lines = iter(lambda: text.readline(MAX_LINE_CHARACTERS), "")
            record = json.loads(next(filter(str.strip, lines), ""))
    except Exception:  # which reading it will meet again, and explain
        return False
    return isinstance(record, dict) and text_key in record


def read_pieces(
    data: DataFile, text_key: str, advance: Callable[[int], object] = lambda _: None
) -> Iterator[TextPiece]:
    """Yield a file's documents, except empty ones.

    `text_key` names the field or the column that holds a document. `advance` is for a progress bar: it is called with
    the number of the file's bytes that have been read since its last call.
    """
    pieces = _read(data.path, lambda file: _pieces(file, data, text_key), advance)
    return (piece for piece in pieces if len(piece.text))


def read_records(
    data: DataFile, text_key: str, advance: Callable[[int], object] = lambda _: None
) -> Iterator[tuple[str, Record]]:
    """Yield the lines of JSON or the rows of a table, each after its place, such as `a.jsonl, line 3`."""
    return _read(data.path, lambda file: _records(file, data, text_key), advance)


def first_record(data: DataFile, text_key: str) -> Record:
    """Return the outline of a file's first record. It is empty if there is none, or if the file cannot be read."""
    if data.format != "jsonl" and not data.is_table:
        return {}
    try:
        stat = data.path.stat()
        return _first_record(data, text_key, stat.st_size, stat.st_mtime_ns)
    except Exception:  # reading the file will meet the error again, and explain it
        return {}


@lru_cache(maxsize=2**16)
def _first_record(data: DataFile, text_key: str, num_bytes: int, modified_ns: int) -> Record:
    """Read a first record, and keep only its values' types. The last two arguments are only part of the cache's key."""
    with data.path.open("rb") as file:
        if data.is_table and has_only_text(file, text_key):
            return {text_key: ""}
    _, record = next(read_records(data, text_key))
    outline: Record = {}
    for key, value in record.items():
        outline[key] = [type(item)() for item in value[:1]] if isinstance(value, list) else type(value)()
    return outline


def _read(
    path: Path, items_of: Callable[[BinaryIO], Iterator[_Item]], advance: Callable[[int], object]
) -> Iterator[_Item]:
    """Yield what a reader finds in a file, report the progress, and explain a failure."""
    try:
        with path.open("rb") as file:
            position = 0
            for item in items_of(file):
                if (now := file.tell()) > position:
                    advance(now - position)
                    position = now
                yield item
        advance(path.stat().st_size - position)
    except InputError:
        raise
    except Exception as error:  # each kind of compression has errors of its own
        reason = getattr(error, "strerror", None) or f"it is truncated or damaged ({in_one_line(error)})"
        raise InputError(f"Cannot read {path}: {reason}.") from None


def _pieces(file: BinaryIO, data: DataFile, text_key: str) -> Iterator[TextPiece]:
    if data.options is not None:
        yield from _plugin_pieces(data.path, data.format, data.options)
        return
    if data.is_table:
        yield from map(TextPiece, read_rows(file, data.path, text_key))
        return
    with _as_text(file) as text:
        if data.format == "jsonl":
            yield from _json_pieces(text, data.path, text_key)
        else:
            yield from _text_pieces(text, data.path)


def _as_text(file: BinaryIO) -> TextIO:
    """Unpack and decode a file. Bytes that are not UTF-8 become lone surrogates, so that their line can be named."""
    return xopen(file, "rt", encoding="utf-8-sig", errors="surrogateescape", threads=0)


def _records(file: BinaryIO, data: DataFile, text_key: str) -> Iterator[tuple[str, Record]]:
    if data.is_table:
        for number, row in enumerate(read_row_records(file, text_key), 1):
            yield f"{data.path}, row {number}", row
        return
    with _as_text(file) as text:
        for number, value in _json_lines(text, data.path):
            place = f"{data.path}, line {number}"
            if not isinstance(value, dict):
                raise InputError(f"{place} is not an object. Write one object on each line.")
            yield place, without_nulls(value)


def _plugin_pieces(path: Path, name: str, options: str) -> Iterator[TextPiece]:
    data_format = DATA_FORMATS[name]
    number = 1
    try:
        for document in data_format.read(path, data_format.settings.model_validate_json(options)):
            yield TextPiece(_checked_ids(document) if data_format.gives_ids else _checked_text(document))
            number += 1
    except Exception as error:  # the plug-in's code can raise anything
        cause = f"{type(error).__name__}: {in_one_line(error)}"
        raise InputError(f"The format {name} cannot read document {number} of {path}. {cause}") from None


def _checked_text(document: Any) -> str:
    if not isinstance(document, str):
        raise TypeError(f"it gave a {type(document).__name__} in place of text. For ids, declare gives_ids=True")
    if len(document) > MAX_LINE_CHARACTERS:
        raise ValueError(f"it is past the limit of {MAX_LINE_CHARACTERS:,} characters")
    document.encode()  # which fails for half of a surrogate pair
    return document


def _checked_ids(document: Any) -> np.ndarray:
    ids = np.asarray(document)
    if ids.size and not (ids.ndim == 1 and ids.dtype.kind in "iu" and 0 <= ids.min() <= ids.max() < 2**31):
        raise TypeError("it gave something other than a list of token ids")
    return ids


def _first_surrogate(text: str) -> int | None:
    """Return the index of the first character that UTF-8 cannot encode, or None if there is none."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        return error.start
    return None


def _looks_binary(start: str) -> bool:
    if start.startswith(("\udcff\udcfe", "\udcfe\udcff")):  # UTF-16's byte order marks
        return False
    return len(_CONTROL_CHARACTER.findall(start)) > _BINARY_SHARE * len(start) or "\0\0\0\0" in start


def _check_utf8(text: str, path: Path, first_line: int) -> None:
    """Refuse text that had bytes which are not UTF-8. `first_line` is the file's line on which `text` begins."""
    fault = _first_surrogate(text)
    if fault is None:
        fault = text.find("\0")  # UTF-16 has a zero beside each letter
    if fault < 0:
        return
    if first_line == 1 and _looks_binary(text[:4096]):
        raise InputError(
            f"{path} is a binary file of no known kind. Shardsmith reads {_KNOWN}. If it is token ids back to "
            f"back, list it in data.formats as `tokens`."
        )
    line = first_line + text.count("\n", 0, fault)
    raise InputError(f"{path}, line {line} is not UTF-8 text. Save the file as UTF-8, or leave it out.")


def _text_pieces(file: TextIO, path: Path) -> Iterator[TextPiece]:
    """Yield a text file's one document in pieces. Each is held back until the next read shows if it is the last."""
    text = ""
    line = 1
    is_first = True
    while more := file.read(PIECE_CHARACTERS):
        _check_utf8(more, path, line)
        line += more.count("\n")
        if text:
            gap = _LAST_GAP.match(text)
            cut = gap.end() if gap else len(text)
            yield TextPiece(text[:cut], ends_document=False, begins_document=is_first)
            text = text[cut:]
            is_first = False
        text += more
    yield TextPiece(text, ends_document=True, begins_document=is_first)


def _json_lines(file: TextIO, path: Path) -> Iterator[tuple[int, Any]]:
    """Yield each line's number and value, except for blank lines."""
    for number, line in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        place = f"{path}, line {number}"
        if len(line) > MAX_LINE_CHARACTERS:
            raise InputError(f"{place} is past the limit of {MAX_LINE_CHARACTERS:,} characters. Split it.")
        _check_utf8(line, path, number)
        line = line.strip().removeprefix("\ufeff")  # files joined end to end keep their byte order marks
        if not line:
            continue
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "nested too deep")
            raise InputError(f"{place} is not JSON ({reason}). Each line must be one whole object.") from None
        yield number, record


def _json_pieces(file: TextIO, path: Path, text_key: str) -> Iterator[TextPiece]:
    gives_ids = None  # as the first record does
    for number, record in _json_lines(file, path):
        place = f"{path}, line {number}"
        fields = without_nulls(record) if isinstance(record, dict) else {}
        has_ids = form_of(fields, text_key) == "ids"
        if gives_ids is None:
            gives_ids = has_ids
        if gives_ids:
            yield TextPiece(_plain_ids(fields, text_key, place))
            continue
        text = fields.get(text_key)
        if not isinstance(text, str):
            if has_ids or chat_form_of(fields):
                raise InputError(f"{place} is a conversation or ids, and the first record is plain text. {MIXED_FILE}")
            raise InputError(f"{place} has no text under {text_key!r}: {_why_no_text(record, text_key, number)}")
        if _first_surrogate(text) is not None:
            raise InputError(f"{place} has half of a \\u surrogate pair. Mend or drop that line.")
        yield TextPiece(text)


def _plain_ids(record: Record, text_key: str, place: str) -> np.ndarray:
    if form_of(record, text_key) != "ids":
        raise InputError(f"{place} is not ids, unlike the first record. Put the two kinds in separate files.")
    try:
        return masked_ids_of(record, text_key).ids
    except RecordError as error:
        raise InputError(f"{place} {error}") from None


def _why_no_text(record: Any, text_key: str, line: int) -> str:
    if not isinstance(record, dict):
        return "it is not an object. Write one object on each line."
    if text_key in record:
        return f"it is {json.dumps(record[text_key])[:40]}. Mend or drop that line."
    remedy = "Mend or drop that line." if line > 1 else KEY_REMEDY
    return f"it has the fields {list(record)[:10]}. {remedy}"
