"""`status.json`: what the process in charge of a run last said of it."""

import contextlib
import json
import socket
import threading
import time
from pathlib import Path
from typing import Any, Literal

import psutil

from shardsmith.errors import InputError
from shardsmith.files import check_format_version, write_atomically
from shardsmith.launch import slurm

FORMAT_VERSION = 1
_BEAT_SECONDS, _SILENT_SECONDS = 10, 120

State = Literal["starting", "running", "finished", "stopped", "failed"]
ALIVE = ("starting", "running")


class StatusWriter:
    """While the run is alive it keeps writing: from another machine, that is the only sign of life."""

    def __init__(self, path: Path, steps: int) -> None:
        me = psutil.Process()
        process = {"host": socket.gethostname(), "pid": me.pid, "process_began_at": me.create_time()}
        self._path = path
        self._fixed = {"format_version": FORMAT_VERSION, "steps": steps, "job": slurm.current_job_id()} | process
        self._lock, self._has_ended = threading.RLock(), threading.Event()
        self.write("starting")
        threading.Thread(target=self._beat, daemon=True).start()

    def write(self, state: State, reason: str | None = None) -> None:
        with self._lock:
            self._state = state
            if state not in ALIVE:
                self._has_ended.set()
            said = {"state": state, "reason": reason, "written_at": time.time()}
            write_atomically(self._path, json.dumps(self._fixed | said, indent=1))

    def _beat(self) -> None:
        while not self._has_ended.wait(_BEAT_SECONDS):
            with self._lock, contextlib.suppress(OSError):  # a full disk is for the ranks to report
                if self._state in ALIVE:
                    self.write(self._state)


def _is_alive(status: dict[str, Any]) -> bool:
    if status["host"] != socket.gethostname():
        return time.time() < status["written_at"] + _SILENT_SECONDS
    try:
        process = psutil.Process(status["pid"])
        return abs(process.create_time() - status["process_began_at"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def read_status(path: Path) -> dict[str, Any]:
    """A run that was alive and has no process any more is `dead`."""
    try:
        status = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise InputError(f"Shardsmith's trainer has not started in {path.parent}: there is no {path.name}.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', 'it is not JSON')}.") from None
    check_format_version(status, FORMAT_VERSION, path)
    if status["state"] in ALIVE and not _is_alive(status):
        return status | {"state": "dead", "reason": "its process ended without a word"}
    return status
