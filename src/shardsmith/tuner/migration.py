"""Reads the identity of a journal in format version 1, so that its search goes on."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shardsmith.config import native
from shardsmith.config.cluster import ClusterSettings
from shardsmith.config.secrets import redact
from shardsmith.config.settings import AnyConfig
from shardsmith.tuner.identity import first_written_config, surroundings

# Version 1 left whatever these patterns match out of its configs, and out of its digest of another trainer's settings.
# That digest cannot be made again without them, so they are part of the format.
_SECRET_NAME = re.compile(r"(?i)KEY|TOKEN(?!IZ|S)|SECRET|PASS(WORD|WD|PHRASE|$)|_PWD|CREDENTIAL|AUTH|COOKIE|WEBHOOK")
_SECRET_VALUE = re.compile(
    r"(?<=://)[^\s/:@]+:[^\s/@]+(?=@)|\b(?:hf_|sk-|ghp_|xox[bp]-)[\w-]{16,}|(?<![\w/])[0-9a-f]{40}(?![\w/])"
)
_ASSIGNMENT = re.compile(r"""\b(\w+)=("[^"$]+"|'[^']+'|[^\s;&|"'$]+)""")
_MIN_SECRET_LENGTH = 4
_DIGEST_LENGTH = 12


def _backend_without_secrets(config: AnyConfig) -> dict[str, Any]:
    """Return the `backend` section as version 1 digested it."""
    env = config.backend.env
    setup = config.backend.setup
    assigned = [(name, value.strip("'\"")) for name, value in _ASSIGNMENT.findall(setup or "")]
    secrets = dict.fromkeys(_SECRET_VALUE.findall(setup or ""), "SECRET")  # each value, with the name that replaces it
    for name, value in [*assigned, *env.items()]:
        if len(value) >= _MIN_SECRET_LENGTH and (_SECRET_NAME.search(name) or _SECRET_VALUE.search(value)):
            secrets[value] = name
    longest_first = dict(sorted(secrets.items(), key=lambda item: -len(item[0])))

    section = config.backend.model_dump(exclude={"lacking", "waive"})
    section["env"] = {name: value for name, value in env.items() if value not in secrets}
    if setup:
        section["setup"] = redact(setup, longest_first)
    return section


def upgraded(saved: Mapping[str, Any], folder: Path, config: AnyConfig) -> dict[str, Any]:
    """Return the identity in a version 1 journal, with today's keys.

    What it lacks is taken from the configs that its search wrote, or else is taken to be as it is today.

    `saved` is the identity as the journal has it, `folder` is the search's folder, and `config` is today's config.
    """
    identity = dict(saved)
    backend = _backend_without_secrets(config)
    digest = hashlib.sha256(json.dumps({"backend": backend}).encode()).hexdigest()[:_DIGEST_LENGTH]
    saved_digest = identity.pop("the digest of backend", digest)
    if saved_digest != digest:  # under today's key, it then shows as a change
        identity["the digest of the backend section"] = saved_digest

    path = first_written_config(folder)
    if not path:
        return identity
    written = native.merge([("", native.read_file(path))], {}).values
    # The written config lacks the secret variables, so those are taken from today's.
    left_out = {name: value for name, value in config.backend.env.items() if name not in backend["env"]}
    as_searched = config.updated(backend={"env": left_out | written["backend"]["env"]})
    as_searched = as_searched.model_copy(update={"cluster": ClusterSettings.model_validate(written["cluster"])})
    return surroundings(as_searched, is_rehearsal=folder.name == "rehearsal") | identity
