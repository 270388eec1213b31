"""Runs another trainer's program as a rank of a fork server.

`Programs.run` in `programs.py` has each rank call one of two functions here. `start_program` starts any command as a
child process, and copies its output to the rank's log. `become_script` runs a Python script in the rank's own process,
which saves importing its libraries again. Both get the same request, in which `programs` has the words and the
environment of each rank's command.
"""

import contextlib
import os
import runpy
import signal
import subprocess
import sys
import threading
from pathlib import Path
from typing import IO, Any

from shardsmith.config.secrets import redact_output
from shardsmith.launch.descendants import adopt_orphans, end_descendants
from shardsmith.signals import STOP_SIGNALS

_INHERITED = dict(os.environ)  # the server's, without what tells our own ranks their place


def _copy_redacted(output: IO[str], secrets: dict[str, str]) -> None:
    """Copy a program's output to this rank's log, line by line, with the secrets hidden."""
    for line in output:
        os.write(1, redact_output(line.rstrip("\n"), secrets).encode() + b"\n")


def _place_among_hosts() -> dict[str, str]:
    """Return the variables that tell a program its place among several hosts, and free the meeting port for it.

    Each is given under the name that launch scripts use, and with the prefix PET_, which torchrun reads. On a single
    host there are none.
    """
    socket_fd = os.environ.get("SHARDSMITH_RENDEZVOUS_SOCKET")  # empty on all hosts but the first
    if socket_fd is None:
        return {}
    if socket_fd:
        os.close(int(socket_fd))  # its port is now the program's
    place = {
        "MASTER_ADDR": os.environ["MASTER_ADDR"],
        "MASTER_PORT": os.environ["MASTER_PORT"],
        "NODE_RANK": os.environ["GROUP_RANK"],
        "NNODES": os.environ["WORLD_SIZE"],  # there is one program, and so one rank, on each host
    }
    variables = place | {f"PET_{name}": value for name, value in place.items()}
    if "GLOO_SOCKET_IFNAME" in os.environ:
        variables["GLOO_SOCKET_IFNAME"] = os.environ["GLOO_SOCKET_IFNAME"]
    return variables


def start_program(request: dict[str, Any]) -> str | None:
    """Run this rank's program, and fail in the same way if it fails. If it cannot be started, return the reason."""
    words, env = request["programs"][int(os.environ["RANK"])]
    adopt_orphans()
    try:
        process = subprocess.Popen(
            words,
            env=_INHERITED | _place_among_hosts() | env,
            cwd=request["workdir"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        )
    except OSError as error:
        return f"{error.filename}: {error.strerror}"
    copier = threading.Thread(target=_copy_redacted, args=(process.stdout, request["secrets"]))
    copier.start()
    status = process.wait()
    end_descendants(request["grace_seconds"])
    copier.join()
    if status < 0:  # die of the same signal
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    if status:
        os._exit(status)
    return None


def become_script(request: dict[str, Any]) -> None:
    """Run this rank's Python script in this process, as `python script.py ...` would.

    The fork server has already imported the script's libraries, so the script starts at once.
    """
    words, env = request["programs"][int(os.environ["RANK"])]
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    os.chdir(request["workdir"])
    for name in ("RANK", "LOCAL_RANK", "GROUP_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
        os.environ.pop(name, None)  # a script that runs alone must not take itself for one of several ranks
    os.environ.update(env)
    sys.argv = words[1:]
    sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as script_exit:
        if script_exit.code:
            raise
