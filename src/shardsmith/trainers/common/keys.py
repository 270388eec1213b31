"""A foreign config's keys, read by type. `Keys` remembers which were asked for, so that none goes unaccounted.

The functions from `number` to `shares` are converters for `Keys.get`, as in `keys.get(count, "num_layers")`.

A key has been *asked for* once `find`, `get`, `is_on` or `matching` has looked for it. In the end,
`Reading.account_for_the_rest` reports those that nothing asked for.
"""

import difflib
import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from shardsmith.errors import InputError
from shardsmith.trainers.common.shell_values import REMEDY

Converter = Callable[[Any], Any]  # it raises ValueError, saying what the value should be

_NUMBER = re.compile(r"[-+]?((0|[1-9]\d{0,30})(\.\d*)?|\.\d+)([eE][-+]?\d{1,2})?")
# The keys whose values are names, which stay text even where they look like numbers.
_KEY_OF_A_NAME = re.compile("name|path|dir|file|split|group$|project|team|comment|^save$|^load$")
_PATTERN_TOKEN = re.compile(r"\)\??|[(|]|[^\s()|]+")
_MAX_SHOWN_LENGTH = 80  # characters of a value in an error
_MIN_SIMILARITY = 0.8  # of a key that is suggested, by difflib's ratio


class Unresolved(NamedTuple):
    """Stands for a value that could not be worked out, which matters only if it is needed."""

    reason: str


def number(value: Any) -> float:
    """Convert to a finite number. A truth value is not one."""
    try:
        if type(value) in (int, float, str) and math.isfinite(float(value)):
            return float(value)
    except (ValueError, OverflowError):
        pass
    raise ValueError("a number")


def natural(value: Any) -> int:
    """Convert to a whole number, 0 or more."""
    as_float = number(value)
    if as_float < 0 or not as_float.is_integer():
        raise ValueError("a whole number")
    return value if type(value) is int else int(as_float)  # a large int would lose digits as a float


def count(value: Any) -> int:
    """Convert to a whole number above 0, which fits in 64 bits."""
    whole = natural(value)
    if not 0 < whole < 2**63:
        raise ValueError("a whole number above 0")
    return whole


def switch(value: Any) -> bool:
    """Convert true, false, 1 or 0 to a truth value."""
    spelling = str(value).lower()
    if spelling not in ("true", "false", "1", "0"):
        raise ValueError("true or false")
    return spelling in ("true", "1")


def text(value: Any) -> str:
    """Convert a string or a number to a string."""
    if isinstance(value, list | dict | bool):
        raise ValueError("one word or path")
    return str(value)


def word(value: Any) -> str:
    """Convert to the name of a choice, in lower case and with underscores."""
    return text(value).strip().lower().replace("-", "_")


def anything(value: Any) -> Any:
    """Accept a value as it is."""
    return value


def several(convert_item: Converter, exactly: int | None = None) -> Converter:
    """Return a converter to a list. A single value is a list of one, unless an exact length is asked for."""

    def convert(value: Any) -> list[Any]:
        if exactly and (not isinstance(value, list) or len(value) != exactly):
            raise ValueError(f"{exactly} values")
        items = value if isinstance(value, list) else [value]
        return [convert_item(item) for item in items]

    return convert


def one_of(*choices: str) -> Converter:
    """Return a converter that accepts only these words."""

    def convert(value: Any) -> str:
        if word(value) not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return word(value)

    return convert


def shares(value: Any) -> list[float]:
    """Convert a split of the data, such as `969, 30, 1`, to its numbers."""
    joined = " ".join(several(text)(value))
    return [number(part) for part in re.findall(r"[^\s,/'\"]+", joined)]


def tidy(value: Any, name: str = "") -> Any:
    """Turn quoted numbers and truth values into what they stand for, at any depth. `name` is the value's key."""
    if isinstance(value, dict):
        return {key: tidy(item, key) for key, item in value.items()}
    if isinstance(value, list):
        return [tidy(item, name) for item in value]
    if not isinstance(value, str) or _KEY_OF_A_NAME.search(name):
        return value
    if _NUMBER.fullmatch(value):
        return int(value) if value.lstrip("+-").isdigit() else float(value)
    return {"true": True, "false": False}.get(value.lower(), value)


def normal(name: str) -> str:
    """Return the one spelling in which keys and flags are compared: `--num-layers` becomes `num_layers`."""
    return name.strip().lstrip("-").replace("-", "_")


@dataclass
class _Group:
    """The texts that a pattern's group of alternatives matches, as far as it has been read."""

    finished: list[str] = field(default_factory=list)  # those of the alternatives before the last `|`
    current: list[str] = field(default_factory=lambda: [""])  # those of the alternative after it

    def append(self, endings: list[str]) -> None:
        self.current = [start + ending for start in self.current for ending in endings]

    def start_alternative(self) -> None:
        self.finished += self.current
        self.current = [""]

    def texts(self) -> list[str]:
        return self.finished + self.current


@functools.cache
def _names_matching(pattern: str) -> frozenset[str]:
    """List the names that a pattern of plain words and groups of alternatives matches.

    For example, `(no_)?bias|lr` gives `no_bias`, `bias` and `lr`. Alternatives with wildcards are left out.
    """
    open_groups = [_Group()]
    for token in _PATTERN_TOKEN.findall(pattern.replace(r"\.", ".")):
        if token == "(":
            open_groups.append(_Group())
        elif token == "|":
            open_groups[-1].start_alternative()
        elif token.startswith(")"):
            endings = open_groups.pop().texts()
            if token == ")?":
                endings.append("")
            open_groups[-1].append(endings)
        else:
            open_groups[-1].append([token])
    return frozenset(name for name in open_groups[0].texts() if re.fullmatch(r"[\w.]+", name))


class Keys:
    """The values of a foreign config, by key. A null is a key that is not set.

    `origins` is one file, or a file for each top-level key. With `as_flags`, messages spell the keys as flags.
    """

    def __init__(self, values: Mapping[str, Any], origins: str | Mapping[str, str], as_flags: bool = False) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}
        # The keys that are there with a null value. They are not in `values`.
        self.left_open = [name for name, value in values.items() if value is None]
        self.causes: dict[str, str] = {}  # by flag: why its value was left to a shell
        self._origins = origins
        self._as_flags = as_flags
        self._asked: set[str] = set()
        self._asked_patterns: list[str] = []

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def origin(self, name: str) -> str:
        """Return the file that sets a key, or else the nearest section around it."""
        if isinstance(self._origins, str):
            return self._origins
        enclosing = [key for key in self._origins if f"{name}.".startswith(f"{key}.")]
        return self._origins[max(enclosing, key=len)]

    def spelling(self, name: str) -> str:
        """Return a key as the user would write it."""
        return "--" + name.replace("_", "-") if self._as_flags else name

    def where(self, name: str) -> str:
        """Name a key with its file, as in `job.sh (--num-layers)`."""
        return f"{self.origin(name)} ({self.spelling(name)})"

    def blame(self, name: str, problem: str) -> InputError:
        """Return an error that names the key. A value that was left to a shell is at fault for that reason."""
        if self._as_flags and re.search("[$`]", str(self.values[name])):
            if name in self.causes:
                problem = f"could be worked out only by a shell: {self.causes[name]}."
            problem = f"{problem} Nothing in the file is run. {REMEDY}"
        shown = repr(self.values[name])[:_MAX_SHOWN_LENGTH]
        return InputError(f"{self.origin(name)}: {self.spelling(name)} = {shown} {problem}")

    def find(self, *names: str) -> str | None:
        """Return the first of a key's spellings that is set. All of them now count as asked for."""
        self._asked.update(names)
        return next((name for name in names if name in self.values), None)

    def get(self, convert: Converter, *names: str, default: Any = None) -> Any:
        """Return the converted value of the first spelling that is set, or the default. Refuse a value that is bad."""
        name = self.find(*names)
        if name is None:
            return default
        value = self.values[name]
        if isinstance(value, Unresolved):
            raise InputError(f"{self.origin(name)}: {self.spelling(name)} has no value: {value.reason}")
        try:
            return convert(value)
        except ValueError as wanted:
            raise self.blame(name, f"should be {wanted}.") from None

    def is_on(self, *names: str, default: bool = False) -> bool:
        """Return the truth value of the first spelling that is set, or the default."""
        return bool(self.get(switch, *names, default=default))

    def matching(self, pattern: str) -> list[str]:
        """Return the keys that match a verbose pattern and have not been asked for. They now count as asked for."""
        names = [name for name in self.values if name not in self._asked and re.fullmatch(pattern, name, re.VERBOSE)]
        self._asked.update(names)
        self._asked_patterns.append(pattern)
        return names

    def absent(self) -> list[str]:
        """Return the keys that were asked for, and are not set."""
        return sorted(self._asked - self.values.keys())

    def likely_meant(self, name: str, unknown: list[str]) -> str | None:
        """Suggest the key that a misspelt one resembles, among those that were looked for by name or by pattern.

        `unknown` lists the keys that are themselves being reported, which are never suggested.
        """
        known = set(self._asked)
        for pattern in self._asked_patterns:
            known |= _names_matching(pattern)
        known.difference_update(unknown)
        matches = difflib.get_close_matches(name, sorted(known), n=1, cutoff=_MIN_SIMILARITY)
        return self.spelling(matches[0]) if matches else None
