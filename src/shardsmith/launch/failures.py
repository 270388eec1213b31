"""When ranks fail, which one's error is the cause, and of what kind it is."""

import re
import signal
from pathlib import Path
from typing import Any

from shardsmith.errors import InputError, OutOfMemoryError, RunError
from shardsmith.run_folder import rank_log

# oneDNN reports a failed allocation as a primitive that it could not create.
OUT_OF_MEMORY = re.compile(
    r"out of memory|can(no|')t allocate memory|ALLOC_FAILED|bad_alloc|could not create a primitive", re.IGNORECASE
)


def describe_exception(error: BaseException) -> dict[str, str]:
    if isinstance(error, InputError):
        return {"kind": "input", "message": str(error)}
    cause = error
    while not isinstance(cause, RunError) and cause.__cause__ is not None:  # PyTorch wraps what a pipeline stage raises
        cause = cause.__cause__
    first_line = next(iter(str(cause).strip().splitlines()), "")
    message = first_line if isinstance(cause, RunError) else f"{type(cause).__name__}: {first_line}"
    is_out_of_memory = isinstance(cause, OutOfMemoryError | MemoryError) or OUT_OF_MEMORY.search(str(cause))
    return {"kind": "oom" if is_out_of_memory else "error", "message": message}


def describe_exit(status: int) -> str:
    return f"was killed by {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"


def first_failure(exits: dict[int, int], reports: dict[int, dict[str, Any]], logs: Path) -> Exception | None:
    """A rank that died without a word comes first, and then the earliest error: the others only lost their peer."""
    for rank, status in exits.items():
        if status and rank not in reports:
            hint = ", as happens when the machine runs out of memory" if status == -signal.SIGKILL else ""
            return RunError(f"Rank {rank} {describe_exit(status)}{hint}.", rank_log(logs, rank), status)
    failed = [(report["time"], rank) for rank, report in reports.items() if "kind" in report]
    if not failed:
        return None
    _, rank = min(failed)
    kind, message = reports[rank]["kind"], reports[rank]["message"]
    if kind == "input":
        return InputError(message)
    if kind == "oom":
        return OutOfMemoryError(f"Rank {rank} ran out of memory: {message}", rank_log(logs, rank))
    return RunError(f"Rank {rank} failed: {message}", rank_log(logs, rank))
