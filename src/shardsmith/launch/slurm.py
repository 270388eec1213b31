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


def _ask(*words: str, env: Mapping[str, str] | None = None) -> str:
    # The user's defaults for a command's output would hide rows from us.
    plain = {
        name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SINFO_", "SCANCEL_"))
    }
    try:
        done = subprocess.run(
            words, input="", capture_output=True, errors="replace", env=plain | dict(env or {}), check=False
        )
    except FileNotFoundError:
        raise InputError(f"Slurm's {words[0]} is not on this machine. Run this on the cluster's login node.") from None
    if done.returncode:
        raise RunError(f"{words[0]} failed: {done.stderr.strip() or done.stdout.strip()}")
    return done.stdout


def own_job() -> str | None:
    """The allocation that this process is in."""
    return os.environ.get("SLURM_JOB_ID")


def turn() -> int:
    """How often that job has been requeued."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


def host_names(node_list: str) -> list[str]:
    return _ask("scontrol", "show", "hostnames", node_list).split()


def _nodes(*selection: str) -> dict[str, str]:
    """Addresses by name."""
    return dict(map(str.split, _ask("sinfo", "--noheader", "--Node", *selection, "--format=%N %o").splitlines()))


def hosts_of(node_list: str) -> list[SlurmHost]:
    addresses = _nodes("--all", f"--nodes={node_list}")
    return [SlurmHost(name, node_address=addresses.get(name, name)) for name in host_names(node_list)]


def submit(script: Path, env: Mapping[str, str]) -> str:
    """Returns the job's id."""
    return _ask("sbatch", "--parsable", str(script), env=env).split()[-1].partition(";")[0]


def state_in_queue(job: str, script: str) -> str | None:
    """None once it has ended. Ids come round again, so the job must also be ours, and run this script."""
    for line in _ask("squeue", "--all", "--me", "--noheader", "--format=%i %T %o").splitlines():
        found, state, command = [*line.split(" ", 2), "", ""][:3]
        if (found, command) == (job, script):
            return state
    return None


def cancel(job: str) -> None:
    _ask("scancel", job)


class Job(NamedTuple):
    """As the controller sees it now."""

    id: str  # names this job alone: for a task of an array, it is ARRAY_TASK
    fields: dict[str, str]

    @classmethod
    def own(cls) -> "Job":
        """One task of an array has the array's id as its own, and Slurm takes that id to mean all of the tasks."""
        job = own_job()
        assert job
        for record in re.split(r"^(?=JobId=)", _ask("scontrol", "show", "job", job), flags=re.MULTILINE):
            pairs = re.findall(r"(?:^|\s)(\w+)=(\S*)", record)
            fields = dict(reversed(pairs))  # of two, the later is in a comment or a path
            if fields.get("JobId") != job:
                continue
            if "ArrayTaskId" in fields:
                return cls(f"{fields['ArrayJobId']}_{fields['ArrayTaskId']}", fields)
            return cls(job, fields)
        raise RunError(f"scontrol does not show job {job}, which SLURM_JOB_ID names.")

    @property
    def is_running(self) -> bool:
        """And so not cancelled. Slurm would requeue a cancelled job too, if asked."""
        return self.fields["JobState"] == "RUNNING"

    @property
    def is_out_of_time(self) -> bool:
        return self.fields["Reason"] == "TimeLimit"

    @property
    def is_preempted(self) -> bool:
        return self.is_running and self.fields.get("PreemptTime", "None") != "None"

    @property
    def may_requeue(self) -> bool:
        return self.fields["BatchFlag"] != "0" and self.fields["Requeue"] != "0"

    @property
    def excluded(self) -> set[str]:
        return set() if (nodes := self.fields["ExcNodeList"]) == "(null)" else set(host_names(nodes))

    def can_do_without(self, nodes: Collection[str]) -> bool:
        left = _nodes(f"--partition={self.fields['Partition']}").keys() - {*nodes, *self.excluded}
        return len(left) >= int(self.fields["NumNodes"].partition("-")[0])

    def requeue(self, without: Collection[str]) -> None:
        """Slurm then ends this process. Only a job that waits can be changed, and this one waits two minutes or so."""
        excluded = ",".join(sorted({*without, *self.excluded}))
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        _ask("scontrol", "requeue", self.id)
        if without:
            _ask("scontrol", "update", f"JobId={self.id}", f"ExcNodeList={excluded}")
