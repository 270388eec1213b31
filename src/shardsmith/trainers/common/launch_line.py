"""The words in front of a trainer's script: its launchers, and the wrappers around those."""

import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

SETTING = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)
# What decides which programs the trainer finds, and what only watches or pins it.
ENVIRONMENTS = re.compile(
    r"docker|podman(-hpc)?|apptainer|singularity|enroot|shifter|conda|(micro)?mamba|uv|poetry|pixi"
)
_WATCHERS = re.compile(r"numactl|taskset|timeout|nsys|ncu|rocprof\w*|py-spy|sudo|ssh|ft_launcher|.*\.sh")
_PYTHON = re.compile(r"python[\d.]*")
PROCESS_STARTERS = re.compile(
    r"torchrun|ft_launcher|deepspeed|ds|accelerate|torch\.distributed\.\w+|deepspeed\.launcher\.\w+"
)
_SHELL = re.compile(r"(ba|z|da)?sh")


def program(word: str) -> str:
    return "" if word.startswith("-") or SETTING.match(word) else word.rpartition("/")[2]


def inner_shell(words: Sequence[str]) -> int | None:
    """The place of the text that `bash -c` is given."""
    is_in_shell = False
    for place, word in enumerate(words[:-1]):
        if word.endswith(".py"):
            break
        if is_in_shell and re.fullmatch(r"-[a-z]*c[a-z]*", word):
            return place + 1
        is_in_shell = bool(_SHELL.fullmatch(program(word))) or (is_in_shell and word.startswith(("-", "pipefail")))
    return None


def settings_in(words: Sequence[str]) -> dict[str, str]:
    """The variables that `env`, a container's `-e` and mpirun's `-x` set."""
    settings, takes_more = {}, False
    for before, word in zip(["", *words], words, strict=False):
        takes_one = before in ("-e", "--env", "-x") or word.startswith("--env=")
        if (found := SETTING.fullmatch(word.removeprefix("--env="))) and (takes_more or takes_one):
            settings[found[1]] = found[2]
        else:
            takes_more = program(word) == "env" or (takes_more and (word.startswith("-") or before == "-u"))
    return settings


def passed_inside(wrappers: Sequence[str], exported: Mapping[str, str]) -> dict[str, str]:
    """The environment of the program after them."""
    if {"docker", "podman"} & set(map(program, wrappers)) or {"--cleanenv", "--containall"} & set(wrappers):
        named = {word for before, word in pairwise(wrappers) if before in ("-e", "--env")}
        exported = {name: value for name, value in exported.items() if name in named}
    return {**exported, **settings_in(wrappers)}


def environments_in(launcher: Sequence[str]) -> list[str]:
    names = [name for name in map(program, launcher) if ENVIRONMENTS.fullmatch(name)]
    options = [word.partition("=")[0] for word in launcher if word.startswith(("--container-image", "--environment"))]
    return list(dict.fromkeys([*names, *(f"srun {option}" for option in options)]))


def watchers_in(launcher: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(filter(_WATCHERS.fullmatch, map(program, launcher))))


def python_in(launcher: Sequence[str], env: Mapping[str, str]) -> str | None:
    """The one that the line would run on this machine, if that can be known."""
    ours = [word for word in launcher if _PYTHON.fullmatch(program(word)) or PROCESS_STARTERS.fullmatch(program(word))]
    if environments_in(launcher) or not ours or not (path := shutil.which(ours[0], path=env.get("PATH"))):
        return None
    if not _PYTHON.fullmatch(program(path)):
        words: list[str] = []
        with suppress(OSError, ValueError), Path(path).open(errors="replace") as file:
            first, second = file.readline(4096), file.readline(4096)
            # pip starts a long path, or one with spaces, from the second line.
            words = shlex.split(second if second.startswith("'''exec'") else first[2:] * first.startswith("#!"))
        named = next((word for word in words if _PYTHON.fullmatch(program(word))), "")
        path = shutil.which(named, path=env.get("PATH"))
    return path and os.path.abspath(path)  # noqa: PTH100  # a link is what makes it a virtual environment's
