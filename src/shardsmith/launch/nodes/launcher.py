"""Starts and ends the ranks of all nodes together, each node its own.

For one run, the leader posts an `Order`, each follower answers `Ready`, and the leader posts `Start`. Once the ranks of
all nodes have ended, or those of one have failed, the leader posts `Halt`. Each follower sends one `Report`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError, RunError
from shardsmith.launch.connection import Connection, send
from shardsmith.launch.failures import Ending, first_failure
from shardsmith.launch.hosts import Host
from shardsmith.launch.launcher import WATCH_SECONDS, Answers, Launcher, rank_request
from shardsmith.launch.network import LOOPBACK, own_address
from shardsmith.launch.nodes.files import Peer
from shardsmith.launch.nodes.group import NodeGroup
from shardsmith.launch.nodes.messages import Halt, Order, Report, Start, Survey

# What told this process its place, and would mislead the torchrun or the script that it starts.
_PLACE_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "PET_RDZV_ENDPOINT", "PET_RDZV_BACKEND")


@dataclass(frozen=True)
class _ThisNode(Host):
    """This machine, as one of the nodes."""

    def command_environment(self) -> dict[str, str]:
        return {name: value for name, value in super().command_environment().items() if name not in _PLACE_VARIABLES}


class NodeLauncher(Launcher):
    """The launcher of one node. Inside `together`, a run has ranks on all nodes, and otherwise only on this one."""

    def __init__(self, group: NodeGroup, modules: Sequence[str], start_seconds: float) -> None:
        super().__init__(modules, hosts=[_ThisNode(name=group.host)], start_seconds=start_seconds)
        self.group = group
        self._order: Order | Survey | None = None
        self._facts: Mapping[str, Any] = {}

    @property
    def host_names(self) -> list[str]:
        """The names of this node and its peers. For the leader, that is all nodes in the order of their ranks."""
        return [self.group.host, *(peer.host for peer in self.group.peers)]

    @contextmanager
    def together(self, order: Order | Survey, config: AnyConfig, data: str = "") -> Iterator[None]:
        """Make each run in the block one of all nodes, which the leader announces with `order`.

        The nodes must agree on the devices of the resolved `config`, and on `data`, a digest of what the ranks read.
        """
        cluster = config.cluster
        self._facts = {
            "cluster.device": cluster.device,
            "cluster.devices_per_node": cluster.devices_per_node,
            "the data": data,
        }
        self._order = order
        try:
            yield
        finally:
            self._order = None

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
        """Run ranks as `Launcher.run` does. Of a run of all nodes, only the leader gets the results or the failure."""
        group = self.group
        if self._order is None or group.size == 1:
            return super().run(function, argument, num_ranks, logs, watch, nodes, grace_seconds)
        (connection,) = self._ready_connections(1)
        request = rank_request(function, argument, num_ranks, group.size, logs, self.env, grace_seconds)
        request["node"] = group.rank
        if not group.leads:
            self._follow(connection, request)
            return []
        endings = self._lead(connection, request, self._order, watch)
        if failure := first_failure(endings, logs):
            raise failure
        watch()
        return [endings[rank].report["result"] for rank in range(num_ranks)]

    def _lead(
        self, connection: Connection, request: dict[str, Any], order: Order | Survey, watch: Callable[[], object]
    ) -> dict[int, Ending]:
        """Run the ranks of all nodes, and return how each ended, once all are gone."""
        group = self.group
        address, port = self._open_meeting(connection, self._address_to_meet(), group.rendezvous.port or 0)
        group.post(order)
        group.confirm(self._facts)

        answers: Answers = {}
        reports: dict[Peer, Report] = {}
        group.post(Start(address=address, port=port))
        send([connection], request | {"meeting": [address, port]})
        try:
            self._await_all_nodes(connection, answers, reports, watch)
        finally:
            group.post(Halt())
            fault = self._clear_ranks([connection], answers, request["grace_seconds"])
            unreported = [peer for peer in group.peers if peer not in reports]
            reports |= group.from_followers(Report, unreported, is_suspect=True)
        if fault:
            raise fault
        own_endings = answers[connection]["endings"]
        endings = {int(rank): Ending(**fields, host=group.host) for rank, fields in own_endings.items()}
        for peer, report in reports.items():
            endings |= _endings_in(report, peer.host)
        return endings

    def _await_all_nodes(
        self, connection: Connection, answers: Answers, reports: dict[Peer, Report], watch: Callable[[], object]
    ) -> None:
        """Fill `answers` and `reports` until the ranks of all nodes have ended, or those of one have failed."""
        group = self.group
        while not answers or len(reports) < len(group.peers):
            if not self._take_answer(connection, answers):
                return
            for peer in group.peers:
                if report := group.poll(peer, Report):
                    reports[peer] = report
                    if any(ending.status != 0 for ending in report.endings.values()):
                        return
            watch()

    def _follow(self, connection: Connection, request: dict[str, Any]) -> None:
        """Run this node's ranks until they end or the leader halts them, and tell it how they ended."""
        group = self.group
        (leader,) = group.peers
        group.confirm(self._facts)
        start = group.from_leader(Start)

        answers: Answers = {}
        is_halted = False
        send([connection], request | {"meeting": [str(start.address), start.port]})
        try:
            while not is_halted and self._take_answer(connection, answers) and not answers:
                is_halted = group.poll(leader, Halt) is not None
        finally:
            fault = self._clear_ranks([connection], answers, request["grace_seconds"])
        if fault:
            raise fault
        group.post(Report(endings=answers[connection]["endings"]))
        if not is_halted:
            group.from_leader(Halt, is_suspect=not answers[connection]["succeeded"])

    def _take_answer(self, connection: Connection, answers: Answers) -> bool:
        """Wait a moment for this node's ranks to end, and put that into `answers`. Return False if they have failed."""
        self._news.wait(WATCH_SECONDS)
        self._news.clear()
        if not answers:
            try:
                if answer := connection.receive(0):
                    answers[connection] = answer
            except RunError:  # `_clear_ranks` will meet this error again
                return False
        return all(answer["succeeded"] for answer in answers.values())

    def _address_to_meet(self) -> str:
        """Return an address or a name whose route from here goes over the network on which the ranks are to meet.

        That is the rendezvous's own, unless it is unknown here or stands for the loopback, as a machine's name may.
        """
        group = self.group
        candidates = [group.rendezvous.address] if group.rendezvous.address else []
        candidates += [str(arrival.address) for arrival in group.arrivals if arrival.address]
        other_hosts = [peer.host for peer in group.peers if peer.host != group.host]
        is_one_machine = not other_hosts
        for candidate in [*candidates, *other_hosts]:
            with suppress(InputError):
                if not ip_address(own_address(candidate)).is_loopback:
                    return candidate
                is_one_machine = True
        if is_one_machine:
            return LOOPBACK
        raise InputError(
            f"{group.host} has no route to {' or '.join([*candidates[:1], other_hosts[0]])}. Set MASTER_ADDR or "
            "--master_addr to the address at which the other nodes reach node 0."
        )


def _endings_in(report: Report, host: str) -> dict[int, Ending]:
    """Return a follower's endings as its fork server gave them, in which a rank that succeeded has no `kind`."""
    endings = {}
    for rank, ending in report.endings.items():
        fields = ending.report.model_dump()
        if ending.report.kind is None:
            fields = {"result": ending.report.result} if ending.status == 0 else {}
        endings[rank] = Ending(
            status=ending.status,
            silent_seconds=ending.silent_seconds,
            report=fields,
            host=host,
            stuck_seconds=ending.stuck_seconds,
        )
    return endings


def on_all_nodes(launcher: object, order: Order, config: AnyConfig, data: str = "") -> AbstractContextManager[None]:
    """Return `NodeLauncher.together` for such a launcher. Any other reaches all nodes by itself."""
    return launcher.together(order, config, data) if isinstance(launcher, NodeLauncher) else nullcontext()
