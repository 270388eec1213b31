"""The words in front of a trainer's script: its launchers, and the wrappers around those."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

SETTING = re.compile(r"(?P<name>[A-Za-z_]\w*)=(?P<value>.*)", re.DOTALL)
# The programs that decide which other programs the trainer finds.
ENVIRONMENTS = re.compile(
    r"docker|podman(-hpc)?|apptainer|singularity|enroot|shifter|conda|(micro)?mamba|uv|poetry|pixi"
)
# The programs that only watch the trainer, or pin it.
_WATCHERS = re.compile(r"numactl|taskset|timeout|nsys|ncu|rocprof\w*|py-spy|sudo|ssh|ft_launcher|.*\.sh")
# The programs and modules that start a process for each device.
PROCESS_STARTERS = re.compile(
    r"torchrun|ft_launcher|deepspeed|ds|accelerate|trl|torch\.distributed\.\w+|deepspeed\.launcher\.\w+"
)
_PYTHON = re.compile(r"python[\d.]*")
_SHELL = re.compile(r"(ba|z|da)?sh")
_MAX_SHEBANG_LENGTH = 4096


def program(word: str) -> str:
    """Return the program that a word would name, without its folder. It is empty for an option or a `NAME=value`."""
    if word.startswith("-") or SETTING.match(word):
        return ""
    return word.rpartition("/")[2]


def inner_shell(words: Sequence[str]) -> int | None:
    """Return the index of the text that a `bash -c` among the words is given, or None."""
    is_among_shell_options = False
    for index, word in enumerate(words[:-1]):
        if word.endswith(".py"):
            break
        if is_among_shell_options and re.fullmatch(r"-[a-z]*c[a-z]*", word):
            return index + 1
        if _SHELL.fullmatch(program(word)):
            is_among_shell_options = True
        # "pipefail" is the value in `bash -o pipefail -c`, and so does not end the shell's options.
        elif not word.startswith(("-", "pipefail")):
            is_among_shell_options = False
    return None


def settings_in(words: Sequence[str]) -> dict[str, str]:
    """Return the variables that `env`, a container's `-e` and mpirun's `-x` set."""
    settings = {}
    is_among_env_arguments = False
    for previous, word in pairwise(["", *words]):
        is_value_of_option = previous in ("-e", "--env", "-x") or word.startswith("--env=")
        setting = SETTING.fullmatch(word.removeprefix("--env="))
        if setting and (is_among_env_arguments or is_value_of_option):
            settings[setting["name"]] = setting["value"]
        elif program(word) == "env":
            is_among_env_arguments = True
        elif not word.startswith("-") and previous != "-u":
            is_among_env_arguments = False
    return settings


def environment_inside(wrappers: Sequence[str], exported: Mapping[str, str]) -> dict[str, str]:
    """Return the environment of the program that follows the wrappers. Some containers pass only what `-e` names."""
    is_docker = any(program(word) in ("docker", "podman") for word in wrappers)
    if is_docker or "--cleanenv" in wrappers or "--containall" in wrappers:
        passed_names = {word for previous, word in pairwise(wrappers) if previous in ("-e", "--env")}
        exported = {name: value for name, value in exported.items() if name in passed_names}
    return {**exported, **settings_in(wrappers)}


def environments_in(launcher: Sequence[str]) -> list[str]:
    """Name the containers and package environments that the launcher goes through, each once."""
    names = [name for name in map(program, launcher) if ENVIRONMENTS.fullmatch(name)]
    for word in launcher:
        if word.startswith(("--container-image", "--environment")):
            names.append(f"srun {word.partition('=')[0]}")
    return list(dict.fromkeys(names))


def watchers_in(launcher: Sequence[str]) -> list[str]:
    """Name the profilers, pinning tools and other wrappers that the launcher goes through, each once."""
    names = [name for name in map(program, launcher) if _WATCHERS.fullmatch(name)]
    return list(dict.fromkeys(names))


def _is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(program(word)))


def _interpreter_words(script: Path) -> list[str]:
    """Return the words of a script's `#!` line, or none if they cannot be read."""
    try:
        with script.open(errors="replace") as file:
            first_line = file.readline(_MAX_SHEBANG_LENGTH)
            second_line = file.readline(_MAX_SHEBANG_LENGTH)
        if second_line.startswith("'''exec'"):  # as pip starts a long path, or one with spaces
            return shlex.split(second_line)
        return shlex.split(first_line[2:]) if first_line.startswith("#!") else []
    except (OSError, ValueError):
        return []


def python_in(launcher: Sequence[str], env: Mapping[str, str]) -> str | None:
    """Return the Python that the launcher would run on this machine, if that can be known."""
    starters = [word for word in launcher if _is_python(word) or PROCESS_STARTERS.fullmatch(program(word))]
    if not starters or environments_in(launcher):
        return None
    path = shutil.which(starters[0], path=env.get("PATH"))
    if path and not _is_python(path):
        interpreter = next(filter(_is_python, _interpreter_words(Path(path))), "")
        path = shutil.which(interpreter, path=env.get("PATH"))
    if not path:
        return None
    return os.path.abspath(path)  # noqa: PTH100  # not resolved, since a link is what makes it a virtual environment's
