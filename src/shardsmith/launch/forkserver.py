"""A process that does the slow imports once, and then forks a host's ranks on request, in milliseconds.

It never touches a device, so its children can. It reads a JSON request per line of stdin and answers on stdout: how
the ranks ended, and then that they are gone. When its stdin closes, as it does when the launcher is killed or its ssh
connection breaks, it ends its ranks and itself.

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
from shardsmith.launch.network import listen, own_address
from shardsmith.launch.rank import report_path, run_rank
from shardsmith.signals import STOP_SIGNALS

ANSWER_MARK = b"shardsmith answers "
_POLL_SECONDS = 0.01
_LAST_WORDS_SECONDS = 0.2  # after a failure: the rank that caused it may be just behind the one that noticed


class _Rank:
    def __init__(self) -> None:
        self.pulse = Pulse.from_buffer(mmap.mmap(-1, mmap.PAGESIZE))  # shared with the fork
        self.pid = self._ticks = 0
        self.silent_seconds = 0.0
        self.status: int | None = None

    def look(self, seconds_passed: float) -> None:
        ended, status = os.waitpid(self.pid, os.WNOHANG)
        self.status = os.waitstatus_to_exitcode(status) if ended else None
        is_silent = self.pulse.max_silent_seconds and self.pulse.ticks == self._ticks
        self.silent_seconds = self.silent_seconds + min(seconds_passed, TICK_SECONDS) if is_silent else 0
        self._ticks = self.pulse.ticks

    @property
    def has_failed(self) -> bool:
        return bool(self.status) or self.silent_seconds > self.pulse.max_silent_seconds > 0


def _supervise(ranks: list[_Rank]) -> None:
    """Waits until all have ended, one has failed, or the launcher speaks."""
    is_over = False
    while (running := [rank for rank in ranks if rank.status is None]) and not is_over:
        is_over, began = any(rank.has_failed for rank in ranks), time.monotonic()
        is_over |= bool(select.select([sys.stdin], [], [], _LAST_WORDS_SECONDS if is_over else _POLL_SECONDS)[0])
        for rank in running:
            rank.look(time.monotonic() - began)


class _Server:
    def __init__(self) -> None:
        self._answers = os.dup(1)
        os.dup2(2, 1)  # whatever an import prints must not mix with an answer
        self._listener: socket.socket | None = None

    def answer(self, **fields: Any) -> None:
        line = ANSWER_MARK + json.dumps(fields).encode() + b"\n"
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)  # whose handler answers too
        with contextlib.suppress(BrokenPipeError):  # stdin then closes as well
            while line:
                line = line[os.write(self._answers, line) :]
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)

    def meet(self, peer: str) -> None:
        try:
            self._listener = listen(own_address(peer))
            self.answer(meeting=self._listener.getsockname()[:2])
        except InputError as error:
            self.answer(error=str(error))

    def run(self, request: dict[str, Any], scratch: Path) -> None:
        first = request["node"] * request["local_ranks"]
        ranks = {number: _Rank() for number in range(first, first + request["local_ranks"])}
        for number, rank in ranks.items():
            if (pid := os.fork()) == 0:
                for stop_signal in STOP_SIGNALS:
                    signal.signal(stop_signal, lambda *_: None)
                os.close(self._answers)
                run_rank(request, number, scratch, rank.pulse, self._listener)
            rank.pid = pid
        if self._listener:
            self._listener.close()
        _supervise(list(ranks.values()))
        endings = {}
        for number, rank in ranks.items():
            report = json.loads(path.read_bytes()) if (path := report_path(scratch, number)).exists() else {}
            endings[number] = {"status": rank.status, "silent_seconds": rank.silent_seconds, "report": report}
        self.answer(endings=endings, succeeded=all(rank.status == 0 for rank in ranks.values()))
        end_descendants(request["grace_seconds"])


def main() -> None:
    (server := _Server()).answer(identity=[os.getpid(), psutil.Process().create_time()])
    for number in STOP_SIGNALS:  # a queue sends them to every process of a job, and the ranks must live to save
        signal.signal(number, lambda got, _: server.answer(signal=got))
    requests = map(json.loads, os.fdopen(0, "rb", buffering=0))  # unbuffered, or `select` would miss a request to stop
    os.environ.update(next(requests)["defaults"] | dict(os.environ))
    if not all(name.startswith("shardsmith.launch.") for name in sys.argv[1:]):
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start threads on import, and threads do not fork
    gc.disable()  # importing torch leaves little garbage, and looking for it takes a seventh of the time
    for name in sys.argv[1:]:  # a module, or `module:attribute` for one that is worked out on first use
        pkgutil.resolve_name(name)
    adopt_orphans()
    gc.freeze()  # collections in a rank then neither visit nor copy these objects
    gc.enable()
    server.answer(ready=True)
    for request in filter(None, requests):  # the rest ask to end ranks, which have ended by now
        if "meet" in request:
            server.meet(request["meet"])
            continue
        with tempfile.TemporaryDirectory(prefix="shardsmith-") as scratch:
            server.run(request, Path(scratch))
        server.answer(cleared=True)
    os._exit(0)  # tearing torch down takes a second
