"""From a command's arguments to one draft of a config."""

import difflib
import logging
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shardsmith.config import hostfile, native
from shardsmith.config.documents import (
    is_json,
    is_toml,
    nest,
    parse,
    parse_toml,
    read_document,
    read_text,
    with_changes,
)
from shardsmith.config.hostfile import with_hostfile
from shardsmith.config.native import COMMAND_LINE, Override
from shardsmith.config.secrets import all_secrets
from shardsmith.config.settings import AnyConfig, Config, describe_setting
from shardsmith.config.stored import as_layer, doubt_about, is_written_out
from shardsmith.config.validation import Draft, known_keys
from shardsmith.config.values import flatten
from shardsmith.errors import InputError
from shardsmith.huggingface.reading import with_pretrained_shape
from shardsmith.trainers.common.command import Command, command_of, find_command
from shardsmith.trainers.common.flags import as_words, deepspeed_flag, parse_flags, respelled, value_of, with_flags
from shardsmith.trainers.common.hosts import read_hosts
from shardsmith.trainers.common.other_tools import refuse_tool_in, refuse_tools_file, unknown_command, unknown_file
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.shell_values import REMEDY
from shardsmith.trainers.common.trainer import Dialect, Files
from shardsmith.trainers.deepspeed.dialect import DEEPSPEED_JSON
from shardsmith.trainers.megatron.log import is_log, read_log
from shardsmith.trainers.native.trainer import Native
from shardsmith.trainers.overriding import follow_overrides
from shardsmith.trainers.registry import DIALECTS, TRAINERS

log = logging.getLogger(__name__)

ConfigSource = str | Path | Mapping[str, Any]

COMMAND_MARK = "--"  # the sources after it are the words of a launch line
GIVEN_COMMAND = "the command after --"
_STARTS_AS_YAML = re.compile(r"(\s|#[^\n]*+)*+(---|[\w\"'-]+:(\s|\Z))")
_FOREIGN_INSIDE_NATIVE = ("train.system.", "train.model.", "train.data.", "optimizer.params.", "optimizer.type.")
_FEWEST_STRANGERS = 3  # fewer unknown keys are each named, with the key that may be meant
_ONLY_FOR_THEIRS = ("entrypoint", "python", "args", "settings", "setup", "step_pattern", "step_unit", "flash_attention")


def read_draft(sources: Iterable[ConfigSource], may_run_code: bool = False) -> Draft:
    """The foreign files, then native files and mappings left to right, and then the overrides."""
    files, overrides, rest = Files(may_run_code=may_run_code), [], iter(sources)
    for source in rest:
        if source == COMMAND_MARK:
            add_command(files, command_of([str(word) for word in rest], GIVEN_COMMAND))
        elif isinstance(source, Mapping):
            files.layers.append(("", dict(source)))
        elif override := native.as_override(source):
            overrides.append(override)
        elif is_log(Path(source)):
            add_command(files, (found := read_log(Path(source))).command)
            files.logs[str(source)] = found.median_seconds
        else:
            add_file(files, read_text(Path(source)), str(source))
    draft = draft_of(files, overrides)
    if doubt := files.doubts.get(draft.origins.get("run.dir", "")):
        raise InputError(doubt)
    for origin, values in files.layers:
        if origin and is_written_out(values):
            follow_overrides(draft, values, origin)
    return with_pretrained_shape(with_hostfile(draft))


def add_file(files: Files, text: str, origin: str) -> None:
    """What no dialect claims is native, so that its error names the nearest native key."""
    if is_toml(text, origin):
        files.documents.append(document := parse_toml(text, origin))
        if not (dialect := next((one for one in DIALECTS.values() if one.claims_toml(document.values)), None)):
            raise InputError(f"{origin} is TOML, but no trainer's that Shardsmith knows. Its own configs are YAML.")
        files.dialects[dialect] = origin
    elif Path(origin).suffix in (".yaml", ".yml", ".json") or is_json(text) or _STARTS_AS_YAML.match(text):
        document = parse(text, origin)
        refuse_tools_file(document.values, origin)
        if dialect := next((one for one in DIALECTS.values() if one.claims(document.values)), None):
            files.documents.append(document)
            files.dialects[dialect] = origin
        else:
            values = native.sections(parse(text, origin, keeps_zeros=True))
            if _is_far_from_native(values):
                raise unknown_file(origin)
            files.doubts[origin] = doubt_about(values, origin)
            files.layers.append((origin, as_layer(values, origin)))
    elif not re.search(r"^\s*[^\s#]", text, re.MULTILINE):
        raise InputError(f"{origin} is empty. If it is a hostfile, it should list one or more hosts.")
    elif hostfile.is_hostfile(text):
        files.hosts.append(hostfile.parse(text, origin))
    else:
        add_command(files, find_command(text, origin))


def _is_far_from_native(values: dict[str, Any]) -> bool:
    """Tell whether most of a file's top-level keys are neither ours nor a slip for one of our sections."""
    settings = {key.rpartition(".")[2] for key in known_keys()}
    strangers = [
        name for name in values if name not in settings and not difflib.get_close_matches(name, Config.model_fields)
    ]
    return len(strangers) >= _FEWEST_STRANGERS and 2 * len(strangers) >= len(values)


def add_command(files: Files, command: Command) -> None:
    words = [*command.launcher, command.entrypoint or "", *command.flags]
    refuse_tool_in([" ".join(words)], command.origin)
    if not (dialect := next((one for one in DIALECTS.values() if one.claims_command(command)), None)):
        error = unknown_command(command.origin, command.entrypoint or "a program")
        if command.unread or command.causes:  # which may have hidden the flags that would tell
            raise InputError(f"{error}\nNothing in the file is run. {REMEDY}")
        raise error
    files.commands.append(command)
    files.dialects.setdefault(dialect, command.origin)


def _dialect(files: Files) -> Dialect | None:
    takes_json = any(one.takes_engine_json for one in files.dialects)
    found = {one: origin for one, origin in files.dialects.items() if one is not DEEPSPEED_JSON or not takes_json}
    if len(found) > 1:
        names = " and ".join(f"{origin} ({one.name})" for one, origin in found.items())
        raise InputError(f"{names} are for different trainers. Give one of them.")
    return next(iter(found), None)


def _with_trainer(draft: Draft) -> Draft:
    backend = draft.values.get("backend")
    kind = backend.get("kind", Native.kind) if isinstance(backend, dict) else Native.kind
    if not isinstance(kind, str) or kind not in TRAINERS:
        *others, last = map(repr, TRAINERS)
        raise InputError(
            describe_setting("backend.kind", kind, draft.origins, f"should be {', '.join(others)} or {last}.")
        )
    draft.needs_model = TRAINERS[kind].runs_our_model
    return draft


def draft_of(files: Files, overrides: list[Override]) -> Draft:
    dialect = _dialect(files)
    theirs = [override for override in overrides if dialect and _is_foreign(override, dialect, files)]
    layers = files.layers + [(COMMAND_LINE, nest({one.key: one.value})) for one in overrides if one not in theirs]
    later = {key: value for _, layer in layers for key, value in flatten(layer).items()}
    if not dialect and (path := _scripts_json(later)):
        files.documents.append(read_document(path))
        files.dialects[DEEPSPEED_JSON] = str(path)
        return draft_of(files, overrides)
    if not dialect and not files.hosts:
        return _with_implied(_with_trainer(native.merge([("", {}), *layers], {})), later)
    reading = Reading(later)
    for hosts in files.hosts:
        read_hosts(hosts, reading)
    if dialect:
        reading.imported.dialect, reading.imported.kind = dialect.name, dialect.kind
        dialect.read(files, theirs, reading)
    draft = native.merge([("", native.escaped(nest(_finished(reading)))), *layers], reading.origins)
    backend = draft.values.get("backend")
    if reading.imported.args and "backend.args" in later and isinstance(backend, dict):
        added = parse_flags(respelled(as_words(backend["args"])))
        backend["args"] = reading.imported.args = with_flags(reading.imported.args, added)
    draft.imported, draft.references = reading.imported, reading.imported.references | draft.references
    return _with_implied(_with_trainer(draft), later)


def _with_implied(draft: Draft, later: dict[str, Any]) -> Draft:
    """Of flags or a JSON in native settings. In configs from before `layout.offload`, `selective` kept any modules."""
    stated = flatten(draft.values)
    if any(key.startswith(("backend.args", "backend.settings.")) for key in later):
        is_older = "layout.offload" not in later and not (draft.imported and draft.imported.dialect)
        chosen = later.keys() - ({"layout.recompute"} if is_older else set())
        for key, value in TRAINERS[stated.get("backend.kind", Native.kind)].implied(stated).items():
            if key not in chosen and isinstance(draft.values.get(key.partition(".")[0], {}), dict):
                draft.values = with_changes(draft.values, {key: value})
    return draft


def _scripts_json(later: dict[str, Any]) -> Path | None:
    """The one that a DeepSpeed script's arguments name, unless the config holds its settings."""
    if later.get("backend.kind") != "deepspeed" or any(key.startswith("backend.settings.") for key in later):
        return None
    flag = deepspeed_flag(args := as_words(later.get("backend.args")))
    return Path(str(later.get("backend.workdir", ".")), str(value_of(args, flag))) if flag else None


def _is_foreign(override: Override, dialect: Dialect, files: Files) -> bool:
    if override.key in dialect.own_keys:
        return True
    if f"{override.key}.".startswith(_FOREIGN_INSIDE_NATIVE) or override.key in Config.model_fields:
        return not isinstance(override.value, dict) or "." in override.key
    return override.key.partition(".")[0] not in Config.model_fields and dialect.takes_override(override, files)


def _finished(reading: Reading) -> dict[str, Any]:
    values, imported = reading.values, reading.imported
    imported.values = values
    if imported.args:
        values["backend.args"] = imported.args
    if imported.settings:
        values["backend.settings"] = imported.settings
    backend = nest({key: value for key, value in values.items() if key.startswith("backend.")})
    secrets = all_secrets(backend, {}, imported.secrets)
    if names := ", ".join(sorted({name for secret, name in secrets.items() if os.environ.get(name) != secret})):
        reading.remark(f"The files that Shardsmith writes leave out {names}. Export them before you run one.")
    if lacking := {item.key: item.reason for item in imported.unhonoured if item.changes_learning}:
        values["backend.lacking"] = lacking
    if reading.later.get("backend.kind", values.get("backend.kind")) != "native":
        return values
    if values.pop("tune.options", None):
        reading.warn("The values to search inside zero_optimization are DeepSpeed's own, and are left out.")
    return {key: value for key, value in values.items() if key.removeprefix("backend.") not in _ONLY_FOR_THEIRS}


def tell_of_import(config: AnyConfig, heading: str | None) -> None:
    """Says once what was made of the foreign files. `heading` is for the keys that our model and trainer lack; without
    one, their own trainer is to run, and only the keys about tuning matter.
    """
    if (imported := config._imported) is None or imported.is_told:
        return
    imported.is_told = True
    for sentence in imported.remarks:
        log.info("%s", sentence)
    if not any("global batch" in sentence for sentence in imported.remarks):
        log.info("The global batch is %d.", config.train.global_batch)
    for sentence in imported.warnings:
        log.warning("%s", sentence)
    if heading is None:
        items = [item for item in imported.unhonoured if item.key.startswith(("auto_tuner.", "autotuning."))]
    else:
        items = [item for item in imported.unhonoured if not item.changes_learning]
        for item in [item for item in imported.unhonoured if item.changes_learning]:
            log.warning("%s %s: %s.", heading, item.key, item.reason)
    if items:
        log.info("Not honoured: %s. `shardsmith config show` says why.", ", ".join(item.key for item in items))
