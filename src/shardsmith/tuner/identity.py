"""What a trial's time, memory or numbers depend on, besides its layout. A journal holds for one such identity.

`tuner/__init__.py` defines the terms, such as candidate, trial, contest, finals and rehearsal.

An identity is a dict that JSON can hold, with keys such as "train.global_batch" and "the device". When a search goes
on, `Journal` compares the saved identity with today's, and the search starts afresh if they differ. Text that may hold
a secret, such as a shell command, is stored only as a digest.
"""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config import native
from shardsmith.config.cluster import ClusterSettings
from shardsmith.config.effects import NUMBERS, SPEED, keys_with
from shardsmith.config.secrets import (
    Secrets,
    find_secrets,
    is_secret,
    redact,
    redact_shell,
    secrets_of,
    typed_secrets,
    with_marks,
)
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.validation import default_of
from shardsmith.errors import InputError
from shardsmith.planner.machine import Device
from shardsmith.trainers.common.flags import grouped
from shardsmith.trainers.common.launch import script_of
from shardsmith.trainers.registry import trainer_of

_KEYS = keys_with(SPEED | NUMBERS, Config)  # the whole model counts too
# Slurm's options that only decide when a job runs and who hears of it.
_QUEUE_OPTION = re.compile(
    r"--(qos|account|mail-|job-name|comment|reservation|dependency|nice|begin|exclude|output|error|hold)|-[qAJdxoeH]"
)
# The inherited environment variables that can change a trial's time. Most others differ from job to job, and cannot.
_SPEED_VARIABLE = re.compile(
    r"(OMP|MKL)_NUM_THREADS|ATEN_CPU_CAPABILITY|PYTORCH_\w*ALLOC_CONF|CUDA_(DEVICE_MAX_CONNECTIONS|LAUNCH_BLOCKING)"
    r"|NCCL_(ALGO|PROTO|NET|BUFFSIZE|NVLS_ENABLE|\w+_DISABLE|\w+_NCHANNELS|\w+_LEVEL)|TORCH(DYNAMO|_COMPILE)_DISABLE"
    r"|TORCHINDUCTOR_MAX_AUTOTUNE"
)
# In hexadecimal digits. The first is long enough to notice a change, and too short to give away what it is of.
_SETTING_DIGEST_LENGTH = 6
_SCRIPT_DIGEST_LENGTH = 12


def trial_identity(config: AnyConfig, device: Device, is_rehearsal: bool = False) -> dict[str, Any]:
    """Return the identity of a search's trials. Its keys are the words in which a change is reported to the user."""
    identity = {}
    if isinstance(config, Config):
        identity = {f"model.{key}": value for key, value in Shape.of(config).plain().items()}
        del identity["model.seq_len"]
        if config.data.mask_documents or config.data.mask_eod_loss:
            identity["data.eod_id"] = config.data.eod_id
        if config.data.has_conversations:
            identity["data.has_conversations"] = True
    unused_keys = {f"optimizer.{key}" for key in config.optimizer.unused_keys}
    for key in _KEYS:
        section = key.partition(".")[0]
        if hasattr(config, section) and key not in unused_keys:
            identity[key] = config.value(key)
    identity["the device"] = f"a CPU of {device.number} cores" if device.kind == "cpu" else device.name
    return identity | surroundings(config, is_rehearsal)


def surroundings(config: AnyConfig, is_rehearsal: bool = False) -> dict[str, Any]:
    """Return the part of the identity that is about where trials run: environment, cluster and any foreign program.

    Secrets are left out, so that one can be renewed without starting the search afresh.

    A rehearsal runs on this machine, so with `is_rehearsal` the config's cluster is replaced by the default one.
    """
    cluster = ClusterSettings() if is_rehearsal else config.cluster
    secrets = find_secrets({}, None, config._references) | typed_secrets(config.model_dump())
    slurm_options = [" ".join(words) for words in grouped(cluster.slurm.options) if words]
    node_options = [option for option in slurm_options if not _QUEUE_OPTION.match(option)]
    identity = {
        "backend.env": _env_without_secrets(config, secrets),
        "the environment": {name: value for name, value in os.environ.items() if _SPEED_VARIABLE.fullmatch(name)},
        "the digest of cluster.setup": _digest([redact(line, secrets) for line in cluster.setup]),
        "cluster.slurm.partition": cluster.slurm.partition,
        "cluster.slurm.exclusive": cluster.slurm.exclusive,
        "the digest of cluster.slurm.options": _digest(node_options),
    }
    if trainer_of(config).runs_in_our_ranks:
        return identity
    return identity | _program_identity(config, secrets)


def _env_without_secrets(config: AnyConfig, secrets: Secrets) -> dict[str, str]:
    """Return `backend.env` without its secrets, and with only a digest of each value taken from the environment."""
    known_secrets = secrets_of(config)
    env = {}
    for name, value in config.backend.env.items():
        contains_secret = with_marks(value, known_secrets) != value
        if is_secret(name, value) or value in secrets or contains_secret:
            continue
        is_reference = (f"backend.env.{name}", value) in config._references
        env[name] = _digest(value) if is_reference else value
    return env


def _program_identity(config: AnyConfig, secrets: Secrets) -> dict[str, str]:
    """Return digests of another trainer's script, and of all that the section `backend` tells it."""
    backend = config.backend
    section = backend.model_dump(exclude={"lacking", "waive", "env"})
    if backend.setup:
        section["setup"] = redact_shell(backend.setup, backend.env)
    script = script_of(config)
    source = script.read_bytes() if script.is_file() else b""
    return {
        "the digest of the backend section": _digest(redact(json.dumps(section), secrets)),
        "the digest of its script": hashlib.sha256(source).hexdigest()[:_SCRIPT_DIGEST_LENGTH],
    }


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:_SETTING_DIGEST_LENGTH]


def unrecorded_identity(folder: Path) -> dict[str, Any]:
    """Return the value to assume for each key of an identity, in case a saved journal lacks that key.

    A journal lacks a key if the release that wrote it did not record it. The value is then taken from a config that the
    search wrote into `folder`, or else it is the key's default.
    """
    identity = {f"model.{key}": value for key, value in Shape.defaults().items()}
    identity |= {key: default_of(key) for key in _KEYS}
    if path := first_written_config(folder):
        with suppress(InputError):
            written = native.read_file(path)
            for key in _KEYS:
                section, name = key.split(".")
                identity[key] = written.get(section, {}).get(name, identity[key])
    return identity


def first_written_config(folder: Path) -> Path | None:
    """Return the config of a search's first trial, or else of its winner, if it wrote either."""
    paths = [*sorted(folder.glob("trials/**/config.yaml")), *folder.glob("best.yaml")]
    return paths[0] if paths else None
