"""Runs another trainer's program: as a trial, which is read from its output, or as a real run."""

import math
import shutil
import signal
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.layout import Layout
from shardsmith.config.secrets import secrets_of
from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError, RunError
from shardsmith.files import write_atomically
from shardsmith.launch.failures import describe_exit
from shardsmith.launch.launcher import Launcher
from shardsmith.launch.nodes.group import facts_of
from shardsmith.launch.nodes.launcher import NodeLauncher
from shardsmith.launch.nodes.messages import Survey, Surveyed
from shardsmith.launch.programs import Programs
from shardsmith.measurement import Measurement, Status
from shardsmith.run_folder import RunFolder, rank_log
from shardsmith.trainers.common.batch_check import check_batch
from shardsmith.trainers.common.launch import DATA_INDICES, Launch
from shardsmith.trainers.common.logs import Logs, pattern_step
from shardsmith.trainers.common.pace import FOREIGN_WARMUP_STEPS, Pace, TrialEnded
from shardsmith.trainers.common.trials import TimeLimits
from shardsmith.trainers.deepspeed.ties import EXPERTS
from shardsmith.trainers.registry import foreign_trainer_of

SURVEY_FOLDER = "survey"  # in the folder of a search or of a run
_START_SECONDS = 900  # other trainers may compile kernels and index their data
_GRACE_SECONDS = 30  # for a real run to save when it is interrupted
_KILLED_STATUSES = (-signal.SIGKILL, 128 + signal.SIGKILL)  # as Python and as a shell report it


def launch_of(config: AnyConfig, layout: Layout, folder: Path, is_trial: bool = False) -> Launch:
    """Return how to start the config's trainer in this layout, and write the files that it needs into `folder`."""
    folder = folder.absolute()
    launch = foreign_trainer_of(config).launch(config, layout, folder, is_trial)
    return launch.without_uploads(folder) if is_trial else launch


class _Outcome(NamedTuple):
    """How a program ended, and the log that shows it."""

    status: Status
    log: Path
    reason: str  # empty if there is nothing to explain


class _TrialReader:
    """Collects the step times and losses of a running trial from its logs."""

    def __init__(self, config: AnyConfig, logs: Logs, limits: TimeLimits) -> None:
        self._logs = logs
        self._wanted_steps = config.tune.trial_steps
        self._is_time = config.backend.step_unit in ("s", "ms")
        if not self._is_time:  # another metric cannot be compared with the expected or the best step time
            limits = TimeLimits(max_seconds=limits.max_seconds)
        self.pace = Pace(limits, _START_SECONDS, FOREIGN_WARMUP_STEPS, self._wanted_steps)
        self.losses: list[float | None] = []  # None for one that is not finite
        self.grad_norms: list[float | None] = []  # likewise. Empty if the trainer shows none

    def read(self) -> None:
        """Take in the steps that the logs have gained."""
        for step in self._logs.new_steps():
            self.pace.add_step(step.figure, step.is_update, self._is_time)
            if step.is_update and step.loss is not None:
                self.losses.append(step.loss if math.isfinite(step.loss) else None)
            if step.is_update and step.grad_norm is not None:
                self.grad_norms.append(step.grad_norm if math.isfinite(step.grad_norm) else None)

    def watch(self) -> None:
        """Read the logs, and raise `TrialEnded` once the trial has enough steps or has broken a limit.

        `Programs.run` calls this again and again while the trial runs. Raising is how a good trial ends too, since the
        program was told to run more steps than are needed.
        """
        self.read()
        if len(self.pace.timings) >= self._wanted_steps:
            raise TrialEnded("ok", "")
        self.pace.check()


class ExternalBackend(ExitStack):
    """Runs the trials of a search, or a real run, on another trainer.

    `launcher` must have `PROGRAM_RANK` imported. For trials, this may start a second launcher that has the trainer's
    modules imported too. Leaving the context ends that one, and deletes the data's index files.
    """

    def __init__(self, config: AnyConfig, launcher: Launcher) -> None:
        super().__init__()
        self._config = config
        self._trainer = foreign_trainer_of(config)
        self._launcher = launcher
        self._has_preloaded = False  # whether `_launcher` is that second one
        self._secrets = secrets_of(config)
        self._read_step = pattern_step(config.backend) if config.backend.step_pattern else self._trainer.read_step
        self._scratch_folders: tuple[Path, ...] = ()  # of the last start
        # The index files that a trainer such as Megatron builds for its data, in the last trial's folder. Each trial
        # hands them on to the next. They are known to be whole once a trial has taken a step with them.
        self._indices: Path | None = None
        self._are_indices_whole = False
        self.callback(self._delete_indices)

    def survey(self, folder: Path) -> AnyConfig:
        """Start the job once without training, if its trainer needs that to know it. Return the config from then on."""
        if not self._trainer.has_survey:
            return self._config
        folder = folder.absolute()
        if isinstance(self._launcher, NodeLauncher):
            self._config = self._survey_with_other_nodes(self._launcher, folder)
        else:
            self._run_survey(folder)
            self._config = self._trainer.as_surveyed(self._config, folder)
        self._trainer = foreign_trainer_of(self._config)
        return self._config

    def _survey_with_other_nodes(self, launcher: NodeLauncher, folder: Path) -> AnyConfig:
        """Run this node's ranks of the survey, and return the config that all nodes make of the first rank's findings.

        A follower touches the folder only when the leader tells it to, and the leader waits until all have read it.
        """
        group = launcher.group
        if not group.leads:
            group.from_leader(Survey)
        with launcher.together(Survey(), self._config):
            self._run_survey(folder)
        if group.leads:
            group.post(Surveyed())
        else:
            group.from_leader(Surveyed)
        config = self._trainer.as_surveyed(self._config, folder)
        group.confirm(facts_of(config))
        return config

    def _run_survey(self, folder: Path) -> None:
        """Run the survey to its end, which leaves its findings in `folder`."""
        launch = self._trainer.survey_launch(self._config, folder)
        assert launch
        programs, logs = self._prepare(launch.without_uploads(folder), folder, is_trial=True)
        try:
            failure = programs.run(self._launcher, logs.paths[0].parent, self._config.run.obey_kill_switch)
        finally:
            self._delete_scratch()
        if failure:
            list(logs.new_lines(is_finished=True))  # which finds the errors in them
            outcome = self._explain(failure, logs)
            raise RunError(f"The script failed before it began to train: {outcome.reason}", outcome.log)

    def measure(self, layout: Layout, folder: Path, limits: TimeLimits) -> Measurement:
        """Run one trial, writing only under `folder`."""
        self._hand_on_indices(folder)
        programs, logs = self._prepare(launch_of(self._config, layout, folder, is_trial=True), folder, is_trial=True)
        if not self._trainer.has_equal_steps:  # a long step must not be taken for a slow layout
            limits = limits._replace(best_step_seconds=None)
        reader = _TrialReader(self._config, logs, limits)
        try:
            outcome = self._run_trial(programs, logs, reader)
        finally:
            self._delete_scratch()
        if logs.main:  # it took a step. A trial that took none may have been ended while it wrote the indices
            self._are_indices_whole = True
        if not self._are_indices_whole:
            self._delete_indices()

        if logs.batch.get("has_experts"):
            self._refuse_to_vary_micro_batch(layout)
        check_batch(logs.batch, layout, self._config.train.global_batch, folder, self._trainer.batch_remedy)
        if outcome.status not in ("ok", "stopped"):
            return Measurement(status=outcome.status, reason=outcome.reason, log=str(outcome.log))
        return Measurement(
            status=outcome.status,
            timings=reader.pace.timings[: self._config.tune.trial_steps],
            peak_gib=logs.peak_gib,
            reason=outcome.reason or None,
            log=str(logs.main),
            losses=reader.losses,
            grad_norms=reader.grad_norms,
        )

    def train(self, layout: Layout, folder: Path, on_line: Callable[[str], object]) -> None:
        """Run the job to its end. `on_line` gets the output of the two ranks that report: the first and the last."""
        programs, logs = self._prepare(launch_of(self._config, layout, folder), folder, is_trial=False)

        def pass_on_lines() -> None:
            for path, line in logs.new_lines():
                if path in (logs.paths[0], logs.paths[-1]):
                    on_line(line)

        failure = programs.run(self._launcher, logs.paths[0].parent, pass_on_lines, _GRACE_SECONDS)
        pass_on_lines()
        if failure:
            outcome = self._explain(failure, logs)
            raise RunError(f"The run of {self._trainer.name} failed: {outcome.reason}", outcome.log)

    def take_part(self, layout: Layout, folder: Path, is_trial: bool = True) -> None:
        """Run this node's program of a trial or a run, whose logs the leading node reads (`launch/nodes`)."""
        programs, logs = self._prepare(launch_of(self._config, layout, folder, is_trial), folder, is_trial)
        try:
            programs.run(self._launcher, logs.paths[0].parent, lambda: None, 0 if is_trial else _GRACE_SECONDS)
        finally:
            if is_trial:
                self._delete_scratch()

    def _prepare(self, launch: Launch, folder: Path, is_trial: bool) -> tuple[Programs, Logs]:
        """Write the command of one start into `folder`, and return its programs with a reader of their logs."""
        config = self._config
        self._scratch_folders = launch.scratch
        write_atomically(folder / "cmd.txt", launch.line(config) + "\n")
        is_per_node = config.cluster.launcher == "per_node"
        if is_per_node and not launch.starter and not launch.is_on_each_host:
            raise InputError(
                f"The launcher of {self._trainer.name} reaches the nodes by itself, so it cannot be started on each. "
                "Start Shardsmith once, with cluster.hostfile or cluster.launcher=slurm."
            )
        may_fork = is_trial and not is_per_node and not self._secrets  # a fork cannot hide secrets in its output
        if may_fork and not self._has_preloaded and (modules := self._trainer.modules_to_preload(config)):
            env = {"PYTHONUNBUFFERED": "1"} | launch.environment(config)
            self._launcher = self.enter_context(Launcher(modules, env))
            self._has_preloaded = True
        programs = Programs(
            each=launch.programs(config),
            workdir=config.backend.workdir,
            secrets=self._secrets,
            are_forks=self._has_preloaded,
        )
        log_folder = RunFolder(folder.absolute()).logs
        paths = [rank_log(log_folder, number) for number in range(len(programs.each))]
        return programs, Logs(paths, self._read_step)

    def _run_trial(self, programs: Programs, logs: Logs, reader: _TrialReader) -> _Outcome:
        """Run a trial's programs until the reader ends them, or they end by themselves."""
        first_log = logs.paths[0]
        try:
            failure = programs.run(self._launcher, first_log.parent, reader.watch)
        except TrialEnded as end:
            if end.status == "timeout" and logs.out_of_memory:  # the other ranks wait for the one that ran out
                log, reason = logs.out_of_memory
                return _Outcome(status="oom", log=log, reason=reason)
            return _Outcome(status=end.status, log=first_log, reason=str(end))
        reader.read()
        if failure or not reader.pace.timings:
            return self._explain(failure, logs)
        return _Outcome(status="ok", log=first_log, reason="")

    def _explain(self, failure: RunError | None, logs: Logs) -> _Outcome:
        """Say why the programs failed or showed no steps, and on which host."""
        outcome = _find_cause(failure, logs)
        hosts = self._launcher.host_names
        host = hosts[logs.paths.index(outcome.log) % len(hosts)]
        return outcome._replace(reason=f"on {host}, {outcome.reason}") if host else outcome

    def _hand_on_indices(self, folder: Path) -> None:
        """Move the index files that the last trial built into this trial's folder, since indexing can take minutes."""
        if self._indices and self._indices.is_dir():
            folder.mkdir(parents=True, exist_ok=True)
            self._indices.rename(folder / DATA_INDICES)
        else:
            self._are_indices_whole = False
        self._indices = folder / DATA_INDICES

    def _delete_scratch(self) -> None:
        for scratch in self._scratch_folders:
            shutil.rmtree(scratch, ignore_errors=True)

    def _delete_indices(self) -> None:
        if self._indices:
            shutil.rmtree(self._indices, ignore_errors=True)
        self._indices = None

    def _refuse_to_vary_micro_batch(self, layout: Layout) -> None:
        """Refuse to search the micro batch, unasked, of a script that has turned out to have experts.

        The first trial shows that, and `layout` is then the job's own.
        """
        config = self._config
        if config.tune.space.micro_batch is None and "micro_batch" not in self._trainer.allowed_values(config):
            raise InputError(
                f"{EXPERTS}, so another micro batch would alter what this job learns. Pass "
                f"'tune.space.micro_batch=[{layout.micro_batch}]' to keep it, or list the sizes to search anyway."
            )


def _find_cause(failure: RunError | None, logs: Logs) -> _Outcome:
    """Find in the logs why a program failed, or why it ended without a timed step."""
    if logs.out_of_memory:
        log, reason = logs.out_of_memory
        return _Outcome(status="oom", log=log, reason=reason)
    if failure is None or failure.log is None:
        missing = "a step; see backend.step_pattern"
        if logs.main:
            missing = f"more than the {FOREIGN_WARMUP_STEPS} steps of warm-up"
        return _Outcome(status="failed", log=logs.paths[0], reason=f"it ended without showing {missing}")
    if failure.status in _KILLED_STATUSES:
        reason = "killed by signal 9, as happens when the machine runs out of memory"
        return _Outcome(status="oom", log=failure.log, reason=reason)
    log, reason = logs.cause() or (failure.log, f"it {describe_exit(failure.status)}")
    return _Outcome(status="failed", log=log, reason=reason)
