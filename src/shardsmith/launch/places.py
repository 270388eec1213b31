"""The rank that someone else's launcher has made this process: torchrun, srun, or an MPI's mpiexec."""

import os
import zlib
from pathlib import Path
from typing import NamedTuple

from shardsmith.errors import InputError
from shardsmith.launch import slurm
from shardsmith.launch.hosts import expand_counts

# The variables for the rank, their number, and the same two on this machine. mpiexec may itself run under srun.
_MPI = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and Intel MPI
    ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"),  # HPE's, under PBS
)
_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # such as salloc's interactive shell
_PORTS = range(20000, 30000)  # below those that the system hands out


class Place(NamedTuple):
    """A process's position among the ranks that another launcher has started."""

    rank: int
    num_ranks: int
    local_rank: int
    local_ranks: int  # the number of ranks on this machine
    has_torchrun_variables: bool = False  # from torchrun, or another launcher that sets the same ones


def _pbs_hosts() -> list[str]:
    """Return the distinct hosts of the PBS job that this process is in, in order, or none outside one."""
    node_file = os.environ.get("PBS_NODEFILE")
    if not node_file:
        return []
    return list(dict.fromkeys(Path(node_file).read_text().split()))


def srun_place() -> Place | None:
    """Return this process's place among the tasks of a Slurm job step, or None if it is not such a task."""
    env = os.environ
    if "SLURM_STEP_NUM_TASKS" not in env or int(env["SLURM_STEP_ID"]) >= _FIRST_SPECIAL_STEP:
        return None
    return Place(
        rank=int(env["SLURM_PROCID"]),
        num_ranks=int(env["SLURM_STEP_NUM_TASKS"]),
        local_rank=int(env["SLURM_LOCALID"]),
        local_ranks=expand_counts(env["SLURM_STEP_TASKS_PER_NODE"])[int(env["SLURM_NODEID"])],
    )


def _mpi_places() -> list[Place]:
    """Return this process's place according to each MPI whose variables are all set."""
    env = dict(os.environ)
    if "PALS_LOCAL_SIZE" in env:  # PALS may not tell the total
        env.setdefault("PMI_SIZE", str(int(env["PALS_LOCAL_SIZE"]) * len(_pbs_hosts())))
    places = []
    for names in _MPI:
        if all(name in env for name in names):
            rank, num_ranks, local_rank, local_ranks = (int(env[name]) for name in names)
            places.append(Place(rank=rank, num_ranks=num_ranks, local_rank=local_rank, local_ranks=local_ranks))
    return places


def place_from_launcher() -> Place | None:
    """Return the place that torchrun, mpiexec or srun has given this process, or None if it is not their rank."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        return Place(
            rank=int(env["RANK"]),
            num_ranks=int(env["WORLD_SIZE"]),
            local_rank=int(env.get("LOCAL_RANK", 0)),
            local_ranks=int(env.get("LOCAL_WORLD_SIZE", 1)),
            has_torchrun_variables=True,
        )
    for place in [*_mpi_places(), srun_place()]:
        if place and place.num_ranks > 1:  # a lone task starts ranks of its own
            return place
    return None


def first_host() -> str:
    """Return the name or address of the machine that rank 0 is on."""
    if address := os.environ.get("MASTER_ADDR"):
        return address
    if nodes := os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST"):
        return slurm.hosts_of(nodes)[0].address()
    if hosts := _pbs_hosts():
        return hosts[0]
    raise InputError("These ranks are on several machines, and cannot tell which is the first. Set MASTER_ADDR to it.")


def job_port(purpose: str) -> int:
    """Return a port that all ranks of this job compute alike, and that another job is unlikely to choose.

    `purpose` is any text that tells this port from the job's others, such as "leading" or a run's folder.
    """
    job = [os.environ.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID", "PBS_JOBID", "PMIX_NAMESPACE")]
    checksum = zlib.crc32(repr([job, purpose]).encode())
    return _PORTS[checksum % len(_PORTS)]


def meeting_port(run_dir: str) -> int:
    """Return the port at which the ranks of a run meet: MASTER_PORT, or else one derived from the job."""
    return int(os.environ.get("MASTER_PORT") or job_port(run_dir))
