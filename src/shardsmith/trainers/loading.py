"""Turns a command's arguments into one draft of a config, from native files, foreign files and overrides.

`read_draft` is the way in. It sorts its sources into a `Files`, and `draft_of` merges those. A native file is in
Shardsmith's own words, and a foreign one in another trainer's. A layer is one native file, mapping or override. `later`
is all the layers flattened to dotted keys, and is so called since they apply after the foreign files.
"""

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
from shardsmith.config.fine_tuning import LEFT_TO_OTHERS, is_of_fine_tuning
from shardsmith.config.hostfile import with_hostfile
from shardsmith.config.native import COMMAND_LINE, Override
from shardsmith.config.secrets import all_secrets
from shardsmith.config.settings import AnyConfig, Config, describe_setting
from shardsmith.config.stored import ambiguous_run_message, as_layer, is_written_out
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
from shardsmith.trainers.common.trainer import Dialect, Files, Trainer
from shardsmith.trainers.deepspeed.dialect import DEEPSPEED_JSON
from shardsmith.trainers.megatron.log import is_log, read_log
from shardsmith.trainers.native.trainer import Native
from shardsmith.trainers.overriding import follow_overrides
from shardsmith.trainers.registry import DIALECTS, TRAINERS
from shardsmith.trainers.transformers.dialect import TRAINER_LINE

log = logging.getLogger(__name__)

ConfigSource = str | Path | Mapping[str, Any]

COMMAND_MARK = "--"  # the sources after it are the words of a launch line
GIVEN_COMMAND = "the command after --"
# After any blanks and comments, either a document's start or a key with its colon.
_STARTS_AS_YAML = re.compile(r"(\s|#[^\n]*+)*+(---|[\w\"'-]+:(\s|\Z))")
# Keys of other trainers that begin with the name of one of our sections.
_FOREIGN_INSIDE_NATIVE = ("train.system.", "train.model.", "train.data.", "optimizer.params.", "optimizer.type.")
_MIN_UNKNOWN_KEYS = 3  # for a file to count as another tool's. Fewer are each named, with the key that may be meant
# The keys of `backend` that Shardsmith's trainer has no use for.
_FOREIGN_BACKEND_KEYS = (
    "entrypoint",
    "python",
    "args",
    "settings",
    "setup",
    "step_pattern",
    "step_unit",
    "flash_attention",
)


def read_draft(sources: Iterable[ConfigSource], may_run_code: bool = False) -> Draft:
    """Read files, mappings and `key=value` overrides into a draft, which is still to be validated.

    Foreign files apply first, then native files and mappings from left to right, and then the overrides.
    `may_run_code` lets a foreign trainer's own code run, to find out what its files mean.
    """
    files = Files(may_run_code=may_run_code)
    overrides: list[native.Override] = []
    remaining = iter(sources)
    for source in remaining:
        if source == COMMAND_MARK:
            _add_given_line(files, [str(word) for word in remaining], overrides)
        elif isinstance(source, Mapping):
            files.layers.append(("", dict(source)))
        elif override := native.as_override(source):
            overrides.append(override)
        elif is_log(Path(source)):
            logged_run = read_log(Path(source))
            _add_command(files, logged_run.command)
            files.logs[str(source)] = logged_run.median_seconds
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
    """Add a file to `files` as what its text shows it to be: a config, a hostfile, or else a launch script."""
    if is_toml(text, origin):
        _add_toml(files, text, origin)
    elif Path(origin).suffix in (".yaml", ".yml", ".json") or is_json(text) or _STARTS_AS_YAML.match(text):
        _add_yaml_or_json(files, text, origin)
    elif not re.search(r"^\s*[^\s#]", text, re.MULTILINE):
        raise InputError(f"{origin} is empty. If it is a hostfile, it should list one or more hosts.")
    elif hostfile.is_hostfile(text):
        files.hosts.append(hostfile.parse(text, origin))
    else:
        _add_command(files, find_command(text, origin))


def _add_toml(files: Files, text: str, origin: str) -> None:
    """Add a TOML file under the first dialect that claims it."""
    document = parse_toml(text, origin)
    files.documents.append(document)
    for dialect in DIALECTS.values():
        if dialect.claims_toml(document.values):
            files.dialects[dialect] = origin
            return
    raise InputError(f"{origin} is TOML, but no trainer's that Shardsmith knows. Its own configs are YAML.")


def _add_yaml_or_json(files: Files, text: str, origin: str) -> None:
    """Add a config under the first dialect that claims it. Any other is native, so its errors name native keys."""
    document = parse(text, origin)
    refuse_tools_file(document.values, origin)
    for dialect in DIALECTS.values():
        if dialect.claims(document.values):
            files.documents.append(document)
            files.dialects[dialect] = origin
            return
    values = native.sections(parse(text, origin, keeps_zeros=True))
    if _is_far_from_native(values):
        if key := next(filter(is_of_fine_tuning, flatten(values)), None):
            raise InputError(f"{origin}: {key} is not a setting. {LEFT_TO_OTHERS}")
        raise unknown_file(origin)
    files.doubts[origin] = ambiguous_run_message(values, origin)
    files.layers.append((origin, as_layer(values, origin)))


def _is_far_from_native(values: dict[str, Any]) -> bool:
    """Tell whether most of a file's top-level keys are neither ours nor a slip for one of our sections."""
    settings = {key.rpartition(".")[2] for key in known_keys()}
    unknown_keys = [
        name for name in values if name not in settings and not difflib.get_close_matches(name, Config.model_fields)
    ]
    return len(unknown_keys) >= _MIN_UNKNOWN_KEYS and 2 * len(unknown_keys) >= len(values)


def _add_given_line(files: Files, words: list[str], overrides: list[Override]) -> None:
    """Add the line after `--`. One that shows no trainer is taken for transformers' if `backend.kind` says so."""
    is_named = any(override.key == "backend.kind" and override.value == TRAINER_LINE.kind for override in overrides)
    is_known = is_named or any(dialect.claims_words(words) for dialect in DIALECTS.values())
    _add_command(files, command_of(words, GIVEN_COMMAND, is_known), otherwise=TRAINER_LINE if is_named else None)


def _add_command(files: Files, command: Command, otherwise: Dialect | None = None) -> None:
    """Add a launch line under the first dialect that claims it, or else under the dialect `otherwise`."""
    words = [*command.launcher, command.entrypoint or "", *command.flags]
    dialect = next((dialect for dialect in DIALECTS.values() if dialect.claims_command(command)), otherwise)
    refuse_tool_in([" ".join(words)], command.origin, is_trainers_line=dialect is TRAINER_LINE)
    if dialect:
        files.commands.append(command)
        files.dialects.setdefault(dialect, command.origin)
        return
    error = unknown_command(command.origin, command.entrypoint or "a program")
    if command.unread or command.causes:  # which may have hidden the flags that would tell
        raise InputError(f"{error}\nNothing in the file is run. {REMEDY}")
    raise error


def draft_of(files: Files, overrides: list[Override]) -> Draft:
    """Merge sorted files and overrides into a draft.

    An override of a foreign key goes to the dialect, which reads the foreign files. All native settings, here called
    `later`, then apply on top of what it has read.
    """
    dialect = _dialect_of_files(files)
    foreign_overrides = [override for override in overrides if dialect and _is_foreign(override, dialect, files)]
    layers = list(files.layers)
    for override in overrides:
        if override not in foreign_overrides:
            layers.append((COMMAND_LINE, nest({override.key: override.value})))
    later: dict[str, Any] = {}
    for _, layer in layers:
        later |= flatten(layer)

    if not dialect and (path := _json_named_in_args(later)):
        files.documents.append(read_document(path))
        files.dialects[DEEPSPEED_JSON] = str(path)
        return draft_of(files, overrides)
    if dialect or files.hosts:
        draft = _merge_over_reading(_read_foreign_files(files, dialect, foreign_overrides, later), layers, later)
    else:
        draft = native.merge([("", {}), *layers], {})
    trainer = _trainer_of_draft(draft)
    draft.needs_model = trainer.runs_our_model
    _add_implied_settings(draft, trainer, later)
    return draft


def _dialect_of_files(files: Files) -> Dialect | None:
    """Return the one dialect of the foreign files. DeepSpeed's JSON counts as part of a dialect that takes one."""
    origins = dict(files.dialects)
    if any(dialect.takes_engine_json for dialect in origins):
        origins.pop(DEEPSPEED_JSON, None)
    if len(origins) > 1:
        names = " and ".join(f"{origin} ({dialect.name})" for dialect, origin in origins.items())
        raise InputError(f"{names} are for different trainers. Give one of them.")
    return next(iter(origins), None)


def _is_foreign(override: Override, dialect: Dialect, files: Files) -> bool:
    """Return whether an override names a key of the foreign files, and not a native setting."""
    key = override.key
    if key in dialect.own_keys or f"{key}.".startswith(_FOREIGN_INSIDE_NATIVE):
        return True
    if key in Config.model_fields:  # a native section can only be set to a mapping
        return not isinstance(override.value, dict)
    return key.partition(".")[0] not in Config.model_fields and dialect.takes_override(override, files)


def _json_named_in_args(later: dict[str, Any]) -> Path | None:
    """Return the JSON that a DeepSpeed script's arguments name, unless the config holds its settings already."""
    if later.get("backend.kind") != "deepspeed" or any(key.startswith("backend.settings.") for key in later):
        return None
    args = as_words(later.get("backend.args"))
    flag = deepspeed_flag(args)
    if not flag:
        return None
    return Path(str(later.get("backend.workdir", ".")), str(value_of(args, flag)))


def _read_foreign_files(
    files: Files, dialect: Dialect | None, foreign_overrides: list[Override], later: dict[str, Any]
) -> Reading:
    """Read the hostfiles, and the files of the dialect if there is one."""
    reading = Reading(later)
    for hosts in files.hosts:
        read_hosts(hosts, reading)
    if dialect:
        reading.imported.dialect = dialect.name
        reading.imported.kind = dialect.kind
        dialect.read(files, foreign_overrides, reading)
    return reading


def _merge_over_reading(reading: Reading, layers: list[tuple[str, dict[str, Any]]], later: dict[str, Any]) -> Draft:
    """Apply the native layers on top of what the foreign files gave. `backend.args` adds to the imported flags."""
    imported = reading.imported
    foreign_layer = native.escaped(nest(_finish_reading(reading)))
    draft = native.merge([("", foreign_layer), *layers], reading.origins)
    backend = draft.values.get("backend")
    if imported.args and "backend.args" in later and isinstance(backend, dict):
        added_flags = parse_flags(respelled(as_words(backend["args"])))
        imported.args = with_flags(imported.args, added_flags)
        backend["args"] = imported.args
    draft.imported = imported
    draft.references = imported.references | draft.references
    return draft


def _finish_reading(reading: Reading) -> dict[str, Any]:
    """Return the native settings, by dotted key, that a reading of foreign files comes to.

    `backend.lacking` gets the foreign keys that change what is learned and have no native equal. If Shardsmith's
    trainer is to run, the settings that only start another trainer are dropped.
    """
    values = reading.values
    imported = reading.imported
    imported.values = values
    if imported.args:
        values["backend.args"] = imported.args
    if imported.settings:
        values["backend.settings"] = imported.settings
    _remark_on_secrets(reading)
    if lacking := {item.key: item.reason for item in imported.unhonoured if item.changes_learning}:
        values["backend.lacking"] = lacking
    if reading.later.get("backend.kind", values.get("backend.kind")) != Native.kind:
        return values
    if values.pop("tune.options", None):
        reading.warn("The values to search inside zero_optimization are DeepSpeed's own, and are left out.")
    return {key: value for key, value in values.items() if key.removeprefix("backend.") not in _FOREIGN_BACKEND_KEYS}


def _remark_on_secrets(reading: Reading) -> None:
    """Name the secrets in the foreign files that are not in the environment, from which written files take them."""
    backend = nest({key: value for key, value in reading.values.items() if key.startswith("backend.")})
    secrets = all_secrets(backend, {}, reading.imported.secrets)
    unexported = {name for secret, name in secrets.items() if os.environ.get(name) != secret}
    if names := ", ".join(sorted(unexported)):
        reading.remark(f"The files that Shardsmith writes leave out {names}. Export them before you run one.")


def _trainer_of_draft(draft: Draft) -> Trainer:
    """Return the trainer that a draft's `backend.kind` names, or refuse a name that is none."""
    backend = draft.values.get("backend")
    kind = backend.get("kind", Native.kind) if isinstance(backend, dict) else Native.kind
    if not isinstance(kind, str) or kind not in TRAINERS:
        *others, last = map(repr, TRAINERS)
        problem = f"should be {', '.join(others)} or {last}."
        raise InputError(describe_setting("backend.kind", kind, draft.origins, problem))
    return TRAINERS[kind]


def _add_implied_settings(draft: Draft, trainer: Trainer, later: dict[str, Any]) -> None:
    """Add the settings that a natively given `backend.args` or `backend.settings` implies, unless they are set too."""
    if not any(key.startswith(("backend.args", "backend.settings.")) for key in later):
        return
    for key, value in trainer.implied(flatten(draft.values)).items():
        section = draft.values.get(key.partition(".")[0], {})
        if key not in later and isinstance(section, dict):
            draft.values = with_changes(draft.values, {key: value})


def log_import_notes(config: AnyConfig, heading: str | None) -> None:
    """Log, once for each config, what was made of its foreign files.

    `heading` goes before each key that our model and trainer lack. Without a heading, the files' own trainer is to
    run, and only the keys about tuning matter.
    """
    imported = config._imported
    if imported is None or imported.is_told:
        return
    imported.is_told = True
    for sentence in imported.remarks:
        log.info("%s", sentence)
    if not any("global batch" in sentence for sentence in imported.remarks):
        log.info("The global batch is %d.", config.train.global_batch)
    for sentence in imported.warnings:
        log.warning("%s", sentence)

    keys_to_list = []
    for item in imported.unhonoured:
        if heading is None:
            if item.key.startswith(("auto_tuner.", "autotuning.")):
                keys_to_list.append(item.key)
        elif item.changes_learning:
            log.warning("%s %s: %s.", heading, item.key, item.reason)
        else:
            keys_to_list.append(item.key)
    if keys_to_list:
        log.info("Not honoured: %s. `shardsmith config show` says why.", ", ".join(keys_to_list))
