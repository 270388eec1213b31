"""What the back ends of other trainers share: a trial read from their output, and a real run."""

import math
import shutil
import signal
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from shardsmith.config.layout import Layout
from shardsmith.config.secrets import secrets_of
from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError, RunError
from shardsmith.files import write_atomically
from shardsmith.launch.failures import describe_exit
from shardsmith.launch.launcher import Launcher
from shardsmith.launch.programs import Programs
from shardsmith.measurement import Measurement, Status
from shardsmith.run_folder import RunFolder, rank_log
from shardsmith.trainers.common.batch_check import check_batch
from shardsmith.trainers.common.launch import DATA_INDICES, Launch
from shardsmith.trainers.common.logs import Logs, pattern_step
from shardsmith.trainers.common.pace import Pace, TrialEnded
from shardsmith.trainers.common.trials import Limits
from shardsmith.trainers.deepspeed.ties import EXPERTS
from shardsmith.trainers.registry import trainer_of

_WARMUP_STEPS = 2
_START_SECONDS = 900  # they may compile kernels and index their data
_GRACE_SECONDS = 30  # for a real run to save when it is interrupted


def launch_of(config: AnyConfig, layout: Layout, folder: Path, is_trial: bool = False) -> Launch:
    """Writes the files that it needs into `folder`."""
    launch = trainer_of(config).launch(config, layout, folder.absolute(), is_trial)
    return launch.without_uploads(folder.absolute()) if is_trial else launch


class ExternalBackend(ExitStack):
    """`launcher` has `PROGRAM_RANK` imported. Leaving this ends the warmer one that it may have started for trials."""

    def __init__(self, config: AnyConfig, launcher: Launcher) -> None:
        super().__init__()
        self._launcher, self._is_warm = launcher, False
        self._config, self._trainer, backend = config, trainer_of(config), config.backend
        self._secrets = secrets_of(config)
        self._read_step = pattern_step(backend) if backend.step_pattern else self._trainer.read_step
        self._indices: Path | None = None  # the data's, in the last trial's folder
        self._are_indices_whole = False
        self.callback(self._delete_indices)

    def _delete_indices(self) -> None:
        if self._indices:
            shutil.rmtree(self._indices, ignore_errors=True)
        self._indices = None

    def _hand_on_indices(self, folder: Path) -> None:
        """Indexing a large dataset takes minutes, so each trial takes over what the one before it built."""
        if self._indices and self._indices.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            self._indices.rename(folder / DATA_INDICES)
        else:
            self._are_indices_whole = False
        self._indices = folder / DATA_INDICES

    def _refuse_unheld_experts(self, layout: Layout) -> None:
        """For a script whose experts only its running shows. The first trial is of the job's own layout."""
        config = self._config
        if config.tune.space.micro_batch is None and "micro_batch" not in self._trainer.allowed_values(config):
            raise InputError(
                f"{EXPERTS}, so another micro batch would alter what this job learns. Pass "
                f"'tune.space.micro_batch=[{layout.micro_batch}]' to keep it, or list the sizes to search anyway."
            )

    def _prepare(self, layout: Layout, folder: Path, is_trial: bool) -> tuple[Programs, Logs]:
        launch = launch_of(self._config, layout, folder, is_trial)
        self._scratch = launch.scratch
        write_atomically(folder / "cmd.txt", launch.line(self._config) + "\n")
        may_fork = is_trial and not self._secrets  # it cannot hide them
        if may_fork and not self._is_warm and (modules := self._trainer.modules_to_preload(self._config)):
            env = {"PYTHONUNBUFFERED": "1"} | launch.environment(self._config)
            self._launcher, self._is_warm = self.enter_context(Launcher(modules, env)), True
        programs = Programs(launch.programs(self._config), self._config.backend.workdir, self._secrets, self._is_warm)
        paths = [rank_log(RunFolder(folder.absolute()).logs, number) for number in range(len(programs.each))]
        return programs, Logs(paths, self._read_step)

    def measure(self, layout: Layout, folder: Path, limits: Limits) -> Measurement:
        self._hand_on_indices(folder)
        programs, logs = self._prepare(layout, folder, is_trial=True)
        wanted, is_time = self._config.tune.trial_steps, self._config.backend.step_unit in ("s", "ms")
        pace = Pace(limits if is_time else Limits(limits.max_seconds), _START_SECONDS, _WARMUP_STEPS, wanted)
        losses: list[float | None] = []

        def read() -> None:
            for step in logs.new_steps():
                pace.add_step(step.figure, step.is_update, is_time)
                if step.is_update and step.loss is not None:
                    losses.append(step.loss if math.isfinite(step.loss) else None)

        def watch() -> None:
            read()
            if len(pace.timings) >= wanted:
                raise TrialEnded("ok", "")
            pace.check()

        status: Status
        log = logs.paths[0]
        try:
            failure = programs.run(self._launcher, log.parent, watch)
        except TrialEnded as end:
            status, reason = end.status, str(end)
            if status == "timeout" and logs.out_of_memory:  # the other ranks wait for the one that ran out
                status, (log, reason) = "oom", logs.out_of_memory
        else:
            read()
            status, reason = "ok", ""
            if failure or not pace.timings:
                status, log, reason = self._explain(failure, logs)
        finally:
            for scratch in self._scratch:
                shutil.rmtree(scratch, ignore_errors=True)
        self._are_indices_whole |= bool(logs.main)  # a trial that took no step may have been ended while writing them
        if not self._are_indices_whole:
            self._delete_indices()
        if logs.batch.get("has_experts"):
            self._refuse_unheld_experts(layout)
        check_batch(logs.batch, layout, self._config.train.global_batch, folder, self._trainer.batch_remedy)
        if status not in ("ok", "stopped"):
            return Measurement(status, reason=reason, log=str(log))
        return Measurement(status, pace.timings[:wanted], logs.peak_gib, reason or None, str(logs.main), losses)

    def train(self, layout: Layout, folder: Path, on_line: Callable[[str], object]) -> None:
        """`on_line` gets the output of the first and the last rank, which are those that report."""
        programs, logs = self._prepare(layout, folder, is_trial=False)

        def watch() -> None:
            for path, line in logs.new_lines():
                if path in (logs.paths[0], logs.paths[-1]):
                    on_line(line)

        failure = programs.run(self._launcher, logs.paths[0].parent, watch, _GRACE_SECONDS)
        watch()
        if failure:
            _, log, reason = self._explain(failure, logs)
            raise RunError(f"The run of {self._trainer.name} failed: {reason}", log)

    def _explain(self, failure: RunError | None, logs: Logs) -> tuple[Status, Path, str]:
        status, log, reason = _cause(failure, logs)
        hosts = self._launcher.hosts
        host = hosts[logs.paths.index(log) % len(hosts)].name
        return status, log, f"on {host}, {reason}" if host else reason


def _cause(failure: RunError | None, logs: Logs) -> tuple[Status, Path, str]:
    if logs.out_of_memory:
        return "oom", *logs.out_of_memory
    if failure is None or failure.log is None:
        seen = f"more than the {_WARMUP_STEPS} steps of warm-up" if logs.main else "a step; see backend.step_pattern"
        return "failed", logs.paths[0], f"it ended without showing {seen}"
    if failure.status in (-signal.SIGKILL, 128 + signal.SIGKILL):
        return "oom", failure.log, "killed by signal 9, as happens when the machine runs out of memory"
    return "failed", *(logs.cause() or (failure.log, f"it {describe_exit(failure.status)}"))
