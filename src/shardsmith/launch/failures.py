"""When ranks fail, which one's error is the cause, and of what kind it is."""

import re
import signal
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.errors import DivergedError, HostError, InputError, OutOfMemoryError, RunError
from shardsmith.run_folder import rank_log

# oneDNN reports a failed allocation as a primitive that it could not create.
OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|ALLOC_FAILED|bad_alloc|could not create a primitive", re.IGNORECASE
)
# What a rank says when it has only lost its peer, and what a launcher says of any failure.
ECHO = re.compile(
    r"ChildFailedError|Connection (closed|reset)|Broken pipe|[Tt]imed? ?out|DistNetworkError|remote process"
)
_DEVICE_FAULT = re.compile(r"ECC|unspecified launch failure|NVLink|GPU is lost|busy or unavailable|Input/output error")
_SILENT_SECONDS = 1.5


class Ending(NamedTuple):
    status: int | None  # None: it was still there, and had to be ended
    silent_seconds: float  # since its last heartbeat
    report: dict[str, Any]  # its `result`, or the `kind` and `message` of its failure; empty if it said nothing
    host: str


def describe_exception(error: BaseException) -> dict[str, str]:
    if isinstance(error, InputError):
        return {"kind": "input", "message": str(error)}
    cause = error
    while not isinstance(cause, RunError) and cause.__cause__ is not None:  # PyTorch wraps what a pipeline stage raises
        cause = cause.__cause__
    first_line = next(iter(str(cause).strip().splitlines()), "")
    message = first_line if isinstance(cause, RunError) else f"{type(cause).__name__}: {first_line}"
    is_out_of_memory = isinstance(cause, OutOfMemoryError | MemoryError) or OUT_OF_MEMORY.search(str(cause))
    kind = "oom" if is_out_of_memory else "diverged" if isinstance(cause, DivergedError) else "error"
    return {"kind": kind, "message": message}


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def first_failure(endings: dict[int, Ending], logs: Path | None) -> Exception | None:
    """A rank that died or froze comes first, then a hang, and then the earliest error: the others only lost a peer."""

    def error(rank: int, problem: str, blames_host: bool = True, of_type: type[RunError] = RunError) -> RunError:
        host, status, log = endings[rank].host, endings[rank].status or 1, logs and rank_log(logs, rank)
        message = f"Rank {rank} on {host} {problem}" if host else f"Rank {rank} {problem}"
        return HostError(host, message, log, status) if host and blames_host else of_type(message, log, status)

    if all(ending.status == 0 for ending in endings.values()):
        return None
    if dead := [(one.status, rank) for rank, one in endings.items() if one.status and not one.report]:
        status, rank = min(dead)  # a signal before an exit
        hint = ", as happens when the machine runs out of memory" if status == -signal.SIGKILL else ""
        return error(rank, f"{describe_exit(status)}{hint}.")
    # The hosts' clocks may differ by more than the time that a failure takes to spread.
    failed = sorted(
        (rank for rank, one in endings.items() if "kind" in one.report),
        key=lambda rank: (bool(ECHO.search(endings[rank].report["message"])), endings[rank].report["time"]),
    )
    kind, message = (endings[failed[0]].report[key] for key in ("kind", "message")) if failed else ("waiting", "")
    seconds, rank = max((one.silent_seconds, rank) for rank, one in endings.items())
    if not failed or (seconds > _SILENT_SECONDS and (kind in ("hung", "waiting") or ECHO.search(message))):
        return error(rank, f"is frozen: no heartbeat for {seconds:.0f} s.")
    if kind in ("hung", "waiting"):
        stuck = [rank for rank in failed if endings[rank].report["kind"] == "hung"]
        if stuck and (len(stuck) < len(endings) or len(endings) == 1):
            report, hosts = endings[stuck[0]].report, {endings[rank].host for rank in stuck}
            return error(stuck[0], f"hung in {report['where']}: {report['message']}.", len(hosts) == 1)
        return RunError(
            f"The ranks hung: {message}. Each log has its rank's stack.", logs and rank_log(logs, failed[0])
        )
    rank, host = failed[0], endings[failed[0]].host
    if kind == "input":
        return InputError(f"On {host}: {message}" if host else message)
    if kind == "oom":
        return error(rank, f"ran out of memory: {message}", False, OutOfMemoryError)
    if kind == "diverged":
        return error(rank, f"failed: {message}", False, DivergedError)
    return error(rank, f"failed: {message}", bool(_DEVICE_FAULT.search(message)))
