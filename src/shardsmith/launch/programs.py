"""Runs another trainer's processes, each as a rank of a launcher."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from shardsmith.errors import RunError
from shardsmith.launch.launcher import Launcher
from shardsmith.launch.network import LOOPBACK, LOOPBACK_ENV, free_port

PROGRAM_RANK = "shardsmith.launch.program_rank"


class Program(NamedTuple):
    """The command line and environment of one of another trainer's processes."""

    words: list[str]
    env: dict[str, str]  # added to our environment


class Programs(NamedTuple):
    """The programs that make up a run of another trainer: one for each rank on one host, or one for each host."""

    each: Sequence[Program]
    workdir: str
    # The texts to hide in the programs' logs, each with the name of the variable that stands for it.
    secrets: Mapping[str, str]
    # Whether the programs are Python scripts that run inside the fork server's forks, and not as new processes.
    are_forks: bool = False

    def run(
        self, launcher: Launcher, logs: Path, watch: Callable[[], object], grace_seconds: float = 0
    ) -> RunError | None:
        """Run the programs, and return the first failure of one, or None. Whatever `watch` raises ends them."""
        function = f"{PROGRAM_RANK}:become_script" if self.are_forks else f"{PROGRAM_RANK}:start_program"
        request = {
            "programs": self.each,
            "workdir": self.workdir,
            "secrets": self.secrets,
            "grace_seconds": grace_seconds,
        }
        try:
            problems = launcher.run(function, request, len(self.each), logs, watch, grace_seconds=grace_seconds)
        except RunError as error:
            if error.log is None:  # then it is not the failure of a program
                raise
            return error
        for problem in problems:
            if problem:
                raise RunError(f"The trainer could not be run: {problem}.")
        return None


def rank_environments(count: int) -> list[dict[str, str]]:
    """Return, for each of `count` ranks on one host, the variables that torchrun or DeepSpeed's launcher would set.

    Without those launchers, a trial starts seconds sooner.
    """
    shared = {name: os.environ.get(name, value) for name, value in LOOPBACK_ENV.items()}
    shared |= {
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(free_port()),
        "CROSS_SIZE": "1",
        "WORLD_SIZE": str(count),
        "LOCAL_WORLD_SIZE": str(count),
        "LOCAL_SIZE": str(count),
        "GROUP_RANK": "0",
        "CROSS_RANK": "0",
    }
    return [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
