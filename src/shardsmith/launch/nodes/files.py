"""The file that each node writes, and the reading of the other nodes' files.

A node appends its messages to `node-RANK.TOKEN.jsonl`, and an empty line every second as its heartbeat. Whether another
node lives is told only by whether its file grows, so the nodes' clocks need not agree.
"""

import logging
import os
import queue
import re
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self, TypeVar

from pydantic import ValidationError

from shardsmith.errors import InputError, LostNodeError, describe_os_error
from shardsmith.files import LineFollower
from shardsmith.launch.nodes.messages import MESSAGE, TOKEN_PATTERN, End, Message, Signal

log = logging.getLogger(__name__)

_NAME = re.compile(rf"node-(?P<rank>\d+)\.(?P<token>{TOKEN_PATTERN})\.jsonl")
_TOKEN_BYTES = 8
_BEAT_SECONDS = 1.0

SomeMessage = TypeVar("SomeMessage", bound=Message)


class NodeFile(NamedTuple):
    """The file of one start of one node, which may have ended long ago."""

    path: Path
    rank: int
    token: str

    @classmethod
    def all_in(cls, folder: Path) -> list[Self]:
        matches = filter(None, (_NAME.fullmatch(path.name) for path in folder.iterdir()))
        return [cls(path=folder / match[0], rank=int(match["rank"]), token=match["token"]) for match in matches]

    @classmethod
    def create(cls, folder: Path, rank: int) -> Self:
        """Make an empty file with a new token, in place of those that earlier starts of this node have left."""
        for earlier in cls.all_in(folder):
            if earlier.rank == rank:
                earlier.path.unlink(missing_ok=True)
        token = os.urandom(_TOKEN_BYTES).hex()
        path = folder / f"node-{rank}.{token}.jsonl"
        path.touch()
        return cls(path=path, rank=rank, token=token)

    def messages(self, kind: type[SomeMessage]) -> list[SomeMessage]:
        """Return the file's messages of one kind, up to any damage, which a killed start may have left."""
        found: list[SomeMessage] = []
        with suppress(InputError, ValidationError, OSError):
            for record in LineFollower(self.path):
                message = MESSAGE.validate_python(record)
                if isinstance(message, kind):
                    found.append(message)
        return found


class Peer:
    """Another node of this start: what it has said, and whether it still lives."""

    def __init__(self, file: NodeFile, host: str) -> None:
        self.rank = file.rank
        self.host = host
        self.end: End | None = None
        self._lines = LineFollower(file.path)
        self._inbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._silent_seconds = 0.0
        self._problem: str | None = None  # why nothing more can be read from it

    def __str__(self) -> str:
        return f"Node {self.rank} ({self.host})"

    def read(self, seconds_passed: float, on_signal: Callable[[str], object]) -> None:
        """Take in what the node has written since the last call."""
        earlier_offset = self._lines.offset
        try:
            for record in self._lines:
                message = MESSAGE.validate_python(record)
                if isinstance(message, Signal):
                    on_signal(message.name)
                elif isinstance(message, End):
                    self.end = message
                else:
                    self._inbox.put(message)
            if not self._lines.path.exists():
                self._problem = "was started anew, or its file in run.dir was removed."
        except (InputError, ValidationError):
            self._problem = f"wrote something that is no message of Shardsmith's to {self._lines.path}."
        except OSError:  # the file system may recover, and until then the node counts as silent
            pass
        if self._lines.offset == earlier_offset:
            self._silent_seconds += seconds_passed
        else:
            self._silent_seconds = 0

    def has_left(self, max_silent_seconds: float) -> bool:
        """Tell whether the node has ended, or is lost."""
        return bool(self.end or self._problem) or self._silent_seconds > max_silent_seconds

    def take(self, kinds: tuple[type[SomeMessage], ...]) -> SomeMessage | None:
        """Return the node's next message of these kinds, if one has come. Earlier ones of other kinds are dropped."""
        while not self._inbox.empty():
            message = self._inbox.get()
            if isinstance(message, kinds):
                return message
        return None

    def loss(self) -> LostNodeError:
        """Build the error for a node that has left without saying why."""
        silence = f"has given no sign of life for {self._silent_seconds:.0f} s. See run.hang_seconds."
        return LostNodeError(f"{self} {self._problem or silence}")


class Courier:
    """A thread that writes this node's messages and heartbeat, and reads the peers' files, whatever else goes on."""

    def __init__(self, file: NodeFile, poll_seconds: float, on_signal: Callable[[str], object]) -> None:
        self.peers: list[Peer] = []
        self._file = file
        self._poll_seconds = poll_seconds
        self._on_signal = on_signal
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._unwritten = b""
        self._can_write = True
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._work, name="nodes", daemon=True)
        self._thread.start()

    def post(self, message: Message) -> None:
        """Have a message written. A signal's handler may call this too."""
        self._outbox.put(message)

    def close(self) -> None:
        """Write the messages that are left, and end the thread."""
        self._closing.set()
        self._thread.join()

    def _work(self) -> None:
        next_beat = 0.0
        while not self._closing.wait(self._poll_seconds):
            if time.monotonic() >= next_beat:
                next_beat = time.monotonic() + _BEAT_SECONDS
                self._unwritten += b"\n"
            self._write()
            for peer in list(self.peers):
                # Time is counted in turns and not by the clock, since the whole job may have been suspended.
                peer.read(self._poll_seconds, self._on_signal)
        self._write()

    def _write(self) -> None:
        """Append what is waiting. The file is closed each time, since only then must NFS show it to other nodes."""
        while not self._outbox.empty():
            self._unwritten += self._outbox.get().model_dump_json().encode() + b"\n"
        if not self._unwritten:
            return
        try:
            with self._file.path.open("ab", buffering=0) as file:
                self._unwritten = self._unwritten[file.write(self._unwritten) :]
            self._can_write = True
        except OSError as error:
            if self._can_write:
                log.warning("The other nodes cannot hear from this one: %s.", describe_os_error(error))
            self._can_write = False
