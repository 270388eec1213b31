"""`rehearse`, and what `tune --rehearse` shares with it."""

import logging
import shutil
from pathlib import Path
from typing import Any

from shardsmith.api.configs import ConfigLike, config_to_run
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.validation import with_shape
from shardsmith.data.mixing import plain_order
from shardsmith.errors import OutOfMemoryError, RunError
from shardsmith.files import last_lines
from shardsmith.launch.clusters import refuse_joining
from shardsmith.launch.launcher import Launcher
from shardsmith.locks import hold_folder
from shardsmith.planner.choice import choose_layout
from shardsmith.planner.predictor import Prediction
from shardsmith.resolve.resolving import ResolvedModel, resolve
from shardsmith.run_folder import RunFolder
from shardsmith.trainers.common.trials import Limits
from shardsmith.trainers.loading import tell_of_import
from shardsmith.trainers.native.rehearsal import RehearsalBackend, RehearsedStage
from shardsmith.trainers.registry import trainer_of
from shardsmith.training.job import Job

log = logging.getLogger(__name__)


def ours_alone(config: AnyConfig) -> Config:
    refuse_joining("A rehearsal")
    if not trainer_of(config).is_ours:
        raise config.blame("backend.kind", "cannot be rehearsed. Pass backend.kind=native, for Shardsmith's trainer.")
    return with_shape(config)


def set_stage(config: Config, launcher: Launcher) -> tuple[ResolvedModel, RehearsalBackend]:
    tell_of_import(config, "Measured without")
    resolved = resolve(config, launcher, rehearses=True)
    device, sources, setting = resolved.device, resolved.sources, resolved.predictor.setting
    here = resolved.config.updated(cluster={"device": device.kind}, data={"synthetic": not sources})
    backend = RehearsalBackend(Job(config=here, data=plain_order(sources, here)), launcher, setting)
    if not backend.waiting.is_on_its_device:
        log.warning("The times will be those of this %s, and say little of a %s.", device.name, setting.hardware.name)
    return resolved, backend


def rehearse(config: ConfigLike, *, trust_remote_code: bool = False) -> dict[str, Any]:
    """Runs one rank of each distinct pipeline stage on one device. The `predicted` keys are the planner's."""
    config = ours_alone(config_to_run(config, trust_remote_code))
    with Launcher() as launcher:
        return rehearse_with(launcher, config)


def rehearse_with(launcher: Launcher, config: Config) -> dict[str, Any]:
    resolved, backend = set_stage(config, launcher)
    config, device, predictor = resolved.config, resolved.device, resolved.predictor
    layout, folder = choose_layout(config, predictor), Path(config.run.dir, "rehearse").absolute()
    log.info("Rehearsing %s: %s", resolved.on(predictor.setting.hardware.name), layout)
    limits = Limits(config.tune.trial_seconds or float("inf"), predictor.predict(layout).step_seconds)
    with hold_folder(folder, "rehearsal"):
        for earlier in folder.glob("stage-*"):
            shutil.rmtree(earlier)
        stages = backend.stages(layout, folder, limits)
    if (last := stages[-1].result).status != "ok":
        raise (OutOfMemoryError if last.status == "oom" else RunError)(last.reason or "", Path(last.log or folder))
    for one in stages:
        if one.result.reason:
            log.warning("On rank %d, %s.", one.rank, one.result.reason)
    rows = [_stage_row(one) for one in stages]
    worst = {key: max(row[key] for row in rows) for key in ("peak_gib", "reserved_gib", "compute_seconds")}
    communication, idle = backend.waiting.seconds(layout, worst["compute_seconds"])
    step_seconds = worst["compute_seconds"] + communication + idle
    room_gib = predictor.room_gib_for(layout)
    return {
        "layout": layout.settings(),
        "devices": layout.num_devices,
        "evidence": "rehearsed",
        "rehearsed_on": device.name,
        **worst,
        "room_gib": room_gib,
        "fit": Prediction(step_seconds, worst["peak_gib"], room_gib).fit,
        "predicted_peak_gib": predictor.peak_gib(layout),
        "predicted_communication_seconds": communication,
        "predicted_idle_seconds": idle,
        "predicted_step_seconds": step_seconds,
        "stages": rows,
    }


def _stage_row(rehearsed: RehearsedStage) -> dict[str, Any]:
    stage, rank, folder, result = rehearsed
    return {
        "stage": stage.position,
        "rank": rank,
        "layers": stage.layers,
        "stands_for": stage.alike,
        "peak_gib": result.peak_gib,
        "reserved_gib": last_lines(RunFolder(folder).metrics)[-1]["reserved_gib"],
        "compute_seconds": result.step_seconds,
        "spread_seconds": result.spread_seconds,
    }
