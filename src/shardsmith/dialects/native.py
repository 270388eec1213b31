"""Shardsmith's own YAML, and `key=value` overrides."""

import re
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from shardsmith.config.secrets import without_secrets
from shardsmith.config.settings import AnyConfig
from shardsmith.config.validation import Draft
from shardsmith.config.values import flatten
from shardsmith.dialects.documents import MAX_DEPTH, Document, parse_value, read_document
from shardsmith.dialects.references import check_references
from shardsmith.errors import InputError, first_line

COMMAND_LINE = "command line"

OmegaConf.register_new_resolver("python_stdlib", lambda: sysconfig.get_path("stdlib"), replace=True)


class Override(NamedTuple):
    sign: str  # Hydra's: `+` adds a key, and `~` removes one
    key: str
    value: Any


def sections(document: Document) -> dict[str, Any]:
    """A section whose keys are all commented out reads as null, and changes nothing."""
    document.refuse_repeats()
    return {name: section for name, section in document.values.items() if section is not None}


def read_file(path: Path) -> dict[str, Any]:
    return sections(read_document(path))


def as_override(argument: str | Path) -> Override | None:
    found = isinstance(argument, str) and re.fullmatch(r"(\+*|~)([\w.-]+)(?:=(.*))?", argument, re.DOTALL)
    if not found or (found[3] is None and found[1] != "~") or Path(str(argument)[:255]).is_file():
        return None
    if found[2].count(".") >= MAX_DEPTH:
        raise InputError(f"{COMMAND_LINE}: {found[2][:40]}... is past the limit of nesting, {MAX_DEPTH} deep.")
    return Override(found[1], found[2], parse_value(found[3] or "", f"{COMMAND_LINE}: the value of {found[2]}"))


def merge(layers: Iterable[tuple[str, dict[str, Any]]], origins: dict[str, str]) -> Draft:
    """Merges (origin, values) pairs, later over earlier, and then resolves `${...}`. `origins` are the first's."""
    merged: Any = OmegaConf.create()
    for number, (origin, values) in enumerate(layers):
        try:
            merged = OmegaConf.merge(merged, values)
        except (OmegaConfBaseException, TypeError) as error:
            raise InputError(f"{origin} cannot be merged in: {first_line(error)}") from None
        origins = origins | dict.fromkeys(flatten(values) if number else [], origin)
    unresolved: Any = OmegaConf.to_container(merged)
    check_references(unresolved, lambda key: origins.get(key, "config"))
    try:
        resolved: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        key = str(error.full_key).partition("[")[0]
        raise InputError(f"{origins.get(key, 'config')}: {key} has no value: {first_line(error)}") from None
    return Draft(resolved, origins)


def escaped(value: Any) -> Any:
    """Keeps a literal `${` from being read as an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def to_yaml(values: AnyConfig | dict[str, Any]) -> str:
    if isinstance(values, BaseModel):
        values = without_secrets(values.model_dump(mode="json"))
        values["tune"]["space"] = {key: v for key, v in values["tune"]["space"].items() if v is not None}
    return OmegaConf.to_yaml(escaped(values))
