"""Command-line flags as a list of words: reading them by name, and changing some while keeping the rest.

A flag's name has no leading hyphens, and underscores for the others: `--num-layers` is `num_layers`.

"Upstream" is Megatron and its forks. `parse_flags` and `with_flags` take all the words up to the next flag as a flag's
values. `value_of` and `with_value` take only one word, which suits a launcher, or a script that may have positional
arguments.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from shardsmith.errors import InputError
from shardsmith.trainers.common.keys import normal

# The few that upstream does not spell with hyphens throughout.
_IRREGULAR_FLAGS = (
    "--deepspeed_config",
    "--deepspeed_mpi",
    "--local_rank",
    "--profile_steps",
    "--override-opt_param-scheduler",
    "--use-checkpoint-opt_param-scheduler",
)
_IRREGULAR_SPELLINGS = {normal(flag): flag for flag in _IRREGULAR_FLAGS}
_ACCUMULATING_FLAG = "train_range_to_skip"  # upstream gathers the values of all its repeats


def spelled(name: str) -> str:
    """Return the flag with this name, as Megatron spells it."""
    return _IRREGULAR_SPELLINGS.get(name, "--" + name.replace("_", "-"))


def grouped(words: Sequence[str]) -> list[list[str]]:
    """Group each flag with its values. The first group holds the words that come before any flag."""
    groups: list[list[str]] = [[]]
    for word in words:
        if re.match(r"--[A-Za-z]", word):
            groups.append([])
        groups[-1].append(word)
    return groups


def _without_value(word: str) -> str:
    return word.partition("=")[0]


def _name(word: str) -> str:
    return normal(_without_value(word))


def _values(group: list[str]) -> list[str]:
    """Return a flag's values: the one after its `=`, if it has that, and then the words that follow it."""
    flag, *following = group
    _, equals, joined_value = flag.partition("=")
    return [joined_value, *following] if equals else following


def parse_flags(words: Sequence[str]) -> dict[str, Any]:
    """Return each flag's value by name: True for a bare flag, a string for one value, and a list for several.

    As in argparse, the last of a repeated flag counts, unless upstream gathers them all.
    """
    values_by_name: dict[str, list[str]] = {}
    for group in grouped(words)[1:]:
        name = _name(group[0])
        earlier = values_by_name.get(name, []) if name == _ACCUMULATING_FLAG else []
        values_by_name[name] = earlier + _values(group)
    flags: dict[str, Any] = {}
    for name, values in values_by_name.items():
        if not values:
            flags[name] = True
        elif len(values) == 1:
            flags[name] = values[0]
        else:
            flags[name] = values
    return flags


def respelled(words: Sequence[str]) -> list[str]:
    """Return the flags as Megatron's parser wants them, without any words before the first."""
    result = []
    for group in grouped(words)[1:]:
        result += [spelled(_name(group[0])), *_values(group)]
    return result


def _flag_words(flag: str, value: Any) -> list[str]:
    """Return the words that give a flag this value. True is the bare flag; None and False are no words."""
    if value is None or value is False:
        return []
    if value is True:
        return [flag]
    values = value if isinstance(value, list | tuple) else [value]
    return [flag, *map(str, values)]


def with_flags(words: Sequence[str], changes: Mapping[str, Any]) -> list[str]:
    """Return the words with these flags set. None and False remove a flag, and a new flag goes last."""
    new_values = {normal(name): value for name, value in changes.items()}
    result, *groups = grouped(words)
    present = set()
    for group in groups:
        name = _name(group[0])
        present.add(name)
        if name in new_values:
            result += _flag_words(_without_value(group[0]), new_values[name])
        else:
            result += group
    for name, value in changes.items():
        if normal(name) not in present:
            result += _flag_words(spelled(name), value)
    return result


def _last_index(words: Sequence[str], name: str) -> int | None:
    indices = [index for index, word in enumerate(words) if word.startswith("--") and _name(word) == normal(name)]
    return indices[-1] if indices else None


def value_of(words: Sequence[str], name: str) -> str | None:
    """Return a flag's value, or None. The program's flags are unknown, so only one word is taken to be the value."""
    index = _last_index(words, name)
    if index is None:
        return None
    values = _values(list(words[index : index + 2]))
    if not values or values[0].startswith("--"):
        return None
    return values[0]


def with_value(words: Sequence[str], flag: str, value: Any) -> list[str]:
    """Return the words with the one word of a flag's value replaced. None removes that word and its flag."""
    index = _last_index(words, flag)
    if index is None:
        return [*words, *_flag_words(flag, value)]
    has_separate_value = "=" not in words[index] and value_of(words, flag) is not None
    end = index + 2 if has_separate_value else index + 1
    return [*words[:index], *_flag_words(_without_value(words[index]), value), *words[end:]]


def as_words(args: Any) -> list[str]:
    """Return the words of a `backend.args` that has not been validated yet, and may be a line or a list."""
    try:
        if isinstance(args, str):
            return shlex.split(args)
        return [str(word) for word in args or []]
    except (ValueError, TypeError):
        raise InputError("backend.args should be a list of words, or a line whose quotes are closed.") from None


def deepspeed_flag(words: Sequence[str]) -> str | None:
    """Return the name of the flag that gives a script its DeepSpeed JSON. Of several, that is the longest."""
    names = [name for name in parse_flags(words) if re.fullmatch("(deepspeed|ds)(_config.*)?", name)]
    return max((name for name in names if value_of(words, name)), key=len, default=None)
