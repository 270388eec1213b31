"""What the launcher does while ranks train: it follows their feed, and tells everyone who wants to know."""

import logging
from collections.abc import Callable
from typing import Any

from shardsmith.config.job import Job
from shardsmith.errors import InputError, RunError
from shardsmith.files import LineFollower
from shardsmith.launch.events import Event, announce
from shardsmith.launch.status import State, StatusWriter
from shardsmith.report.loggers import Loggers
from shardsmith.run_folder import RunFolder
from shardsmith.signals import on_stop_signals

log = logging.getLogger(__name__)

StepCallback = Callable[[dict[str, Any]], object]
Watch = Callable[[], None]


class Supervisor:
    """For the process that holds the run's folder."""

    def __init__(self, job: Job, folder: RunFolder, on_step: StepCallback | None) -> None:
        self._config, self._folder, self._on_step, self._step = job.config, folder, on_step, job.resume_step
        for left_over in (folder.stop_request, folder.feed):
            left_over.unlink(missing_ok=True)
        self._feed, self._loggers = LineFollower(folder.feed), Loggers(job.config)

    def run(self, train: Callable[[Watch], str | None]) -> str | None:
        """`train` runs the ranks, calling the function that it is given meanwhile, and returns why they stopped."""
        with on_stop_signals(self._folder.request_stop):
            self._status = StatusWriter(self._folder.status, self._config.train.steps)
            try:
                reason = train(self._watch)
            except (RunError, InputError) as error:
                self._watch()
                self._end("failed", str(error), "failure", str(error))
                raise
            except BaseException as error:
                self._end("stopped", "Ctrl-C" if isinstance(error, KeyboardInterrupt) else repr(error))
                raise
            ending = f"stopped by {reason}" if reason else "finished"
            self._end("stopped" if reason else "finished", reason, "end", f"{ending} after step {self._step}")
        return reason

    def _watch(self) -> None:
        self._status.beat()
        for line in self._feed.read_new():
            event, self._step = line.pop("event"), line["step"]
            if event == "step":
                self._loggers.write(line)
                if self._on_step:
                    self._on_step(line)
                continue
            self._loggers.go_on_after(self._step)
            if event == "rollback":
                message = (
                    f"Spikes persist: back to step {self._step}, and {line['first']} to {line['last']} are skipped."
                )
                log.warning("%s", message)
                announce(self._config.run, "rollback", self._step, message)
            elif self._step:
                announce(self._config.run, "restart", self._step, f"resumed after step {self._step}")

    def _end(self, state: State, reason: str | None, event: Event | None = None, message: str = "") -> None:
        try:
            self._loggers.close()
            for used in (self._folder.stop_request, self._folder.feed):
                used.unlink(missing_ok=True)
            self._status.write(state, reason)
        finally:  # a full disk is just what the user would want to hear of
            if event:
                announce(self._config.run, event, self._step, message)
