"""`status.json`: what the process in charge of a run last said of it."""

import json
import socket
import time
from pathlib import Path
from typing import Any, Literal

import psutil

from shardsmith.errors import InputError
from shardsmith.files import check_format_version, write_atomically

FORMAT_VERSION = 1
_BEAT_SECONDS, _SILENT_SECONDS = 10, 120

State = Literal["running", "finished", "stopped", "failed"]


class StatusWriter:
    def __init__(self, path: Path, steps: int) -> None:
        me = psutil.Process()
        process = {"host": socket.gethostname(), "pid": me.pid, "process_began_at": me.create_time()}
        self._path, self._fixed = path, {"format_version": FORMAT_VERSION, "steps": steps} | process
        self.write("running")

    def write(self, state: State, reason: str | None = None) -> None:
        self._written_at = time.time()
        said = {"state": state, "reason": reason, "written_at": self._written_at}
        write_atomically(self._path, json.dumps(self._fixed | said, indent=1))

    def beat(self) -> None:
        """From another machine, this is the only sign of life."""
        if time.time() > self._written_at + _BEAT_SECONDS:
            self.write("running")


def _is_alive(status: dict[str, Any]) -> bool:
    if status["host"] != socket.gethostname():
        return time.time() < status["written_at"] + _SILENT_SECONDS
    try:
        process = psutil.Process(status["pid"])
        return abs(process.create_time() - status["process_began_at"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_status(path: Path) -> dict[str, Any]:
    """A run that was `running` and has no process any more is `dead`."""
    try:
        status = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"Shardsmith's trainer has not started in {path.parent}: there is no {path.name}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not JSON')}.") from None
    check_format_version(status, FORMAT_VERSION, path)
    if status["state"] == "running" and not _is_alive(status):
        return status | {"state": "dead", "reason": "its process ended without a word"}
    return status
