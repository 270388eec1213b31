"""Assignments, and the commands that set variables or print something that follows from their words.

The opening of `shell.py` defines the reader's terms, such as unknown, marker, outcome, undecided and budget.
"""

import posixpath
import re

from shardsmith.trainers.common.shell_conditions import Outcome
from shardsmith.trainers.common.shell_sums import evaluate
from shardsmith.trainers.common.shell_values import UNKNOWN, ShellState, Value, Variable, items_of

ASSIGNMENT = re.compile(r"(?P<name>[A-Za-z_]\w*)(?:\[(?P<subscript>[^]]*)\])?(?P<plus>\+?)=(?P<value>.*)", re.DOTALL)
NAME = re.compile(r"[A-Za-z_]\w*")
_KEYED_ITEM = re.compile(r"\[(?P<key>.*?)\]=(?P<value>.*)", re.DOTALL)
_WORD_OF_EXPR = re.compile(r"0|-?[1-9]\d*|[-+*/%()]")
_BOUND_OF_SEQ = re.compile(r"\d{1,4}")


def assign(state: ShellState, name: str, value: str | tuple[str, ...], appends: bool, subscript: str | None) -> None:
    """Carry out `name=value`, or its forms with `+=`, a subscript, or an array as the value."""
    variable = state.variable(name)
    old_value = state.get(name) if appends or subscript is not None else None
    if isinstance(value, tuple):
        _assign_array(state, name, old_value, value, appends)
    elif subscript is not None:
        _assign_item(state, name, old_value, subscript, value, appends)
    elif isinstance(variable.value, tuple | dict):  # a string goes into an array's item 0
        _assign_item(state, name, state.get(name), "0", value, appends)
    else:
        start = "".join(items_of(old_value))
        state.set(name, evaluate(f"{start or 0}+({value})", state) if variable.is_integer else start + value)


def _assign_array(state: ShellState, name: str, old_value: Value | None, items: tuple[str, ...], appends: bool) -> None:
    """Carry out `name=(items)` or `name+=(items)`. A plain array with items like `[3]=x` becomes an unknown."""
    current = state.variable(name).value
    if isinstance(current, dict):
        entries = dict(current) if appends else {}
        for item in items:
            if entry := _KEYED_ITEM.fullmatch(item):
                entries[entry["key"]] = entry["value"]
        state.set(name, entries)
    elif any(re.match(r"\[\w+\]=", item) for item in items):
        state.forget(name, f"the items of {name} are given by number", state.has_flags(" ".join(items)))
    else:
        state.set(name, (*items_of(old_value), *items))


def _assign_item(
    state: ShellState, name: str, old_value: Value | None, subscript: str, value: str, appends: bool
) -> None:
    """Set one item of an array. An array with a hole in it becomes an unknown."""
    if isinstance(old_value, dict) and not UNKNOWN.search(subscript):
        start = old_value.get(subscript, "") if appends else ""
        state.set(name, old_value | {subscript: start + value})
        return
    items = items_of(old_value)
    position = evaluate(subscript, state)
    if not position.isdecimal() or int(position) > len(items):
        state.forget(name, f"an item of {name} is set out of order", state.has_flags(" ".join([*items, value])))
        return
    index = int(position)
    start = items[index] if appends and index < len(items) else ""
    state.set(name, (*items[:index], start + value, *items[index + 1 :]))


def unset(state: ShellState, arguments: list[str]) -> None:
    """Carry out `unset`. An array that loses an item becomes an unknown."""
    for word in arguments:
        if NAME.fullmatch(word):
            state.set(word, None)
            state.variables[word] = Variable(state.variable(word).value)  # without its attributes
        elif array := NAME.match(word):
            name = array[0]
            holds_flags = state.has_flags(" ".join(items_of(state.get(name))))
            state.forget(name, f"an item of {name} is unset", holds_flags)


def read(state: ShellState, words: list[str], stdin: str | None, place: str) -> Outcome:
    """Carry out `read`, `mapfile`, `getopts` or `printf -v`, whose variables become unknowns.

    The one form that is followed is `read -d '' NAME`, which takes a whole here-document.
    """
    command = words[0]
    if stdin is not None and command == "read" and words[-2:-1] == [""] and words[-3].endswith("d"):
        state.set(words[-1], stdin.strip())
        return False  # it meets the end before its delimiter
    targets = words[2:3] if command == "printf" else words[1:]
    for name in filter(NAME.fullmatch, targets):
        state.forget(name, f"`{command}` sets it on {place}", state.has_flags(" ".join([stdin or "", *words])))
    return None


def output_of(state: ShellState, words: list[str], stdin: str | None) -> str | None:
    """Return what a simple command prints, or None where only running it would tell."""
    match words:
        case ["cat"]:
            return stdin
        case ["echo", *arguments] if not re.fullmatch("-[neE]+", "".join(arguments[:1])):
            return " ".join(arguments) + "\n"
        case ["expr", *arguments] if all(map(_WORD_OF_EXPR.fullmatch, arguments)):
            return evaluate(" ".join(arguments), state) + "\n"
        case ["seq", *bounds] if len(bounds) in (1, 2) and all(map(_BOUND_OF_SEQ.fullmatch, bounds)):
            first = int(bounds[0]) if len(bounds) == 2 else 1
            return "".join(f"{number}\n" for number in range(first, int(bounds[-1]) + 1))
        case ["basename" | "dirname" as command, path] if not UNKNOWN.search(path) and path.strip("/"):
            folder, name = posixpath.split(path.rstrip("/"))
            part = name if command == "basename" else folder
            return (part or ".") + "\n"
    return None
