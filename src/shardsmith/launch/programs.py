"""Runs another trainer's processes on this machine, through the keeper."""

import json
import os
import select
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shardsmith.errors import RunError
from shardsmith.launch.local import LOOPBACK_ENV

_WATCH_SECONDS = 0.02


class Program(NamedTuple):
    words: list[str]
    env: dict[str, str]  # added to ours
    log: str


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def rank_environments(count: int) -> list[dict[str, str]]:
    """What torchrun and DeepSpeed's launcher would set. Without them, a trial starts seconds sooner."""
    shared = {name: os.environ.get(name, value) for name, value in LOOPBACK_ENV.items()}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "CROSS_SIZE": "1"}
    shared |= dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"], str(count))
    shared |= dict.fromkeys(["GROUP_RANK", "CROSS_RANK"], "0")
    return [shared | dict.fromkeys(["RANK", "LOCAL_RANK"], str(rank)) for rank in range(count)]


def run_programs(
    programs: Sequence[Program],
    workdir: str,
    secrets: Mapping[str, str],
    watch: Callable[[], object],
    grace_seconds: float = 0,
) -> list[int | None]:
    """Until all have ended or one has failed. Whatever `watch` raises ends them, after SIGTERM if they have a grace."""
    for program in programs:
        Path(program.log).parent.mkdir(parents=True, exist_ok=True)
    request = {"programs": programs, "workdir": workdir, "secrets": secrets, "grace_seconds": grace_seconds}
    start = f"import sys; sys.path[:] = {sys.path!r}; from shardsmith.launch.keeper import main; main()"
    with subprocess.Popen(
        [sys.executable, "-P", "-c", start],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as keeper:
        assert keeper.stdin and keeper.stdout
        try:
            print(json.dumps(request), file=keeper.stdin, flush=True)
            while not select.select([keeper.stdout], [], [], _WATCH_SECONDS)[0]:
                watch()
        finally:
            answer = json.loads(keeper.communicate()[0] or '"its keeper ended"')
    if isinstance(answer, str):
        raise RunError(f"The trainer could not be run: {answer}.")
    return list(answer)
