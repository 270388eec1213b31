"""What the launcher does while ranks train: it follows their feed, and tells everyone who wants to know."""

import logging
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from shardsmith.config.settings import Config
from shardsmith.errors import InputError, RunError
from shardsmith.files import LineFollower, write_atomically
from shardsmith.launch.places import place_from_launcher
from shardsmith.locks import hold_folder
from shardsmith.measurement import ALLOCATOR_RETRY_REASON
from shardsmith.run_folder import RunFolder
from shardsmith.signals import StopSignal, on_first_interrupt, on_stop_signals
from shardsmith.supervisor.events import Event, announce
from shardsmith.supervisor.loggers import Loggers
from shardsmith.supervisor.recovering import Recovery
from shardsmith.supervisor.status import State, StatusWriter
from shardsmith.training.job import Job

log = logging.getLogger(__name__)

_RETRYING_STEPS = 3  # the allocator settles in the first two

StepCallback = Callable[[dict[str, Any]], object]
Watch = Callable[[], None]


class Supervisor:
    """Holds the run's folder from the command's start to its end."""

    def __init__(self, config: Config, folder: RunFolder, on_step: StepCallback | None) -> None:
        self._config, self._folder, self._on_step = config, folder, on_step
        self._feed, self._step = LineFollower(folder.feed), 0
        self._stopped_by: str | None = None
        self._retrying_steps = 0  # in a row
        self._has_trained = self._has_begun = False
        self._raised_once_saved: BaseException | None = None

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        folder, is_new = self._folder, not self._folder.root.exists()
        with hold_folder(folder.root, "trainer"):
            self._remove_messages()
            earlier = folder.status.read_text() if folder.status.exists() else None
            self._status = StatusWriter(folder.status, self._config.train.steps)
            try:
                yield
            except (RunError, InputError) as error:
                self._end("failed", str(error), "failure", str(error))
                if earlier and isinstance(error, InputError) and not self._has_begun:  # a refusal changes nothing
                    write_atomically(folder.status, earlier)
                if is_new and {path.stem for path in folder.root.iterdir()} <= {folder.status.stem, ".trainer"}:
                    shutil.rmtree(folder.root, ignore_errors=True)  # bad input leaves nothing behind
                raise
            except BaseException as error:
                reason = error.name if isinstance(error, StopSignal) else repr(error)
                self._end("stopped", "Ctrl-C" if isinstance(error, KeyboardInterrupt) else reason)
                raise
            ending = f"stopped by {self._stopped_by}" if self._stopped_by else "finished"
            state: State = "stopped" if self._stopped_by else "finished"
            self._end(
                state, self._stopped_by, "end" if self._has_trained else None, f"{ending} after step {self._step}"
            )

    def run(self, job: Job, recovery: Recovery, train: Callable[[Watch], str | None]) -> str | None:
        """`train` runs the ranks, calling the function that it is given meanwhile, and returns why they stopped."""
        self._resumes = bool(job.resume_step) and not self._has_trained  # a stage's start is no restart
        self._recovery, self._step, self._has_trained = recovery, job.resume_step, True
        with (
            on_stop_signals(self._folder.request_stop),
            on_first_interrupt(self._save_first),
            closing(Loggers(job.config)) as self._loggers,
        ):
            self._status.write("running")
            while True:
                try:
                    reason = train(self._watch)
                    self._stopped_by = reason and self._folder.strongest_reason(reason)  # one may come as they save
                    break
                except RunError as fault:
                    self._watch()
                    fault.stopped_by = self._folder.read_stop_request()
                    if fault.stopped_by or not recovery.after(fault, self._watch):
                        raise
                    announce(self._config.run, "failure", self._step, str(fault))
        if self._raised_once_saved:
            raise self._raised_once_saved
        return self._stopped_by

    def _save_first(self) -> bool:
        """Ranks that another launcher started get the Ctrl-C too, and die of it."""
        if not self._has_begun or place_from_launcher():
            return False
        log.info("Saving after this step. Another Ctrl-C stops at once.")
        self._raised_once_saved = KeyboardInterrupt()
        self._folder.request_stop("Ctrl-C")
        return True

    def _remove_messages(self) -> None:
        for used in (self._folder.stop_request, self._folder.feed):
            used.unlink(missing_ok=True)

    def _watch(self) -> None:
        for line in self._feed.read_new():
            event, self._step = line.pop("event"), line["step"]
            if event == "step":
                self._loggers.write(line)
                self._watch_allocator(line)
                self._call_back(line)
                continue
            self._has_begun = True
            self._loggers.go_on_after(self._step)
            if event == "rollback":
                message = (
                    f"Spikes persist: back to step {self._step}, and {line['first']} to {line['last']} are skipped."
                )
                log.warning("%s", message)
                announce(self._config.run, "rollback", self._step, message)
                continue
            if self._resumes or self._recovery.has_begun:
                announce(self._config.run, "restart", self._step, f"resumed after step {self._step}")
            self._recovery.note_start()

    def _watch_allocator(self, line: dict[str, Any]) -> None:
        """Warn, once, when the allocator has had to retry in several steps in a row."""
        if self._retrying_steps == _RETRYING_STEPS:
            return
        self._retrying_steps = self._retrying_steps + 1 if line.get("allocator_retries") else 0
        if self._retrying_steps == _RETRYING_STEPS:
            log.warning("Since step %d, %s.", self._step - _RETRYING_STEPS + 1, ALLOCATOR_RETRY_REASON)

    def _call_back(self, line: dict[str, Any]) -> None:
        try:
            if self._on_step:
                self._on_step(line)
        except Exception as error:
            self._on_step, self._raised_once_saved = None, error
            self._folder.request_stop("on_step")

    def _end(self, state: State, reason: str | None, event: Event | None = None, message: str = "") -> None:
        try:
            self._remove_messages()
            self._status.write(state, reason)
        finally:  # a full disk is just what the user would want to hear of
            if event:
                announce(self._config.run, event, self._step, message)
