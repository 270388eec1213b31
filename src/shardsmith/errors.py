"""The two ways a command can fail. The command line turns them into exit statuses 2 and 1."""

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

    stopped_by: str | None = None  # what had asked the work to stop, when it failed before it could

    def __init__(self, message: str, log: Path | None = None, status: int = 1) -> None:
        super().__init__(f"{message}\nSee {log}" if log else message)
        self.log = log
        self.status = status  # the exit status of the process that failed


class OutOfMemoryError(RunError):
    """A rank needed more memory than its device, or `cluster.memory_limit_gib`, allows."""


class DivergedError(RunError):
    """The numbers went wrong, as they would again after a restart."""


class HostError(RunError):
    """A machine is to blame: a rank on it died or hung, or its device failed. With no `log`, it is out of reach."""

    def __init__(self, host: str, message: str, log: Path | None = None, status: int = 1) -> None:
        super().__init__(message, log, status)
        self.host = host


class StoppedError(RunError):
    """The kill switch ended the work before it had a result. Nothing failed, so the exit status is 0."""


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
