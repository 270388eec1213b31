"""For a process that someone else's launcher, such as torchrun, has already started as one of the ranks."""

import logging
import os
import pkgutil
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, Self

from shardsmith.errors import InputError, RunError
from shardsmith.launch.failures import describe_exception
from shardsmith.launch.forkserver import LOG_FORMAT
from shardsmith.run_folder import rank_log

_WATCH_SECONDS = 0.2


class Place(NamedTuple):
    rank: int
    num_ranks: int
    local_ranks: int


def given_place() -> Place | None:
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        return None
    return Place(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


class JoinedLauncher:
    """Does what `LocalLauncher` does, for this one rank and in this process."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.env: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def run(
        self,
        function: str,
        argument: Any,
        num_ranks: int = 1,
        logs: Path | None = None,
        watch: Callable[[], object] = lambda: None,
    ) -> list[Any]:
        os.environ.update(self.env)
        if logs is None:
            return [pkgutil.resolve_name(function)(argument)]
        logs.mkdir(parents=True, exist_ok=True)
        path = rank_log(logs, self.place.rank)
        handler = logging.FileHandler(path, encoding="utf-8")
        handler.setFormatter(logging.Formatter(LOG_FORMAT))
        loggers = [logging.getLogger(f"shardsmith.{package}") for package in ("training", "checkpoint")]
        for logger in loggers:
            logger.addHandler(handler)
            logger.setLevel(logging.INFO)
            logger.propagate = False
        done = threading.Event()

        def keep_watching() -> None:
            while not done.wait(_WATCH_SECONDS):
                watch()
            watch()

        watcher = threading.Thread(target=keep_watching, daemon=True)
        watcher.start()
        try:
            return [pkgutil.resolve_name(function)(argument)]
        except InputError:
            raise
        except Exception as error:
            loggers[0].exception("failed")
            raise RunError(f"Rank {self.place.rank} failed: {describe_exception(error)['message']}", path) from error
        finally:
            done.set()
            watcher.join()
            for logger in loggers:
                logger.removeHandler(handler)
            handler.close()
