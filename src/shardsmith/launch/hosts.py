"""The machines that ranks run on, and the command that starts a process on each."""

import os
import re
import shlex
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

# Of our environment, what ssh hosts get unless they set it themselves.
_FORWARDED = re.compile(
    r"(NCCL|RCCL|CCL|GLOO|UCX|FI|OMP|MKL|TRITON|HF|WANDB|DS|NVTE|PYTORCH|CUDA(?!_VISIBLE))_|TORCH|PYTHONPATH$|XDG_CACHE"
)
_SSH_DEFAULTS = ("BatchMode=yes", "ConnectTimeout=30", "ServerAliveInterval=15", "ServerAliveCountMax=8")
# What srun would take from the allocation to give each task a share. Our one task on a node needs all of its devices.
_PER_TASK = re.compile(r"SLURM_(GPUS_PER_TASK|TRES_PER_TASK|NTASKS_PER_GPU|GPU_BIND|TRES_BIND)$")
_ENDED_TASK = re.compile(
    r"srun: error: (?:(?P<host>\S+): tasks? (?P<label>\d+): (?P<how>.+)"
    r"|(?:Node failure on|Task launch for \S+ failed on node) (?P<lost>[^\s:]+))"
)
# After this it kills the step's other tasks, whatever `--no-kill` says.
STEP_ABORTED = re.compile(r"srun: (error: Application launch failed|Job step aborted)")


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

    def command(self, words: list[str], company: Sequence["Host"] = ()) -> list[str]:
        """`company` is all the hosts, this one among them, where one command can reach several."""
        return self._shell(words) if self.setup else words

    def own_environment(self) -> dict[str, str]:
        """Of that command, here."""
        return dict(os.environ)

    def environment(self) -> dict[str, str]:
        """What the command does not carry there."""
        return {}

    def address(self) -> str:
        return socket.gethostname()


@dataclass(frozen=True)
class SshHost(Host):
    options: tuple[str, ...] = ()

    def command(self, words: list[str], company: Sequence[Host] = ()) -> list[str]:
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

    def command(self, words: list[str], company: Sequence[Host] = ()) -> list[str]:
        """One job step, with a task on each host. It outlives a task or a node, so that we learn which one it was."""
        names = [host.name for host in company or [self]]
        tasks = [
            f"--nodes={len(names)}",
            f"--ntasks={len(names)}",
            "--ntasks-per-node=1",
            f"--nodelist={','.join(names)}",
        ]
        whole_node = ["--overlap", "--whole", "--cpu-bind=none"]
        if per_task := os.environ.get("SLURM_GPUS_PER_TASK"):  # a step inherits that from its job, unless it asks anew
            tasks_each = min(expand_counts(os.environ["SLURM_TASKS_PER_NODE"]))
            requests = (request.rpartition(":") for request in per_task.split(","))
            per_node = ",".join(f"{kind}{colon}{int(count) * tasks_each}" for kind, colon, count in requests)
            whole_node.append(f"--gpus-per-node={per_node}")
        lasting = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        plain = ["--export=ALL", "--mpi=none", "--input=all", "--label", "--job-name=shardsmith"]
        return ["srun", *tasks, *whole_node, *lasting, *plain, *words]

    def own_environment(self) -> dict[str, str]:
        return {name: value for name, value in os.environ.items() if not _PER_TASK.match(name)}

    def address(self) -> str:
        return self.node_address


def expand_counts(counts: str) -> list[int]:
    """Slurm's numbers for each node, such as `8(x3),4`."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    return [int(count) for count, times in runs for _ in range(int(times or 1))]


class EndedTask(NamedTuple):
    host: str
    label: str
    how: str


def ended_task(line: str) -> EndedTask | None:
    """If this line of srun's says that one has."""
    found = _ENDED_TASK.match(line)
    return found and EndedTask(found["host"] or found["lost"], found["label"] or "", found["how"] or "its node failed")


def split_label(line: str) -> tuple[str, str]:
    """srun puts a task's number before each of its lines. Its own have none."""
    label, _, text = line.partition(": ")
    return (label, text) if label.isdecimal() else ("", line)
