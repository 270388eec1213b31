"""A foreign config's keys, read by type. It remembers which were asked for, so that none goes unaccounted."""

import difflib
import functools
import itertools
import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from shardsmith.errors import InputError
from shardsmith.trainers.common.shell_values import REMEDY

Kind = Callable[[Any], Any]  # raises ValueError, saying what the value should be

_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,30})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?")
_NAMES = re.compile("name|path|dir|file|split|group$|project|team|comment|^save$|^load$")


class Unresolved(NamedTuple):
    """Stands for a value that could not be worked out, which matters only if it is needed."""

    reason: str


def number(value: Any) -> float:
    try:
        if type(value) in (int, float, str) and math.isfinite(float(value)):
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise ValueError("a number")


def natural(value: Any) -> int:
    if number(value) < 0 or not number(value).is_integer():
        raise ValueError("a whole number")
    return value if type(value) is int else int(number(value))


def count(value: Any) -> int:
    if not 0 < natural(value) < 2**63:
        raise ValueError("a whole number above 0")
    return natural(value)


def switch(value: Any) -> bool:
    if (word := str(value).lower()) not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return word in ("true", "1")


def text(value: Any) -> str:
    if isinstance(value, list | dict | bool):
        raise ValueError("one word or path")
    return str(value)


def word(value: Any) -> str:
    return text(value).strip().lower().replace("-", "_")


def anything(value: Any) -> Any:
    return value


def several(kind: Kind, exactly: int | None = None) -> Kind:
    def convert(value: Any) -> list[Any]:
        if exactly and (not isinstance(value, list) or len(value) != exactly):
            raise ValueError(f"{exactly} values")
        return [kind(item) for item in (value if isinstance(value, list) else [value])]

    return convert


def one_of(*choices: str) -> Kind:
    def convert(value: Any) -> str:
        if word(value) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return word(value)

    return convert


def shares(value: Any) -> list[float]:
    """Such as `969, 30, 1`."""
    return [number(part) for part in re.findall(r"[^\s,/'\"]+", " ".join(several(text)(value)))]


def tidy(value: Any, name: str = "") -> Any:
    """Quoted numbers and truth values, as what they stand for."""
    if isinstance(value, dict):
        return {key: tidy(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [tidy(item, name) for item in value]
    if not isinstance(value, str) or _NAMES.search(name):
        return value
    if _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def normal(name: str) -> str:
    return name.strip().lstrip("-").replace("-", "_")


@functools.cache
def _spelled_out(pattern: str) -> frozenset[str]:
    """The names that a pattern of plain words and groups of alternatives matches."""
    groups: list[tuple[list[str], list[str]]] = [([], [""])]  # the finished alternatives, and the one at hand
    for token in re.findall(r"\)\??|[(|]|[^\s()|]+", pattern.replace(r"\.", ".")):
        if token == "(":
            groups.append(([], [""]))
        elif token == "|":
            groups[-1] = [*groups[-1][0], *groups[-1][1]], [""]
        else:
            ends = [*itertools.chain(*groups.pop()), *[""] * (token == ")?")] if token[0] == ")" else [token]
            groups[-1] = groups[-1][0], [start + end for start in groups[-1][1] for end in ends]
    return frozenset(name for name in itertools.chain(*groups[0]) if re.fullmatch(r"[\w.]+", name))


class Keys:
    """`origins` is one file, or a file for each top-level key. A null is a key that is not set."""

    def __init__(self, values: Mapping[str, Any], origins: str | Mapping[str, str], as_flags: bool = False) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        self._origins, self._as_flags = origins, as_flags
        self._asked: set[str] = set()
        self._patterns: list[str] = []
        self.causes: dict[str, str] = {}  # by flag: why its value was left to a shell
        self.left_open = [name for name, value in values.items() if value is None]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def origin(self, name: str) -> str:
        """That of the key, or else of the nearest section around it."""
        if isinstance(origins := self._origins, str):
            return origins
        return origins[max((key for key in origins if f"{name}.".startswith(f"{key}.")), key=len)]

    def spelling(self, name: str) -> str:
        return "--" + name.replace("_", "-") if self._as_flags else name

    def where(self, name: str) -> str:
        return f"{self.origin(name)} ({self.spelling(name)})"

    def blame(self, name: str, problem: str) -> InputError:
        """Return an error that names the key. A value that was left to a shell is at fault for that reason."""
        if self._as_flags and re.search("[$`]", str(self.values[name])):
            if name in self.causes:
                problem = f"could be worked out only by a shell: {self.causes[name]}."
            problem = f"{problem} Nothing in the file is run. {REMEDY}"
        return InputError(f"{self.origin(name)}: {self.spelling(name)} = {repr(self.values[name])[:80]} {problem}")

    def find(self, *names: str) -> str | None:
        """The first of a key's spellings that is set."""
        self._asked.update(names)
        return next((name for name in names if name in self.values), None)

    def get(self, kind: Kind, *names: str, default: Any = None) -> Any:
        if (name := self.find(*names)) is None:
            return default
        if isinstance(value := self.values[name], Unresolved):
            raise InputError(f"{self.origin(name)}: {self.spelling(name)} has no value: {value.reason}")
        try:
            return kind(value)
        except ValueError as wanted:
            raise self.blame(name, f"should be {wanted}.") from None

    def is_on(self, *names: str, default: bool = False) -> bool:
        return bool(self.get(switch, *names, default=default))

    def matching(self, pattern: str) -> list[str]:
        """Those not yet asked for, which then count as asked for."""
        names = [name for name in self.values if name not in self._asked and re.fullmatch(pattern, name, re.VERBOSE)]
        self._asked.update(names)
        self._patterns.append(pattern)
        return names

    def absent(self) -> list[str]:
        """Those that were asked for, and are not set."""
        return sorted(self._asked - self.values.keys())

    def likely_meant(self, name: str, unknown: list[str]) -> str | None:
        """Of the keys that were looked for, by name or in a pattern."""
        known = self._asked.union(*map(_spelled_out, self._patterns)).difference(unknown)
        return next(map(self.spelling, difflib.get_close_matches(name, sorted(known), n=1, cutoff=0.8)), None)
