"""A run of Shardsmith's trainer, from its config to its end."""

import logging
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardsmith.config.settings import AnyConfig, Config
from shardsmith.files import last_lines
from shardsmith.launch.joined import JoinedLauncher
from shardsmith.launch.launcher import WORKER
from shardsmith.resolve.branching import as_branch
from shardsmith.resolve.devices import AnyLauncher
from shardsmith.resolve.saved import filled_in
from shardsmith.resolve.training import training_job
from shardsmith.run_folder import RunFolder
from shardsmith.supervisor.recovering import Recovery
from shardsmith.supervisor.restarts import Restarts
from shardsmith.supervisor.supervising import StepCallback, Supervisor, Watch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    config: AnyConfig  # resolved
    metrics: dict[str, Any]  # the last line of metrics.jsonl; empty for another trainer
    stopped_by: str | None = None  # why it saved and stopped before its last step


def train_with(
    launcher: AnyLauncher, config: Config, step: int | None, allow_changes: bool, on_step: StepCallback | None
) -> TrainResult:
    """The ranks are started once for each stage."""
    folder, config = RunFolder(Path(config.run.dir)), as_branch(config)
    is_joined = isinstance(launcher, JoinedLauncher)
    leads = not isinstance(launcher, JoinedLauncher) or launcher.place.rank == 0
    supervisor = Supervisor(filled_in(config, step), folder, on_step)
    with supervisor.in_charge() if leads else nullcontext():
        restarts = Restarts(config, folder)
        job = training_job(
            launcher, config, None if restarts.has_trained_before_requeue else step, allow_changes, leads
        )

        def run_ranks(watch: Watch = lambda: None) -> str | None:
            if job.resume_step >= job.end:  # also after a fault that follows the last save
                return None
            payload = job.model_dump(mode="json") | {"keeps_group": is_joined and bool(job.last_step)}
            return launcher.run(f"{WORKER}:train", payload, job.config.num_devices, folder.logs, watch)[0]

        while True:
            if not leads or job.resume_step >= job.end:
                stopped_by = run_ranks()
            else:
                stopped_by = supervisor.run(job, Recovery(job, launcher, folder, restarts), run_ranks)
            if stopped_by or not job.last_step:
                return result_of(job.config, stopped_by, leads)
            before, job = job, training_job(launcher, config, None, False, leads, is_first=False)
            job.began_at, job.peak_flops = before.began_at, before.peak_flops


def result_of(config: Config, stopped_by: str | None, leads: bool) -> TrainResult:
    if stopped_by == "run.kill_switch":
        log.info("Stopped by the kill switch. Remove %s, and the same command goes on.", config.run.kill_switch)
    elif stopped_by:
        log.info("Stopped by %s. The same command goes on from here.", stopped_by)
    lines = last_lines(RunFolder(Path(config.run.dir)).metrics) if leads else []
    return TrainResult(config, lines[-1] if lines else {}, stopped_by)
