"""Native YAML for a person to edit: each key with its meaning, and the likeliest other keys commented out."""

import re
import textwrap
from collections.abc import Collection, Iterator
from typing import Any

import yaml
from pydantic import BaseModel

from shardsmith.config.documents import parse_value
from shardsmith.config.settings import Config

_WIDTH = 120
_COMMENT_COLUMN = 32


def _on_one_line(value: Any) -> str:
    """Write a value as YAML on one line, quoting text only where it could be read as something else."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_on_one_line, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_on_one_line(key)}: {_on_one_line(item)}" for key, item in value.items()) + "}"
    if isinstance(value, str) and re.fullmatch(r"[A-Za-z][\w./-]*", value) and parse_value(value, "") == value:
        return value
    if isinstance(value, str):
        value = str(value)  # YAML takes no subclass, such as a `Reference`
    quotes = '"' if isinstance(value, str) else None
    text = yaml.safe_dump([value], default_flow_style=True, default_style=quotes, width=2**30, allow_unicode=True)
    return text.strip()[1:-1]


def _as_plain_text(description: str) -> str:
    """Put a setting's description on one line, with each Markdown link as its words and the manual's page."""
    one_line = " ".join(description.split())
    return re.sub(r"\[([^]]+)\]\(([\w-]+\.md)[^)]*\)", r"\1 (docs/\2)", one_line)


def _with_comment(line: str, comment: str) -> Iterator[str]:
    """Yield a line with its comment beside it, and then the rest of a comment that does not fit."""
    first, *rest = textwrap.wrap(comment, _WIDTH - _COMMENT_COLUMN - 2)
    yield f"{line:{_COMMENT_COLUMN - 2}}  # {first}"
    yield from (f"{'':{_COMMENT_COLUMN}}# {more}" for more in rest)


def _lines(section: type[BaseModel], values: dict[str, Any], offered: Collection[str], prefix: str) -> Iterator[str]:
    """Yield a section's keys that have a value, and commented out, those that are only offered."""
    indent = "  " * prefix.count(".")
    for name, field in section.model_fields.items():
        key = prefix + name
        is_offered = any(f"{offered_key}.".startswith(f"{key}.") for offered_key in offered)
        if name not in values and not is_offered:
            continue
        annotation = field.annotation
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            yield f"{indent}{name}:" if prefix else f"\n{name}:"
            yield from _lines(annotation, values.get(name) or {}, offered, f"{key}.")
        else:
            comment_mark = "" if name in values else "# "
            line = f"{indent}{comment_mark}{name}: {_on_one_line(values.get(name, field.default))}"
            yield from _with_comment(line, _as_plain_text(str(field.description)))


def to_commented_yaml(heading: list[str], values: dict[str, Any], offered: Collection[str]) -> str:
    """Write `values` as YAML under a heading, with each key's meaning beside it.

    `offered` are dotted keys. Where `values` lacks one, it is shown commented out, with its default.
    """
    comments = [f"# {line}" for paragraph in heading for line in paragraph.splitlines()]
    return "\n".join([*comments, *_lines(Config, values, offered, ""), ""])
