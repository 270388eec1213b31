"""Reads text files (one document each) and JSON-lines files (one document a line), a piece at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

from shardsmith.errors import InputError

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PIECE_CHARACTERS = 2**18
# A long text is cut just before a space between two words, where tokenizers split it anyway.
_LAST_GAP = re.compile(r".*\w(?= \w)", re.DOTALL)


class Piece(NamedTuple):
    text: str
    ends_document: bool


def read_pieces(path: Path, text_key: str) -> Iterator[Piece]:
    """Empty documents are left out."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield from (
                _json_pieces(file, path, text_key)
                if path.suffix.lower() in _JSON_SUFFIXES
                else _text_pieces(file, path)
            )
    except UnicodeDecodeError:
        raise _not_utf8(path) from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def _not_utf8(path: Path) -> InputError:
    return InputError(f"{path} is not UTF-8 text. Unpack it or save it as UTF-8, or leave it out of data.paths.")


def _text_pieces(file: TextIO, path: Path) -> Iterator[Piece]:
    text = ""
    while more := file.read(PIECE_CHARACTERS):
        if "\0" in more:  # UTF-16 without its mark decodes, with a zero beside each letter
            raise _not_utf8(path)
        if text:
            cut = gap.end() if (gap := _LAST_GAP.match(text)) else len(text)
            yield Piece(text[:cut], ends_document=False)
            text = text[cut:]
        text += more
    if text:
        yield Piece(text, ends_document=True)


def _json_pieces(file: TextIO, path: Path, text_key: str) -> Iterator[Piece]:
    for number, line in enumerate(file, 1):
        if not line.strip():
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
            found = f"has the fields {list(record)[:10]}" if isinstance(record, dict) else "is not an object"
            raise InputError(f"{path}, line {number} has no text under {text_key!r}: it {found}. Set data.text_key.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise InputError(
                f"{path}, line {number} has half of a \\u surrogate pair. Mend or drop that line."
            ) from None
        if text:
            yield Piece(text, ends_document=True)
