"""What Shardsmith asks of Slurm's commands. It only ever changes a job that it runs in, or has submitted."""

import os
import re
import signal
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from shardsmith.errors import InputError, RunError
from shardsmith.launch.hosts import SlurmHost

# The user's defaults for a command's output, which would hide rows from us.
_OUTPUT_DEFAULTS = ("SQUEUE_", "SINFO_", "SCANCEL_")


def _ask(*words: str, env: Mapping[str, str] | None = None) -> str:
    """Run one of Slurm's commands, with `env` added to the environment, and return its output."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_OUTPUT_DEFAULTS)}
    environment.update(env or {})
    try:
        process = subprocess.run(words, input="", capture_output=True, errors="replace", env=environment, check=False)
    except FileNotFoundError:
        raise InputError(f"Slurm's {words[0]} is not on this machine. Run this on the cluster's login node.") from None
    if process.returncode:
        raise RunError(f"{words[0]} failed: {process.stderr.strip() or process.stdout.strip()}")
    return process.stdout


def current_job_id() -> str | None:
    """Return the id of the Slurm job that this process is in, or None outside one."""
    return os.environ.get("SLURM_JOB_ID")


def requeue_count() -> int:
    """Return how often the job that this process is in has been requeued."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def host_names(node_list: str) -> list[str]:
    """Expand one of Slurm's node lists, such as `gpu[1-4]`, into names."""
    return _ask("scontrol", "show", "hostnames", node_list).split()


def _node_addresses(*selection: str) -> dict[str, str]:
    """Return the addresses, by name, of the nodes that these options of sinfo select."""
    addresses = {}
    for line in _ask("sinfo", "--noheader", "--Node", *selection, "--format=%N %o").splitlines():
        name, address = line.split()
        addresses[name] = address
    return addresses


def hosts_of(node_list: str) -> list[SlurmHost]:
    """Return the hosts of one of Slurm's node lists, in its order."""
    addresses = _node_addresses("--all", f"--nodes={node_list}")
    return [SlurmHost(name, node_address=addresses.get(name, name)) for name in host_names(node_list)]


def submit(script: Path, env: Mapping[str, str]) -> str:
    """Submit a script with sbatch, and return the job's id."""
    output = _ask("sbatch", "--parsable", str(script), env=env)
    job_id, _, _cluster_name = output.split()[-1].partition(";")
    return job_id


def state_in_queue(job: str, script: str) -> str | None:
    """Return a job's state, such as PENDING, or None once it has ended.

    Ids come round again, so the job must also belong to this user, and run `script`.
    """
    for line in _ask("squeue", "--all", "--me", "--noheader", "--format=%i %T %o").splitlines():
        listed_job, _, rest = line.partition(" ")
        state, _, command = rest.partition(" ")
        if listed_job == job and command == script:
            return state
    return None


def cancel(job: str) -> None:
    _ask("scancel", job)


class SlurmJob(NamedTuple):
    """A Slurm job, as the controller saw it when it was asked."""

    id: str  # names this job alone: for a task of an array, it is ARRAY_TASK
    fields: dict[str, str]  # as `scontrol show job` prints them

    @classmethod
    def own(cls) -> "SlurmJob":
        """Ask the controller for the job that this process is in.

        One task of an array has the array's id as its own, and Slurm takes that id to mean all of the tasks. So the
        answer may have several records, and a task is given an id that names it alone.
        """
        job = current_job_id()
        assert job
        for record in re.split(r"^(?=JobId=)", _ask("scontrol", "show", "job", job), flags=re.MULTILINE):
            pairs = re.findall(r"(?:^|\s)(\w+)=(\S*)", record)
            fields = dict(reversed(pairs))  # of two values for a key, the later is in a comment or a path
            if fields.get("JobId") != job:
                continue
            if "ArrayTaskId" in fields:
                return cls(id=f"{fields['ArrayJobId']}_{fields['ArrayTaskId']}", fields=fields)
            return cls(id=job, fields=fields)
        raise RunError(f"scontrol does not show job {job}, which SLURM_JOB_ID names.")

    @property
    def is_running(self) -> bool:
        """Whether the job is running, and so not cancelled. Slurm would requeue a cancelled job too, if asked."""
        return self.fields["JobState"] == "RUNNING"

    @property
    def is_out_of_time(self) -> bool:
        return self.fields["Reason"] == "TimeLimit"

    @property
    def is_preempted(self) -> bool:
        return self.is_running and self.fields.get("PreemptTime", "None") != "None"

    @property
    def may_requeue(self) -> bool:
        """Whether this is a batch job that Slurm allows to be requeued."""
        return self.fields["BatchFlag"] != "0" and self.fields["Requeue"] != "0"

    @property
    def excluded(self) -> set[str]:
        """The names of the nodes that the job must stay off."""
        node_list = self.fields["ExcNodeList"]
        return set() if node_list == "(null)" else set(host_names(node_list))

    def can_do_without(self, nodes: Collection[str]) -> bool:
        """Tell whether the job's partition would still have enough nodes for it if `nodes` were excluded too."""
        partition_nodes = _node_addresses(f"--partition={self.fields['Partition']}").keys()
        usable_nodes = partition_nodes - {*nodes, *self.excluded}
        min_nodes = int(self.fields["NumNodes"].partition("-")[0])  # it may be a range, such as 2-4
        return len(usable_nodes) >= min_nodes

    def requeue(self, without: Collection[str]) -> None:
        """Put the job back in the queue, and exclude the nodes `without`. Slurm then ends this process.

        Only a waiting job can be changed, so the nodes are excluded last. A requeued job waits two minutes or so.
        """
        excluded = ",".join(sorted({*without, *self.excluded}))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _ask("scontrol", "requeue", self.id)
        if without:
            _ask("scontrol", "update", f"JobId={self.id}", f"ExcNodeList={excluded}")
