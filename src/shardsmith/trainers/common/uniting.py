"""Merges several foreign files, and the overrides in their words, into one set of keys."""

from typing import Any, NamedTuple

from shardsmith.config.documents import Document, with_changes
from shardsmith.config.native import COMMAND_LINE, Override
from shardsmith.errors import InputError
from shardsmith.trainers.common.keys import normal, tidy


class United(NamedTuple):
    """The merged keys, each under its normal name."""

    values: dict[str, Any]
    origins: dict[str, str]  # the file that sets each key, or the command line
    spellings: dict[str, str]  # as the files have them


def unite(documents: list[Document], overrides: list[Override]) -> United:
    """Merge files at the top level only, as upstream does, and apply the overrides. Refuse files that disagree.

    Upstream is the trainer that the files are for. A key's normal name has underscores for hyphens. An override with
    the sign `~` removes its key.
    """
    values: dict[str, Any] = {}
    origins: dict[str, str] = {}
    spellings = {}
    for document in documents:
        for spelling, typed_value in document.values.items():
            name = normal(spelling)
            value = tidy(typed_value, spelling)
            is_in_another_file = name in origins and origins[name] != document.origin
            if is_in_another_file and values[name] != value:
                raise InputError(f"{name} is set differently in {origins[name]} and in {document.origin}. Remove one.")
            values[name] = value
            origins[name] = document.origin
            spellings[name] = spelling
    for sign, key, value in overrides:
        root, dot, rest = key.partition(".")
        path = normal(root) + dot + rest
        is_removal = sign == "~"
        values = with_changes(values, {path: None if is_removal else value})
        origins = {normal(root): COMMAND_LINE} | origins  # for a section that no file has
        origins[path] = COMMAND_LINE
    return United(values=values, origins=origins, spellings=spellings)
