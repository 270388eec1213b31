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
from shardsmith.trainers.torchtitan.tables import CONFIG_FILE, is_torchtitan_key

MODULE = "torchtitan.train"
_WRAPPER = "run_train.sh"
# The variables that run_train.sh passes on as flags, each with its flag's key.
_FLAG_VARIABLES = {"CONFIG_FILE": CONFIG_FILE, "MODULE": "module", "CONFIG": "config"}
_WRAPPER_VARIABLES = (*_FLAG_VARIABLES, "NGPU", "TRAIN_FILE", "LOG_RANK")  # all that it reads
_INHERITED_PATH = "${PYTHONPATH:+:$PYTHONPATH}"  # for the shell that runs a script to fill in


def _is_wrapper(word: str | None) -> bool:
    return Path(word or "").name == _WRAPPER


def is_torchtitan_command(command: Command) -> bool:
    """Tell whether a command starts torchtitan: by its entry point, by run_train.sh, or by one of its flags."""
    entrypoint = command.entrypoint or ""
    words = [*command.launcher, entrypoint, *command.flags]
    if re.search(r"(^|/)torchtitan[./][\w./]+$", entrypoint):
        return True
    has_megatron_flags = any(re.match("--num.layers", word) for word in words)  # its script may have the same name
    if any(map(_is_wrapper, words)) and not has_megatron_flags:
        return True
    keys = [normal(word.partition("=")[0]) for word in words if word.startswith("--")]
    return any(map(is_torchtitan_key, keys))


def with_wrapper_as_entrypoint(command: Command) -> Command:
    """Make run_train.sh the entry point of a command that runs it, with the variables that it reads as environment."""
    words = list(command.launcher)
    if command.entrypoint:
        words.append(command.entrypoint)
    words += command.flags
    place = next((index for index, word in enumerate(words) if _is_wrapper(word)), None)
    if place is None:
        return command

    env = {name: os.environ[name] for name in _WRAPPER_VARIABLES if name in os.environ} | command.env
    # A repeated assignment counts at its first place.
    assignments = dict.fromkeys(word for word in words[:place] if re.match(r"[A-Za-z_]\w*=", word))
    for assignment in assignments:
        name, _, value = assignment.partition("=")
        env[name] = value
    launcher = [word for word in words[:place] if word not in assignments]
    return command._replace(launcher=launcher, entrypoint=words[place], flags=words[place + 1 :], env=env)


def read_command(command: Command, reading: Reading) -> list[str]:
    """Read a command's launcher, entry point and environment, and return the flags that torchtitan would get."""
    env = command.env
    command.read_launcher(reading)
    if not _is_wrapper(command.entrypoint):
        reading.assume("backend.entrypoint", command.entrypoint)
        reading.assume("backend.env", env)
        return command.flags

    flags = []
    for variable, key in _FLAG_VARIABLES.items():
        if variable in env:
            flags += [f"--{key}", env[variable]]
    flags += command.flags
    if not arguments.parse(flags).keys() & {CONFIG_FILE, "module"}:
        raise InputError(f"{command.origin}: {_WRAPPER} is not read. Set CONFIG_FILE, or MODULE and CONFIG, for it.")
    if not env.get("NGPU", "1").isdecimal():
        raise InputError(f"{command.origin}: NGPU = {env['NGPU']} should be a whole number.")
    read_sizes(reading, command.origin, hostfile=None, nodes=None, per_node=int(env.get("NGPU", 0)))
    reading.assume("backend.entrypoint", env.get("TRAIN_FILE", MODULE))
    reading.assume("backend.env", {name: value for name, value in env.items() if name not in _WRAPPER_VARIABLES})
    reading.remark(f"torchtitan is started without {_WRAPPER}. Put any variables that it exports in backend.env.")
    return flags


def command_text(
    command: Command, flags: list[str], config: AnyConfig, secrets: Secrets, recipe_folder: Path | None = None
) -> str:
    """Return the script that starts torchtitan with these flags. run_train.sh takes some of them as variables.

    `recipe_folder` holds a generated recipe, and goes first on the Python path.
    """
    wrapper_env = {}
    if _is_wrapper(command.entrypoint):
        values = arguments.parse(flags)
        wrapper_env = {name: value for name, value in command.env.items() if name in _WRAPPER_VARIABLES}
        wrapper_env |= {variable: values[key] for variable, key in _FLAG_VARIABLES.items() if key in values}
        if devices_per_node := config.cluster.devices_per_node:
            wrapper_env["NGPU"] = str(devices_per_node)
        flags = arguments.without(flags, *_FLAG_VARIABLES.values())
    env = config.backend.env | wrapper_env
    if recipe_folder:
        rest = os.pathsep + env["PYTHONPATH"] if "PYTHONPATH" in env else _INHERITED_PATH
        env["PYTHONPATH"] = f"{recipe_folder}{rest}"
        command = command._replace(unresolved=command.unresolved | {_INHERITED_PATH})
    return script_text(command._replace(flags=flags, env=env), config, secrets)
