"""For a process whose descendants are all its own to end."""

import contextlib
import ctypes
import sys

import psutil

_PR_SET_CHILD_SUBREAPER = 36


def adopt_orphans() -> None:
    """Then one that starts a new session and loses its parent is still a descendant."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)


def end_descendants(grace_seconds: float = 0) -> None:
    """With a grace, SIGTERM comes first."""
    me = psutil.Process()
    while processes := me.children(recursive=True):
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate() if grace_seconds else process.kill()
        psutil.wait_procs(processes, timeout=grace_seconds or 0.1)
        grace_seconds = 0


def main() -> None:
    """Ends a frozen fork server and its descendants, given its id and the start time that proves it is the same."""
    with contextlib.suppress(psutil.NoSuchProcess):
        server = psutil.Process(int(sys.argv[1]))
        if abs(server.create_time() - float(sys.argv[2])) < 2:
            for process in [*server.children(recursive=True), server]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
