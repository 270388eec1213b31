"""`tune`."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from shardsmith.api.planning import describe_layout
from shardsmith.api.resolving import (
    describe,
    look_at_device,
    peak_flops,
    predictor_for,
    resolve_devices,
    resolve_model,
    with_layout,
)
from shardsmith.backends.native import NativeBackend
from shardsmith.config.job import Job
from shardsmith.config.layout import Layout
from shardsmith.config.settings import Config
from shardsmith.config.shape import Shape
from shardsmith.config.validation import refuse_what_is_not_honoured
from shardsmith.data.sources import fingerprint, prepare_sources
from shardsmith.dialects.native import to_yaml
from shardsmith.errors import RunError
from shardsmith.files import hold_folder, write_atomically, write_csv
from shardsmith.launch.local import LocalLauncher
from shardsmith.measurement import Measurement
from shardsmith.planner.advice import what_would_fit
from shardsmith.planner.machine import Device
from shardsmith.planner.predictor import Predictor
from shardsmith.report.page import tuning_page
from shardsmith.run_folder import RunFolder, TuneFolder
from shardsmith.tuner.entrants import enter
from shardsmith.tuner.journal import Journal
from shardsmith.tuner.loop import Tuner, Turn
from shardsmith.tuner.results import Results, Row

log = logging.getLogger(__name__)

_IDENTITY_KEYS = (
    *("train.global_batch", "train.precision", "train.seed", "train.compile", "train.clip_grad", "train.loss_scale"),
    *("data.split", "data.mask_documents", "data.mask_eod_loss", "optimizer.name", "backend.kind"),
    *("cluster.device", "cluster.nodes", "cluster.devices_per_node", "cluster.memory_limit_gib"),
)

ProgressCallback = Callable[[list[Row], str], object]


@dataclass(frozen=True)
class TuneResult:
    best: Config  # complete, for `train`
    trials: list[Row]  # the measured rows of results.csv, best first
    verdict: list[str]  # the outcome in a few sentences


def tune(config: Config, *, on_progress: ProgressCallback | None = None) -> TuneResult:
    """Measures layouts, going on from the journal under `run.dir`/tune, and writes the results beside it.

    `on_progress` is called before each trial, with the rows so far and a line about what is to run.
    """
    with LocalLauncher() as launcher:
        return tune_with(launcher, config, on_progress)


def tune_with(launcher: LocalLauncher, config: Config, on_progress: ProgressCallback | None = None) -> TuneResult:
    refuse_what_is_not_honoured(config)
    folder = RunFolder(Path(config.run.dir)).tune
    with hold_folder(folder.root, "tuner"):
        config = resolve_model(config)
        sources = prepare_sources(config)  # while the fork server is still importing
        config = resolve_devices(config, launcher)
        device = look_at_device(config.cluster.device, launcher)
        predictor = predictor_for(config, device)
        job = Job(config=config, sources=sources, peak_flops=peak_flops(config, device, launcher))
        journal = Journal(folder, _identity(job, device))
        forecasts, contest = enter(
            config, predictor, [] if journal.changes else [one.layout for one in journal.entries]
        )
        if changes := journal.changes:
            log.warning("Starting afresh: %s. The earlier results are in %s", "; ".join(changes), journal.set_aside())
        tuner = Tuner(forecasts, contest, config.tune, NativeBackend(job, launcher), journal, folder)
        resuming = f", {len(tuner.standings.trials)} of them already measured" if journal.entries else ""
        log.info("Tuning %s: %s layouts%s", describe(config), f"{len(forecasts):,}", resuming)
        return _run(tuner, job, predictor, on_progress)


def _identity(job: Job, device: Device) -> dict[str, Any]:
    """What a trial's time, memory or numbers depend on, besides its layout."""
    config = job.config
    shape = {f"model.{key}": value for key, value in asdict(Shape.of(config)).items()}
    shape["data.seq_len"] = shape.pop("model.seq_len")
    return {
        **shape,
        **{key: config.value(key) for key in _IDENTITY_KEYS},
        "the data's fingerprint": fingerprint(job.sources) if job.sources else "synthetic",
        "the device": f"a CPU of {device.number} cores" if device.kind == "cpu" else device.name,
        "PyTorch": version("torch"),
    }


def _run(tuner: Tuner, job: Job, predictor: Predictor, on_progress: ProgressCallback | None) -> TuneResult:
    config, folder = job.config, tuner.folder
    assert job.peak_flops
    ideal_seconds = Shape.of(config).step_flops(config.train.global_batch) / (job.peak_flops * config.num_devices)
    own_name = "your layout" if config.layout.model_dump(exclude_none=True) else "the planner's pick"
    results = Results(tuner, config.train.global_batch * config.data.seq_len, ideal_seconds, own_name)

    def announce(turn: Turn, result: Measurement | None) -> None:
        name = f"trial {turn.trial}{' again' * bool(turn.repeat)}, {turn.layout}"
        if result:
            took = f", {result.step_seconds:.4g} s a step" if result.step_seconds else ""
            log.info("%s: %s%s%s", name, result.status, took, f" ({result.reason})" if result.reason else "")
        elif on_progress:
            spent = f"{tuner.journal.spent_seconds:,.0f} of {config.tune.max_seconds:,.0f} s spent"
            on_progress(results.measured(), f"{name} ({spent})")

    try:
        tuner.run(announce)
    except BaseException:
        with contextlib.suppress(OSError):  # the first error is the one to report
            _write(results, tuner, job, predictor, folder)
        raise
    if best := _write(results, tuner, job, predictor, folder):
        return TuneResult(best, results.measured(), results.verdict())
    lines = results.verdict()
    predictions = {
        layout: predictor.predict(layout) for layout in tuner.forecasts if layout not in tuner.contest.barred
    }
    if all(prediction.fit == "no" for prediction in predictions.values()):
        lines += what_would_fit(predictor, config.tune.space.model_dump(exclude_none=True), predictions)
    raise RunError("\n".join(lines), folder.report)


def _write(results: Results, tuner: Tuner, job: Job, predictor: Predictor, folder: TuneFolder) -> Config | None:
    """Returns the winner's config."""
    winner, best, breakdown = tuner.standings.winner, None, None
    if winner:
        best = with_layout(job.config, winner.layout).updated(tune={"chosen": list(Layout._fields)})
        breakdown = describe_layout(winner.layout, predictor, job.config)
        write_atomically(folder.best, to_yaml(best))
    else:
        folder.best.unlink(missing_ok=True)
    measured, skipped = results.measured(), results.skipped()
    write_csv(folder.results, measured + skipped)
    progress = results.best_so_far(), tuner.journal.spent_seconds
    page = tuning_page(describe(job.config), results.verdict(), measured, skipped, progress, breakdown, folder.root)
    write_atomically(folder.report, page)
    return best
