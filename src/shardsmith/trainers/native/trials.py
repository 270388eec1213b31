"""Trials of Shardsmith's own trainer: the real loop in fresh processes, read from its metrics."""

import logging
from pathlib import Path
from typing import Any

from shardsmith.config.effects import NOT_IN_TRIALS, NUMBERS, SPEED, keys_with
from shardsmith.config.layout import Layout
from shardsmith.config.native import to_yaml
from shardsmith.config.run import GuardSettings, RunSettings
from shardsmith.config.settings import Config, OptimizerSettings
from shardsmith.config.validation import default_of
from shardsmith.errors import HostError, OutOfMemoryError, RunError, first_line
from shardsmith.files import LineFollower
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.measurement import ALLOCATOR_RETRY_REASON, Measurement, Status
from shardsmith.run_folder import RunFolder, rank_log
from shardsmith.trainers.common.pace import Pace, TrialEnded
from shardsmith.trainers.common.trials import TimeLimits
from shardsmith.training.job import Job

log = logging.getLogger(__name__)

# How long a trial may take to reach its first step, besides the time that the step is expected to take.
_START_SECONDS = 60
_START_SECONDS_WITH_COMPILING = 900
_LR_TIMES_HIDDEN = 0.02  # a trial's learning rate is this over the model's width


def _config_for_trials(config: Config, learns: bool) -> Config:
    """Return the config of a trial, which has only those of the run's settings that its time or its numbers need.

    The learning rate changes no timing. A trial's moves the loss from the first step, too gently to upset it.

    Its numbers are its losses and gradient norms, which a search compares between layouts. With `learns` false, the
    learning rate is zero.
    """
    lr = _LR_TIMES_HIDDEN / config.model.hidden if learns else 0.0
    kept_settings = config.optimizer.model_dump(include=set(keys_with(SPEED | NUMBERS, OptimizerSettings)))
    run = RunSettings(
        eval_every=0,
        hang_seconds=None,
        started_in=config.run.started_in,
        plugins=config.run.plugins,
        plugin_digests=config.run.plugin_digests,
    )
    optimizer = OptimizerSettings(**kept_settings, lr=lr, schedule="constant")
    config = config.model_copy(update={"optimizer": optimizer, "guard": GuardSettings(), "run": run})
    for key in keys_with(NOT_IN_TRIALS, Config):
        section, name = key.split(".")
        config = config.updated(**{section: {name: default_of(key)}})
    return config.updated(model={"load_weights": False})


class NativeBackend:
    """Runs the trials of a search on Shardsmith's trainer. Without `learns`, their learning rate is zero."""

    def __init__(self, job: Job, launcher: Launcher, learns: bool = True) -> None:
        self._job = job
        self._config = _config_for_trials(job.config, learns)
        self._launcher = launcher
        on_cpu = job.config.cluster.device == "cpu"
        # The first step compiles, and on the CPU counts memory. An accelerator's allocator settles in the second.
        self._warmup_steps = 1 if on_cpu else 2
        starts_quickly = on_cpu and not job.config.train.compile
        self._start_seconds = _START_SECONDS if starts_quickly else _START_SECONDS_WITH_COMPILING

    def measure(
        self, layout: Layout, folder: Path, limits: TimeLimits, rehearsed_rank: int | None = None
    ) -> Measurement:
        """Run one trial, writing only under `folder`. A `rehearsed_rank` runs alone.

        After a fault that may be a host's, the trial runs again. Only a second such fault counts as the layout's.
        """
        try:
            return self._run(layout, folder, limits, rehearsed_rank, may_repeat=True)
        except HostError as fault:
            self._launcher.replace(fault.host)
            log.warning("%s The trial runs again.", first_line(fault))
            RunFolder(folder).metrics.unlink(missing_ok=True)
            return self._run(layout, folder, limits, rehearsed_rank, may_repeat=False)

    def take_part(self, layout: Layout, folder: Path) -> None:
        """Run this node's ranks of a trial that the leading node measures (`launch/nodes`)."""
        job = self._trial_job(layout, folder, rehearsed_rank=None)
        payload = job.model_dump(mode="json")
        self._launcher.run(f"{WORKER}:train", payload, job.config.num_devices, RunFolder(folder).logs)

    def _trial_job(self, layout: Layout, folder: Path, rehearsed_rank: int | None) -> Job:
        """Return the job for one trial's ranks, which stop after the warm-up and the timed updates."""
        config = self._config.updated(layout=layout.settings(), run={"dir": str(folder)})
        return self._job.model_copy(
            update={
                "config": config,
                "config_text": to_yaml(config),
                "trial_updates": self._warmup_steps + config.tune.trial_steps,
                "rehearsed_rank": rehearsed_rank,
            }
        )

    def _run(
        self, layout: Layout, folder: Path, limits: TimeLimits, rehearsed_rank: int | None, may_repeat: bool
    ) -> Measurement:
        """Run a trial's ranks once. A fault that says nothing of the layout is raised, and any other is a result."""
        run = RunFolder(folder)
        job = self._trial_job(layout, folder, rehearsed_rank)
        num_ranks = job.config.num_devices if rehearsed_rank is None else 1
        pace = Pace(limits, self._start_seconds, self._warmup_steps, job.config.tune.trial_steps)
        metrics = LineFollower(run.metrics)
        lines: list[dict[str, Any]] = []

        def watch() -> None:
            for line in metrics.read_new():
                lines.append(line)
                pace.add_step(line["step_seconds"], is_update=line["skip_reason"] is None)
            pace.check()

        status: Status = "ok"
        reason = None
        log_path = rank_log(run.logs, 0)
        try:
            self._launcher.run(f"{WORKER}:train", job.model_dump(mode="json"), num_ranks, run.logs, watch)
        except TrialEnded as end:
            status = end.status
            reason = str(end)
        except RunError as error:
            if error.log is None or (may_repeat and isinstance(error, HostError)):
                raise
            status = "oom" if isinstance(error, OutOfMemoryError) else "failed"
            reason = first_line(error)
            log_path = error.log
        if status not in ("ok", "stopped"):
            return Measurement(status=status, reason=reason, log=str(log_path))
        # If the allocator had to retry in every timed step, the trial still counts, but its result says so.
        if reason is None and all(line.get("allocator_retries") for line in lines[self._warmup_steps :]):
            reason = ALLOCATOR_RETRY_REASON
        return Measurement(
            status=status,
            timings=pace.timings,
            peak_gib=lines[-1]["peak_gib"],
            reason=reason,
            log=str(log_path),
            losses=[line["loss"] for line in lines],
            grad_norms=[line["grad_norm"] for line in lines],
        )
