"""The script that asks Slurm for a cluster, and runs a command there."""

import math
import re
import shlex
from collections.abc import Collection
from pathlib import Path

from shardsmith.config.cluster import ClusterSettings
from shardsmith.config.secrets import as_line
from shardsmith.errors import InputError
from shardsmith.run_folder import SlurmFolder

_ASKS_FOR_GPUS = re.compile(r"(^| )(--gres[= ](\S*[,/])?gpu|--gpus|-G)")
_ASKS_FOR_ARRAY = re.compile(r"--arr(ay?)?(=|$)|-a")  # sbatch accepts abbreviations
_GPUS_PER_TASK = re.compile(r"--gpus-per-task[= ](?:\S+:)?([1-9]\d*)")


def faulty_nodes(folder: SlurmFolder) -> list[str]:
    """Return the nodes that a run must stay off. Each line of their file has a name, and then the reason."""
    if not folder.faulty_nodes.exists():
        return []
    names = []
    for line in folder.faulty_nodes.read_text(errors="replace").splitlines():
        words = line.partition("#")[0].split()
        if words:
            names.append(words[0])
    return names


def _tasks_per_node(cluster: ClusterSettings) -> int:
    """Return the number of tasks to ask for on each node.

    We start one task on a node, but with --gpus-per-task it is the tasks that ask for its devices.
    """
    match = _GPUS_PER_TASK.search(" ".join(cluster.slurm.options))
    if not match:
        return 1
    if not cluster.devices_per_node:
        raise InputError(
            "--gpus-per-task in cluster.slurm.options needs cluster.devices_per_node, or a node would get only one "
            "task's GPUs. Set it to the number to use on each node."
        )
    return math.ceil(cluster.devices_per_node / int(match[1]))


def _resources(cluster: ClusterSettings, has_gpus: bool) -> dict[str, object]:
    """Return the options that ask for nodes, GPUs, memory and cores, except those that the user's options cover."""
    user_options = cluster.slurm.options
    is_exclusive = cluster.slurm.exclusive
    num_devices = cluster.devices_per_node
    num_tasks = _tasks_per_node(cluster)
    resources: dict[str, object] = {"nodes": cluster.nodes, "ntasks-per-node": num_tasks}
    if has_gpus and not _ASKS_FOR_GPUS.search(" ".join(user_options)):
        if num_devices:
            resources["gpus-per-node"] = num_devices
        elif not is_exclusive:  # an exclusive job gets all of a node's GPUs without asking
            resources["gpus-per-node"] = 1
    if is_exclusive:
        resources["exclusive"] = True
        if not any(word.startswith("--mem") for word in user_options):
            resources["mem"] = "0"  # all of the node's memory
    elif num_devices and not any("--cpus-per-gpu" in word for word in user_options):
        resources["cpus-per-task"] = math.ceil(num_devices / num_tasks)  # a core for each device
    return resources


def _options(cluster: ClusterSettings, folder: SlurmFolder, has_gpus: bool, excluded: Collection[str]) -> list[str]:
    """Return the text of each #SBATCH line. The user's options come last."""
    slurm = cluster.slurm
    if any(_ASKS_FOR_ARRAY.match(word) for word in slurm.options):
        raise InputError(
            "--array in cluster.slurm.options would start several jobs on one run.dir. Remove it, and call "
            "Shardsmith from an array script of your own, with a run.dir for each task."
        )
    escaped_folder = str(folder.root).replace("%", "%%")  # sbatch expands patterns such as %j, the job's id
    options = {
        "job-name": f"shardsmith-{folder.root.parent.name}",
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        **_resources(cluster, has_gpus),
        "exclude": ",".join(excluded),
        "chdir": Path.cwd(),
        "output": f"{escaped_folder}/{folder.log('%j').name}",
        "open-mode": "append",
        # Slurm sends SIGUSR1 this long before the time limit, so that the run can save. With `B:` it goes to the batch
        # script's process alone, which by then is Shardsmith.
        "signal": f"B:USR1@{slurm.warning_seconds}",
        "requeue": True,
    }
    lines = []
    for name, value in options.items():
        if value is True:
            lines.append(f"--{name}")
        elif value:
            lines.append(f"--{name}={shlex.quote(str(value))}")
    for word in slurm.options:
        if word.startswith("-"):
            lines.append(shlex.quote(word))
        else:  # the value of the option before it
            lines[-1] += f" {shlex.quote(word)}"
    return lines


def script_text(cluster: ClusterSettings, folder: SlurmFolder, has_gpus: bool, words: list[str]) -> str:
    """Return the sbatch script that asks for the cluster, avoids the faulty nodes, and runs the command `words`."""
    for path in (str(Path.cwd()), str(folder.root)):
        if not path.isprintable() or "\\" in path:
            raise InputError(f"sbatch cannot be told of {path!r}. Choose a folder with a plainer name.")
    lines = [
        "#!/bin/bash",
        *(f"#SBATCH {option}" for option in _options(cluster, folder, has_gpus, faulty_nodes(folder))),
        "",
        "set -e",
        "trap '' USR1  # the warning of the time limit, which is for Shardsmith to act on",
        *cluster.setup,
        "",
        "# It starts the ranks with srun, and requeues this job when it is cut short.",
        f"exec {as_line(words)}",
    ]
    return "\n".join([*lines, ""])
