"""When ranks fail, which one's error is the cause, of what kind it is, and whether a host is to blame.

One rank's failure soon makes the others fail too, since they lose their peer or wait for it in vain. Their errors are
only *echoes*. A rank is *hung* if it stands still in its own code while its heartbeat goes on, *waiting* if it stands
in a collective or waits for its device, and *frozen* if even its heartbeat has stopped (`heartbeat.py`).

A failing rank calls `describe_exception` to make its report, and its fork server calls `describe_abort` if it left
none. The launcher then passes the endings of all ranks to `first_failure`.
"""

import re
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.errors import DivergedError, HostError, InputError, OutOfMemoryError, RunError, first_line, in_one_line
from shardsmith.run_folder import rank_log

_WAYS_TO_RUN_OUT = (
    r"out[ _]?of[ _]?(device_|host_)?memory",  # PyTorch's allocators, and CUDA's, HIP's and Level Zero's errors
    r"can(no|')t allocate memory|bad_alloc",
    r"(cuda|hip)ErrorMemoryAllocation",
    r"Failed to (CUDA|HIP) (host )?[cm]?alloc",  # NCCL and RCCL
    r"ALLOC(ATION)?_FAILED|StatusAllocFailed",  # cuBLAS, cuDNN, hipBLAS, MIOpen
    r"NOT_INITIALIZED when calling `?(cu|hip)blas(Lt)?Create",  # a handle needs a workspace
    r"rocblas_status_memory_error|HSA_STATUS_ERROR_OUT_OF_RESOURCES",
    r"could not create a primitive",  # oneDNN
)
OUT_OF_MEMORY = re.compile("|".join(_WAYS_TO_RUN_OUT), re.IGNORECASE)
# What a rank says when it has only lost its peer, and what a launcher says of any failure.
ECHO = re.compile(
    r"ChildFailedError|Connection (closed|reset)|Broken pipe|[Tt]imed? ?out|DistNetworkError|remote process"
    r"|ncclRemoteError|communicator was aborted"
)
_DEVICE_FAULT = re.compile(
    r"\bECC\b|unspecified launch failure|NVLink|GPU is lost|busy or unavailable|Input/output error|GPU Hang"
)
# How NCCL's watchdog, the C++ runtime and ROCm begin to say why they abort a process.
_ABORTING = re.compile(
    r"Watchdog caught|watchdog thread terminated|what\(\):|aborting with error|HW Exception", re.IGNORECASE
)
# How NCCL, gloo and the store say that a rank has waited as long as it may.
_WAITED_IN_VAIN = re.compile(r"collective operation timeout|Timed out waiting|wait timeout")
_SILENT_SECONDS = 1.5  # without a heartbeat, after which a rank counts as frozen
_STUCK_SECONDS = 1.5  # on one line, after which a rank that the others waited for counts as hung
_LONG_SILENT_SECONDS = 30  # longer than a healthy rank keeps the interpreter's lock


class Ending(NamedTuple):
    """How one rank ended, as its fork server saw it.

    A rank that failed reports the `kind` of its failure, a `message` and the `time`. The kinds are "input", "oom",
    "diverged" and "error" for an exception, and "hung" and "waiting" for a missed deadline, which also says `where`.
    """

    status: int | None  # negative for a signal; None if the rank was still there, and had to be ended
    silent_seconds: float  # since its last heartbeat
    report: dict[str, Any]  # its `result`, or its failure; empty if it said nothing
    # The host's name, which is empty if this machine is the only one.
    host: str
    # How long the rank had been on one line of code, without waiting for other ranks or for its device.
    stuck_seconds: float = 0


def _telling_line(text: str) -> str:
    """Return the line of a message that names a known cause, or else the whole message on one line.

    NCCL says much, and the cause somewhere in the middle. Of any other message, all may matter.
    """
    lines = text.strip().splitlines()
    if not lines:
        return ""
    for cause in (OUT_OF_MEMORY, _DEVICE_FAULT, ECHO):
        for line in lines:
            if cause.search(line):
                return in_one_line(line)
    return in_one_line(text)


def _is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, OutOfMemoryError | MemoryError) or bool(OUT_OF_MEMORY.search(str(error)))


def describe_exception(error: BaseException) -> dict[str, str]:
    """Return the `kind` and `message` with which a rank reports an exception, going by its root cause."""
    if isinstance(error, InputError):
        return {"kind": "input", "message": str(error)}
    chain = [error]  # PyTorch wraps what a pipeline stage or the compiler raises
    while not isinstance(chain[-1], RunError) and chain[-1].__cause__ is not None:
        chain.append(chain[-1].__cause__)
    memory_errors = [link for link in chain if _is_out_of_memory(link)]
    if memory_errors:
        cause = memory_errors[-1]
        kind = "oom"
    else:
        cause = chain[-1]
        kind = "diverged" if isinstance(cause, DivergedError) else "error"
    if isinstance(cause, RunError):
        return {"kind": kind, "message": first_line(cause)}
    return {"kind": kind, "message": f"{type(cause).__name__}: {_telling_line(str(cause))}"}


def describe_abort(output: str) -> dict[str, str]:
    """Return the `kind` and `message` of an abort from the end of a rank's log, or nothing if it shows none.

    A library that aborts the process leaves Python no time to report.
    """
    match = _ABORTING.search(output)
    if not match:
        return {}
    explanation = output[match.start() :].partition("Fatal Python error")[0]
    kind = "oom" if OUT_OF_MEMORY.search(explanation) else "error"
    return {"kind": kind, "message": _telling_line(explanation)}


def describe_exit(status: int) -> str:
    """Put an exit status into words that follow the name of a process."""
    if status < 0:
        names = {named.value: named.name for named in signal.Signals}  # most real-time signals have none
        return f"was killed by {names.get(-status, f'signal {-status}')}"
    return f"exited with status {status}"


def _only_waited(report: dict[str, Any]) -> bool:
    """Tell whether a rank failed only because it waited for another rank, or lost it."""
    return report["kind"] == "waiting" or (report["kind"] == "error" and bool(ECHO.search(report["message"])))


def _ran_out_of_time(report: dict[str, Any]) -> bool:
    """Tell whether a rank missed its own deadline, or that of a collective."""
    return report["kind"] in ("waiting", "hung") or bool(_WAITED_IN_VAIN.search(report["message"]))


def _straggling(ending: Ending, max_silent_seconds: float, is_overdue: bool) -> str | None:
    """Say how a rank held the others up, or return None. `is_overdue` is whether any rank ran out of time."""
    if ending.report.get("kind") == "hung":
        return f"hung in {ending.report['where']}: {ending.report['message']}."
    if ending.status is not None or ending.report:
        return None
    if ending.silent_seconds > max_silent_seconds:
        return f"is frozen: no heartbeat for {ending.silent_seconds:.0f} s."
    if is_overdue and ending.stuck_seconds > _STUCK_SECONDS:
        return f"hung: it stood still for {ending.stuck_seconds:.0f} s, while the others waited for it."
    return None


class _Inquiry:
    """Looks for the cause of a failure in the ranks' endings. Each public method tries one explanation.

    A host is blamed only on evidence: a fault that shows on its ranks, and on no other host's.
    """

    def __init__(self, endings: dict[int, Ending], logs: Path | None) -> None:
        self._endings = endings
        self._logs = logs
        self._failures = {rank: ending.report for rank, ending in endings.items() if "kind" in ending.report}

    def _log_of(self, rank: int) -> Path | None:
        return rank_log(self._logs, rank) if self._logs else None

    def _error(
        self, rank: int, problem: str, suspects: Sequence[int] = (), error_type: type[RunError] = RunError
    ) -> RunError:
        """Build the error for a rank's problem.

        `suspects` are the ranks that show the fault. If all are on this rank's host, the error blames that host.
        """
        host = self._endings[rank].host
        status = self._endings[rank].status or 1
        message = f"Rank {rank} on {host} {problem}" if host else f"Rank {rank} {problem}"
        suspect_hosts = {self._endings[suspect].host for suspect in suspects}
        if host and suspect_hosts == {host}:
            return HostError(host, message, self._log_of(rank), status)
        return error_type(message, self._log_of(rank), status)

    def silent_death(self, by_abort: bool) -> RunError | None:
        """Find a rank that died without a report: of SIGABRT with `by_abort`, and otherwise of anything else.

        An abort is how NCCL ends a rank that has waited in vain, so it is no evidence against a host.
        """
        statuses = {}
        for rank, ending in self._endings.items():
            was_aborted = ending.status == -signal.SIGABRT
            if ending.status and not ending.report and was_aborted == by_abort:
                statuses[rank] = ending.status
        if not statuses:
            return None
        status = min(statuses.values())  # a signal, which is negative, comes before an exit
        ranks = sorted(rank for rank in statuses if statuses[rank] == status)
        hint = ", as happens when the machine runs out of memory" if status == -signal.SIGKILL else ""
        suspects = [] if by_abort else ranks
        return self._error(ranks[0], f"{describe_exit(status)}{hint}.", suspects)

    def original_error(self) -> Exception | None:
        """Find the earliest exception that is neither a lost peer nor follows from a hang.

        Running out of memory comes before any other failure, and the hosts' clocks only break ties.
        """
        reports = {rank: report for rank, report in self._failures.items() if not _only_waited(report)}
        if not reports:
            return None
        rank = min(reports, key=lambda rank: (reports[rank]["kind"] != "oom", reports[rank]["time"]))
        kind = reports[rank]["kind"]
        message = reports[rank]["message"]
        if kind == "hung":
            return None
        if kind == "input":
            host = self._endings[rank].host
            return InputError(f"On {host}: {message}" if host else message)
        if kind == "oom":
            return self._error(rank, f"ran out of memory: {message}", error_type=OutOfMemoryError)
        suspects = []
        if _DEVICE_FAULT.search(message):
            suspects = [other for other, report in reports.items() if _DEVICE_FAULT.search(report["message"])]
        error_type = DivergedError if kind == "diverged" else RunError
        return self._error(rank, f"failed: {message}", suspects, error_type)

    def straggler(self) -> RunError | None:
        """Find a rank that hung or froze while the others waited for it. The longest silent one is named."""
        # A healthy rank stands still too, as while it compiles, so that proves nothing when a crash ends the run.
        is_overdue = any(_ran_out_of_time(report) for report in self._failures.values())
        has_crashed = not is_overdue and self.silent_death(by_abort=True) is not None
        max_silent_seconds = _LONG_SILENT_SECONDS if has_crashed else _SILENT_SECONDS
        problems = {}
        for rank in sorted(self._endings, key=lambda rank: -self._endings[rank].silent_seconds):
            if problem := _straggling(self._endings[rank], max_silent_seconds, is_overdue):
                problems[rank] = problem
        num_ranks = len(self._endings)
        have_all_hung = num_ranks > 1 and len(problems) == num_ranks and len(self._failures) == num_ranks
        if not problems or have_all_hung:
            return None
        suspects = list(problems)
        return self._error(suspects[0], problems[suspects[0]], suspects)

    def stalemate(self) -> RunError:
        """Describe a failure in which no rank stands out, and so no host is blamed."""
        failures = self._failures
        if not failures:  # a rank was silent under a limit so short that this proves little
            seconds, rank = max((ending.silent_seconds, rank) for rank, ending in self._endings.items())
            return self._error(rank, f"is frozen: no heartbeat for {seconds:.0f} s.")
        # A missed deadline says more than a lost peer does.
        rank = min(failures, key=lambda rank: (failures[rank]["kind"] == "error", failures[rank]["time"]))
        report = failures[rank]
        if report["kind"] == "error":
            return self._error(rank, f"failed: {report['message']}")
        return RunError(f"The ranks hung: {report['message']}. Each log has its rank's stack.", self._log_of(rank))


def first_failure(endings: dict[int, Ending], logs: Path | None) -> Exception | None:
    """Return the error for the failure that caused all the others, or None if every rank succeeded.

    `endings` are by rank. `logs` is the folder of the ranks' logs, so that the error can name the right one. The
    explanations are tried from the strongest evidence to the weakest. An unexplained abort comes late, since NCCL also
    aborts a rank that has merely waited for the one at fault.
    """
    if all(ending.status == 0 for ending in endings.values()):
        return None
    inquiry = _Inquiry(endings, logs)
    return (
        inquiry.silent_death(by_abort=False)
        or inquiry.original_error()
        or inquiry.straggler()
        or inquiry.silent_death(by_abort=True)
        or inquiry.stalemate()
    )
