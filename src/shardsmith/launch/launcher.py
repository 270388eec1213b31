"""Starts ranks on one or more hosts, watches them, and ends them. On one host they talk over loopback only."""

import logging
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from shardsmith.errors import InputError, RunError
from shardsmith.launch.connection import Connection
from shardsmith.launch.failures import Ending, first_failure
from shardsmith.launch.hosts import Host

log = logging.getLogger(__name__)

WORKER = "shardsmith.training.worker"
_WATCH_SECONDS = 0.05
_ANSWER_SECONDS, _CLEARING_SECONDS = 15, 120  # for a host to say how its ranks ended, and then to be rid of them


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
        self.hosts, self._spares, self._start_seconds = list(hosts), list(spares), start_seconds
        self.env: dict[str, str] = {}  # added to the environment of the ranks
        self._news = threading.Event()
        self._connect = lambda host: Connection(host, modules, env or {}, self._news)
        self._connections = {host: self._connect(host) for host in hosts}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for connection in self._connections.values():
            connection.hang_up()
        for connection in self._connections.values():
            connection.close()

    def replace(self, name: str) -> str | None:
        """Puts a spare in the place of this host, and returns its name, if there is one."""
        if not self._spares:
            return None
        index = [host.name for host in self.hosts].index(name)
        if connection := self._connections.pop(self.hosts[index], None):
            connection.close()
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
        """Calls `module:function` on every rank and returns their results; both ways go through JSON.

        The ranks are dealt evenly to the first `nodes` hosts; by default, to all that get one. `watch` is called many
        times a second, and once at the end. Whatever it raises ends the ranks first; with a grace, by SIGTERM.
        """
        connections = self._started(nodes or num_ranks)
        per_host = num_ranks // len(connections)
        if logs:
            logs.mkdir(parents=True, exist_ok=True)
        request = {"function": function, "argument": argument, "cwd": str(Path.cwd()), "logs": logs and str(logs)}
        request |= {"num_ranks": num_ranks, "local_ranks": per_host, "env": self.env, "grace_seconds": grace_seconds}
        request["meeting"] = self._meet(connections)
        answers: dict[Connection, dict[str, Any]] = {}
        for node, connection in enumerate(connections):
            connection.send(request | {"node": node})
        try:
            self._await_ending(connections, answers, watch)
        finally:
            lost = self._clear(connections, answers, grace_seconds)
        endings = {
            int(rank): Ending(**ending, host=connection.host.name)
            for connection, answer in answers.items()
            for rank, ending in answer["endings"].items()
        }
        if failure := next(iter(lost), None) or first_failure(endings, logs):
            raise failure
        watch()
        return [endings[rank].report["result"] for rank in range(num_ranks)]

    def _started(self, count: int) -> list[Connection]:
        """To the first hosts, once all can start ranks. A spare takes the place of one that cannot."""
        self._connections |= {host: self._connect(host) for host in self.hosts if host not in self._connections}
        connections = [self._connections[host] for host in self.hosts[:count]]
        for connection in connections:
            try:
                connection.await_start(self._start_seconds)
            except RunError as fault:
                self._drop(connection)
                if not (spare := self.replace(connection.host.name)):
                    raise
                log.warning("%s\n%s takes its place.", fault, spare)
                return self._started(count)
        return connections

    def _meet(self, connections: list[Connection]) -> list[Any] | None:
        """With several hosts, the first listens where the second can reach it."""
        if len(connections) == 1:
            return None
        first = connections[0]
        first.send({"meet": connections[1].host.address()})
        if isinstance(answer := self._receive(first, _ANSWER_SECONDS), RunError):
            raise answer
        if "error" in answer:
            raise InputError(answer["error"])
        return list(answer["meeting"])

    def _await_ending(
        self, connections: list[Connection], answers: dict[Connection, dict[str, Any]], watch: Callable[[], object]
    ) -> None:
        """Until the ranks of all hosts have ended, or those of one have failed."""
        while len(answers) < len(connections) and all(answer["succeeded"] for answer in answers.values()):
            if not self._news.wait(_WATCH_SECONDS):
                watch()
            self._news.clear()
            for connection in set(connections) - answers.keys():
                try:
                    if answer := connection.receive(0):
                        answers[connection] = answer
                except RunError:  # which clearing up will meet again
                    return

    def _clear(
        self, connections: list[Connection], answers: dict[Connection, dict[str, Any]], grace_seconds: float
    ) -> list[RunError]:
        """Ends the ranks that are left, completes `answers`, and returns an error for each host that is lost."""
        lost, deadline = [], time.monotonic() + _ANSWER_SECONDS
        for connection in (unanswered := [one for one in connections if one not in answers]):
            connection.send(None)
        for connection in unanswered:
            if isinstance(answer := self._receive(connection, max(0, deadline - time.monotonic())), RunError):
                lost.append(answer)
            else:
                answers[connection] = answer
        for connection in answers:
            if isinstance(answer := self._receive(connection, grace_seconds + _CLEARING_SECONDS), RunError):
                lost.append(answer)
        return lost

    def _receive(self, connection: Connection, seconds: float) -> dict[str, Any] | RunError:
        try:
            if answer := connection.receive(seconds):
                return answer
            error = connection.lost("does not answer.")
        except RunError as ended:
            error = ended
        self._drop(connection)
        return error

    def _drop(self, connection: Connection) -> None:
        """The next run connects again."""
        self._connections.pop(connection.host).close(is_broken=True)
