"""The script that asks Slurm for a cluster, and runs a command there."""

import re
import shlex
from collections.abc import Collection
from pathlib import Path

from shardsmith.config.cluster import ClusterSettings
from shardsmith.config.secrets import as_line
from shardsmith.errors import InputError
from shardsmith.run_folder import SlurmFolder

_ASKS_FOR_GPUS = re.compile(r"(^| )(--gres[= ](\S*[,/])?gpu|--gpus|-G)")


def faulty_nodes(folder: SlurmFolder) -> list[str]:
    """A line has a name, and then the reason."""
    lines = folder.faulty_nodes.read_text(errors="replace").splitlines() if folder.faulty_nodes.exists() else []
    return [words[0] for line in lines if (words := line.partition("#")[0].split())]


def _options(cluster: ClusterSettings, folder: SlurmFolder, has_gpus: bool, excluded: Collection[str]) -> list[str]:
    slurm, per_node = cluster.slurm, cluster.devices_per_node
    if any(re.match(r"--arr(ay?)?(=|$)|-a", word) for word in slurm.options):
        raise InputError(
            "--array in cluster.slurm.options would start several jobs on one run.dir. Remove it, and call "
            "Shardsmith from an array script of your own, with a run.dir for each task."
        )
    sets_memory = any(word.startswith("--mem") for word in slurm.options)
    has_gpus &= not _ASKS_FOR_GPUS.search(" ".join(slurm.options))
    # We start one task on a node, but with this option it is the tasks that ask for its devices.
    per_task = re.search(r"--gpus-per-task[= ](?:\S+:)?([1-9]\d*)", " ".join(slurm.options))
    if per_task and not per_node:
        raise InputError(
            "--gpus-per-task in cluster.slurm.options needs cluster.devices_per_node, or a node would get only one "
            "task's GPUs. Set it to the number to use on each node."
        )
    tasks = -(-per_node // int(per_task[1])) if per_task and per_node else 1
    cores = not any("--cpus-per-gpu" in one for one in slurm.options) and per_node and -(-per_node // tasks)
    wanted = {
        "job-name": f"shardsmith-{folder.root.parent.name}",
        "partition": slurm.partition,
        "account": slurm.account,
        "time": slurm.time,
        "nodes": cluster.nodes,
        "ntasks-per-node": tasks,
        "gpus-per-node": has_gpus and (per_node or not slurm.exclusive) and (per_node or 1),
        "exclusive": slurm.exclusive,
        "mem": slurm.exclusive and not sets_memory and "0",
        "cpus-per-task": not slurm.exclusive and cores,
        "exclude": ",".join(excluded),
        "chdir": Path.cwd(),
        "output": f"{str(folder.root).replace('%', '%%')}/{folder.log('%j').name}",
        "open-mode": "append",
        "signal": f"B:USR1@{slurm.warning_seconds}",
        "requeue": True,
    }
    lines = [f"--{name}" + f"={shlex.quote(str(v))}" * (v is not True) for name, v in wanted.items() if v]
    for word in slurm.options:
        if word.startswith("-"):
            lines.append(shlex.quote(word))
        else:
            lines[-1] += f" {shlex.quote(word)}"
    return lines


def script_text(cluster: ClusterSettings, folder: SlurmFolder, has_gpus: bool, words: list[str]) -> str:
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
