"""Bash's grammar, from tree-sitter: the statements of a text, and where its words end.

The opening of `shell.py` defines the reader's terms, such as unknown, marker, outcome, undecided and budget.
"""

import bisect
import functools
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from shardsmith.errors import InputError
from shardsmith.trainers.common.shell_values import REMEDY

if TYPE_CHECKING:
    from tree_sitter import Node, Parser

PLACEHOLDER = r"<[A-Za-z][\w /.-]{0,80}(?<! )>"  # as in `SAVE=<Specify path>`
_EXPANSION = re.compile(
    rb"\$\w+|\$[@*#?!$]"  # $NAME, $@
    rb"|\$\{[^{}'\"`\\\n]*+\}"  # ${...}
    rb"|\$\(\((?:[^()'\"`\n$]|\([^()'\"`\n$]*+\))*+\)\)"  # $((...))
    rb"|`#[^`\n]*+`"  # a comment in backticks
    rb"|(?<=[= ])" + PLACEHOLDER.encode()
)
_MASKED_LEVELS = 3  # of expansions inside each other
_ARITHMETIC = re.compile(rb"\(\(((?:[^()'\"`\n;]|\([^()'\"`\n;]*+\))*+)\)\)")
_WORD_ACROSS_LINES = re.compile(rb"(?m)^([^#\n]*[^\s#\\])\\\n(?=[^\s#])")
_REFUSED_EXCERPT_BYTES = 40

_DELIMITER = re.compile(r"""\\.|\$[({']|['"`()}]""", re.DOTALL)
_CLOSERS = {"$(": ")", "${": "}", "`": "`", '"': '"'}
_REST_OF_SINGLE_QUOTE = {"'": re.compile(r"[^']*+'?"), "$'": re.compile(r"(?:\\.|[^'\\])*+'?", re.DOTALL)}
_TOKEN_OF_TEST = re.compile(
    r"""(?P<gap>(?:\s|\\\n)+)|(?P<operator>&&|\|\||[()])|(?P<opener>\$[({']|['"`])|\\.|.""", re.DOTALL
)


@functools.cache
def _parser() -> "Parser":
    import tree_sitter
    import tree_sitter_bash

    return tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language()))


def _masked(script: bytes) -> bytes:
    """Put digits in place of what the grammar misreads, such as `${A}-x/$B.y`. Every byte keeps its offset."""
    script = _WORD_ACROSS_LINES.sub(rb"\g<1>00", script)
    for _ in range(_MASKED_LEVELS):  # from the inside out
        script = _EXPANSION.sub(lambda match: b"0" * len(match[0]), script)
    return _ARITHMETIC.sub(lambda match: b"((" + b"0" * len(match[1]) + b"))", script)


class ParsedScript:
    """A parsed script, or a parsed text that a script hands to `eval` or to another shell.

    For such a text, `place` is the script's line that hands it over, which messages then name.
    """

    def __init__(self, text: str, origin: str, place: str | None = None) -> None:
        self._bytes = text.encode(errors="replace") + b"\n"
        self._origin = origin
        self._place = place
        self._line_ends = [match.start() for match in re.finditer(b"\n", self._bytes)]
        self.root = _parser().parse(_masked(self._bytes)).root_node

    def between(self, start_byte: int, end_byte: int) -> str:
        return self._bytes[start_byte:end_byte].decode(errors="replace")

    def text(self, node: "Node") -> str:
        return self.between(node.start_byte, node.end_byte)

    def place(self, node: "Node") -> str:
        """Say where a node is, as in `line 12`."""
        return self._place or f"line {bisect.bisect_left(self._line_ends, node.start_byte) + 1}"

    def refusal(self, node: "Node") -> InputError:
        """Return the error for a node that cannot be read."""
        excerpt = self.between(node.start_byte, node.start_byte + _REFUSED_EXCERPT_BYTES).strip()
        has_double_quote = any(part.type == '"' for part in (node, *node.children))
        has_odd_single_quote = self.text(node).count("'") % 2 == 1
        if has_double_quote or has_odd_single_quote:
            problem = "has a quote that is not closed"
        else:
            problem = "cannot be read as bash"
        return InputError(f"{self._origin}, {self.place(node)}, {problem}, at {excerpt!r}. {REMEDY}")

    def _check_syntax(self, node: "Node") -> None:
        for part in (node, *node.children):
            if part.is_missing:
                raise self.refusal(node)
            if part.is_error:
                raise self.refusal(part)

    def parts(self, node: "Node") -> list["Node"]:
        """Return a node's children, without comments. Refuse a node that has a syntax error among them."""
        self._check_syntax(node)
        return [child for child in node.children if child.type != "comment"]

    def words(self, nodes: Iterable["Node"]) -> list[str]:
        """Return the words that these nodes make, as they were typed. Nodes that touch are one word."""
        spans: list[tuple[int, int]] = []
        for node in nodes:
            if node.type == "string":
                self._check_syntax(node)
            start = node.start_byte
            if spans:
                gap = self.between(spans[-1][1], start).replace("\\\n", "")
                if not gap:
                    start, _ = spans.pop()
            spans.append((start, node.end_byte))
        return [self.between(start, end) for start, end in spans]


def end_of_enclosure(text: str, start: int) -> int:
    """Return the position just past the end of the quote, `${` or `$(` that opens at `start`."""
    awaited_closers: list[str] = []
    position = start
    while match := _DELIMITER.search(text, position):
        delimiter = match[0]
        position = match.end()
        awaited = awaited_closers[-1] if awaited_closers else ""
        if delimiter == awaited:
            awaited_closers.pop()
        elif awaited == "`":
            pass  # nothing nests inside backticks
        elif delimiter in _REST_OF_SINGLE_QUOTE and awaited != '"':
            if rest := _REST_OF_SINGLE_QUOTE[delimiter].match(text, position):
                position = rest.end()
        elif delimiter in _CLOSERS:
            awaited_closers.append(_CLOSERS[delimiter])
        elif delimiter == "(" and awaited == ")":
            awaited_closers.append(")")
        if not awaited_closers:
            return position
    return len(text)


def words_of_test(text: str) -> list[str]:
    """Split the inside of `[ ]` or `[[ ]]` into a flat list, since the grammar gets its operators' precedence wrong."""
    words: list[str] = []
    word_start = 0
    position = 0
    while token := _TOKEN_OF_TEST.match(text, position):
        position = end_of_enclosure(text, position) if token["opener"] else token.end()
        is_in_regex = words[-1:] == ["=~"]
        if token["gap"] or (token["operator"] and not is_in_regex):
            if word := text[word_start : token.start()]:
                words.append(word)
            if token["operator"]:
                words.append(token["operator"])
            word_start = position
    if word := text[word_start:]:
        words.append(word)
    return words
