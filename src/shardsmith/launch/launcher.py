"""Starts ranks on one or more hosts, watches them, and ends them. On one host they talk over loopback only.

A *run* here is one call of `Launcher.run`, such as a trial, a device probe, or training until the next restart. A
*spare* is a host that has no ranks, and can take the place of one that fails. A *job step* is what one call of srun
starts inside a Slurm allocation. `forkserver.py` lists the requests and answers that pass between the two sides.
"""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from shardsmith.errors import HostError, InputError, RunError
from shardsmith.launch.connection import Channel, Connection, send
from shardsmith.launch.failures import Ending, first_failure
from shardsmith.launch.hosts import Host, SlurmHost
from shardsmith.launch.network import allow_many_sockets

log = logging.getLogger(__name__)

WORKER = "shardsmith.training.worker"  # the module with the functions that our own ranks run
WATCH_SECONDS = 0.05
_ANSWER_SECONDS = 15  # for a host to say how its ranks ended
_CLEARING_SECONDS = 120  # for it to be rid of them after that

Answers = dict[Connection, dict[str, Any]]  # what each host has said of how its ranks ended
_Faults = dict[Connection, RunError]


def rank_request(
    function: str,
    argument: Any,
    num_ranks: int,
    num_hosts: int,
    logs: Path | None,
    env: Mapping[str, str],
    grace_seconds: float,
) -> dict[str, Any]:
    """Return the request for a fork server to run ranks, all but its `meeting`, and make the folder for their logs."""
    if logs:
        logs.mkdir(parents=True, exist_ok=True)
    return {
        "function": function,
        "argument": argument,
        "cwd": str(Path.cwd()),
        "logs": str(logs) if logs else None,
        "num_ranks": num_ranks,
        "local_ranks": num_ranks // num_hosts,
        "env": env,
        "grace_seconds": grace_seconds,
    }


class Launcher:
    """A fork server on each host. Each `run` gets fresh processes from them, which already have `modules` imported."""

    def __init__(
        self,
        modules: Sequence[str] = (WORKER,),
        env: Mapping[str, str] | None = None,
        hosts: Sequence[Host] = (Host(),),
        spares: Sequence[Host] = (),
        start_seconds: float = 1800,
    ) -> None:
        """Start the servers without waiting for them. They get `env`, and `start_seconds` to do their imports."""
        self.hosts = list(hosts)
        self.env: dict[str, str] = {}  # added to the environment of the ranks
        self._modules = modules
        self._server_env = env or {}
        self._spares = list(spares)
        self._start_seconds = start_seconds
        self._news = threading.Event()  # set whenever a server has answered or ended
        self._connections: dict[Host, Connection] = {}
        if len(hosts) > 1:
            allow_many_sockets()
        self._connect()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        channels = {connection.channel for connection in self._connections.values()}
        for channel in channels:
            channel.hang_up()
        for channel in channels:
            channel.close()

    @property
    def host_names(self) -> list[str]:
        """The names of the hosts that a run's ranks are dealt to, in order."""
        return [host.name for host in self.hosts]

    def _connect(self) -> None:
        """Start a server on each host that has none."""
        missing = [host for host in self.hosts if host not in self._connections]
        if missing and isinstance(missing[0], SlurmHost):
            self._open_channel([*missing, *self._spares])  # a spare can join only a job step that it is already in
        else:
            for host in missing:
                self._open_channel([host])

    def _open_channel(self, hosts: Sequence[Host]) -> None:
        channel = Channel(hosts, self._modules, self._server_env, self._news)
        for connection in channel.connections.values():
            self._connections[connection.host] = connection

    def _host_faults(self, hosts: Sequence[Host]) -> _Faults:
        """Return the errors of those of `hosts` whose servers have ended through a fault of the host itself."""
        faults: _Faults = {}
        for host in hosts:
            connection = self._connections.get(host)
            if connection and isinstance(fault := connection.fault, HostError):
                faults[connection] = fault
        return faults

    def _drop_dead_spares(self) -> bool:
        """Forget the spares that have died, and tell whether there were any. srun starts no step with a dead node."""
        dead = self._host_faults(self._spares)
        for connection, fault in dead.items():
            log.warning("%s\n%s is no longer a spare.", fault, connection.host.name)
            self._spares.remove(connection.host)
        return bool(dead)

    def replace(self, name: str) -> str | None:
        """Put a spare in the place of the named host. Return the spare's name, or None if there is no spare."""
        self._drop_dead_spares()
        if not self._spares:
            return None
        index = self.host_names.index(name)
        connection = self._connections.get(self.hosts[index])
        if connection and len(connection.channel.connections) == 1:  # a shared channel still serves the other hosts
            self._disconnect(connection, is_broken=False)
        self.hosts[index] = self._spares.pop(0)
        return self.hosts[index].name

    def run(
        self,
        function: str,
        argument: Any,
        num_ranks: int = 1,
        logs: Path | None = None,
        watch: Callable[[], object] = lambda: None,
        nodes: int | None = None,
        grace_seconds: float = 0,
    ) -> list[Any]:
        """Call `module:function` on every rank, and return the results. The argument and results go through JSON.

        The ranks are dealt evenly to the first `nodes` hosts; by default, to all that get one. `watch` is called many
        times a second, and once at the end. Whatever it raises ends the ranks first: with `grace_seconds`, by SIGTERM.

        With `logs`, each rank's output is appended to its own file in that folder. The results are in the order of the
        ranks. If any rank fails, this raises the error of the one that caused the failure (`failures.first_failure`).
        """
        connections = self._ready_connections(nodes or num_ranks)
        request = rank_request(function, argument, num_ranks, len(connections), logs, self.env, grace_seconds)
        request["meeting"] = self._arrange_meeting(connections)
        answers: Answers = {}
        send(connections, request)
        try:
            self._await_ending(connections, answers, watch)
        finally:
            connection_fault = self._clear_ranks(connections, answers, grace_seconds)
        endings = {}
        for connection, answer in answers.items():
            for rank, fields in answer["endings"].items():
                endings[int(rank)] = Ending(**fields, host=connection.host.name)
        if failure := connection_fault or first_failure(endings, logs):
            raise failure
        watch()
        # A user's script that ends its fork with `os._exit(0)` has succeeded, and leaves no result.
        return [endings[rank].report.get("result") for rank in range(num_ranks)]

    def _ready_connections(self, num_hosts: int) -> list[Connection]:
        """Return the connections to the first hosts, once all can start ranks. A spare replaces one that cannot."""
        self._connect()
        connections = [self._connections[host] for host in self.hosts[:num_hosts]]
        faults: _Faults = {}
        for connection in connections:
            try:
                connection.await_start(self._start_seconds)
            except RunError as fault:
                faults[connection] = fault
        if not faults:
            return connections
        self._recover_from_failed_start(connections, faults, unused_hosts=self.hosts[num_hosts:])
        return self._ready_connections(num_hosts)

    def _recover_from_failed_start(
        self, connections: list[Connection], faults: _Faults, unused_hosts: Sequence[Host]
    ) -> None:
        """Drop or replace the host that kept servers from starting, so that another try can succeed, or raise."""
        has_dropped_spares = self._drop_dead_spares()
        if not _host_errors(faults):  # another node aborted their job step
            faults = faults | self._host_faults(unused_hosts)
        cause = self._give_up(faults, num_hosts=len({*connections, *faults}))
        assert cause
        # Under Slurm a dead spare keeps the whole job step from starting, so another try without it may succeed.
        if has_dropped_spares and not _host_errors(faults):
            return
        if not isinstance(cause, HostError):
            raise cause
        spare = self.replace(cause.host)
        if not spare:
            raise cause
        log.warning("%s\n%s takes its place.", cause, spare)

    def _arrange_meeting(self, connections: list[Connection]) -> list[Any] | None:
        """Have the first host listen where the second can reach it. Return the address and port; None for one host.

        The *meeting* is PyTorch's rendezvous: the address at which all ranks find rank 0's store. The ranks of a single
        host meet in a file instead.
        """
        if len(connections) == 1:
            return None
        return self._open_meeting(connections[0], connections[1].host.address())

    def _open_meeting(self, first: Connection, peer: str, port: int = 0) -> list[Any]:
        """Have a host listen where `peer` can reach it, by default on any port. Return the address and the port."""
        send([first], {"meet": peer, "port": port})
        answer = _answer_or_fault(first, _ANSWER_SECONDS)
        if isinstance(answer, RunError):
            self._disconnect(first)
            raise answer
        if "error" in answer:
            raise InputError(answer["error"])
        return list(answer["meeting"])

    def _await_ending(self, connections: list[Connection], answers: Answers, watch: Callable[[], object]) -> None:
        """Fill `answers` until the ranks of all hosts have ended, those of one have failed, or a server has ended."""
        while len(answers) < len(connections) and all(answer["succeeded"] for answer in answers.values()):
            if not self._news.wait(WATCH_SECONDS):
                watch()
            self._news.clear()
            for connection in set(connections) - answers.keys():
                try:
                    if answer := connection.receive(0):
                        answers[connection] = answer
                except RunError:  # `_clear_ranks` will meet this error again
                    return

    def _clear_ranks(self, connections: list[Connection], answers: Answers, grace_seconds: float) -> RunError | None:
        """End the ranks that are left, complete `answers`, and return an error if a host is lost."""
        faults: _Faults = {}
        deadline = time.monotonic() + _ANSWER_SECONDS
        unanswered = [connection for connection in connections if connection not in answers]
        send(unanswered, None)
        for connection in unanswered:
            answer = _answer_or_fault(connection, max(0, deadline - time.monotonic()))
            if isinstance(answer, RunError):
                faults[connection] = answer
            else:
                answers[connection] = answer
        for connection in answers:  # each server answers a second time, once its ranks are gone
            answer = _answer_or_fault(connection, grace_seconds + _CLEARING_SECONDS)
            if isinstance(answer, RunError):
                faults[connection] = answer
        return self._give_up(faults, len(connections))

    def _give_up(self, faults: _Faults, num_hosts: int) -> RunError | None:
        """Close the faulty connections, and return the fault to report. What befalls all hosts is the fault of none."""
        for connection in faults:
            self._disconnect(connection)
        host_errors = _host_errors(faults)
        if num_hosts > 1 and len(host_errors) == num_hosts:
            return RunError(f"{host_errors[0]}\nNone of the other {num_hosts - 1} host(s) did better.")
        if host_errors:
            return host_errors[0]
        return next(iter(faults.values()), None)

    def _disconnect(self, connection: Connection, is_broken: bool = True) -> None:
        """Close a connection's channel, and so the connections to all hosts on it. The next run connects again."""
        if connection.host in self._connections:
            for sibling in connection.channel.connections.values():
                del self._connections[sibling.host]
            connection.channel.close(is_broken)


def _host_errors(faults: _Faults) -> list[HostError]:
    """Return the faults for which a host is to blame."""
    return [fault for fault in faults.values() if isinstance(fault, HostError)]


def _answer_or_fault(connection: Connection, seconds: float) -> dict[str, Any] | RunError:
    """Return a server's next answer, or an error if the server has ended or is silent for `seconds`."""
    try:
        return connection.receive(seconds) or connection.error("does not answer.")
    except RunError as fault:
        return fault
