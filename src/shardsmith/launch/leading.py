"""When srun starts Shardsmith on every node, in front of a launch line, its first task acts for all.

A *launch line* is the user's own command after `--`, as in `srun shardsmith tune -- torchrun train.py`. srun then
starts a copy of Shardsmith as each of its tasks, but only one search or run is wanted. So the first task, the *leader*,
does the work, and reaches the nodes by an srun of its own. The others only wait for it to end.

Inside a container there is no srun. There the first task of each node acts for its node, and joins the other nodes
(`nodes/`).
"""

import os
import re
import shutil
import signal
import socket
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from shardsmith.errors import InputError, RunError
from shardsmith.launch import slurm
from shardsmith.launch.hosts import expand_counts
from shardsmith.launch.network import LOOPBACK
from shardsmith.launch.places import job_port, place_from_launcher, srun_place
from shardsmith.signals import STOP_SIGNALS

_FIND_SECONDS = 120  # for the first task to start Python on a busy file system
_LATE_SECONDS = 10  # for a connection between the leader and another task to be made
_RETRY_SECONDS = 0.2
# What makes a process one task of a step, and would bind the step that we start to that task's share.
_OF_ONE_TASK = re.compile(
    r"SLURM_(STEP\w*|PROCID|LOCALID|NODEID|GTIDS|TASK_PID|(CPU|MEM)_BIND\w*|SRUN_COMM\w+|DISTRIBUTION|LABELIO)"
    r"|SLURMD_NODENAME|PMIX?_\w+|(LOCAL_|NODE_)?RANK|(LOCAL_)?WORLD_SIZE"
)
_OF_ONE_RANK = re.compile(r"PMIX?_\w+|(LOCAL_)?(RANK|WORLD_SIZE)")  # what a container's hooks derive from Slurm's


@contextmanager
def one_task_leads(starts_ranks: bool) -> Iterator[bool]:
    """Yield whether this process is the one, of the tasks that were started together, that does the work.

    The other tasks end with status 0, so that the job step's status is the leader's. If the command `starts_ranks`,
    they first wait for the leader to end.
    """
    if not starts_ranks:
        place = place_from_launcher()
        yield place is None or place.rank == 0
        return
    place = srun_place()
    if not place or place.num_ranks == 1 or "TORCHELASTIC_RUN_ID" in os.environ:
        yield True
        return
    port = job_port("leading")
    has_srun = bool(shutil.which("srun"))
    if has_srun and place.rank == 0:
        with _keeping_others_waiting("", port, place.num_ranks - 1):
            _become_the_batch_script()
            yield True
    elif not has_srun and place.local_rank == 0:
        with _keeping_others_waiting(LOOPBACK, port, place.local_ranks - 1):
            _become_the_only_task_of_its_node()
            yield True
    else:
        _wait_for_the_leader(None if has_srun else LOOPBACK, port)
        yield False


def _wait_for_the_leader(address: str | None, port: int) -> None:
    """Wait until the leading task closes its connection to this one. Nothing is sent either way.

    Without an `address`, that task is on the job step's first node.

    With `srun --wait`, a task that ended early would have the leader killed.
    """
    for number in STOP_SIGNALS:  # the leader gets them too
        signal.signal(number, signal.SIG_IGN)
    deadline = time.monotonic() + _FIND_SECONDS
    with suppress(InputError, RunError):
        address = address or slurm.hosts_of(os.environ["SLURM_STEP_NODELIST"])[0].address()
        while time.monotonic() < deadline:
            try:
                connection = socket.create_connection((address, port), timeout=_LATE_SECONDS)
            except OSError:
                time.sleep(_RETRY_SECONDS)
                continue
            with connection, suppress(OSError):
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # in case its node is lost
                connection.settimeout(None)
                connection.recv(1)
            return


@contextmanager
def _keeping_others_waiting(address: str, port: int, num_others: int) -> Iterator[None]:
    """Keep the other tasks waiting until this process ends.

    They wait in the queue of a listening socket, so that they are let go even if this process is killed.
    """

    def accept_all(server: socket.socket) -> None:
        server.settimeout(_LATE_SECONDS)
        with suppress(OSError):
            for _ in range(num_others):
                connection, _address = server.accept()
                connection.detach()  # the kernel closes it when this process has gone, which may take a while

    with ExitStack() as stack:
        with suppress(OSError):  # without the port they stop waiting, which matters only under `--wait`
            server = stack.enter_context(socket.create_server((address, port), backlog=num_others))
            stack.callback(accept_all, server)
        yield


def _become_the_only_task_of_its_node() -> None:
    """Change the environment to that of a job step with one task on each of this step's nodes."""
    env = os.environ
    num_nodes = len(expand_counts(env["SLURM_STEP_TASKS_PER_NODE"]))
    for name in list(env):
        if _OF_ONE_RANK.fullmatch(name):
            del env[name]
    env["SLURM_PROCID"] = env["SLURM_NODEID"]
    env["SLURM_STEP_NUM_TASKS"] = str(num_nodes)
    env["SLURM_STEP_TASKS_PER_NODE"] = f"1(x{num_nodes})"


def _become_the_batch_script() -> None:
    """Change the environment to that of a batch script, in an allocation of just this job step's nodes."""
    env = os.environ
    allocation = {
        "SLURM_JOB_NODELIST": env["SLURM_STEP_NODELIST"],
        "SLURM_NODELIST": env["SLURM_STEP_NODELIST"],
        "SLURM_JOB_NUM_NODES": env["SLURM_STEP_NUM_NODES"],
        "SLURM_NNODES": env["SLURM_STEP_NUM_NODES"],
        "SLURM_TASKS_PER_NODE": env["SLURM_STEP_TASKS_PER_NODE"],
    }
    for name in list(env):
        if _OF_ONE_TASK.fullmatch(name):
            del env[name]
    env.update(allocation)
