"""Expands the words of a script: quotes, braces, parameters, arithmetic, command substitution and word splitting.

The opening of `shell.py` defines the reader's terms, such as unknown, marker, outcome, undecided and budget.
"""

import fnmatch
import glob
import re
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from shardsmith.config.secrets import is_secret
from shardsmith.trainers.common.shell_sums import evaluate
from shardsmith.trainers.common.shell_syntax import PLACEHOLDER, end_of_enclosure
from shardsmith.trainers.common.shell_values import (
    EXCERPT_LENGTH,
    NOT_SET,
    UNKNOWN,
    ShellState,
    Value,
    items_of,
    quote,
)

_TOKEN = re.compile(
    r"""(?P<opener>\$[({']|['"`])"""
    r"|\$(?P<name>[A-Za-z_]\w*|[\d@*#?!$])"
    r"|\\(?P<escaped>.)"
    rf"|(?P<placeholder>{PLACEHOLDER})"
    r"""|[^$'"`\\<]+|.""",
    re.DOTALL,
)
_PARAMETER = re.compile(
    r"(?P<prefix>[#!](?=[\w@*]))?(?P<name>\w+|[@*#?!$])(?:\[(?P<subscript>[^]]*)\])?"
    r"(?P<operator>:?[-=+?]|##?|%%?|//?|\^\^?|,,?|:|$)(?P<operand>.*)",
    re.DOTALL,
)
# The start of a word, up to its first `{a,b}` or `{1..8}`.
_BRACES = re.compile(
    r"""(?P<start>[^'"{}\\]*(?:\$\{\w+\}[^'"{}\\]*)*)"""
    r"(?<!\$)\{(?P<choices>[\w./-]*(?:,[\w./-]*)+|\d{1,9}\.\.\d{1,9})\}"
)
_SCRIPTS_NAME = re.compile(r"\$(0|BASH_SOURCE\b|\{(0|BASH_SOURCE(\[0\])?)\})")
_VARIABLE_REFERENCE = re.compile(r"\$\{?[#!]?([A-Za-z_]\w*)")
_PRINTS_FLAGS = re.compile(r"\b(echo|printf)\s+['\"]?--\w")
_ANSI_C_ESCAPES = {"n": "\n", "t": "\t", "\\": "\\", "'": "'", '"': '"'}  # inside $'...'
_ESCAPABLE_IN_QUOTES = '$`"\\'
_SET_AT_RUN_TIME = re.compile(
    r"(SLURMD?|PBS|OMPI|PMI|BASH)_\w+|HOME|USER|PWD|PATH|HOSTNAME|RANDOM|SECONDS|E?UID|OSTYPE|[?!$]"
)
_MAX_POSITION_DIGITS = 8  # of a positional parameter's number
_RANGE_ITEM_COST = 8  # characters of the budget, for each number of a `{1..8}`
_COMPARISONS_PER_COST = 16  # characters that matching a pattern may compare, for each one of the budget


class _Piece(NamedTuple):
    """A part of an expanded word. Its role decides how word splitting treats it.

    bare: typed outside quotes.  quoted: never split.  splittable: from an unquoted expansion.
    gap: the boundary between two items of an array.
    """

    role: Literal["bare", "quoted", "splittable", "gap"]
    text: str


def _expanded_piece(text: str, is_quoted: bool) -> _Piece:
    return _Piece("quoted" if is_quoted else "splittable", text)


class _Parameter(NamedTuple):
    """The parts of `${<prefix><name>[<subscript>]<operator><operand>}`."""

    prefix: str | None  # `#` for a length, or `!` for keys or indirection
    name: str
    subscript: str | None
    operator: str  # such as `:-` or `##`. Empty if there is none
    operand: str


def _with_case_changed(text: str, operator: str) -> str:
    """Apply `^` or `,` to the first character, or `^^` or `,,` to all."""
    end = len(text) if len(operator) == 2 else 1
    changed = text[:end].upper() if operator[0] == "^" else text[:end].lower()
    return changed + text[end:]


def _with_match_removed(text: str, operator: str, pattern: str) -> str:
    """Remove the shortest prefix (`#`) or suffix (`%`) that matches, or with a doubled operator the longest."""
    lengths = range(len(text) + 1)
    if len(operator) == 2:
        lengths = lengths[::-1]
    for length in lengths:
        if operator[0] == "#":
            removed = text[:length]
            remaining = text[length:]
        else:
            removed = text[len(text) - length :]
            remaining = text[: len(text) - length]
        if fnmatch.fnmatchcase(removed, pattern):
            return remaining
    return text


class Expander:
    """Expands words with a script's variables. `output_of` gives what a command prints, or None if that is unknown."""

    def __init__(self, state: ShellState, output_of: Callable[[str], str | None]) -> None:
        self._state = state
        self._output_of = output_of

    def text(self, word: str, is_quoted: bool = False) -> str:
        """Expand a word without splitting it, as in an assignment."""
        return "".join(piece.text for piece in self._pieces(word, is_quoted))

    def pattern(self, word: str) -> str:
        """Expand a word into a pattern for `fnmatch`, in which the quoted parts match only themselves."""
        parts = [glob.escape(piece.text) if piece.role == "quoted" else piece.text for piece in self._pieces(word)]
        return "".join(parts).replace("[^", "[!")

    def fields(self, words: list[str]) -> list[str]:
        """Expand and split words into the arguments that a command would get."""
        fields = []
        for word in words:
            for alternative in self._expand_braces(word):
                fields += self._split(alternative)
        return fields

    def arithmetic(self, text: str) -> str:
        """Expand and evaluate the inside of `$((...))`."""
        if "$(" not in text:
            text = text.replace('"', "")
        return evaluate(self.text(text, is_quoted=True), self._state)

    def take_as_unset(self, value: str) -> bool:
        """Return whether a value is just a variable or argument that the script's caller might set, and note it."""
        if not UNKNOWN.fullmatch(value):
            return False
        (unknown,) = self._state.unknowns_in(value)
        if not unknown.cause.endswith(NOT_SET):
            return False
        self._state.taken_as_unset[unknown.text.strip("${}")] = None
        return True

    # Braces and word splitting

    def _expand_braces(self, word: str) -> list[str]:
        braces = _BRACES.match(word)
        if not braces:
            return [word]
        if "," in braces["choices"]:
            choices = braces["choices"].split(",")
        else:
            choices = self._number_range(*braces["choices"].split(".."))
        with self._state.nested():
            endings = self._expand_braces(word[braces.end() :])
        self._state.spend(len(choices) * len(endings) * len(word))
        return [braces["start"] + choice + ending for choice in choices for ending in endings]

    def _number_range(self, first: str, last: str) -> list[str]:
        """Expand `{first..last}`. A leading zero on the first number pads all to its width."""
        step = 1 if int(first) <= int(last) else -1
        width = len(first) if first.startswith("0") else 0
        self._state.spend(abs(int(last) - int(first)) * _RANGE_ITEM_COST)
        return [str(number).zfill(width) for number in range(int(first), int(last) + step, step)]

    def _split(self, word: str) -> list[str]:
        """Expand one word into fields. An empty field is kept only if part of it was quoted."""
        ifs = self._state.variable("IFS").value
        separator = f"[{re.escape(ifs)}]+" if ifs and isinstance(ifs, str) else r"[ \t\n]+"
        fields: list[list[str]] = [[]]  # each as its parts
        for role, text in self._pieces(word):
            if role == "quoted":
                fields[-1].append(text)
                continue
            parts = [text] if role == "bare" else re.split(separator if role == "splittable" else " ", text)
            for index, part in enumerate(parts):
                if index > 0:
                    fields.append([])
                if "*" in part and "/" in word + part:
                    fields[-1].append(
                        part.replace("*", self._state.unknown("*", "a * stands for the files that match"))
                    )
                elif part:
                    fields[-1].append(part)
        return ["".join(field) for field in fields if field]

    # Quotes and substitutions

    def _pieces(self, word: str, is_quoted: bool = False) -> Iterator[_Piece]:
        """Expand a word from left to right. `is_quoted` says that it stands inside double quotes."""
        position = 0
        if not is_quoted and word.startswith("~/"):
            position = len("~/")
            yield _Piece("quoted", self._state.unknown("~/", cause=""))
        while token := _TOKEN.match(word, position):
            position = token.end()
            opener = token["opener"]
            if opener and not (is_quoted and opener[-1] in "'\""):
                position = end_of_enclosure(word, token.start())
                with self._state.nested():
                    pieces = list(self._enclosed(opener, word[token.end() : position - 1], is_quoted))
                yield from pieces
            else:
                yield from self._unenclosed(token, is_quoted)

    def _unenclosed(self, token: re.Match[str], is_quoted: bool) -> Iterator[_Piece]:
        """Expand a `$NAME`, an escaped character, a placeholder or plain text."""
        typed = token[0]
        if token["name"]:
            yield from self._parameter(token["name"], is_quoted)
        elif escaped := token["escaped"]:
            keeps_backslash = is_quoted and escaped not in _ESCAPABLE_IN_QUOTES
            if escaped != "\n":
                yield _Piece("quoted", typed if keeps_backslash else escaped)
        elif token["placeholder"] and not is_quoted:
            yield _Piece("quoted", self._state.unknown(f"${{FILL_IN?{typed[1:-1]}}}", f"{typed} is not filled in"))
        else:
            yield _Piece("quoted" if is_quoted else "bare", typed)

    def _enclosed(self, opener: str, inner: str, is_quoted: bool) -> Iterator[_Piece]:
        """Expand what stands between a quote, backtick, `${` or `$(` and its closer."""
        if opener == "'":
            yield _Piece("quoted", inner)
        elif opener == "$'":
            yield _Piece("quoted", re.sub(r"\\(.)", lambda escape: _ANSI_C_ESCAPES.get(escape[1], escape[0]), inner))
        elif opener == '"' and not inner:
            yield _Piece("quoted", "")
        elif opener == '"':
            yield from self._pieces(inner, is_quoted=True)
        elif opener == "${":
            yield from self._parameter(inner, is_quoted)
        elif opener == "$(" and inner.startswith("(") and inner.endswith(")"):
            yield _Piece("quoted", self.arithmetic(inner[1:-1]))
        elif opener == "`" and inner.startswith("#"):  # a comment among a command's flags
            yield _expanded_piece("", is_quoted)
        else:
            output = self._output_of(inner)
            yield _expanded_piece(self._unknown_output(inner) if output is None else output, is_quoted)

    def _assignments_for(self, text: str) -> str:
        """Return shell text that sets those of the script's variables that `text` uses, so that it can stand alone."""
        state = self._state
        assignments = []
        for name in dict.fromkeys(_VARIABLE_REFERENCE.findall(text)):
            value = state.get(name)
            if isinstance(value, str) and not is_secret(name, value):
                unresolved = [unknown.text for unknown in state.unknowns_in(value)]
                assignments.append(f"{name}={quote(state.spell_out(value), unresolved)}; ")
        return "".join(assignments)

    def _unknown_output(self, command: str) -> str:
        """Return the marker for the output of a command that would have to be run."""
        on_one_line = " ".join(self._state.spell_out(command).split())
        cause = f"$({on_one_line[:EXCERPT_LENGTH]}) would have to be run"
        script_name = self._state.variable("0").value
        if isinstance(script_name, str) and re.fullmatch(r"[\w./-]+", script_name):
            command = _SCRIPTS_NAME.sub(script_name, command)  # since a script that we write has another name
        space = " " if command.startswith("(") else ""  # `$((` would begin arithmetic
        text = f"$({self._assignments_for(command)}{space}{command})"
        return self._state.unknown(text, cause, holds_flags=bool(_PRINTS_FLAGS.search(command)))

    def _unknown_expansion(self, inner: str, value: str) -> str:
        """Return the marker for a `${inner}` that is not worked out here. `value` is that of its variable."""
        state = self._state
        expansion = f"${{{inner}}}"
        cause = state.first_cause(value, default=f"{expansion[:EXCERPT_LENGTH]} is not worked out here")
        assignments = self._assignments_for(expansion)
        text = f'$({assignments}echo "{expansion}")' if assignments else expansion
        return state.unknown(text, cause, state.has_flags(value + expansion))

    # Parameters

    def _look_up(self, name: str, subscript: str | None) -> Value | None:
        """Return the value of `${name[subscript]}`, or None if it is not set."""
        if name in ("@", "*", "#") or (name.isdecimal() and name != "0"):
            return self._look_up_arguments(name)
        value = self._state.get(name)
        if value is None:
            if _SET_AT_RUN_TIME.fullmatch(name):
                return self._state.unknown(f"${{{name}}}", f"${name} is set when the script runs")
            return None
        if subscript in ("@", "*"):
            return value if isinstance(value, dict) else tuple(items_of(value))
        return self._look_up_item(name, value, subscript)

    def _look_up_arguments(self, name: str) -> Value | None:
        """Return `$@`, `$*`, `$#` or a numbered argument."""
        arguments = tuple(items_of(self._state.get("@")))
        if name == "#":
            return str(len(arguments))
        if not name.isdecimal():
            return arguments
        if len(name) <= _MAX_POSITION_DIGITS and int(name) <= len(arguments):
            return arguments[int(name) - 1]
        return None

    def _look_up_item(self, name: str, value: Value, subscript: str | None) -> str | None:
        """Return one item of a variable's value. Without a subscript, that is item 0."""
        state = self._state
        if isinstance(value, dict):
            key = self.text(subscript or "0")
        else:
            key = self.arithmetic(subscript) if subscript else "0"
        items = items_of(value)
        unknowns = state.unknowns_in(key)
        if subscript:  # an unknown item may stand for several, which would shift the others
            unknowns += state.unknowns_in("".join(items))
        if unknowns:
            return state.unknown(f"${{{name}[{key}]}}", unknowns[0].cause, state.has_flags(" ".join(items)))
        if isinstance(value, dict):
            return value.get(key)
        return items[int(key)] if -len(items) <= int(key) < len(items) else None

    def _parameter(self, inner: str, is_quoted: bool) -> Iterator[_Piece]:
        """Expand `${inner}`."""
        match = _PARAMETER.fullmatch(inner)
        if not match:
            yield _Piece("quoted", self._unknown_expansion(inner, value=""))
            return
        parameter = _Parameter(
            prefix=match["prefix"],
            name=match["name"],
            subscript=match["subscript"],
            operator=match["operator"],
            operand=match["operand"],
        )
        if parameter.prefix == "!" and parameter.subscript is None:
            target = self._look_up(parameter.name, None)
            if isinstance(target, str):  # which names the variable that is meant
                yield from self._parameter(target.lstrip("!") + parameter.operator + parameter.operand, is_quoted)
                return
        value = self._look_up(parameter.name, parameter.subscript)
        if parameter.operator.endswith(("-", "=", "+")):
            yield from self._conditional(parameter, value, is_quoted)
            return
        if value is None:
            value = self._state.unknown(f"${{{inner}}}", f"${parameter.name} {NOT_SET}")
        elif (parameter.prefix or parameter.operator) and not parameter.operator.endswith("?"):
            transformed = self._transformed(parameter, value)
            value = self._unknown_expansion(inner, " ".join(items_of(value))) if transformed is None else transformed
        yield from self._item_pieces(parameter, value, is_quoted)

    @staticmethod
    def _item_pieces(parameter: _Parameter, value: Value | None, is_quoted: bool) -> Iterator[_Piece]:
        """Yield a value's items with a gap between each two. `$*` and `${name[*]}` join them into one instead."""
        items = items_of(value)
        if "*" in (parameter.name, parameter.subscript):
            items = [" ".join(items)]
        for index, item in enumerate(items):
            if index > 0:
                yield _Piece("gap", " ")
            yield _expanded_piece(item, is_quoted)

    def _conditional(self, parameter: _Parameter, value: Value | None, is_quoted: bool) -> Iterator[_Piece]:
        """Expand `${name-default}`, `${name=default}` or `${name+alternative}`. With a colon, empty counts as unset."""
        state = self._state
        name = parameter.name
        operator = parameter.operator
        if value is None:
            state.taken_as_unset[name] = None
        elif isinstance(value, str) and self.take_as_unset(value):
            value = ""
        items = items_of(value)
        is_set = any(items) if operator.startswith(":") else bool(items)
        is_alternative = operator.endswith("+")
        uses_operand = is_set if is_alternative else not is_set
        # A value that is wholly unknown may be empty, so only a shell could tell whether the operand is used.
        if isinstance(value, str) and UNKNOWN.fullmatch(value):
            if is_alternative or state.unknowns_in(value)[0].text == f"${{{name}}}":
                value = self._unknown_expansion(f"{name}{operator}{parameter.operand}", value)
        elif uses_operand:
            pieces = list(self._operand_pieces(parameter.operand, is_quoted))
            if operator.endswith("="):
                state.set(name, "".join(piece.text for piece in pieces))
            yield from pieces
            return
        elif is_alternative:
            value = ""
        yield from self._item_pieces(parameter, value, is_quoted)

    def _operand_pieces(self, operand: str, is_quoted: bool) -> Iterator[_Piece]:
        """Expand the default or alternative of a parameter. Outside quotes even its plain text is split."""
        if not is_quoted:
            for piece in self._pieces(operand):
                yield piece._replace(role="splittable") if piece.role == "bare" else piece
        elif '"' in operand:
            for piece in self._pieces(operand):
                yield piece if piece.role == "gap" else piece._replace(role="quoted")
        else:
            yield _Piece("quoted", "")  # so that an empty one still makes a field
            yield from self._pieces(operand, is_quoted=True)

    def _transformed(self, parameter: _Parameter, value: Value) -> Value | None:
        """Return a value's length, keys, slice or edited text, as the parameter asks. None if that is unknown."""
        items = items_of(value)
        if UNKNOWN.search("".join(items)):
            return None
        if parameter.prefix == "#":
            return str(len(value))
        if parameter.prefix == "!":
            return tuple(value if isinstance(value, dict) else map(str, range(len(items))))
        if parameter.operator == ":":
            return self._sliced(parameter, value)
        return self._edited(parameter, value)

    def _sliced(self, parameter: _Parameter, value: Value) -> Value | None:
        """Work out `${name:offset}` or `${name:offset:length}`."""
        numbers = [self.arithmetic(part) for part in parameter.operand.split(":", 1)]
        if UNKNOWN.search("".join(numbers)):
            return None
        whole = value if isinstance(value, str) else tuple(items_of(value))
        if isinstance(whole, tuple) and parameter.name in ("@", "*"):
            whole = ("0", *whole)  # a slice of the arguments counts the script's name first
        tail = whole[int(numbers[0]) :]
        return tail[: int(numbers[1])] if len(numbers) == 2 else tail

    def _edited(self, parameter: _Parameter, value: Value) -> Value | None:
        """Apply an operator that takes a pattern to each item of a value."""
        typed_pattern = parameter.operand
        typed_replacement = ""
        if parameter.operator.startswith("/"):  # NUL, which no script holds, keeps an escaped slash from the split
            typed_pattern, _, typed_replacement = parameter.operand.replace(r"\/", "\0").partition("/")
        pattern = self.pattern(typed_pattern.replace("\0", "/"))
        replacement = self.text(typed_replacement.replace("\0", "/"))
        if UNKNOWN.search(pattern):
            return None
        items = []
        for item in items_of(value):
            edited = self._edited_item(item, parameter.operator, pattern, replacement)
            if edited is None:
                return None
            items.append(edited)
        return items[0] if isinstance(value, str) else tuple(items)

    def _edited_item(self, text: str, operator: str, pattern: str, replacement: str) -> str | None:
        """Change a text's case, replace in it, or trim it. Return None for the forms that are not supported."""
        if operator[0] in "^,":
            return None if pattern else _with_case_changed(text, operator)
        if operator[0] == "/":
            has_anchor_or_wildcard = re.search(r"^[#%]|[*?[]", pattern)
            if has_anchor_or_wildcard or "&" in replacement:
                return None
            self._state.spend(text.count(pattern) * len(replacement))
            if not pattern:
                return text
            return text.replace(pattern, replacement, -1 if operator == "//" else 1)
        self._state.spend(len(text) * (len(text) + len(pattern)) // _COMPARISONS_PER_COST)
        return _with_match_removed(text, operator, pattern)
