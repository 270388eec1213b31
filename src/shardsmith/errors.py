"""The two ways a command can fail. The command line turns them into exit statuses 2 and 1."""

import errno
import textwrap
from pathlib import Path


class InputError(Exception):
    """Something that the user gave is wrong. The message names it and says what to do."""


class WrongBatchError(InputError):
    """Another trainer ran a batch other than the one that it was given, so no result of the search holds."""


class RunError(Exception):
    """The input was acceptable, but the work failed. `log` says more, where there is one."""

    stopped_by: str | None = None  # what had asked the work to stop, when it failed before it could

    def __init__(self, message: str, log: Path | None = None, status: int = 1) -> None:
        super().__init__(f"{message}\nSee {log}" if log else message)
        self.log, self.status = log, status  # of the process that failed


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
    """All of a message, up to a screenful."""
    return textwrap.shorten(str(error)[:20_000], 2000, placeholder=" ...") or type(error).__name__


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def describe_os_error(error: OSError) -> str:
    cause = f"the disk is full ({error.strerror})" if error.errno in (errno.ENOSPC, errno.EDQUOT) else error.strerror
    return f"{error.filename}: {cause}" if error.filename and cause else cause or str(error)


def some_of(names: list[str], shown: int = 3) -> str:
    """List the first few names for a message, and count the rest."""
    listed = ", ".join(names[:shown])
    return f"{listed} and {len(names) - shown:,} more" if len(names) > shown else listed
