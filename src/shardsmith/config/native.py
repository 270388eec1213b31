"""Shardsmith's own YAML, and `key=value` overrides."""

import os
import re
import shlex
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from pydantic import BaseModel

from shardsmith.config.documents import MAX_DEPTH, Document, parse, parse_value, read_text
from shardsmith.config.references import check_references
from shardsmith.config.secrets import COMMAND_KEYS, MARK, Reference, References, without_secrets
from shardsmith.config.settings import AnyConfig
from shardsmith.config.validation import Draft
from shardsmith.config.values import escape_references, flatten
from shardsmith.errors import InputError, first_line

COMMAND_LINE = "command line"
_MAY_BE_LINES = ("backend.args", "cluster.ssh_options", "cluster.slurm.options")  # that become lists of words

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
    return sections(parse(read_text(path), str(path), keeps_zeros=True))


def as_override(argument: str | Path) -> Override | None:
    found = isinstance(argument, str) and re.fullmatch(r"(\+*|~)([\w.-]+)(?:=(.*))?", argument, re.DOTALL)
    if not found or (found[3] is None and found[1] != "~") or Path(str(argument)[:255]).is_file():
        return None
    if found[2].count(".") >= MAX_DEPTH:
        raise InputError(f"{COMMAND_LINE}: {found[2][:40]}... is past the limit of nesting, {MAX_DEPTH} deep.")
    return Override(found[1], found[2], parse_value(found[3] or "", f"{COMMAND_LINE}: the value of {found[2]}"))


def _keep_latest_length(merged: Any, latest: dict[str, Any]) -> None:
    """Of `train.steps` and `train.tokens`, either replaces the other from an earlier file."""
    for key, other in (("steps", "tokens"), ("tokens", "steps")):
        if (
            latest.get(f"train.{key}") is not None
            and latest.get(f"train.{other}") is None
            and other in list(merged.train)
        ):
            del merged.train[other]


def merge(layers: Iterable[tuple[str, dict[str, Any]]], origins: dict[str, str]) -> Draft:
    """Merges (origin, values) pairs, later over earlier, and then resolves `${...}`. `origins` are the first's."""
    merged: Any = OmegaConf.create()
    for number, (origin, values) in enumerate(layers):
        try:
            merged = OmegaConf.merge(merged, values)
            _keep_latest_length(merged, flatten(values))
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
    return Draft(resolved, origins, references=_references(unresolved, resolved))


def _mark(name: str, *default: Any) -> Any:
    if default and name not in os.environ:
        return default[0]
    kept = ["null" if one is None else repr(one) for one in default if MARK not in str(one)]
    return f"{MARK}{','.join([name, *kept])}{MARK}"


OmegaConf.register_new_resolver("shardsmith.mark", _mark, replace=True)


def marking_environment(value: Any) -> Any:
    """So that resolving gives a mark where it would give a variable's value."""
    if isinstance(value, dict):
        return {key: marking_environment(item) for key, item in value.items()}
    if isinstance(value, list):
        return [marking_environment(item) for item in value]
    return re.sub(r"(?<!\\)\$\{\s*oc\.env\s*:", "${shardsmith.mark:", value) if isinstance(value, str) else value


def _references(unresolved: dict[str, Any], resolved: dict[str, Any]) -> References:
    """The commands' texts that took something from the environment, directly or by way of other keys."""
    found: References = {}

    def visit(node: Any, name: Any, value: Any, key: str) -> None:
        try:
            item = node[name]
        except OmegaConfBaseException:  # a resolver that needs the real value, as for a number
            return
        if isinstance(value, dict | list) and OmegaConf.is_config(item):
            for inner in value if isinstance(value, dict) else range(len(value)):
                visit(item, inner, value[inner], f"{key}.{inner}" if isinstance(value, dict) else key)
        elif isinstance(item, str) and MARK in item and isinstance(value, str):
            found[key, value] = item
            if key in _MAY_BE_LINES and not isinstance(name, int):
                with suppress(ValueError):  # which validation reports
                    words = zip(shlex.split(value), shlex.split(item), strict=True)
                    found.update({(key, word): mark for word, mark in words if MARK in mark})

    if (marking := marking_environment(unresolved)) != unresolved:
        root = OmegaConf.create(marking)
        for section, names in COMMAND_KEYS.items():
            for name in [
                name for name in names if isinstance(resolved.get(section), dict) and name in resolved[section]
            ]:
                visit(root[section], name, resolved[section][name], f"{section}.{name}")
    return found


def escaped(value: Any) -> Any:
    """Keeps a literal `${` from being read as an interpolation."""
    if isinstance(value, dict):
        return {key: escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escaped(item) for item in value]
    if isinstance(value, Reference):
        return str(value)
    return escape_references(value) if isinstance(value, str) else value


def to_yaml(values: AnyConfig | dict[str, Any]) -> str:
    if isinstance(values, BaseModel):
        of_script = values._imported.secrets if values._imported else None
        values = without_secrets(values.model_dump(mode="json"), values._references, of_script)
        values["tune"]["space"] = {key: v for key, v in values["tune"]["space"].items() if v is not None}
    return OmegaConf.to_yaml(escaped(values))
