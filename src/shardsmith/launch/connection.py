"""The launcher's end of the hosts' fork servers.

A `Channel` is one process of ours, with a server at its other end: ssh, or the server itself. Under Slurm it is one
srun with a server on every node, since on Slingshot networks only the tasks of one job step can reach each other.

A `Connection` stands for one host's server. So a channel has one connection, or under Slurm one for each node. Two
threads of the channel read its process's stdout and stderr, and pass what they find to the right connection. srun puts
a *label*, the task's number, before each line, which tells whose stderr it is.
"""

import contextlib
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from shardsmith.errors import HostError, RunError
from shardsmith.launch.forkserver import ANSWER_MARK
from shardsmith.launch.hosts import STEP_ABORTED, Host, SlurmHost, SshHost, ended_task, split_label

_CLOSING_SECONDS = 60  # for each stage of ending a channel's process
_NO_LABEL = ""  # of a line of stderr that does not come from one of srun's tasks


def _python_command(module: str, *arguments: object) -> list[str]:
    """Return the command that runs the `main` of a module of this package.

    Our import path is set in the code and not in PYTHONPATH, which the programs that it starts must not inherit.
    """
    import_path = [entry for entry in sys.path if entry]
    code = f"import sys; sys.path[:] = {import_path!r}; from shardsmith.launch.{module} import main; main()"
    return [sys.executable, "-P", "-c", code, *map(str, arguments)]


class Channel:
    """A child process whose stdin and stdout lead to the fork servers of one or more hosts."""

    def __init__(
        self, hosts: Sequence[Host], modules: Sequence[str], env: Mapping[str, str], news: threading.Event
    ) -> None:
        """Start the servers, which import `modules`. `news` is set whenever there is something to receive."""
        self._host = hosts[0]
        self._is_srun = isinstance(self._host, SlurmHost)
        self.connections = {host.name: Connection(host, self, news) for host in hosts}
        self._stderr_tails: dict[str, deque[str]] = defaultdict(lambda: deque(maxlen=2))  # by srun's label
        self._process = subprocess.Popen(
            self._host.command(_python_command("forkserver", *modules), hosts),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=self._host.command_environment() | dict(env),
            start_new_session=True,  # Ctrl-C reaches the launcher alone, which then ends the ranks
        )
        self._error_reader = threading.Thread(target=self._read_errors, daemon=True)
        self._error_reader.start()
        threading.Thread(target=self._read_answers, daemon=True).start()
        name = None if self._is_srun else self._host.name  # under srun, each server takes its node's name
        self.write({"name": name, "defaults": self._host.forwarded_environment()})

    def _last_errors(self, label: str) -> str:
        """Return the end of stderr under one of srun's labels: two lines, or one if this machine is the only host."""
        num_lines = 2 if self._host.name else 1
        return " ".join(list(self._stderr_tails[label])[-num_lines:])

    def _read_errors(self) -> None:
        """Keep the last lines of stderr, and end the connection to any host whose task srun reports as ended."""
        assert self._process.stderr
        is_step_aborted = False
        with self._process.stderr as raw_lines:
            for raw_line in raw_lines:
                line = raw_line.decode(errors="replace").strip()
                if not line:
                    continue
                if not self._is_srun:
                    self._stderr_tails[_NO_LABEL].append(line)
                    continue
                label, text = split_label(line)
                self._stderr_tails[label].append(text)
                if STEP_ABORTED.match(line):
                    is_step_aborted = True
                task = ended_task(line)
                if task and task.host in self.connections:
                    connection = self.connections[task.host]
                    connection.end(task.how, self._last_errors(task.label), is_host_at_fault=not is_step_aborted)

    def _read_answers(self) -> None:
        """Pass the pieces of answers to their connections, and end every connection once the process has ended."""
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if ANSWER_MARK in line and line.endswith(b"\n"):  # a login script may print too
                    name, piece, is_last = json.loads(line.partition(ANSWER_MARK)[2])
                    self.connections[name].take_piece(piece, is_last)
        status = self._process.wait()
        self._error_reader.join(timeout=1)  # ssh's master connection may hold that pipe for long
        for connection in self.connections.values():
            connection.end(f"status {status}", self._last_errors(_NO_LABEL), is_host_at_fault=not self._is_srun)

    def write(self, message: dict[str, Any]) -> None:
        """Send a message to all the servers on this channel."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # receiving will say why
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
            self._process.stdin.flush()

    def hang_up(self) -> None:
        """Close the servers' stdin, which makes them end their ranks and themselves."""
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def close(self, is_broken: bool = False) -> None:
        """Hang up and wait until the process is gone. Only a ready, unbroken channel gets time to end by itself."""
        self.hang_up()
        first = self.connections[self._host.name]
        if first.is_ready and not is_broken:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_CLOSING_SECONDS)
        if self._process.poll() is None:  # it is still importing, or frozen
            self._end_by_force(first.identity)
        self._process.wait()

    def _end_by_force(self, server_identity: list[float] | None) -> None:
        """Kill the channel's process, and first the server behind ssh, which that would not reach."""
        if server_identity and isinstance(self._host, SshHost):
            with contextlib.suppress(subprocess.TimeoutExpired):
                command = self._host.command(_python_command("descendants", *server_identity))
                subprocess.run(command, input=b"", capture_output=True, timeout=_CLOSING_SECONDS, check=False)
        # srun takes its tasks along on SIGTERM.
        self._process.send_signal(signal.SIGTERM if self._is_srun else signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSING_SECONDS)
        self._process.kill()


class _Disconnection(NamedTuple):
    """How a connection ended."""

    description: str
    is_host_at_fault: bool


class Connection:
    """The launcher's view of one host's fork server: the answers that it has sent, and whether it has ended."""

    def __init__(self, host: Host, channel: Channel, news: threading.Event) -> None:
        self.host = host
        self.channel = channel
        self.identity: list[float] | None = None  # the server's process id and start time
        self.is_ready = False  # whether the server has finished its imports
        self._news = news
        self._started_at = time.monotonic()
        self._partial_answer = ""
        self._answers: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()  # None marks the end
        self._disconnection: _Disconnection | None = None

    def take_piece(self, piece: str, is_last: bool) -> None:
        """Add a piece to the answer that is arriving, and act on the answer once it is whole."""
        self._partial_answer += piece
        if not is_last:
            return
        answer = json.loads(self._partial_answer)
        self._partial_answer = ""
        # These two answers reply to no request of the launcher's, so they are dealt with here and not queued.
        if "identity" in answer:
            self.identity = answer["identity"]
        elif "signal" in answer:
            if isinstance(self.host, SlurmHost):  # Slurm warns only the job's steps of a preemption
                os.kill(os.getpid(), answer["signal"])
        else:
            self._answers.put(answer)
            self._news.set()

    def end(self, how: str, last_errors: str, is_host_at_fault: bool) -> None:
        """Record that the server has ended, and wake whoever waits for it. The first account of its end stands."""
        if self._disconnection is None:
            description = f"({how}). {last_errors}".strip()
            self._disconnection = _Disconnection(description=description, is_host_at_fault=is_host_at_fault)
        self._answers.put(None)
        self._news.set()

    @property
    def fault(self) -> RunError | None:
        """The error that says why the server has ended, or None while it is running."""
        if self._disconnection is None:
            return None
        event = "ended" if self.is_ready else "did not start"
        return self.error(f"{event} {self._disconnection.description}", self._disconnection.is_host_at_fault)

    def receive(self, seconds: float | None = None) -> dict[str, Any] | None:
        """Return the next answer, or None if none comes within `seconds`. Raise `fault` if the server has ended."""
        try:
            answer = self._answers.get(timeout=seconds)
        except queue.Empty:
            return None
        if answer is None:
            self._answers.put(None)  # so that the next call raises too
            assert self.fault
            raise self.fault
        return answer

    def await_start(self, seconds: float) -> None:
        """Wait until the server is ready, and raise an error if it is not within `seconds` of being started."""
        if self.is_ready:
            return
        seconds_left = max(0, self._started_at + seconds - time.monotonic())
        if not self.receive(seconds_left):
            raise self.error(f"did not start within {seconds:g} s. See run.hang_long_seconds.")
        self.is_ready = True

    def error(self, problem: str, is_host_at_fault: bool = True) -> RunError:
        """Build the error for a problem of the server. Only a host that has a name can be blamed."""
        name = self.host.name
        if not name:
            return RunError(f"The process that starts the ranks {problem}")
        message = f"The process that starts the ranks on {name} {problem}"
        return HostError(name, message) if is_host_at_fault else RunError(message)


def send(connections: Iterable[Connection], request: dict[str, Any] | None) -> None:
    """Send a request to these servers, once on each channel. None asks them to end their ranks, if they have any."""
    channels_by_host = {connection.host.name: connection.channel for connection in connections}
    for channel in dict.fromkeys(channels_by_host.values()):
        channel.write({"to": list(channels_by_host), "request": request})
