"""Keeps track of all the descendants of a process, and ends them. Only a process that owns them all may use this."""

import contextlib
import ctypes
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36  # from <linux/prctl.h>
_KILL_WAIT_SECONDS = 0.1  # before looking again for survivors
_START_TIME_TOLERANCE_SECONDS = 2


def adopt_orphans() -> None:
    """Adopt every descendant that loses its parent, so that even one in a new session stays a descendant."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants(grace_seconds: float = 0) -> None:
    """Kill all descendants of this process. With `grace_seconds`, they first get SIGTERM and that long to end."""
    this_process = psutil.Process()
    while processes := this_process.children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                if grace_seconds:
                    process.terminate()
                else:
                    process.kill()
        psutil.wait_procs(processes, timeout=grace_seconds or _KILL_WAIT_SECONDS)
        grace_seconds = 0  # whatever has survived the first round is killed


def main() -> None:
    """Kill a frozen fork server and its descendants.

    The arguments are the server's process id and its start time, which proves that the id has not been reused.
    """
    pid = int(sys.argv[1])
    start_time = float(sys.argv[2])
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(pid)
        if abs(server.create_time() - start_time) < _START_TIME_TOLERANCE_SECONDS:
            for process in [*server.children(recursive=True), server]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
