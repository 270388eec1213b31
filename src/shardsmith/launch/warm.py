"""Runs a Python script's ranks as forks of a server that has already imported its libraries."""

import os
import runpy
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from shardsmith.errors import RunError
from shardsmith.launch.local import LocalLauncher
from shardsmith.launch.programs import Program
from shardsmith.signals import STOP_SIGNALS


def become_script(request: dict[str, Any]) -> None:
    """On a rank: what `python script.py ...` would do."""
    words, env, _ = request["programs"][int(os.environ["RANK"])]
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.chdir(request["workdir"])
    os.environ.update(env)
    sys.argv = words[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise


def run_warm(
    launcher: LocalLauncher, programs: Sequence[Program], workdir: str, watch: Callable[[], object]
) -> list[int | None]:
    """As `run_programs`, for a program per rank."""
    logs = [Path(program.log) for program in programs]
    try:
        launcher.run(
            f"{__name__}:become_script", {"programs": programs, "workdir": workdir}, len(logs), logs[0].parent, watch
        )
    except RunError as error:
        if error.log is None:
            raise
        return [error.status if log == error.log else None for log in logs]
    return [0] * len(logs)
