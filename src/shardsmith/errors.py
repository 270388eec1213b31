"""The two ways a command can fail: `InputError` gives exit status 2, and `RunError` gives 1.

`main` in `cli/main.py` decides that by the class alone. It catches `StoppedError` first, and exits with 0 for it.
"""

import errno
import textwrap
from pathlib import Path

_MAX_READ_CHARACTERS = 20_000  # of a message, before its white space is collapsed
_MAX_SHOWN_CHARACTERS = 2000  # about a screenful


class InputError(Exception):
    """Something that the user gave is wrong. The message names it and says what to do."""


class WrongBatchError(InputError):
    """Another trainer ran a batch other than the one that it was given, so no result of the search holds."""


class RunError(Exception):
    """The input was acceptable, but the work failed. `log` says more, where there is one."""

    # Set by the supervisor (`supervisor/supervising.py`) if the ranks failed after they had been asked to stop. It is
    # that request's reason, one of `run_folder.STOP_REASONS`, such as "SIGTERM". The failure is then handled as that
    # stop would have been: the ranks are not restarted, and a Slurm job may be requeued.
    stopped_by: str | None = None

    def __init__(self, message: str, log: Path | None = None, status: int = 1) -> None:
        super().__init__(f"{message}\nSee {log}" if log else message)
        self.log = log
        self.status = status  # the exit status of the process that failed, such as a rank; not the command's own


class OutOfMemoryError(RunError):
    """A rank needed more memory than its device, or `cluster.memory_limit_gib`, allows."""


class DivergedError(RunError):
    """The numbers went wrong, as they would again after a restart."""


class HostError(RunError):
    """A machine is to blame: a rank on it died or hung, or its device failed. With no `log`, it is out of reach."""

    def __init__(self, host: str, message: str, log: Path | None = None, status: int = 1) -> None:
        super().__init__(message, log, status)
        self.host = host


class LostNodeError(RunError):
    """A node that started Shardsmith by itself never came, or has left. Nothing here can start it again."""


class StoppedError(RunError):
    """The kill switch, which is the file that `run.kill_switch` names, ended the work before it had a result.

    Nothing failed, so the command exits with 0, although the inherited `status` keeps its default of 1.
    """


def in_one_line(error: BaseException | str) -> str:
    """Return an error's whole message on one line, cut off after about a screenful."""
    message = str(error)[:_MAX_READ_CHARACTERS]
    return textwrap.shorten(message, _MAX_SHOWN_CHARACTERS, placeholder=" ...") or type(error).__name__


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or the name of its type if the message is empty."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def describe_os_error(error: OSError) -> str:
    """Describe an error of the operating system for the user: the file, if there is one, and the cause."""
    cause = error.strerror
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        cause = f"the disk is full ({error.strerror})"
    if error.filename and cause:
        return f"{error.filename}: {cause}"
    return cause or str(error)


def some_of(names: list[str], shown: int = 3) -> str:
    """List the first few names for a message, and count the rest."""
    listed = ", ".join(names[:shown])
    return f"{listed} and {len(names) - shown:,} more" if len(names) > shown else listed
