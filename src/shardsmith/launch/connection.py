"""The launcher's end of one host's fork server."""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

from shardsmith.errors import HostError, RunError
from shardsmith.launch.forkserver import ANSWER_MARK
from shardsmith.launch.hosts import Host, SlurmHost, SshHost

_CLOSING_SECONDS = 60


def _python(module: str, *arguments: object) -> list[str]:
    """Runs a module's `main` with our import path, which the programs that it starts must not inherit."""
    path = list(filter(None, sys.path))
    code = f"import sys; sys.path[:] = {path!r}; from shardsmith.launch.{module} import main; main()"
    return [sys.executable, "-P", "-c", code, *map(str, arguments)]


class Connection:
    def __init__(self, host: Host, modules: Sequence[str], env: Mapping[str, str], news: threading.Event) -> None:
        """`news` is set whenever there is something to receive."""
        self.host, self._news = host, news
        self._errors = tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._answers: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._identity: list[float] | None = None  # the server's process id and start time
        self._is_ready, self._began = False, time.monotonic()
        self._process = subprocess.Popen(
            host.command(_python("forkserver", *modules)),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            env=os.environ | dict(env),
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which then ends the ranks
        )
        threading.Thread(target=self._read, daemon=True).start()
        self.send({"defaults": host.environment()})

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:  # a login script may print too
                if ANSWER_MARK in line and line.endswith(b"\n"):
                    self._take(json.loads(line.partition(ANSWER_MARK)[2]))
        self._answers.put(None)
        self._news.set()

    def _take(self, answer: dict[str, Any]) -> None:
        if "identity" in answer:
            self._identity = answer["identity"]
        elif "signal" not in answer:
            self._answers.put(answer)
            self._news.set()
        elif isinstance(self.host, SlurmHost):  # which warns only the job's steps of a preemption
            os.kill(os.getpid(), answer["signal"])

    def send(self, request: dict[str, Any] | None) -> None:
        """None ends the ranks, if there are any."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # receiving will say why
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()

    def receive(self, seconds: float | None = None) -> dict[str, Any] | None:
        """None if nothing has come in that time."""
        try:
            answer = self._answers.get(timeout=seconds)
        except queue.Empty:
            return None
        if answer is None:
            self._answers.put(None)
            self._errors.seek(0)
            last_words = " ".join(self._errors.read().strip().splitlines()[-2 if self.host.name else -1 :])
            verb = "ended" if self._is_ready else "did not start"
            raise self.lost(f"{verb} (status {self._process.wait()}). {last_words}".strip())
        return answer

    def await_start(self, seconds: float) -> None:
        """They count from when it was started."""
        if not self._is_ready and not self.receive(max(0, self._began + seconds - time.monotonic())):
            raise self.lost(f"did not start within {seconds:g} s. See run.hang_long_seconds.")
        self._is_ready = True

    def lost(self, problem: str) -> RunError:
        if self.host.name:
            return HostError(self.host.name, f"The process that starts the ranks on {self.host.name} {problem}")
        return RunError(f"The process that starts the ranks {problem}")

    def hang_up(self) -> None:
        """The server then ends its ranks and itself."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def close(self, is_broken: bool = False) -> None:
        self.hang_up()
        if self._is_ready and not is_broken:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS)
        if self._process.poll() is None:  # it is still importing, or frozen
            if self._identity and isinstance(self.host, SshHost):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    ending = self.host.command(_python("descendants", *self._identity))
                    subprocess.run(ending, input=b"", capture_output=True, timeout=_CLOSING_SECONDS, check=False)
            # srun takes its task along on SIGTERM.
            self._process.send_signal(signal.SIGTERM if isinstance(self.host, SlurmHost) else signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS)
            self._process.kill()
        self._process.wait()
        self._errors.close()
