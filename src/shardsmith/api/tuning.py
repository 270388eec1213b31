"""`tune`."""

import contextlib
import hashlib
import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.api.configs import tell_of_import
from shardsmith.api.external import External, resolve_external
from shardsmith.api.handing_back import write_history, write_winner
from shardsmith.api.planning import describe_layout
from shardsmith.api.resolving import (
    datasheet_flops,
    describe,
    look_at_device,
    peak_flops,
    predictor_for,
    resolve_devices,
    resolve_model,
    with_layout,
)
from shardsmith.backends.base import Backend
from shardsmith.backends.external import ExternalBackend, check_can_measure, check_can_start
from shardsmith.backends.launch import script_of
from shardsmith.backends.native import NativeBackend
from shardsmith.config.job import Job
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.secrets import without_secrets
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.shape import Shape
from shardsmith.config.trainers import NAMES, allowed_values, trainer_of
from shardsmith.config.validation import refuse_what_is_not_honoured, with_shape
from shardsmith.data.sources import fingerprint, prepare_sources
from shardsmith.dialects.native import to_yaml
from shardsmith.errors import RunError, StoppedError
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
from shardsmith.tuner.results import Basis, Results, Row

log = logging.getLogger(__name__)

_IDENTITY_KEYS = (
    *("train.global_batch", "train.precision", "train.seed", "train.compile", "train.clip_grad", "train.loss_scale"),
    *("data.split", "data.mask_documents", "data.mask_eod_loss", "optimizer.name", "backend.kind"),
    *("cluster.device", "cluster.nodes", "cluster.devices_per_node", "cluster.memory_limit_gib"),
)

ProgressCallback = Callable[[list[Row], str], object]


@dataclass(frozen=True)
class TuneResult:
    best: AnyConfig  # complete, for `train`
    trials: list[Row]  # the measured rows of results.csv, best first
    verdict: list[str]  # the outcome in a few sentences


class _Subject(NamedTuple):
    """What is being tuned."""

    config: AnyConfig  # resolved, but for its layout
    backend: Backend
    predictor: Predictor | None
    peak_flops: float | None
    identity: dict[str, Any]  # what a trial's time, memory or numbers depend on, besides its layout

    def __str__(self) -> str:
        config = self.config
        what = describe(config) if isinstance(config, Config) else f"on {config.num_devices} x {config.cluster.device}"
        return what if config.backend.kind == "native" else f"{NAMES[trainer_of(config)]}, {what}"


def tune(config: AnyConfig, *, on_progress: ProgressCallback | None = None) -> TuneResult:
    """Measures layouts, going on from the journal under `run.dir`/tune, and writes the results beside it.

    `on_progress` is called before each trial, with the rows so far and a line about what is to run.
    """
    _obey_kill_switch(config)
    if config.backend.kind == "native":
        with LocalLauncher() as launcher:
            return tune_with(launcher, with_shape(config), on_progress)
    check_can_start(config)
    check_can_measure(config)
    folder = RunFolder(Path(config.run.dir)).tune
    with hold_folder(folder.root, "tuner"):
        external = resolve_external(config)
        with ExternalBackend(external.config) as backend:
            return _search(_other_trainer(external, backend), folder, on_progress)


def _obey_kill_switch(config: AnyConfig) -> None:
    if (switch := config.run.kill_switch) and Path(switch).exists():
        raise StoppedError(f"Stopped by the kill switch. Remove {switch}, and the same command goes on.")


def tune_with(launcher: LocalLauncher, config: Config, on_progress: ProgressCallback | None = None) -> TuneResult:
    refuse_what_is_not_honoured(config)
    tell_of_import(config, "Measured without")
    folder = RunFolder(Path(config.run.dir)).tune
    with hold_folder(folder.root, "tuner"):
        config = resolve_model(config)
        sources = prepare_sources(config)  # while the fork server is still importing
        config = resolve_devices(config, launcher)
        device = look_at_device(config.cluster.device, launcher)
        predictor = predictor_for(config, device)
        job = Job(config=config, sources=sources, peak_flops=peak_flops(config, device, launcher))
        data = {"the data's fingerprint": fingerprint(sources) if sources else "synthetic", "PyTorch": version("torch")}
        subject = _Subject(
            config, NativeBackend(job, launcher), predictor, job.peak_flops, _identity(config, device) | data
        )
        return _search(subject, folder, on_progress)


def _other_trainer(external: External, backend: Backend) -> _Subject:
    config, device, predictor = external
    script = script_of(config)
    told = without_secrets({"backend": config.backend.model_dump(exclude={"lacking", "waive"})})
    contents = {"backend": json.dumps(told).encode(), "its script": script.read_bytes() if script.is_file() else b""}
    digests = {f"the digest of {name}": hashlib.sha256(content).hexdigest()[:12] for name, content in contents.items()}
    return _Subject(config, backend, predictor, datasheet_flops(config, device), _identity(config, device) | digests)


def _identity(config: AnyConfig, device: Device) -> dict[str, Any]:
    identity = {}
    if isinstance(config, Config):
        identity = {f"model.{key}": value for key, value in Shape.of(config).plain().items()}
        identity["data.seq_len"] = identity.pop("model.seq_len")
    identity |= {key: config.value(key) for key in _IDENTITY_KEYS if hasattr(config, key.partition(".")[0])}
    return identity | {"the device": f"a CPU of {device.number} cores" if device.kind == "cpu" else device.name}


def _basis(subject: _Subject, own: Layout) -> Basis:
    config, tokens, ideal_seconds = subject.config, None, None
    batch, given = config.train.global_batch, config.layout.model_dump(exclude_none=True)
    if isinstance(config, Config):
        tokens = batch * config.data.seq_len
        ideal_seconds = subject.peak_flops and Shape.of(config).step_flops(batch) / (
            subject.peak_flops * config.num_devices
        )
    is_users = given and given.items() <= own.settings().items()
    name = "your layout" if is_users else "the planner's pick" if subject.predictor else "the smallest layout"
    unit = config.backend.step_unit if config.backend.step_pattern and config.backend.kind != "native" else "s"
    return Basis(NAMES[trainer_of(config)], name, batch, tokens, ideal_seconds, unit)


def _search(subject: _Subject, folder: TuneFolder, on_progress: ProgressCallback | None) -> TuneResult:
    config, predictor, journal = subject.config, subject.predictor, Journal(folder, subject.identity)
    forecasts, contest = enter(config, predictor, [] if journal.changes else [one.layout for one in journal.entries])
    if changes := journal.changes:
        log.warning("Starting afresh: %s. The earlier results are in %s", "; ".join(changes), journal.set_aside())
    tuner = Tuner(forecasts, contest, config.tune, subject.backend, journal, folder)
    resuming = f", {len(tuner.standings.trials)} of them already measured" if journal.entries else ""
    log.info("Tuning %s: %s layouts%s", subject, f"{len(forecasts):,}", resuming)
    results = Results(tuner, basis := _basis(subject, contest.own))

    def announce(turn: Turn, result: Measurement | None) -> None:
        name = f"trial {turn.trial}{' again' * bool(turn.repeat)}, {turn.layout}"
        if result:
            took = f", {result.step_seconds:.4g} s a step" if result.step_seconds and basis.is_time else ""
            log.info("%s: %s%s%s", name, result.status, took, f" ({result.reason})" if result.reason else "")
            return
        _obey_kill_switch(config)
        if on_progress:
            budget = f" of {config.tune.max_seconds:,.0f}" if config.tune.max_seconds else ""
            on_progress(results.measured(), f"{name} ({journal.spent_seconds:,.0f}{budget} s spent)")

    try:
        tuner.run(announce)
    except BaseException:
        with contextlib.suppress(OSError):  # the first error is the one to report
            _write(results, tuner, subject)
        raise
    if best := _write(results, tuner, subject):
        return TuneResult(best, results.measured(), results.verdict())
    lines = results.verdict()
    if predictor and contest.room_gib:
        predictions = {layout: predictor.predict(layout) for layout in forecasts if layout not in contest.barred}
        if all(prediction.fit == "no" for prediction in predictions.values()):
            lines += what_would_fit(predictor, allowed_values(config), predictions)
    raise RunError("\n".join(lines), folder.report)


def _write(results: Results, tuner: Tuner, subject: _Subject) -> AnyConfig | None:
    """Returns the winner's config."""
    config, folder, winner, best, breakdown = subject.config, tuner.folder, tuner.standings.winner, None, None
    measured, skipped, verdict = results.measured(), results.skipped(), results.verdict()
    write_csv(folder.results, measured + skipped)
    write_history(config, verdict, measured, tuner.journal.entries)
    for stale in [] if winner else folder.root.glob("best.*"):
        stale.unlink()
    if winner:
        best = with_layout(config, winner.layout).updated(tune={"chosen": list(KEYS)})
        write_atomically(folder.best, to_yaml(best))
        write_winner(best, winner.layout, verdict, measured, folder)
        if subject.predictor and isinstance(config, Config):
            breakdown = describe_layout(winner.layout, subject.predictor, config)
    progress = results.best_so_far(), tuner.journal.spent_seconds
    page = tuning_page(str(subject), verdict, measured, skipped, progress, bool(winner), breakdown, folder.root)
    write_atomically(folder.report, page)
    return best
