"""What a fork of the fork server does to become a rank, and how it reports."""

import contextlib
import ctypes
import faulthandler
import json
import logging
import os
import pkgutil
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import Any, NoReturn

from shardsmith import heartbeat
from shardsmith.errors import InputError
from shardsmith.files import write_atomically
from shardsmith.launch.failures import describe_exception
from shardsmith.launch.network import LOOPBACK_ENV, allow_many_sockets, interface_env
from shardsmith.run_folder import rank_log

LOG_FORMAT = "%(asctime)s %(message)s"
_PR_SET_PDEATHSIG = 1  # from <linux/prctl.h>


def report_path(scratch: Path, rank: int) -> Path:
    """Return the file in which a rank leaves its result, or its failure, for the fork server."""
    return scratch / f"{rank}.json"


def _set_environment(request: dict[str, Any], rank: int, scratch: Path, listener: socket.socket | None) -> None:
    """Set the variables that torchrun would, and those that say where the ranks meet.

    The ranks of several hosts meet at `listener`, which only rank 0 keeps open. Those of one host meet in a file.
    """
    place = {
        "RANK": rank,
        "WORLD_SIZE": request["num_ranks"],
        "GROUP_RANK": request["node"],
        "LOCAL_RANK": rank % request["local_ranks"],
        "LOCAL_WORLD_SIZE": request["local_ranks"],
    }
    if request["meeting"]:
        address, port = request["meeting"]
        # Rank 0 is handed the open socket by its file descriptor, so that nothing else can take the port meanwhile.
        socket_fd = listener.detach() if listener and rank == 0 else ""
        place |= {"MASTER_ADDR": address, "MASTER_PORT": port, "SHARDSMITH_RENDEZVOUS_SOCKET": socket_fd}
        defaults = interface_env(address)
        allow_many_sockets()
    else:
        place["SHARDSMITH_RENDEZVOUS_FILE"] = scratch / "store"
        defaults = LOOPBACK_ENV
    if listener:
        listener.close()
    variables = {name: str(value) for name, value in place.items()}
    # Later ones win: the user's environment overrides the defaults, and nothing overrides the rank's place.
    os.environ.update(defaults | dict(os.environ) | request["env"] | variables)


def _set_up_process(request: dict[str, Any], rank: int, scratch: Path) -> None:
    """Make this fork die with its server, enter the launcher's folder, and send all output to the rank's log."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.chdir(request["cwd"])
    logs = Path(request["logs"] or scratch)
    if not logs.is_dir():
        raise InputError(f"{logs.absolute()} is not there. All hosts must share run.dir, under the same path.")
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log_fd = os.open(rank_log(logs, rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log_fd, 1)
    os.dup2(log_fd, 2)
    faulthandler.enable()
    logging.basicConfig(format=LOG_FORMAT, force=True)
    logging.getLogger("shardsmith").setLevel(logging.INFO)


def run_rank(
    request: dict[str, Any], rank: int, scratch: Path, pulse: heartbeat.Pulse, listener: socket.socket | None
) -> NoReturn:
    """Turn a fresh fork into a rank, call the requested function, report the outcome, and exit.

    `request` is the one that `Launcher.run` builds. The report goes into the folder `scratch`, and `pulse` is the
    heartbeat that the fork server watches. `listener` is None except on the first of several hosts.
    """

    def report(outcome: dict[str, Any]) -> None:
        path = report_path(scratch, rank)
        if not path.exists():  # after a hang, an error only follows from it
            write_atomically(path, json.dumps({"time": time.time()} | outcome))

    status = 1
    try:
        _set_up_process(request, rank, scratch)
        _set_environment(request, rank, scratch, listener)
        with heartbeat.watching(report, pulse):
            function = pkgutil.resolve_name(request["function"])
            report({"result": function(request["argument"])})
        status = 0
    except BaseException as error:
        report(describe_exception(error))
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
