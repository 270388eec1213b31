"""Generates the recipe through which torchtitan 0.4 is told of changes. It calls the user's, and sets some fields."""

import ast
import hashlib
import re
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.config.values import flatten
from shardsmith.trainers.torchtitan import arguments
from shardsmith.trainers.torchtitan.job import TitanJob
from shardsmith.trainers.torchtitan.recipe_fields import REMAT, changed_fields

_FUNCTION = "tuned"
_TEXT = '''\
"""Written by Shardsmith: your recipe, with the changes below."""

from importlib import import_module
{imports}

def {function}():
    config = getattr(import_module({module!r}), {config!r})()
{assignments}    return config
'''
_ASSIGNMENT = re.compile(r"^    config\.(\S+) = (.*)$", re.MULTILINE)
_INFINITY = 'float("inf")'
_DIGEST_CHARS = 8


class Recipe(NamedTuple):
    """A generated recipe, whose folder must be on the Python path."""

    path: Path
    text: str
    args: list[str]  # with which torchtitan runs it


def recipe_for(job: TitanJob, folder: Path) -> Recipe:
    """Return the recipe, to be written into `folder`, that makes the changes which the job holds as flags.

    Its module is named after its text, so it never hides an earlier winner that it calls.
    """
    fields = changed_fields(flatten(job.file_settings), job.changes)
    policy = fields.get(REMAT)
    text = _TEXT.format(
        imports=f"\nfrom torchtitan.distributed.activation_remat import {policy}\n" if policy else "",
        function=_FUNCTION,
        module=job.flags["module"],
        config=job.flags["config"],
        assignments="".join(_assignment(name, value) for name, value in fields.items()),
    )
    module = f"recipe_{hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_CHARS]}"
    args = arguments.without(job.args, *job.changes)
    args = arguments.with_values(args, {"module": module, "config": _FUNCTION}, has_choices=False)
    return Recipe(path=folder / f"{module}.py", text=text, args=args)


def _assignment(name: str, value: Any) -> str:
    """Return the line that sets a field. A number in its dotted name is an index into a list."""
    target = re.sub(r"\.(\d+)", r"[\1]", name)
    if name == REMAT and value:
        source = f"{value}()"
    elif name == "optim.max_norm" and value == "inf":
        source = _INFINITY
    else:
        source = repr(value)
    return f"    config.{target} = {source}\n"


def fields_set_by(text: str) -> dict[str, Any]:
    """Return the dotted fields that a generated recipe sets, with their values. Nothing in it is run."""
    fields: dict[str, Any] = {}
    for target, source in _ASSIGNMENT.findall(text):
        name = re.sub(r"\[(\d+)\]", r".\1", target)
        if source == _INFINITY:
            fields[name] = float("inf")
        elif source.endswith("()"):
            fields[name] = source.removesuffix("()")
        else:
            fields[name] = ast.literal_eval(source)
    return fields
