"""Tokenizes a rendered conversation so that only the template's own control tokens become such tokens.

Before rendering, each control token that a message spells out is *disguised*: a stand-in replaces its first character.
After rendering the character is put back, and its position shows that the token is the message's text.
"""

import json
import re
from collections.abc import Collection
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

_STAND_IN = "9638014275530862147708"  # digits, which no filter of Jinja's changes. A code point follows
_CODE_POINT_DIGITS = 7
_STAND_INS = re.compile(rf"{_STAND_IN}(\d{{{_CODE_POINT_DIGITS}}})")
_ADDED_CHARACTERS = len(_STAND_IN) + _CODE_POINT_DIGITS - 1


class Encoded(NamedTuple):
    """A text's tokens."""

    ids: np.ndarray
    offsets: np.ndarray  # (tokens, 2): where each token begins and ends in the text, in characters
    num_spelt_out: int = 0  # the control tokens that stayed text


def _disguise_first(text: str) -> str:
    return f"{_STAND_IN}{ord(text[0]):0{_CODE_POINT_DIGITS}d}{text[1:]}"


def undisguised_positions(text: str, positions: np.ndarray) -> np.ndarray:
    """Return where positions in a text lie once its stand-ins have been replaced by their characters."""
    starts = [match.start() for match in _STAND_INS.finditer(text)]
    return positions - _ADDED_CHARACTERS * np.searchsorted(starts, positions)


class ControlTokens:
    """The control tokens of a `definition` of the tokenizers library. `spellings` are theirs, by id."""

    def __init__(self, definition: Any, spellings: dict[int, str]) -> None:
        self._definition = definition
        self._spellings = spellings
        self._ids = np.array(sorted(spellings), np.int64)
        self._tokens = {*spellings.values(), _STAND_IN}
        self._lengths = sorted({len(token) for token in self._tokens})
        # A template may join two strings, so one that ends in the beginning of a token is disguised too.
        self._beginnings = {
            token[:end] for token in self._tokens if not token[0].isalnum() for end in range(1, len(token))
        }
        self._first_character = re.compile("|".join({re.escape(token[0]) for token in self._tokens}))

    def disguised(self, value: Any, allowed: Collection[str] = ()) -> Any:
        """Disguise the control tokens in every string of a JSON value, except the `allowed` ones."""
        if isinstance(value, dict):
            return {self.disguised(key): self.disguised(item, allowed) for key, item in value.items()}
        if isinstance(value, list):
            return [self.disguised(item, allowed) for item in value]
        if not isinstance(value, str):
            return value
        if f"<{value}>" in self._tokens and not value.isidentifier():  # a template may make a tag of a key
            return _disguise_first(value)
        end = len(value.rstrip())

        def replace(match: re.Match[str]) -> str:
            start = match.start()
            spelt = self._tokens.intersection(value[start : start + length] for length in self._lengths)
            is_beginning = end - start < self._lengths[-1] and value[start:end] in self._beginnings
            return _disguise_first(match[0]) if is_beginning or spelt.difference(allowed) else match[0]

        return self._first_character.sub(replace, value)

    def is_control(self, ids: np.ndarray) -> np.ndarray:
        """Say for each id whether it is a control token's."""
        return np.isin(ids, self._ids)

    def parse(self, text: str) -> Encoded:
        """Tokenize a text as it is, so that every control token in it becomes one."""
        return _encode(self._definition, text)

    def encode(self, disguised_text: str) -> Encoded:
        """Tokenize a text with stand-ins. The offsets are in the text without them.

        The whole text is tokenized at once. Only a stretch between two of the template's control tokens in which a
        message has spelt out another is tokenized again.
        """
        stand_in_starts = np.array([match.start() for match in _STAND_INS.finditer(disguised_text)], np.int64)
        disguised_at = undisguised_positions(disguised_text, stand_in_starts)
        text = _STAND_INS.sub(lambda match: chr(int(match[1])), disguised_text)
        whole = self.parse(text)
        is_control = self.is_control(whole.ids)

        genuine = []  # the numbers of the template's control tokens
        num_spelt_out = 0
        for number in np.flatnonzero(is_control).tolist():
            start, end = whole.offsets[number]
            if disguised_at.searchsorted(start) < disguised_at.searchsorted(end):
                num_spelt_out += 1
            elif self._spellings[whole.ids[number]] in text[start:end]:  # else a normalizer made it of other letters
                genuine.append(number)
        if len(genuine) == is_control.sum():
            return whole

        pieces = []
        for before, after in pairwise([-1, *genuine, len(whole.ids)]):
            if is_control[before + 1 : after].any():
                start = whole.offsets[before, 1] if before >= 0 else 0
                end = whole.offsets[after, 0] if after < len(whole.ids) else len(text)
                pieces.append(self._encode_as_text(text[start:end], start))
            else:
                pieces.append(_slice(whole, before + 1, after))
            pieces.append(_slice(whole, after, after + 1))
        return _joined(pieces)._replace(num_spelt_out=num_spelt_out)

    @cached_property
    def _plain_definition(self) -> Any:
        """A copy of the definition that does not look for control tokens, for stretches in the middle of a text."""
        description = json.loads(self._definition.to_str())
        for token in description["added_tokens"]:
            token["special"] = token["id"] in self._spellings
        splitting = json.dumps(description["pre_tokenizer"])
        description["pre_tokenizer"] = json.loads(splitting.replace('_scheme": "first"', '_scheme": "never"'))
        plain = type(self._definition).from_str(json.dumps(description))
        plain.encode_special_tokens = True
        return plain

    def _encode_as_text(self, text: str, position: int) -> Encoded:
        """Tokenize a stretch that begins at `position`, into ordinary tokens alone."""
        encoded = _encode(self._plain_definition, text, position)
        pieces = []
        done = 0
        # A unigram or word model also has control tokens in its own vocabulary, so it must see their letters singly.
        for number in np.flatnonzero(self.is_control(encoded.ids)).tolist():
            pieces.append(_slice(encoded, done, number))
            pieces += [
                _encode(self._plain_definition, text[at - position], at) for at in range(*encoded.offsets[number])
            ]
            done = number + 1
        return _joined([*pieces, _slice(encoded, done, len(encoded.ids))])


def _encode(definition: Any, text: str, position: int = 0) -> Encoded:
    encoding = definition.encode(text, add_special_tokens=False)
    offsets = np.array(encoding.offsets, np.int64).reshape(-1, 2)
    return Encoded(ids=np.array(encoding.ids, np.int32), offsets=position + offsets)


def _slice(encoded: Encoded, start: int, end: int) -> Encoded:
    return Encoded(ids=encoded.ids[start:end], offsets=encoded.offsets[start:end])


def _joined(pieces: list[Encoded]) -> Encoded:
    return Encoded(
        ids=np.concatenate([piece.ids for piece in pieces]),
        offsets=np.concatenate([piece.offsets for piece in pieces]),
    )
