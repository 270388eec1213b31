"""What the back ends of other trainers share: a trial read from their output, and a real run."""

import math
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from shardsmith.backends import command, deepspeed, megatron, neox
from shardsmith.backends.base import Limits
from shardsmith.backends.launch import Launch, python_of, script_of
from shardsmith.backends.logs import Logs, deepspeed_step, megatron_step, pattern_step
from shardsmith.backends.pace import Pace, TrialEnded
from shardsmith.config.layout import Layout
from shardsmith.config.secrets import find_secrets
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.trainers import NAMES, trainer_of
from shardsmith.errors import RunError
from shardsmith.files import write_atomically
from shardsmith.launch.failures import describe_exit
from shardsmith.launch.local import LocalLauncher
from shardsmith.launch.programs import Program, run_programs
from shardsmith.launch.warm import run_warm
from shardsmith.measurement import Measurement, Status
from shardsmith.run_folder import RunFolder

_LAUNCHES = {"deepspeed": deepspeed.launch, "megatron": megatron.launch, "neox": neox.launch, "command": command.launch}
_WARMUP_STEPS = 2
_START_SECONDS = 900  # they may compile kernels and index their data
_GRACE_SECONDS = 30  # for a real run to save when it is interrupted


def launch_of(config: AnyConfig, layout: Layout, folder: Path, is_trial: bool = False) -> Launch:
    """Writes the files that it needs into `folder`."""
    return _LAUNCHES[config.backend.kind](config, layout, folder.absolute(), is_trial)


def check_can_start(config: AnyConfig) -> None:
    backend, name = config.backend, NAMES[trainer_of(config)]
    offer = " Or pass backend.kind=native, for Shardsmith's trainer." * isinstance(config, Config)
    if not backend.entrypoint:
        raise config.blame("backend.entrypoint", f"is needed to run {name}. Name its script.{offer}")
    is_on_path = shutil.which(backend.entrypoint) or shutil.which(backend.entrypoint, path=Path(sys.executable).parent)
    if not script_of(config).is_file() and not (backend.kind == "command" and (is_on_path or backend.setup)):
        remedy = "Run this in that trainer's folder, or set backend.workdir."
        raise config.blame("backend.entrypoint", f"is not in {Path(backend.workdir).absolute()}. {remedy}{offer}")
    if backend.kind == "neox" and not neox.deepy_of(config).is_file():
        raise config.blame("backend.entrypoint", "has no deepy.py beside it. Name NeoX's train.py.")
    if backend.python and not backend.setup and not shutil.which(python_of(config)):
        raise config.blame("backend.python", "is not a program that can be run.")
    if backend.kind == "command":
        command.check_template(config)
    elif config.cluster.nodes > 1:
        remedy = "`shardsmith plan` covers any cluster, and backend.kind=command can start a launcher of yours."
        raise config.blame("cluster.nodes", f"is more than this release can start {name} on. {remedy}")


def check_can_measure(config: AnyConfig) -> None:
    if config.backend.kind == "command" and not config.backend.step_pattern:
        raise config.blame("backend.step_pattern", r"is needed to read a step's time, as in 'took ([\d.]+) s'.")
    if isinstance(config, Config) and config.data.synthetic and trainer_of(config) in ("neox", "megatron-deepspeed"):
        raise config.blame("data.synthetic", f"cannot be honoured: {NAMES[trainer_of(config)]} has no mock data.")


class ExternalBackend(ExitStack):
    """Leaving it ends its fork server, if it has started one."""

    def __init__(self, config: AnyConfig) -> None:
        super().__init__()
        self._server: LocalLauncher | None = None
        self._config, backend = config, config.backend
        self._secrets = find_secrets(backend.env, backend.setup)
        own = deepspeed_step if backend.kind == "deepspeed" else megatron_step
        self._read_step = pattern_step(backend) if backend.step_pattern else own

    def _prepare(self, layout: Layout, folder: Path, is_trial: bool) -> tuple[list[Program], Logs]:
        launch = launch_of(self._config, layout, folder, is_trial)
        write_atomically(folder / "cmd.txt", launch.line(self._config) + "\n")
        may_fork = is_trial and self._config.backend.kind == "deepspeed" and not self._secrets  # it cannot hide them
        if may_fork and not self._server and (modules := deepspeed.modules_to_preload(self._config)):
            env = {"PYTHONUNBUFFERED": "1"} | launch.environment(self._config)
            self._server = self.enter_context(LocalLauncher(modules, env))
        programs = launch.programs(self._config, RunFolder(folder.absolute()).logs)
        return programs, Logs([Path(program.log) for program in programs], self._read_step)

    def measure(self, layout: Layout, folder: Path, limits: Limits) -> Measurement:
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
        log = Path(programs[0].log)
        try:
            if self._server:
                exits = run_warm(self._server, programs, self._config.backend.workdir, watch)
            else:
                exits = run_programs(programs, self._config.backend.workdir, self._secrets, watch)
        except TrialEnded as end:
            status, reason = end.status, str(end)
            if status == "timeout" and logs.out_of_memory:  # the other ranks wait for the one that ran out
                status, (log, reason) = "oom", logs.out_of_memory
        else:
            read()
            status, reason = "ok", ""
            if any(exits) or not pace.timings:
                status, log, reason = _failure(exits, programs, logs)
        if status not in ("ok", "stopped"):
            return Measurement(status, reason=reason, log=str(log))
        return Measurement(status, pace.timings[:wanted], logs.peak_gib, reason or None, str(logs.main), losses)

    def train(self, layout: Layout, folder: Path, on_line: Callable[[str], object]) -> None:
        """`on_line` gets the output of the first and the last rank, which are those that report."""
        programs, logs = self._prepare(layout, folder, is_trial=False)

        def watch() -> None:
            for path, line in logs.new_lines():
                if str(path) in (programs[0].log, programs[-1].log):
                    on_line(line)

        exits = run_programs(programs, self._config.backend.workdir, self._secrets, watch, _GRACE_SECONDS)
        watch()
        if any(exits):
            _, log, reason = _failure(exits, programs, logs)
            raise RunError(f"The run of {NAMES[trainer_of(self._config)]} failed: {reason}", log)


def _failure(exits: list[int | None], programs: list[Program], logs: Logs) -> tuple[Status, Path, str]:
    failed = {status: Path(program.log) for status, program in zip(exits, programs, strict=True) if status}
    if logs.out_of_memory:
        return "oom", *logs.out_of_memory
    for status in failed.keys() & {-signal.SIGKILL, 128 + signal.SIGKILL}:
        return "oom", failed[status], "killed by signal 9, as happens when the machine runs out of memory"
    if not failed:
        seen = f"more than the {_WARMUP_STEPS} steps of warm-up" if logs.main else "a step; see backend.step_pattern"
        return "failed", Path(programs[0].log), f"it ended without showing {seen}"
    status, log = next(iter(failed.items()))
    return "failed", *(logs.cause() or (log, f"it {describe_exit(status)}"))
