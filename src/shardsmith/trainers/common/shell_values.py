"""The variables of a script that is being read, and the parts of their values that only a shell could know.

Such a part, for instance the output of `$(hostname)`, is called an unknown. In a value it is a single character of
Unicode's private use planes, its marker. So splitting and joining work on it as on any text, and `ShellState.spell_out`
puts the shell text back at the end.

The opening of `shell.py` defines the reader's terms, such as unknown, marker, outcome, undecided and budget.
"""

import re
import shlex
from collections import ChainMap
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from shardsmith.config.documents import MAX_BYTES, MAX_DEPTH
from shardsmith.errors import InputError

REMEDY = "Put `shardsmith plan --` in front of the launch line, and your own shell will work it out."
NOT_SET = "is not set in the script"  # ends the cause of an unknown that stands for an unset variable
EXCERPT_LENGTH = 60  # characters of a script that a message quotes

_FIRST_MARKER = 0xF0000
_LAST_MARKER = 0x10FFFD
UNKNOWN = re.compile(f"[{chr(_FIRST_MARKER)}-{chr(_LAST_MARKER)}]")
_UNKNOWN_COST = 40  # characters of the budget, which is enough to keep the unknowns fewer than the markers
_FLAG = re.compile(r"(?<![\w-])--[A-Za-z]")
# How to write the unknowns that a shell would not expand inside double quotes.
_UNQUOTED = {"~/": '"$HOME"/', "*": "*"}

Value = str | tuple[str, ...] | dict[str, str]  # a string, an array, or an associative array


class Unknown(NamedTuple):
    """A part of a value that only a shell could work out."""

    text: str  # from which a shell would work it out
    cause: str  # why it is unknown. Empty for what our trainer understands too, such as `~/`
    holds_flags: bool = False  # it may expand to whole flags, and not only to a flag's value


class Variable(NamedTuple):
    """A shell variable with its attributes. The value of one that is not set is None."""

    value: Value | None = None
    is_exported: bool = False
    is_integer: bool = False
    is_readonly: bool = False


def items_of(value: Value | None) -> list[str]:
    """Return the items of an array. A string is one item, and an unset value has none."""
    if value is None:
        return []
    if isinstance(value, str):
        return [value]
    if isinstance(value, dict):
        return list(value.values())
    return list(value)


def _common_prefix_length(first: Sequence[str], second: Sequence[str]) -> int:
    for index, (first_word, second_word) in enumerate(zip(first, second, strict=False)):
        if first_word != second_word:
            return index
    return min(len(first), len(second))


class ShellState:
    """A script's variables and unknowns, and the limits on size and nesting that make reading any script end soon."""

    def __init__(self, origin: str) -> None:
        self.origin = origin  # the script's name, for messages
        self.variables: ChainMap[str, Variable] = ChainMap()
        self.skip_cause = ""  # why the current line may have been jumped over. Empty if it surely runs
        self.taken_as_unset: dict[str, None] = {}  # an ordered set of the variables that the caller might have set
        self._characters_left = 4 * MAX_BYTES
        self._depth = 0
        self._unknowns: list[Unknown] = []  # in the order of their markers
        self._markers: dict[Unknown, str] = {}

    def spend(self, characters: int) -> None:
        """Count work against the budget of text, and refuse the script once that is used up."""
        self._characters_left -= characters
        if self._characters_left < 0:
            raise InputError(f"{self.origin} is past the limit: it makes more than 4 MiB of text. {REMEDY}")

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Count one level of nesting, and refuse a script that goes too deep."""
        if self._depth >= MAX_DEPTH:
            raise InputError(f"{self.origin} is past the limit of nesting, {MAX_DEPTH} deep. {REMEDY}")
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def unknown(self, text: str, cause: str, holds_flags: bool = False) -> str:
        """Return the marker that stands for this shell text. Equal unknowns share a marker."""
        unknown = Unknown(text=self.spell_out(text), cause=cause, holds_flags=holds_flags)
        if unknown not in self._markers:
            self.spend(len(unknown.text) + _UNKNOWN_COST)
            self._markers[unknown] = chr(_FIRST_MARKER + len(self._unknowns))
            self._unknowns.append(unknown)
        return self._markers[unknown]

    def unknowns_in(self, text: str) -> list[Unknown]:
        return [self._unknowns[ord(marker) - _FIRST_MARKER] for marker in UNKNOWN.findall(text)]

    def first_cause(self, text: str, default: str) -> str:
        """Return the cause of the first unknown in the text, or the default if it has none."""
        unknowns = self.unknowns_in(text)
        return unknowns[0].cause if unknowns else default

    def spell_out(self, text: str) -> str:
        """Replace each marker in the text with the shell text that it stands for."""
        self.spend(sum(len(unknown.text) for unknown in self.unknowns_in(text)))
        return UNKNOWN.sub(lambda marker: self.unknowns_in(marker[0])[0].text, text)

    def has_flags(self, text: str) -> bool:
        """Return whether the text has a `--flag`, or an unknown that may expand to one."""
        return bool(_FLAG.search(text)) or any(unknown.holds_flags for unknown in self.unknowns_in(text))

    def variable(self, name: str) -> Variable:
        return self.variables.get(name, Variable())

    def get(self, name: str) -> Value | None:
        """Return a variable's value, counting its size against the budget."""
        value = self.variable(name).value
        self.spend(sum(len(item) + 1 for item in items_of(value)))
        return value

    def set(self, name: str, value: Value | None) -> None:
        """Set a variable, unless it is read-only. On a line that may have been skipped, the old value may remain."""
        variable = self.variable(name)
        if variable.is_readonly:
            return
        if self.skip_cause:
            value = self._either(name, variable.value, value, self.skip_cause)
        self.variables[name] = variable._replace(value=value)

    def export(self, name: str) -> None:
        self.variables[name] = self.variable(name)._replace(is_exported=True)

    def forget(self, name: str, cause: str, holds_flags: bool = False) -> None:
        """Make a variable's whole value an unknown."""
        self.set(name, self.unknown(f"${{{name}}}", cause, holds_flags))

    def exported(self) -> dict[str, str]:
        """Return the environment that a program started now would get from the script. Arrays are not passed on."""
        self.spend(len(self.variables))
        return {
            name: variable.value
            for name, variable in self.variables.items()
            if variable.is_exported and isinstance(variable.value, str)
        }

    @contextmanager
    def isolated(self) -> Iterator[dict[str, Variable]]:
        """Undo afterwards whatever the block sets. Those changes are collected in the dict that this yields."""
        changes: dict[str, Variable] = {}
        outer_variables = self.variables
        outer_skip_cause = self.skip_cause
        self.variables = outer_variables.new_child(changes)
        try:
            with self.nested():
                yield changes
        finally:
            self.variables = outer_variables
            self.skip_cause = outer_skip_cause

    def merge(self, branches: Sequence[Mapping[str, Variable]], cause: str) -> None:
        """Apply the changes of several branches, of which only one has run. What differs between them is unknown."""
        changed_names = dict.fromkeys(name for changes in branches for name in changes)
        for name in changed_names:
            self.spend(len(branches))
            first, *others = (changes.get(name, self.variable(name)) for changes in branches)
            value = first.value
            for other in others:
                value = self._either(name, value, other.value, cause)
            self.variables[name] = first._replace(value=value)

    def _either(self, name: str, first: Value | None, second: Value | None, cause: str) -> Value | None:
        """Return a value that stands for either of two. Lists of flags keep the words that they share at each end.

        `--lr 1 --fp16` and `--lr 2 --fp16` give `--lr`, an unknown, and `--fp16`. Two values without flags give a
        single unknown.
        """
        if first == second:
            return first
        is_array = isinstance(first, tuple) or isinstance(second, tuple)
        first_words = items_of(first)
        second_words = items_of(second)
        if not is_array:
            first_words = " ".join(first_words).split()
            second_words = " ".join(second_words).split()
        self.spend(len(first_words) + len(second_words))
        if not self.has_flags(" ".join(first_words + second_words)):
            return self.unknown(f"${{{name}}}", cause)

        prefix_length = _common_prefix_length(first_words, second_words)
        suffix_length = _common_prefix_length(first_words[prefix_length:][::-1], second_words[prefix_length:][::-1])
        first_end = len(first_words) - suffix_length
        second_end = len(second_words) - suffix_length
        differing = " ".join(first_words[prefix_length:first_end] + second_words[prefix_length:second_end])
        words = first_words[:prefix_length]
        if differing:
            words.append(self.unknown(f"${{{name}}}", cause, self.has_flags(differing)))
        words += first_words[first_end:]
        return tuple(words) if is_array else f" {' '.join(words)} "


def quote(word: str, unresolved: Collection[str] = ()) -> str:
    """Quote a word for a shell, in such a way that the shell still expands the `unresolved` expressions in it."""
    expressions = [expression for expression in unresolved if expression in word]
    if not expressions:
        return shlex.quote(word)
    expressions.sort(key=len, reverse=True)  # one may contain another
    any_expression = "|".join(map(re.escape, expressions))
    quoted = []
    for index, part in enumerate(re.split(f"({any_expression})", word)):
        if not part:
            continue
        is_expression = index % 2 == 1
        quoted.append(_UNQUOTED.get(part, f'"{part}"') if is_expression else shlex.quote(part))
    return "".join(quoted)
