"""The machines that ranks run on, and the command that starts a process on each."""

import os
import re
import shlex
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

# Of our environment, what ssh hosts get unless they set it themselves.
_FORWARDED = re.compile(
    r"(NCCL|RCCL|CCL|GLOO|UCX|FI|OMP|MKL|TRITON|HF|WANDB|DS|NVTE|PYTORCH|CUDA(?!_VISIBLE))_|TORCH|PYTHONPATH$|XDG_CACHE"
)
_SSH_DEFAULTS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=15", "ServerAliveCountMax=8")


@dataclass(frozen=True)
class Host:
    """This machine."""

    name: str = ""  # empty where it is the only one, so that messages leave it out
    setup: tuple[str, ...] = ()

    def _shell(self, words: list[str]) -> list[str]:
        paths = [f"{name}={os.environ[name]}" for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ]
        lines = ["set -e", shlex.join(["export", *paths]) if paths else ":", shlex.join(["cd", str(Path.cwd())])]
        lines += ["{ :", *self.setup, "} </dev/null >&2", f"exec {shlex.join(words)}"]
        return ["bash", "-c", "\n".join(lines)]

    def command(self, words: list[str]) -> list[str]:
        return self._shell(words) if self.setup else words

    def environment(self) -> dict[str, str]:
        """What the command does not carry there."""
        return {}

    def address(self) -> str:
        return socket.gethostname()


@dataclass(frozen=True)
class SshHost(Host):
    options: tuple[str, ...] = ()

    def command(self, words: list[str]) -> list[str]:
        defaults = [word for option in _SSH_DEFAULTS for word in ("-o", option)]  # of two values, ssh takes the first
        return ["ssh", *self.options, *defaults, "-T", "--", self.name, shlex.join(self._shell(words))]

    def environment(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if _FORWARDED.match(name)}

    def address(self) -> str:
        """The name may be one that only ssh's config knows."""
        told = subprocess.run(
            ["ssh", *self.options, "-G", "--", self.name], capture_output=True, text=True, check=False
        )
        found = re.search(r"^hostname (.+)$", told.stdout, re.MULTILINE)
        return found[1] if found else self.name.rpartition("@")[2]


@dataclass(frozen=True)
class SlurmHost(Host):
    node_address: str = ""

    def command(self, words: list[str]) -> list[str]:
        one_task = ["--nodes=1", "--ntasks=1", "--ntasks-per-node=1", f"--nodelist={self.name}"]
        whole_node = ["--overlap", "--whole", "--cpu-bind=none"]
        return ["srun", *one_task, *whole_node, "--export=ALL", "--mpi=none", "--job-name=shardsmith", *words]

    def address(self) -> str:
        return self.node_address
