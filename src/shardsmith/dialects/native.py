"""Shardsmith's own YAML, and `key=value` overrides."""

import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from shardsmith.config.settings import Config
from shardsmith.config.validation import Draft
from shardsmith.errors import InputError

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_VALUES = 50_000  # with aliases expanded
COMMAND_LINE = "command line"

OmegaConf.register_new_resolver("python_stdlib", lambda: sysconfig.get_path("stdlib"), replace=True)


def _check_limits(text: str, origin: str) -> None:
    """Counts what the YAML would expand to, without expanding it."""
    sizes: dict[str | None, int] = {}  # anchor: values under it
    unclosed: list[tuple[str | None, int]] = []
    total = 0
    for event in yaml.parse(text, yaml.SafeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, total))
            sizes[event.anchor] = MAX_VALUES  # an alias to it from inside would never end
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = total - before
        elif isinstance(event, yaml.AliasEvent):
            total += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.ScalarEvent):
            total += 1
        if len(unclosed) > MAX_DEPTH or total > MAX_VALUES:
            raise InputError(f"{origin} is past the limit of {MAX_VALUES:,} values, nested {MAX_DEPTH} deep.")


def _parse(text: str, origin: str) -> dict[str, Any]:
    try:
        _check_limits(text, origin)
        root = yaml.compose(text, yaml.SafeLoader)
        if root is not None and not isinstance(root, yaml.MappingNode):
            raise InputError(f"{origin} should hold sections such as `model:`, each with its keys.")
        parsed = OmegaConf.to_container(OmegaConf.create(text))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise InputError(f"{origin}{line} is not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, OmegaConfBaseException, ValueError) as error:
        raise InputError(f"{origin} cannot be read: {str(error).splitlines()[0]}") from None
    assert isinstance(parsed, dict)
    # A section whose keys are all commented out reads as null, and changes nothing.
    return {str(name): section for name, section in parsed.items() if section is not None}


def read_file(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_BYTES:
            raise InputError(f"{path} is larger than a config may be ({MAX_BYTES // 2**20} MiB).")
        return _parse(path.read_text(encoding="utf-8-sig"), str(path))
    except OSError as error:
        raise InputError(f"Cannot read the config {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def is_override(argument: str | Path) -> bool:
    return isinstance(argument, str) and bool(re.match(r"[\w.-]+=", argument)) and not Path(argument[:255]).is_file()


def read_override(argument: str) -> dict[str, Any]:
    try:
        _check_limits(argument.partition("=")[2], COMMAND_LINE)
        parsed = OmegaConf.to_container(OmegaConf.from_dotlist([argument]))
    except (yaml.YAMLError, OmegaConfBaseException, ValueError):
        raise InputError(f"{COMMAND_LINE}: the value in {argument} is not valid YAML. Try quoting it.") from None
    assert isinstance(parsed, dict)
    return {str(name): section for name, section in parsed.items()}


def _leaf_keys(values: dict[str, Any], prefix: str = "") -> Iterator[str]:
    for name, value in values.items():
        if isinstance(value, dict) and value:
            yield from _leaf_keys(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}"


def merge(layers: Iterable[tuple[str, dict[str, Any]]]) -> Draft:
    """Merges (origin, values) pairs, later over earlier, and then resolves `${...}`."""
    merged: Any = OmegaConf.create()
    origins: dict[str, str] = {}
    for origin, values in layers:
        try:
            merged = OmegaConf.merge(merged, values)
        except (OmegaConfBaseException, TypeError) as error:
            raise InputError(f"{origin} does not fit what came before it: {str(error).splitlines()[0]}") from None
        origins |= dict.fromkeys(_leaf_keys(values), origin)
    try:
        resolved: Any = OmegaConf.to_container(merged, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        key = str(error.full_key).partition("[")[0]
        raise InputError(f"{origins.get(key, 'config')}: {key} has no value: {str(error).splitlines()[0]}") from None
    return Draft(resolved, origins)


def _escaped(value: Any) -> Any:
    """Keeps a literal `${` from being read back as an interpolation."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def to_yaml(values: Config | dict[str, Any]) -> str:
    if isinstance(values, Config):
        values = values.model_dump(mode="json")
        values["tune"]["space"] = {key: v for key, v in values["tune"]["space"].items() if v is not None}
    return OmegaConf.to_yaml(_escaped(values))
