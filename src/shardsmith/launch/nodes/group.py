"""How the nodes of one start find each other, wait for each other's messages, and end together.

A follower names the leader's token in its `Arrival`, and the leader names the follower's in its `Welcome`. Each side
goes on only when it reads its own token, which is new, so nothing that an earlier start has left can pass for a node.
"""

import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from importlib.metadata import version
from ipaddress import ip_address
from pathlib import Path
from typing import Any, NoReturn

import filelock

from shardsmith import locks
from shardsmith.config.imported import Rendezvous
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten
from shardsmith.errors import InputError, LostNodeError, RunError, StoppedError, describe_os_error, some_of
from shardsmith.launch.network import own_address
from shardsmith.launch.nodes.files import Courier, NodeFile, Peer, SomeMessage
from shardsmith.launch.nodes.messages import Arrival, Done, End, Message, Order, Ready, Signal, Welcome, digests_of
from shardsmith.launch.nodes.rendezvous import check_rendezvous, rendezvous_of
from shardsmith.run_folder import RunFolder
from shardsmith.signals import STOP_SIGNALS, on_first_interrupt, on_stop_signals

log = logging.getLogger(__name__)

# The settings that say how one node runs its part, and so may differ between the nodes.
_OWN_KEYS = ("run.dir", "run.started_in", "backend.env", "backend.python", "backend.setup", "backend.workdir")
_POLL_SECONDS_PER_NODE = 0.025  # so that the load on the file system does not grow with the nodes
_MAX_POLL_SECONDS = 1.0
_WAIT_SECONDS = 0.02
_MIN_SILENT_SECONDS = 3  # a few heartbeats
_SUSPECT_SILENT_SECONDS = 60  # the limit once the ranks have ended, which a dead node would explain
_CLAIM_ROUNDS = 3
_FAILURE_STATUS = 1
_BAD_INPUT_STATUS = 2
_SIGNAL_STATUS_BASE = 128
_MAX_NAMED = 8


@contextmanager
def joining(config: AnyConfig, command: Mapping[str, Any]) -> Iterator["NodeGroup | None"]:
    """Join the other nodes for the block, if the config is started on each. Otherwise yield None.

    `command` holds the verb and its arguments, by the names under which a difference between nodes is to be reported.
    """
    if config.cluster.launcher != "per_node":
        yield None
        return
    rendezvous = rendezvous_of(config)
    check_rendezvous(rendezvous, config.cluster.nodes)
    facts = facts_of(config) | {**command, "the version of Shardsmith": version("shardsmith")}
    folder = RunFolder(Path(config.run.dir).absolute()).nodes
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            rank = _claim_rank(folder, rendezvous.rank, config.cluster.nodes, stack)
            file = NodeFile.create(folder, rank)
        except OSError as error:
            remedy = "Mend that, or choose another run.dir."
            raise InputError(f"Cannot write to {folder}: {describe_os_error(error)}. {remedy}") from error
        group = NodeGroup(config, rendezvous, file)
        with group.membership(facts):
            yield group


def facts_of(config: AnyConfig) -> dict[str, Any]:
    """Return the settings that must be the same on all nodes."""
    settings = flatten(config.model_dump(mode="json"))
    return {key: value for key, value in settings.items() if not key.startswith(_OWN_KEYS)}


def _claim_rank(folder: Path, stated_rank: int | None, num_nodes: int, stack: ExitStack) -> int:
    """Lock this node's rank until `stack` closes. Without a stated one, as under c10d, take the first that is free."""
    # Nodes that go on to their next command free a lower rank behind this one's back, so it looks more than once.
    ranks = [*range(num_nodes)] * _CLAIM_ROUNDS if stated_rank is None else [stated_rank]
    for rank in ranks:
        with suppress(filelock.Timeout):
            stack.callback(locks.acquire(folder / f"node-{rank}.lock").release)
            return rank
    taken = f"all {num_nodes} nodes" if stated_rank is None else f"node {stated_rank}"
    raise InputError(
        f"Another start is using {folder.parent} as {taken}. Give each node its own rank, and each job its own run.dir."
    )


def _exit_by(number: int, _frame: object) -> NoReturn:
    raise SystemExit(_SIGNAL_STATUS_BASE + number)


def _end_for(error: BaseException) -> End:
    """Return the message that tells the other nodes of the error with which this one ends."""
    if isinstance(error, StoppedError):
        return End(status=0, reason=str(error))
    if isinstance(error, InputError):
        return End(status=_BAD_INPUT_STATUS, reason=str(error))
    if isinstance(error, RunError):
        return End(status=_FAILURE_STATUS, reason=str(error))
    if isinstance(error, KeyboardInterrupt):
        return End(status=_SIGNAL_STATUS_BASE + signal.SIGINT, reason="It was interrupted.")
    if isinstance(error, SystemExit) and isinstance(error.code, int):
        return End(status=error.code, reason="It was stopped by a signal.")
    return End(status=_FAILURE_STATUS, reason=f"It met a {type(error).__name__}, which its own output shows.")


class NodeGroup:
    """The nodes of one start, as one of them sees them. The leader's peers are all followers, and theirs is it."""

    def __init__(self, config: AnyConfig, rendezvous: Rendezvous, file: NodeFile) -> None:
        run = config.run
        self.rank = file.rank
        self.size = config.cluster.nodes
        self.host = socket.gethostname()
        self.rendezvous = rendezvous
        self.arrivals: list[Arrival] = []  # only the leader has any
        self._file = file
        self._leaders_token = file.token  # a follower's is set once it is taken in
        self._max_wait_seconds = run.hang_long_seconds
        self._max_silent_seconds = max(_MIN_SILENT_SECONDS, run.hang_seconds or run.hang_long_seconds)
        self._poll_seconds = min(_MAX_POLL_SECONDS, _POLL_SECONDS_PER_NODE * self.size)
        self._spent_signals: set[str] = set()
        self._courier = Courier(file, self._poll_seconds, self._act_on_signal)

    @property
    def leads(self) -> bool:
        return self.rank == 0

    @property
    def peers(self) -> list[Peer]:
        return sorted(self._courier.peers, key=lambda peer: peer.rank)

    def post(self, message: Message) -> None:
        """Send a message to all peers."""
        self._courier.post(message)

    # Coming and going

    @contextmanager
    def membership(self, facts: Mapping[str, Any]) -> Iterator[None]:
        """Wait for the other nodes, and tell them how the block ends."""
        end = End(status=0, reason="It has nothing more to do.")
        try:
            if self.leads:
                with _exiting_on_unhandled_signals():
                    self._gather_followers(facts)
                    yield
            else:
                self._join_leader(facts)
                with on_stop_signals(self._pass_on_signal), on_first_interrupt(self._pass_on_interrupt):
                    yield
        except BaseException as error:
            end = _end_for(error)
            raise
        finally:
            self._leave(end)

    def _gather_followers(self, facts: Mapping[str, Any]) -> None:
        """Take in each follower as it comes, and then refuse any whose job is not this one's."""
        log.info("This is node 0 of %d. It waits up to %g s for the others.", self.size, self._max_wait_seconds)
        deadline = time.monotonic() + self._max_wait_seconds
        missing = set(range(1, self.size))
        digests = {}
        while missing:
            for file in NodeFile.all_in(self._file.path.parent):
                if file.rank in missing and (arrival := self._arrival_in(file)):
                    missing.remove(file.rank)
                    peer = Peer(file, arrival.host)
                    digests[peer] = arrival.digests
                    self.arrivals.append(arrival)
                    self._courier.peers.append(peer)
                    self.post(Welcome(follower=file.token, host=self.host))
            for peer in self.peers:
                self.poll(peer)
            if missing and time.monotonic() > deadline:
                raise self._never_came(sorted(missing))
            time.sleep(self._poll_seconds)
        self.compare(facts, digests)

    def _arrival_in(self, file: NodeFile) -> Arrival | None:
        return next((arrival for arrival in file.messages(Arrival) if arrival.leader == self._file.token), None)

    def _join_leader(self, facts: Mapping[str, Any]) -> None:
        """Greet each leader whose file is there or appears, until one answers."""
        log.info("This is node %d of %d. Node 0 shows the progress and the results.", self.rank, self.size)
        deadline = time.monotonic() + self._max_wait_seconds
        greeted = set()
        while time.monotonic() < deadline:
            for file in NodeFile.all_in(self._file.path.parent):
                if file.rank != 0:
                    continue
                if file.token not in greeted:
                    greeted.add(file.token)
                    self.post(self._arrival_for(file.token, facts))
                for welcome in file.messages(Welcome):
                    if welcome.follower == self._file.token:
                        self._leaders_token = file.token
                        self._courier.peers.append(Peer(file, welcome.host))
                        return
            time.sleep(self._poll_seconds)
        raise self._never_came([0])

    def _arrival_for(self, leaders_token: str, facts: Mapping[str, Any]) -> Arrival:
        address = None
        if self.rendezvous.address:
            with suppress(InputError):  # a pod's name may not be known yet, and the leader has other ways
                address = ip_address(own_address(self.rendezvous.address))
        return Arrival(leader=leaders_token, host=self.host, address=address, digests=digests_of(facts, leaders_token))

    def _never_came(self, ranks: list[int]) -> LostNodeError:
        names = some_of([str(rank) for rank in ranks], _MAX_NAMED)
        return LostNodeError(
            f"Node {names} of {self.size} did not come within {self._max_wait_seconds:g} s (run.hang_long_seconds). "
            f"Start the same command on every node, with {self._file.path.parents[1]} on a file system that all share."
        )

    def _leave(self, end: End) -> None:
        """Say how this node ends. The leader waits for the followers to leave, as its next start removes its file."""
        self._spent_signals.update(number.name for number in signal.Signals)
        self.post(end)
        try:
            deadline = time.monotonic() + _SUSPECT_SILENT_SECONDS
            while self.leads and time.monotonic() < deadline:
                if all(peer.has_left(self._max_silent_seconds) for peer in self.peers):
                    break
                time.sleep(_WAIT_SECONDS)
        finally:
            self._courier.close()

    # Comparing the nodes

    def digests(self, facts: Mapping[str, Any]) -> dict[str, str]:
        """Return the digests of this node's facts, as the leader compares them."""
        return digests_of(facts, self._leaders_token)

    def compare(self, facts: Mapping[str, Any], digests_by_peer: Mapping[Peer, Mapping[str, str]]) -> None:
        """Refuse to go on if any follower's facts are not the leader's, and name both the nodes and the facts."""
        own = self.digests(facts)
        sentences = []
        for peer, theirs in digests_by_peer.items():
            if names := [name for name in {**own, **theirs} if own.get(name) != theirs.get(name)]:
                sentences.append(f"{peer} differs from node 0 ({self.host}) in {some_of(names, _MAX_NAMED)}.")
        if sentences:
            raise InputError(" ".join([*sentences[:_MAX_NAMED], "Give every node the same job."]))

    def confirm(self, facts: Mapping[str, Any]) -> None:
        """Have the leader wait until each follower has come this far, and refuse any whose facts are not its own."""
        if not self.leads:
            self.post(Ready(digests=self.digests(facts)))
            return
        ready = self.from_followers(Ready, self.peers)
        self.compare(facts, {peer: message.digests for peer, message in ready.items()})

    # Signals

    def _pass_on_signal(self, name: str) -> None:
        self.post(Signal.model_validate({"name": name}))

    def _pass_on_interrupt(self) -> bool:
        """Pass Ctrl-C on as SIGTERM. A leader that got it too would take it for a second one, and not save."""
        log.info("Asking node 0 to stop. Another Ctrl-C ends this node at once.")
        self._pass_on_signal("SIGTERM")
        return True

    def _act_on_signal(self, name: str) -> None:
        """Have the leader get a follower's signal itself. Every follower may send the same, and one is enough."""
        if self.leads and name not in self._spent_signals:
            self._spent_signals.add(name)
            os.kill(os.getpid(), signal.Signals[name])

    # Receiving

    def poll(self, peer: Peer, *kinds: type[SomeMessage], is_suspect: bool = False) -> SomeMessage | None:
        """Return a peer's next message of these kinds, or None if there is none yet. Raise an error if it has left.

        With `is_suspect`, a shorter silence is enough to count as lost.
        """
        max_silent_seconds = self._max_silent_seconds
        if is_suspect:
            max_silent_seconds = min(max_silent_seconds, _SUSPECT_SILENT_SECONDS)
        has_left = peer.has_left(max_silent_seconds)  # asked first, so that its last messages are taken below
        message = peer.take(kinds)
        if message is None and has_left:
            raise self._error_for(peer)
        return message

    def _error_for(self, peer: Peer) -> BaseException:
        """Return what ends this node now that a peer has left. A follower takes on the leader's exit status."""
        end = peer.end
        if end is None:
            return peer.loss()
        message = f"{peer} has ended: {end.reason}"
        if end.status == _BAD_INPUT_STATUS:
            return InputError(message)
        if self.leads or end.status == _FAILURE_STATUS:
            return LostNodeError(message)
        if end.status == 0:
            return StoppedError(message)
        log.info("%s", message)
        return SystemExit(end.status)

    def from_followers(
        self, kind: type[SomeMessage], peers: list[Peer], is_suspect: bool = False
    ) -> dict[Peer, SomeMessage]:
        """Wait for a message of this kind from each of these followers."""
        deadline = time.monotonic() + self._max_wait_seconds
        messages: dict[Peer, SomeMessage] = {}
        while waiting := [peer for peer in peers if peer not in messages]:
            if time.monotonic() > deadline:
                limit = f"{self._max_wait_seconds:g} s (run.hang_long_seconds)"
                raise LostNodeError(f"{waiting[0]} lives, but did not answer within {limit}.")
            time.sleep(_WAIT_SECONDS)
            for peer in waiting:
                if message := self.poll(peer, kind, is_suspect=is_suspect):
                    messages[peer] = message
        return messages

    def from_leader(self, *kinds: type[SomeMessage], is_suspect: bool = False) -> SomeMessage:
        """Wait for the leader's next message of these kinds, for as long as the leader lives."""
        while True:
            if message := self.poll(self.peers[0], *kinds, is_suspect=is_suspect):
                return message
            time.sleep(_WAIT_SECONDS)

    def next_order(self) -> Order | Done:
        """Wait for the leader's next order, or for the result of the work."""
        kinds: tuple[type[Order | Done], ...] = (Order, Done)
        return self.from_leader(*kinds)


@contextmanager
def _exiting_on_unhandled_signals() -> Iterator[None]:
    """Exit by an exception on a stop signal that would kill this process, so that the other nodes are told."""
    unhandled = []
    if threading.current_thread() is threading.main_thread():
        unhandled = [number for number in STOP_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, _exit_by)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)
