"""A process that does the slow imports once, and then forks a host's ranks on request, in milliseconds.

It never touches a device, so its children can. It reads a JSON request per line of stdin, which names the hosts that
it is for, and answers on stdout: how the ranks ended, and then that they are gone. When its stdin closes, as it does
when the launcher is killed or its ssh connection breaks, it ends its ranks and itself.

The first line that it reads is a greeting, with its host's `name` and `defaults` for its environment. Every later one
has the hosts that it is `to`, and a `request`. These are its answers:

    to the greeting                      `identity` at once, and `ready` after the imports
    to a request to `meet` a peer        `meeting`, the address and port that it listens at, or an `error`
    to a request to run a `function`     `endings` and `succeeded`, and `cleared` once the ranks are gone
    to a null request                    nothing more: this only ends the ranks early
    to a stop signal                     `signal`

multiprocessing's own fork server would import the user's `__main__` again in every rank, and leaves orphans.
"""

import contextlib
import gc
import json
import mmap
import os
import pkgutil
import select
import signal
import socket
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from shardsmith.errors import InputError
from shardsmith.heartbeat import TICK_SECONDS, Pulse
from shardsmith.launch.descendants import adopt_orphans, end_descendants
from shardsmith.launch.failures import describe_abort
from shardsmith.launch.network import listen, own_address
from shardsmith.launch.rank import report_path, run_rank
from shardsmith.run_folder import rank_log
from shardsmith.signals import STOP_SIGNALS

# This stands before each piece of an answer, to tell it from whatever else arrives on stdout, such as the output of a
# login script.
ANSWER_MARK = b"shardsmith answers "
_PIECE_CHARACTERS = 400  # escaped, they fit the 1,024 bytes of a line that srun keeps whole
_LOG_TAIL_BYTES = 2**16
_POLL_SECONDS = 0.01
_LAST_WORDS_SECONDS = 0.2  # after a failure: the rank that caused it may be just behind the one that noticed


class _Rank:
    """The server's view of one of its forks: its exit status, its heartbeat, and the files that it writes."""

    def __init__(self, log: Path, report: Path) -> None:
        self._log = log
        self._report = report
        self._log_start = log.stat().st_size if log.exists() else 0  # earlier starts wrote to it too
        self.pulse = Pulse.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))  # shared with the fork
        self._ticks_seen = 0
        self.pid = 0  # until it is forked
        self.silent_seconds = 0.0
        self.status: int | None = None

    def poll(self, seconds_passed: float) -> None:
        """Note whether the rank has exited, and for how long its heartbeat has been missing."""
        ended_pid, wait_status = os.waitpid(self.pid, os.WNOHANG)
        self.status = os.waitstatus_to_exitcode(wait_status) if ended_pid else None
        if self.pulse.max_silent_seconds and self.pulse.ticks == self._ticks_seen:
            # At most a tick is counted, since the whole job may have been suspended meanwhile.
            self.silent_seconds += min(seconds_passed, TICK_SECONDS)
        else:
            self.silent_seconds = 0
        self._ticks_seen = self.pulse.ticks

    @property
    def has_failed(self) -> bool:
        """Whether the rank has exited with an error, or been silent for longer than it may."""
        # A limit of 0 means that the rank may be silent for ever.
        return bool(self.status) or self.silent_seconds > self.pulse.max_silent_seconds > 0

    def ending(self) -> dict[str, Any]:
        """Return the fields of the rank's `Ending`, except its host."""
        report = json.loads(self._report.read_bytes()) if self._report.exists() else self._report_from_log()
        return {
            "status": self.status,
            "report": report,
            "silent_seconds": self.silent_seconds,
            "stuck_seconds": self.pulse.stuck_seconds,
        }

    def _report_from_log(self) -> dict[str, Any]:
        """Make a report from the log of a rank that a library has aborted. It is empty for any other rank."""
        may_have_aborted = self.status in (None, -signal.SIGABRT)  # one that is still there may be dumping its core
        if not may_have_aborted or not self._log.exists():
            return {}
        with self._log.open("rb") as file:
            file.seek(max(self._log_start, self._log.stat().st_size - _LOG_TAIL_BYTES))
            report = describe_abort(file.read().decode(errors="replace"))
        if not report:
            return {}
        return report | {"time": time.time()}


def _supervise(ranks: list[_Rank]) -> None:
    """Wait until all ranks have ended, one has failed, or the launcher has sent a line or hung up."""
    while running := [rank for rank in ranks if rank.status is None]:
        has_failure = any(rank.has_failed for rank in ranks)
        began = time.monotonic()
        wait_seconds = _LAST_WORDS_SECONDS if has_failure else _POLL_SECONDS
        readable, _, _ = select.select([sys.stdin], [], [], wait_seconds)
        for rank in running:
            rank.poll(time.monotonic() - began)
        if has_failure or readable:
            return


class _Server:
    """Carries out the launcher's requests on one host, and answers them."""

    def __init__(self, name: str) -> None:
        self.name = name
        # Answers go to a copy of stdout. Stdout itself becomes stderr, so that nothing an import prints mixes in.
        self._answer_fd = os.dup(1)
        os.dup2(2, 1)
        self._listener: socket.socket | None = None  # at which the ranks of several hosts will meet

    def answer(self, **fields: Any) -> None:
        """Send fields to the launcher as JSON, in marked lines that are short enough for srun to keep whole."""
        text = json.dumps(fields)
        lines = []
        for start in range(0, len(text), _PIECE_CHARACTERS):
            end = start + _PIECE_CHARACTERS
            is_last = end >= len(text)
            lines.append(ANSWER_MARK + json.dumps([self.name, text[start:end], is_last]).encode() + b"\n")
        unsent = b"".join(lines)
        earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # since their handler answers too
        with contextlib.suppress(BrokenPipeError):  # stdin then closes as well
            while unsent:
                num_written = os.write(self._answer_fd, unsent)
                unsent = unsent[num_written:]
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)

    def meet(self, peer: str, port: int) -> None:
        """Open the socket at which the ranks will meet, where `peer` can reach it, and answer with its address.

        With port 0, the kernel chooses the port.
        """
        try:
            self._listener = listen(own_address(peer), port)
            self.answer(meeting=self._listener.getsockname()[:2])
        except InputError as error:
            self.answer(error=str(error))
        except OSError as error:
            self.answer(error=f"{self.name} cannot listen at port {port}: {os.strerror(error.errno or 0)}.")

    def run(self, request: dict[str, Any], scratch: Path) -> None:
        """Fork this host's ranks, watch them, answer with how they ended, and then end whatever is left of them.

        `Launcher.run` builds the request. Its `local_ranks` is the number of ranks on each host. Its `node` is this
        host's index among them, which `main` adds where it is missing. `scratch` is a temporary folder, in which the
        ranks leave their reports.
        """
        first_rank = request["node"] * request["local_ranks"]
        numbers = range(first_rank, first_rank + request["local_ranks"])
        logs = Path(request["cwd"], request["logs"] or scratch)
        ranks = {number: _Rank(rank_log(logs, number), report_path(scratch, number)) for number in numbers}
        for number, rank in ranks.items():
            pid = os.fork()
            if pid == 0:
                # The rank must live to save, and must not answer as the server does.
                for stop_signal in STOP_SIGNALS:
                    signal.signal(stop_signal, lambda *_: None)
                os.close(self._answer_fd)
                run_rank(request, number, scratch, rank.pulse, self._listener)  # which never returns
            rank.pid = pid
        if self._listener:
            self._listener.close()
        _supervise(list(ranks.values()))
        endings = {number: rank.ending() for number, rank in ranks.items()}
        self.answer(endings=endings, succeeded=all(rank.status == 0 for rank in ranks.values()))
        end_descendants(request["grace_seconds"])


def _prepare_to_fork(modules: list[str]) -> None:
    """Do the slow imports. Each name is a module, or `module:attribute` for a value that is computed on first use."""
    # A server that only starts other trainers' programs imports no NumPy, and leaves this variable as it is.
    if not all(name.startswith("shardsmith.launch.") for name in modules):
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start threads on import, and threads do not fork
    gc.disable()  # importing torch leaves little garbage, and looking for it takes a seventh of the time
    for name in modules:
        pkgutil.resolve_name(name)
    adopt_orphans()
    gc.freeze()  # collections in a rank then neither visit nor copy these objects
    gc.enable()


def main() -> None:
    """Import the modules that the arguments name, and serve requests until stdin closes."""
    stdin = os.fdopen(0, "rb", buffering=0)  # unbuffered, or `select` would miss a request to stop
    messages = map(json.loads, stdin)
    greeting = next(messages)
    server = _Server(os.environ["SLURMD_NODENAME"] if greeting["name"] is None else greeting["name"])
    server.answer(identity=[os.getpid(), psutil.Process().create_time()])
    # A queue sends the stop signals to every process of a job, and the ranks must live to save.
    for stop_signal in STOP_SIGNALS:
        signal.signal(stop_signal, lambda number, _: server.answer(signal=number))
    os.environ.update(greeting["defaults"] | dict(os.environ))
    _prepare_to_fork(sys.argv[1:])
    server.answer(ready=True)
    for message in messages:
        if server.name not in message["to"]:
            continue
        request = message["request"]
        if not request:  # it asks to end ranks that are gone by now
            continue
        if "meet" in request:
            server.meet(request["meet"], request["port"])
            continue
        node = message["to"].index(server.name)
        with tempfile.TemporaryDirectory(prefix="shardsmith-") as scratch:
            server.run({"node": node} | request, Path(scratch))
        server.answer(cleared=True)
    os._exit(0)  # tearing torch down takes a second
