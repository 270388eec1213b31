"""Finds the training command in pasted shell text, without running any of it.

Plain variables and arrays are filled in. What only a shell could work out stays as it was typed.
"""

import re
import shlex
from collections.abc import Collection, Iterator
from typing import NamedTuple

from shardsmith.dialects.documents import MAX_BYTES
from shardsmith.errors import InputError

_OPAQUE = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|`[^`]*+`"
_VARIABLE = r"\$\{(?:[^{}]|\{[^{}]*+\})*+\}|\$(?:\w+|[@*])"
_QUOTED = rf"""'[^']*+'|"(?:\\.|{_OPAQUE}|[^"\\])*+\""""
_PIECE = re.compile(rf"""{_QUOTED}|{_OPAQUE}|{_VARIABLE}|\\.|[^\s;&|()<>'"`\\$]++|\$""", re.DOTALL)
_WORD = f"(?:{_PIECE.pattern})++"
_TOKEN = re.compile(
    rf"(?P<skip>#[^\n]*|[^\S\n]++|[\d&]?[<>]++&?[^\S\n]*+(?:{_WORD})?)|(?P<end>[\n;&|])|[()]|{_WORD}|(?P<stray>.)",
    re.DOTALL,
)
_IN_QUOTES = re.compile(rf"\\[\"\\$`]|{_OPAQUE}|{_VARIABLE}", re.DOTALL)
_HERE_DOCUMENT = re.compile(r"""<<-?[ \t]*['"]?(\w+)['"]?([^\n]*+).*?(?:\n[ \t]*\1$|\Z)""", re.DOTALL | re.MULTILINE)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_BREAK = "\0"  # between the words that one variable stands for


class Script(NamedTuple):
    commands: list[list[str]]
    env: dict[str, str]  # exported, or set in front of a command
    unresolved: set[str]  # as typed, such as `$1`


def _statements(text: str, origin: str) -> Iterator[list[str]]:
    text = re.sub(r"\\[ \t]*(#[^\n]*)?\n", " ", re.sub(r"(?m)^[ \t]*#[^\n]*", "", _HERE_DOCUMENT.sub(r"\2", text)))
    text = re.sub(r"\n\s*+(?=--\w)", " ", re.sub(r"(?m)^([ \t]*--[^\n#'\"]*)(?<=\s)#[^\n]*", r"\1", text))
    words: list[str] = []
    in_array = False
    for token in _TOKEN.finditer(text + "\n"):
        if token["stray"]:
            raise InputError(f"{origin} has a quote that is not closed, at {text[token.start() :][:40]!r}.")
        if token[0] in "()":
            in_array = token[0] == "(" and bool(words) and words[-1].endswith("=")
            words += ["("] * in_array
        elif token["end"] and not in_array:
            yield words
            words = []
        elif not token["skip"] and not token["end"]:
            words.append(token[0])


class _Shell:
    def __init__(self, origin: str) -> None:
        self.script, self._origin, self._budget = Script([], {}, set()), origin, 4 * MAX_BYTES
        self._variables = {"@": "", "*": ""}
        self._depth = 0  # of conditions and loops

    def _value(self, piece: str) -> str | None:
        if found := re.fullmatch(r"\$(\w+|[@*])|\$\{(\w+|[@*])(?:\[[@*]\])?(?::?[-=](.*))?\}", piece, re.DOTALL):
            value = self._variables.get(found[1] or found[2])
            if not value and found[3] is not None:
                value = " ".join(self._expand([found[3]])) if "${" not in found[3] else None
            if value is not None:
                if (budget := self._budget - len(value)) < 0:
                    raise InputError(f"{self._origin} is past the limit: its variables make more than 4 MiB of text.")
                self._budget = budget
                return value
        self.script.unresolved.add(piece)
        return None

    def _in_quotes(self, found: re.Match[str]) -> str:
        if found[0].startswith("\\"):
            return found[0][1]
        return found[0] if (value := self._value(found[0])) is None else value

    def _piece(self, found: re.Match[str], splits: bool) -> str:
        piece = found[0]
        if piece[0] in "'\"":
            inner = piece[1:-1]
            return inner if piece[0] == "'" else _IN_QUOTES.sub(self._in_quotes, inner)
        if piece[0] in "$`" and (value := self._value(piece)) is not None:
            return re.sub(r"\s+", _BREAK, value) if splits else value
        return piece.removeprefix("\\")

    def _expand(self, words: list[str], splits: bool = True) -> list[str]:
        joined = _BREAK.join(_PIECE.sub(lambda found: self._piece(found, splits), word) for word in words)
        return [word for word in joined.split(_BREAK) if word]

    def run(self, words: list[str]) -> None:
        self._depth += (words[0] in ("if", "case", "for", "while")) - (words[0] in ("fi", "esac", "done"))
        while words and words[0] in ("then", "else", "do", "eval", "exec", "time", "nohup", "local", "$"):
            words = words[1:]
        is_exported, assigned = words[:1] in (["export"], ["env"]), {}
        words = words[is_exported:]
        while words and (found := _ASSIGNMENT.fullmatch(words[0])):
            if words[1:2] == ["("]:
                value, words = _BREAK.join(["", *self._expand(words[2:])]), []
            else:
                value, words = " ".join(self._expand([found[3]], splits=False)), words[1:]
            value = (self._variables.get(found[1], "") if found[2] else "") + value
            if self._depth > 0:  # it may or may not happen
                self._variables[found[1]] = f"${found[1]}"
                self.script.unresolved.add(f"${found[1]}")
            else:
                self._variables[found[1]] = assigned[found[1]] = value
        if is_exported or words:
            self.script.env.update({name: v for name, v in assigned.items() if not re.search("[$`\0]", v)})
        if words and words[0] not in ("echo", "printf"):
            self.script.commands.append(self._expand(words))


def read_script(text: str, origin: str) -> Script:
    shell = _Shell(origin)
    for words in filter(None, _statements(text, origin)):
        shell.run(words)
    return shell.script


def quote(word: str, unresolved: Collection[str] = ()) -> str:
    """What was left for a shell to work out is still left to it."""
    if any(piece in word for piece in unresolved):
        return '"' + word.replace('"', r"\"") + '"'
    return shlex.quote(word)
