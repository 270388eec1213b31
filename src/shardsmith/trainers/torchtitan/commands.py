"""The two ways to start torchtitan: a launcher with its module, or its repository's run_train.sh."""

import os
import re
from pathlib import Path

from shardsmith.config.secrets import Secrets
from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError
from shardsmith.trainers.common.command import Command
from shardsmith.trainers.common.hosts import read_sizes
from shardsmith.trainers.common.keys import normal
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.script import script_text
from shardsmith.trainers.torchtitan import arguments
from shardsmith.trainers.torchtitan.tables import CONFIG_FILE, is_its_key

MODULE = "torchtitan.train"
_WRAPPER = "run_train.sh"
_AS_FLAGS = {"CONFIG_FILE": CONFIG_FILE, "MODULE": "module", "CONFIG": "config"}  # its variables
_ITS_OWN = (*_AS_FLAGS, "NGPU", "TRAIN_FILE", "LOG_RANK")


def _is_wrapper(word: str | None) -> bool:
    return Path(word or "").name == _WRAPPER


def is_its_command(command: Command) -> bool:
    words = [*command.launcher, command.entrypoint or "", *command.flags]
    is_named = re.search(r"(^|/)torchtitan[./][\w./]+$", command.entrypoint or "")
    is_wrapped = any(map(_is_wrapper, words)) and not any(re.match("--num.layers", word) for word in words)
    keys = [normal(word.partition("=")[0]) for word in words if word.startswith("--")]
    return bool(is_named or is_wrapped or any(map(is_its_key, keys)))


def tidied(command: Command) -> Command:
    """With run_train.sh as the entry point, and the variables that it reads as the environment."""
    words = [*command.launcher, *filter(None, [command.entrypoint]), *command.flags]
    if (place := next((place for place, word in enumerate(words) if _is_wrapper(word)), None)) is None:
        return command
    settings = {word: word.split("=", 1) for word in words[:place] if re.match(r"[A-Za-z_]\w*=", word)}
    env = {name: os.environ[name] for name in _ITS_OWN if name in os.environ} | command.env | dict(settings.values())
    launcher = [word for word in words[:place] if word not in settings]
    return command._replace(launcher=launcher, entrypoint=words[place], flags=words[place + 1 :], env=env)


def read_command(command: Command, reading: Reading) -> list[str]:
    """Returns the flags that torchtitan would get."""
    env, flags = command.env, command.flags
    command.read_launcher(reading)
    if not _is_wrapper(command.entrypoint):
        reading.assume("backend.entrypoint", command.entrypoint)
        reading.assume("backend.env", env)
        return flags
    named = [word for name, key in _AS_FLAGS.items() if name in env for word in (f"--{key}", env[name])]
    if not arguments.parse(named + flags).keys() & {CONFIG_FILE, "module"}:
        raise InputError(f"{command.origin}: {_WRAPPER} is not read. Set CONFIG_FILE, or MODULE and CONFIG, for it.")
    if not env.get("NGPU", "1").isdecimal():
        raise InputError(f"{command.origin}: NGPU = {env['NGPU']} should be a whole number.")
    read_sizes(reading, command.origin, None, None, int(env.get("NGPU", 0)))
    reading.assume("backend.entrypoint", env.get("TRAIN_FILE", MODULE))
    reading.assume("backend.env", {name: value for name, value in env.items() if name not in _ITS_OWN})
    reading.remark(f"torchtitan is started without {_WRAPPER}. Put any variables that it exports in backend.env.")
    return named + flags


def command_text(command: Command, flags: list[str], config: AnyConfig, secrets: Secrets) -> str:
    """Return the script that starts torchtitan with these flags. run_train.sh takes some of them as variables."""
    own = {}
    if _is_wrapper(command.entrypoint):
        values = arguments.parse(flags)
        own = {name: value for name, value in command.env.items() if name in _ITS_OWN}
        own |= {name: values[key] for name, key in _AS_FLAGS.items() if key in values}
        if per_node := config.cluster.devices_per_node:
            own["NGPU"] = str(per_node)
        flags = arguments.without(flags, *_AS_FLAGS.values())
    return script_text(command._replace(flags=flags, env=config.backend.env | own), config, secrets)
