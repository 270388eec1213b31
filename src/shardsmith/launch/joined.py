"""Runs the work in a process that another launcher, such as torchrun, has already started as one of the ranks."""

import logging
import os
import pkgutil
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from shardsmith import heartbeat
from shardsmith.errors import InputError, RunError
from shardsmith.launch.failures import describe_exception
from shardsmith.launch.network import LOOPBACK, LOOPBACK_ENV, allow_many_sockets, interface_env, listen, own_address
from shardsmith.launch.places import Place, first_host, meeting_port
from shardsmith.launch.rank import LOG_FORMAT
from shardsmith.run_folder import rank_log

_WATCH_SECONDS = 0.2


class JoinedLauncher:
    """Stands in for `Launcher` in a process that is already a rank: `run` calls the function here, for this rank."""

    def __init__(self, place: Place, run_dir: str) -> None:
        self.place = place
        self._run_dir = run_dir
        self.env: dict[str, str] = {}  # added to the environment before each run

    def _set_torchrun_variables(self) -> None:
        """Set the variables that torchrun would, under a launcher that has others. Rank 0 also starts to listen."""
        place = self.place
        port = meeting_port(self._run_dir)
        is_one_host = place.local_ranks == place.num_ranks
        address = LOOPBACK if is_one_host else first_host()
        socket_fd = ""
        if place.rank == 0:
            # With several hosts it listens on all interfaces: its name may mean the loopback here, and not to others.
            listener = listen(LOOPBACK if is_one_host else "", port)
            socket_fd = str(listener.detach())
        variables = {
            "RANK": str(place.rank),
            "WORLD_SIZE": str(place.num_ranks),
            "LOCAL_RANK": str(place.local_rank),
            "LOCAL_WORLD_SIZE": str(place.local_ranks),
            "MASTER_ADDR": address,
            "MASTER_PORT": str(port),
            "SHARDSMITH_RENDEZVOUS_SOCKET": socket_fd,
        }
        # These defaults choose the network interface. If the route to the first host is the loopback although there are
        # several hosts, it says nothing of how to reach the others, and so none is chosen.
        if is_one_host:
            defaults = LOOPBACK_ENV
        elif own_address(address).startswith("127."):
            defaults = {}
        else:
            defaults = interface_env(address)
        os.environ.update(defaults | dict(os.environ) | variables)

    def __enter__(self) -> Self:
        self._original_environment = dict(os.environ)
        allow_many_sockets()
        if not self.place.has_torchrun_variables:
            self._set_torchrun_variables()
        return self

    def __exit__(self, *_: object) -> None:
        os.environ.clear()
        os.environ.update(self._original_environment)

    def run(
        self,
        function: str,
        argument: Any,
        num_ranks: int = 1,
        logs: Path | None = None,
        watch: Callable[[], object] = lambda: None,
    ) -> list[Any]:
        """Call `module:function` in this process, and return a list of its one result.

        With `logs`, the rank logs to its file there, a hang ends the process, and a thread keeps calling `watch`.

        `num_ranks` is not used, since the other launcher has settled it. It is there to match `Launcher.run`.
        """
        os.environ.update(self.env)
        if logs is None:
            return [pkgutil.resolve_name(function)(argument)]
        logs.mkdir(parents=True, exist_ok=True)
        log_path = rank_log(logs, self.place.rank)
        rank_name = f"Rank {self.place.rank} on {socket.gethostname()}"
        with _logging_to(log_path) as logger, _calling_repeatedly(watch):

            def report_hang(hang: dict[str, Any]) -> None:
                line = f"{rank_name} is {hang['kind']} in {hang['where']}: {hang['message']}."
                logger.error(line)
                print(f"error: {line}", file=sys.stderr, flush=True)

            try:
                with heartbeat.watching(report_hang):
                    return [pkgutil.resolve_name(function)(argument)]
            except InputError:
                raise
            except Exception as error:
                logger.exception("failed")
                raise RunError(f"{rank_name} failed: {describe_exception(error)['message']}", log_path) from error


@contextmanager
def _logging_to(path: Path) -> Iterator[logging.Logger]:
    """Send what training and checkpointing log to a file instead of the terminal. Yield the logger of training."""
    handler = logging.FileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter(LOG_FORMAT))
    training_logger = logging.getLogger("shardsmith.training")
    loggers = [training_logger, logging.getLogger("shardsmith.checkpoint")]
    for logger in loggers:
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
    try:
        yield training_logger
    finally:
        for logger in loggers:
            logger.removeHandler(handler)
        handler.close()


@contextmanager
def _calling_repeatedly(watch: Callable[[], object]) -> Iterator[None]:
    """Call `watch` from a thread several times a second during the block, and once more when it ends."""
    done = threading.Event()

    def keep_watching() -> None:
        while not done.wait(_WATCH_SECONDS):
            watch()
        watch()

    watcher = threading.Thread(target=keep_watching, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
