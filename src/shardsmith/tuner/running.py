"""A search from its journal to its files, whichever back end runs the trials."""

import contextlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.native import to_yaml
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.stages import as_whole
from shardsmith.errors import RunError, WrongBatchError
from shardsmith.files import write_atomically, write_csv
from shardsmith.measurement import Measurement
from shardsmith.planner.advice import what_would_fit
from shardsmith.planner.doubt import grounds
from shardsmith.planner.holds import explain_holds
from shardsmith.planner.predictor import Predictor
from shardsmith.report.page import tuning_page
from shardsmith.report.plans import describe_layout
from shardsmith.resolve.resolving import Resolved, ResolvedModel, with_layout
from shardsmith.run_folder import TuneFolder
from shardsmith.trainers.common.trials import Backend
from shardsmith.trainers.registry import dialect_of
from shardsmith.tuner.candidates import candidates_of
from shardsmith.tuner.handing_back import write_winner
from shardsmith.tuner.identity import surroundings, upgraded
from shardsmith.tuner.journal import Journal
from shardsmith.tuner.loop import Tuner, Turn
from shardsmith.tuner.results import Basis, Results, Row

log = logging.getLogger(__name__)

ProgressCallback = Callable[[list[Row], str], object]


@dataclass(frozen=True)
class TuneResult:
    best: AnyConfig  # complete, for `train`
    trials: list[Row]  # the measured rows of results.csv, best first
    verdict: list[str]  # the outcome in a few sentences
    folder: Path  # of best.yaml, results.csv and report.html


class Subject(NamedTuple):
    """What is being tuned."""

    resolved: Resolved
    backend: Backend
    peak_flops: float | None
    identity: dict[str, Any]  # what a trial's time, memory or numbers depend on, besides its layout
    is_rehearsal: bool = False
    whole: Config | None = None  # of our trainer's run, of which `resolved` may be one stage

    @property
    def config(self) -> AnyConfig:
        return self.resolved.config

    @property
    def predictor(self) -> Predictor | None:
        return self.resolved.predictor if isinstance(self.resolved, ResolvedModel) else None

    def __str__(self) -> str:
        trainer = self.resolved.trainer
        return str(self.resolved) if trainer.is_ours else f"{trainer.name}, {self.resolved}"


def _basis(subject: Subject, own: Layout) -> Basis:
    config, tokens, ideal_seconds = subject.config, None, None
    batch, given = config.train.global_batch, config.layout.model_dump(exclude_none=True)
    if isinstance(config, Config):
        tokens = batch * config.data.seq_len
        ideal_seconds = subject.peak_flops and Shape.of(config).step_flops(batch) / (
            subject.peak_flops * config.num_devices
        )
    is_users = given and given.items() <= own.settings().items()
    name = "your layout" if is_users else "the planner's pick" if subject.predictor else "the smallest layout"
    unit = config.backend.step_unit if config.backend.step_pattern and not subject.resolved.trainer.is_ours else "s"
    return Basis(subject.resolved.trainer.name, name, batch, tokens, ideal_seconds, unit, subject.is_rehearsal)


def _rehearsed(subject: Subject, folder: TuneFolder) -> dict[Layout, Measurement]:
    """Another device of the same kind ranks layouts much alike."""
    if not subject.resolved.trainer.is_ours or not folder.rehearsal.journal.exists():
        return {}
    elsewhere = {"the device", *surroundings(subject.config)}
    identity = {key: value for key, value in subject.identity.items() if key not in elsewhere}
    journal = Journal(folder.rehearsal, identity, partial(upgraded, config=subject.config))
    if journal.changes:
        log.warning("The rehearsal's results are not used: %s.", "; ".join(journal.changes))
        return {}
    results = {entry.layout: entry.result for entry in journal.entries if not entry.repeat}
    log.info("Starting from %d rehearsed layouts.", len(results))
    return results


def search(subject: Subject, folder: TuneFolder, on_progress: ProgressCallback | None) -> TuneResult:
    """A rehearsal keeps its journal apart, and its results too if there are measured ones."""
    own_folder = folder.rehearsal if subject.is_rehearsal else folder
    if subject.is_rehearsal and folder.journal.exists():
        folder = own_folder
    config, predictor = subject.config, subject.predictor
    journal = Journal(own_folder, subject.identity, partial(upgraded, config=config))
    rehearsed = {} if subject.is_rehearsal else _rehearsed(subject, folder)
    tried = [] if journal.changes else [one.layout for one in journal.entries]
    forecasts, contest = candidates_of(config, predictor, [*tried, *rehearsed])
    rehearsed = {layout: result for layout, result in rehearsed.items() if layout not in contest.barred}
    if subject.is_rehearsal:
        contest = replace(contest, tolerance=None)
    if changes := journal.changes:
        log.warning("Starting afresh: %s. The earlier results are in %s", "; ".join(changes), journal.set_aside())
    tuner = Tuner(forecasts, contest, config.tune, subject.backend, journal, own_folder, rehearsed)
    resuming = f", {len(tuner.standings.trials)} of them already measured" if journal.entries else ""
    log.info("Tuning %s: %s layouts%s", subject, f"{len(forecasts):,}", resuming)
    trainer = subject.resolved.trainer
    held = explain_holds(config, trainer, predictor)
    for line in held:
        log.info("%s", line)
    basis = _basis(subject, contest.own)
    results = Results(tuner, basis, lambda winner: held + trainer.later_change(config, winner))

    def announce(turn: Turn, result: Measurement | None) -> None:
        name = f"trial {turn.trial}{' again' * bool(turn.repeat)}, {turn.layout}"
        if result:
            took = f", {result.step_seconds:.4g} s a step" if result.step_seconds and basis.is_time else ""
            took += ", with the predicted traffic" * bool(result.compute_seconds)
            log.info("%s: %s%s%s", name, result.status, took, f" ({result.reason})" if result.reason else "")
            return
        config.run.obey_kill_switch()
        if on_progress:
            budget = f" of {config.tune.max_seconds:,.0f}" if config.tune.max_seconds else ""
            on_progress(results.measured(), f"{name} ({journal.spent_seconds:,.0f}{budget} s spent)")

    try:
        tuner.run(announce)
    except WrongBatchError:
        if journal.entries:
            journal.set_aside()
        raise
    except BaseException:
        with contextlib.suppress(OSError):  # the first error is the one to report
            _write(results, tuner, subject, folder)
        raise
    if best := _write(results, tuner, subject, folder):
        return TuneResult(best, results.measured(), results.verdict(), folder.root)
    lines = results.verdict()
    if predictor and contest.room_gib:
        predictions = {layout: predictor.predict(layout) for layout in forecasts if layout not in contest.barred}
        if not any(prediction.fits for prediction in predictions.values()):
            lines += what_would_fit(predictor, trainer.allowed_values(config), predictions)
    raise RunError("\n".join(lines), folder.report)


def _write(results: Results, tuner: Tuner, subject: Subject, folder: TuneFolder) -> AnyConfig | None:
    """Returns the winner's config."""
    config, winner, best, breakdown = subject.config, tuner.standings.winner, None, None
    measured, skipped, verdict = results.measured(), results.skipped(), results.verdict()
    write_csv(folder.results, measured + skipped)
    if (dialect := dialect_of(config)) and measured and not subject.is_rehearsal:
        searched = {entry.trial: entry for entry in tuner.journal.entries if not entry.repeat}
        dialect.write_history(config, verdict, [(row, searched[row["trial"]]) for row in measured])
    for stale in [] if winner else folder.root.glob("best.*"):
        stale.unlink()
    if winner:
        best = with_layout(config, winner.layout).updated(tune={"chosen": list(KEYS)})
        if subject.whole and isinstance(best, Config):
            best = as_whole(best.updated(tune={"layout_sizes": best.sizes}), subject.whole)
        write_atomically(folder.best, to_yaml(best))
        write_winner(best, winner.layout, verdict, measured, folder)
        if subject.predictor and isinstance(config, Config):
            breakdown = describe_layout(winner.layout, subject.predictor, config)
    progress = results.best_so_far(), tuner.journal.spent_seconds
    provenance = grounds(subject.predictor.setting) if subject.predictor else None
    page = tuning_page(
        str(subject), verdict, measured, skipped, progress, bool(winner), breakdown, provenance, folder.root
    )
    write_atomically(folder.report, page)
    return best
