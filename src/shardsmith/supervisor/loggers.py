"""TensorBoard and wandb. They run in the launcher, each on a thread of its own, so no rank ever waits for one."""

import logging
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from shardsmith.config.secrets import without_commands
from shardsmith.config.settings import Config
from shardsmith.errors import first_line
from shardsmith.files import write_atomically

log = logging.getLogger(__name__)

_CLOSING_SECONDS = 60


class Logger(Protocol):
    def go_on_after(self, step: int) -> None:
        """What was logged for later steps no longer holds."""

    def write(self, step: int, figures: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, config: Config) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        (folder := Path(config.run.dir, "tensorboard")).mkdir(exist_ok=True)
        path = folder / f"events.out.tfevents.{time.time():.6f}.{os.getpid()}"  # read in the order of their names
        self._event, self._file = Event, RecordWriter(path.open("wb", buffering=0))
        self._add(file_version="brain.Event:2")

    def _add(self, **fields: Any) -> None:
        self._file.write(self._event(wall_time=time.time(), **fields).SerializeToString())

    def go_on_after(self, step: int) -> None:
        self._add(step=step + 1, session_log={"status": "START"})

    def write(self, step: int, figures: dict[str, float]) -> None:
        self._add(step=step, summary={"value": [{"tag": tag, "simple_value": one} for tag, one in figures.items()]})

    def close(self) -> None:
        self._file.close()


def _wandb_id(folder: Path) -> str:
    """A run that has moved keeps its id. A copy gets its own, or it would write into the original's charts."""

    def read(place: Path) -> list[str]:
        return (place / ".wandb-id").read_text().split("\n") if (place / ".wandb-id").exists() else [""]

    run_id, *made_in = read(folder)
    if not run_id or any(Path(place) != folder and read(Path(place))[0] == run_id for place in made_in):
        run_id = uuid.uuid4().hex[:12]
    write_atomically(folder / ".wandb-id", f"{run_id}\n{folder}")
    return run_id


class Wandb:
    """All starts of a run are one run there. Its own step never goes back, so the charts go by our `step`."""

    def __init__(self, config: Config) -> None:
        import wandb

        run = config.run
        (folder := Path(run.wandb_dir or run.dir)).mkdir(parents=True, exist_ok=True)
        values = without_commands(config.model_dump(mode="json", exclude={"run": {"started_in"}}))
        self._run = wandb.init(
            project=run.wandb_project,
            entity=run.wandb_entity,
            name=run.wandb_name or Path(run.dir).absolute().name,
            dir=folder,
            id=_wandb_id(Path(run.dir).resolve()),
            resume="allow",
            config=values,
            settings=wandb.Settings(console="off", silent=True, x_disable_meta=True),  # whose argv may hold secrets
        )
        self._run.define_metric("*", step_metric="step")

    def go_on_after(self, step: int) -> None:
        pass

    def write(self, step: int, figures: dict[str, float]) -> None:
        self._run.log({"step": step} | figures)

    def close(self) -> None:
        self._run.finish()


class _Background:
    def __init__(self, name: str, build: Callable[[], Logger]) -> None:
        self._name, self._has_failed = name, False
        self._calls: queue.SimpleQueue[Callable[[Logger], object] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, args=(build,), daemon=True)
        self._thread.start()

    def _serve(self, build: Callable[[], Logger]) -> None:
        try:
            logger = build()
            while call := self._calls.get():
                call(logger)
            logger.close()
        except Exception as error:
            self._has_failed = True
            reason = first_line(error)
            log.warning("%s failed, and training goes on without it: %s", self._name, reason)

    def send(self, call: Callable[[Logger], object]) -> None:
        if not self._has_failed:
            self._calls.put(call)

    def close(self) -> None:
        self._calls.put(None)
        self._thread.join(_CLOSING_SECONDS)
        if self._thread.is_alive():
            log.warning("%s had not finished after %d s, and may lack the last steps.", self._name, _CLOSING_SECONDS)


class Loggers:
    """Those that the config asks for."""

    def __init__(self, config: Config) -> None:
        wanted: dict[Callable[[Config], Logger], object] = {
            TensorBoard: config.run.tensorboard,
            Wandb: config.run.wandb_project,
        }
        self._loggers = [_Background(kind.__name__, partial(kind, config)) for kind, is_on in wanted.items() if is_on]

    def go_on_after(self, step: int) -> None:
        for logger in self._loggers:
            logger.send(lambda one: one.go_on_after(step))

    def write(self, line: dict[str, Any]) -> None:
        figures = {key: value for key, value in line.items() if isinstance(value, int | float) and key != "step"}
        figures |= {
            f"val_losses/{name}": loss for name, loss in (line.get("val_losses") or {}).items() if loss is not None
        }
        figures["skipped"] = float(line["skip_reason"] is not None)
        for logger in self._loggers:
            logger.send(lambda one: one.write(line["step"], figures))

    def close(self) -> None:
        for logger in self._loggers:
            logger.close()
