"""A process that does the slow imports once, and then forks fresh ranks on request, in milliseconds.

It never touches a device, so its children can. It reads a JSON request per line of stdin and answers on stdout.
When its stdin closes, as it does when the launcher is killed, it ends its ranks and itself.

multiprocessing's own fork server would import the user's `__main__` again in every rank, and leaves orphans.
"""

import contextlib
import ctypes
import faulthandler
import gc
import json
import logging
import os
import pkgutil
import select
import signal
import sys
import time
import traceback
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from shardsmith.files import write_atomically
from shardsmith.launch.descendants import adopt_orphans, end_descendants
from shardsmith.launch.failures import describe_exception
from shardsmith.run_folder import rank_log
from shardsmith.signals import STOP_SIGNALS

LOG_FORMAT = "%(asctime)s %(message)s"
_POLL_SECONDS = 0.01
_PR_SET_PDEATHSIG = 1


def _become_rank(request: dict[str, Any], rank: int) -> None:
    os.setpgid(0, 0)  # so that ending it also ends what it starts, such as compile workers
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.chdir(request["cwd"])
    os.environ.update(request["env"], RANK=str(rank), LOCAL_RANK=str(rank))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    log = os.open(rank_log(Path(request["logs"]), rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
    os.dup2(log, 1)
    os.dup2(log, 2)
    faulthandler.enable()
    logging.basicConfig(format=LOG_FORMAT, force=True)
    logging.getLogger("shardsmith").setLevel(logging.INFO)


def _run_rank(request: dict[str, Any], rank: int) -> NoReturn:
    report_path, status = Path(request["scratch"]) / f"{rank}.json", 1
    try:
        _become_rank(request, rank)
        result = pkgutil.resolve_name(request["function"])(request["argument"])
        write_atomically(report_path, json.dumps({"result": result}))
        status = 0
    except BaseException as error:
        write_atomically(report_path, json.dumps({"time": time.time(), **describe_exception(error)}))
        traceback.print_exc()
    finally:
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(status)


def _kill(pid: int) -> None:
    for send in (os.killpg, os.kill):  # it may not have made its group yet
        with contextlib.suppress(ProcessLookupError, PermissionError):
            send(pid, signal.SIGKILL)


def _supervise(ranks: dict[int, int]) -> dict[int, int]:
    """Waits until all have ended, one has failed, or the launcher speaks. Returns the exits that were their own."""
    exits: dict[int, int] = {}
    is_over = False
    while ranks and not is_over:
        # A failure ends the wait one round later: the rank that caused it may be just behind the one that noticed.
        is_over = any(exits.values())
        is_over |= bool(select.select([sys.stdin], [], [], _POLL_SECONDS * (10 if is_over else 1))[0])
        for pid in list(ranks):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                exits[ranks.pop(pid)] = os.waitstatus_to_exitcode(status)
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)
    for pid in ranks:
        _kill(pid)
    for pid in ranks:
        os.waitpid(pid, 0)
    end_descendants()
    return exits


def _serve(requests: BinaryIO, answers: BinaryIO) -> None:
    answers.write(b"{}\n")  # ready
    while line := requests.readline():
        if not line.strip():  # a request to stop ranks, which have ended by now
            continue
        request, ranks = json.loads(line), {}
        for rank in range(request["num_ranks"]):
            if (pid := os.fork()) == 0:
                answers.close()
                _run_rank(request, rank)
            ranks[pid] = rank
        answers.write(json.dumps(_supervise(ranks)).encode() + b"\n")


def main() -> None:
    for number in STOP_SIGNALS:  # a queue sends them to every process of a job, and the ranks must live to save
        signal.signal(number, lambda *_: None)
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # whatever an import prints must not pass for an answer
    for name in sys.argv[1:]:  # a module, or `module:attribute` for one that is worked out on first use
        pkgutil.resolve_name(name)
    adopt_orphans()
    gc.freeze()  # collections in a rank then neither visit nor copy these objects
    with contextlib.suppress(BrokenPipeError):
        _serve(os.fdopen(0, "rb", buffering=0), answers)  # unbuffered, or `select` would miss a request to stop
    os._exit(0)  # tearing torch down takes a second


if __name__ == "__main__":
    main()
