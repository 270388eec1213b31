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
# After such a line, srun kills the step's other tasks, whatever `--no-kill` says.
STEP_ABORTED = re.compile(r"srun: (error: Application launch failed|Job step aborted)")


@dataclass(frozen=True)
class Host:
    """The machine that this process runs on, and the base class of the hosts that are reached from it."""

    name: str = ""  # empty where it is the only one, so that messages leave it out
    # The shell lines of `cluster.setup`, such as `module load cuda`, which run on the host before the command.
    setup: tuple[str, ...] = ()

    def _shell_command(self, words: list[str]) -> list[str]:
        """Wrap a command in bash, which first takes on our search paths and folder, and runs the `setup` lines."""
        paths = [f"{name}={os.environ[name]}" for name in ("PATH", "LD_LIBRARY_PATH") if name in os.environ]
        lines = [
            "set -e",
            shlex.join(["export", *paths]) if paths else ":",
            shlex.join(["cd", str(Path.cwd())]),
            # The setup must neither read the launcher's requests nor write among the server's answers.
            # The `:` does nothing, but bash refuses a group that is empty.
            "{ :",
            *self.setup,
            "} </dev/null >&2",
            f"exec {shlex.join(words)}",
        ]
        return ["bash", "-c", "\n".join(lines)]

    def command(self, words: list[str], group: Sequence["Host"] = ()) -> list[str]:
        """Return the command that, run on this machine, runs `words` on the host.

        Where one command can reach several hosts, `group` is all of them, this one included.
        """
        return self._shell_command(words) if self.setup else words

    def command_environment(self) -> dict[str, str]:
        """Return the environment in which `command` is run on this machine."""
        return dict(os.environ)

    def forwarded_environment(self) -> dict[str, str]:
        """Return the variables that the host should have, but that `command` does not carry there."""
        return {}

    def address(self) -> str:
        """Return the name or address by which other hosts reach this one."""
        return socket.gethostname()


@dataclass(frozen=True)
class SshHost(Host):
    """A machine that is reached by ssh."""

    # The words of `cluster.ssh_options`, such as ("-p", "2222").
    options: tuple[str, ...] = ()

    def command(self, words: list[str], group: Sequence[Host] = ()) -> list[str]:
        """Return the ssh command that runs `words` on the host."""
        ssh = ["ssh", *self.options]
        for option in _SSH_DEFAULTS:  # after the user's options, since of two values ssh takes the first
            ssh += ["-o", option]
        return [*ssh, "-T", "--", self.name, shlex.join(self._shell_command(words))]

    def forwarded_environment(self) -> dict[str, str]:
        """Return our settings for PyTorch, the collectives and related libraries, which ssh would leave behind."""
        return {name: value for name, value in os.environ.items() if _FORWARDED.match(name)}

    def address(self) -> str:
        """Ask ssh for the host's real name, since `name` may be an alias that only ssh's config knows."""
        query = ["ssh", *self.options, "-G", "--", self.name]
        ssh_config = subprocess.run(query, capture_output=True, text=True, check=False).stdout
        if match := re.search(r"^hostname (.+)$", ssh_config, re.MULTILINE):
            return match[1]
        return self.name.rpartition("@")[2]


@dataclass(frozen=True)
class SlurmHost(Host):
    """A node of the Slurm allocation that this process is in, which is reached by srun."""

    node_address: str = ""

    def command(self, words: list[str], group: Sequence[Host] = ()) -> list[str]:
        """Return the srun command for one job step, with a task on each host of `group`.

        The step outlives a failed task or node, so that we learn which one it was.
        """
        names = [host.name for host in group or [self]]
        one_task_each = [
            f"--nodes={len(names)}",
            f"--ntasks={len(names)}",
            "--ntasks-per-node=1",
            f"--nodelist={','.join(names)}",
        ]
        whole_node = ["--overlap", "--whole", "--cpu-bind=none"]
        if per_task := os.environ.get("SLURM_GPUS_PER_TASK"):  # a step inherits that from its job, unless it asks anew
            whole_node.append(f"--gpus-per-node={_gpus_per_node(per_task)}")
        outlive_failures = ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        plumbing = ["--export=ALL", "--mpi=none", "--input=all", "--label", "--job-name=shardsmith"]
        return ["srun", *one_task_each, *whole_node, *outlive_failures, *plumbing, *words]

    def command_environment(self) -> dict[str, str]:
        """Return our environment without the variables by which srun would give a task only some of the devices."""
        return {name: value for name, value in os.environ.items() if not _PER_TASK.match(name)}

    def address(self) -> str:
        """Return the address that Slurm has for the node."""
        return self.node_address


def _gpus_per_node(gpus_per_task: str) -> str:
    """Turn the job's request of GPUs for each task, such as `2` or `a100:2,v100:1`, into one for a whole node."""
    tasks_per_node = min(expand_counts(os.environ["SLURM_TASKS_PER_NODE"]))
    requests = []
    for request in gpus_per_task.split(","):
        gpu_type, colon, count = request.rpartition(":")
        requests.append(f"{gpu_type}{colon}{int(count) * tasks_per_node}")
    return ",".join(requests)


def expand_counts(counts: str) -> list[int]:
    """Expand Slurm's short form of a number for each node: `8(x3),4` gives `[8, 8, 8, 4]`."""
    expanded = []
    for count, repeats in re.findall(r"(\d+)(?:\(x(\d+)\))?", counts):
        expanded += [int(count)] * int(repeats or 1)
    return expanded


class EndedTask(NamedTuple):
    """A task whose end srun has reported."""

    host: str
    label: str  # the task's number; empty if srun named only its node
    how: str


def ended_task(line: str) -> EndedTask | None:
    """Return the task whose end a line of srun's stderr reports, or None for any other line."""
    match = _ENDED_TASK.match(line)
    if not match:
        return None
    return EndedTask(
        host=match["host"] or match["lost"], label=match["label"] or "", how=match["how"] or "its node failed"
    )


def split_label(line: str) -> tuple[str, str]:
    """Split a line of srun's output into the number of the task that wrote it, and its text.

    The label is empty for a line that srun wrote itself.
    """
    label, _, text = line.partition(": ")
    return (label, text) if label.isdecimal() else ("", line)
