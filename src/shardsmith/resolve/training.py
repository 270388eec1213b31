"""The job that the ranks of a run are handed."""

import logging
import time
from contextlib import nullcontext

from shardsmith.checkpoint.identity import allow
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.native import to_yaml
from shardsmith.config.settings import Config
from shardsmith.config.stages import Stage, as_whole, counted_from, stage_steps, stages_of
from shardsmith.data.validation import further_sets
from shardsmith.errors import InputError, some_of
from shardsmith.huggingface.hub import fetch_weights
from shardsmith.planner.choice import choose_layout, without_outdated_choices
from shardsmith.planner.predictor import Predictor
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import AnyLauncher, peak_flops
from shardsmith.resolve.parents import owning_its_start, parent_of
from shardsmith.resolve.pretrained import as_stored
from shardsmith.resolve.resolving import ResolvedModel, predictor_for, resolve, with_layout
from shardsmith.resolve.resuming import check_parents_model, new_job, resumed_job
from shardsmith.resolve.saved import Saved
from shardsmith.resolve.staging import epochs, through_stages, warn_of_unreached
from shardsmith.training.job import Job

log = logging.getLogger(__name__)

_SOURCES_SHOWN = 30


def training_job(
    launcher: AnyLauncher, whole: Config, step: int | None, allow_changes: bool, leads: bool, is_first: bool = True
) -> Job:
    """Make the job of the stage that comes next. The first of a command also checks the later stages."""
    with owning_its_start(whole) if leads else nullcontext():
        return _job(launcher, whole, step, allow_changes, leads, is_first)


def _job(
    launcher: AnyLauncher, whole: Config, step: int | None, allow_changes: bool, leads: bool, is_first: bool
) -> Job:
    began_at = time.time()
    parent = parent_of(whole)
    start = Saved.to_start_from(whole, step)
    whole = start.fill_in(whole) if start else whole
    whole = counted_from(whole, whole._history)
    if start or whole.data.stages:
        whole = resolve_model(whole)
    if start and start.parent:
        check_parents_model(start, whole, start.parent)
    elif start:  # before any text is tokenized in vain
        allow(start.changes(whole), start.folder, allow_changes)
        start.check_changes_take_effect(whole, allow_changes)
    saved = None if start and start.gives_only_weights else start
    reached = saved.step if saved else 0
    stages = [one for one in stages_of(whole) if one.last > reached] or stages_of(whole)[-1:]
    config = (resolved := resolve(stages[0].config, launcher)).config
    if config.run.profile_steps and max(config.run.profile_ranks or [0]) >= config.num_devices:
        raise config.blame("run.profile_ranks", f"names a rank beyond the {config.num_devices} that there are.")
    if saved:
        job = resumed_job(whole, config, resolved.sources, saved, step is not None, allow_changes)
    else:
        if weights := fetch_weights(config.model.pretrained) if config.model.pretrained and not parent else None:
            resolved = as_stored(resolved, weights, launcher)
        job = new_job(resolved.config, resolved.sources, parent=start)
        job.pretrained = str(weights) if weights else None
    job.parent, job.last_step, job.began_at = parent, stages[0].last if stages[1:] else None, began_at
    job.earliest_step = max(stages[0].first - 1, parent.step if parent and not parent.weights_only else 0)
    chosen: list[str] = []
    job.stage_steps = stage_steps(whole, stages[0].last)
    if whole.data.stages and (config.sizes != whole.sizes or config.layout_yields):
        job.config = with_layout(resolved.config, choose_layout(resolved.config, resolved.predictor))
        with_its_layout = resolved.config.model_copy(update={"layout": whole.layout, "tune": whole.tune})
        job.config_text = to_yaml(as_whole(with_its_layout, whole))
    else:
        job.config, chosen = _with_planned_layout(resolved.config, resolved.predictor)
        job.config_text = to_yaml(as_whole(job.config, whole))
    if reached >= config.train.steps:
        log.info("%s is complete at step %d. Raise train.steps to go on.", config.run.dir, reached)
        return job
    job.further_samples = job.further_samples or config.run.eval_batches * config.train.global_batch
    job.further = further_sets(config, job.data, job.further_samples)
    job.data.further = {name: order.digests for name, order in job.further.items()}
    job.peak_flops = peak_flops(job.config, resolved.device, launcher) if leads and is_first else None
    if is_first:
        warn_of_unreached(whole)
        _look_ahead(job, resolved, stages, reached, saved.state["consumed_samples"] if saved else 0)
    _announce(job, str(resolved), chosen, reached, stages[0] if whole.data.stages else None)
    return job


def _look_ahead(job: Job, resolved: ResolvedModel, stages: list[Stage], step: int, consumed: int) -> None:
    """A later stage's fault shows now, and not after weeks."""
    for stage in {one.config.sizes: one for one in stages[1:]}.values():
        later = stage.config.model_copy(update={"cluster": resolved.config.cluster})
        try:
            predictor = predictor_for(later, resolved.device)
            prediction = predictor.predict(choose_layout(later, predictor))
        except InputError as error:
            raise InputError(f"The stage from step {stage.first:,} cannot run. {error}") from None
        if not prediction.fits:
            log.warning(
                "The planner expects the stage from step %d to run out of memory: %s.", stage.first, prediction.need
            )
    if not job.config.data.synthetic:
        order, consumed = through_stages(job.data, stages, step, consumed)
        for stage in {one.config.data.seq_len: one for one in stages[1:]}.values():
            further_sets(stage.config, order, None)
        seen = sorted(epochs(order, consumed).items(), key=lambda item: -item[1])
        more = f", and fewer of {len(seen) - _SOURCES_SHOWN:,} more" * (len(seen) > _SOURCES_SHOWN)
        log.info(
            "Epochs by the end: %s%s", ", ".join(f"{name} {count:.3g}" for name, count in seen[:_SOURCES_SHOWN]), more
        )


def _with_planned_layout(config: Config, predictor: Predictor) -> tuple[Config, list[str]]:
    """Also returns the keys that the planner chose."""
    config = without_outdated_choices(config)
    layout = choose_layout(config, predictor)
    if not (prediction := predictor.predict(layout)).fits:
        log.warning(
            "The planner expects this to run out of memory: %s. `shardsmith plan` says what would fit.", prediction.need
        )
    chosen = [key for key in KEYS if getattr(config.layout, key) is None or key in config.tune.chosen]
    notable = [key for key in layout.notable() if getattr(config.layout, key) is None]
    return with_layout(config, layout).updated(tune={"chosen": chosen}), notable


def _announce(job: Job, subject: str, chosen: list[str], reached: int, stage: Stage | None) -> None:
    config = job.config
    if job.parent and not job.resume_step:
        log.info("Starting from %s%s", "the weights of " * job.parent.weights_only, config.run.init_from)
    if stage:
        sizes = f"sequence {config.data.seq_len:,}, global batch {config.train.global_batch:,}"
        log.info("The stage of steps %d to %d: %s", stage.first, stage.last, sizes)
    log.info("Training %s%s", subject, f", resuming after step {job.resume_step}" if job.resume_step else "")
    log.info("Layout: %s%s", Layout.of(config), f" (the planner chose {', '.join(chosen)})" if chosen else "")
    if (
        config.run.eval_every
        and any(config.data.split[1:2])
        and (not reached or not job.data.held_out["validation"].size)
    ):
        streams = zip(job.data.streams, job.data.phases[-1].units, strict=False)
        if small := [one.label for one, n in streams if n and not one.num_windows("validation", config.data.seq_len)]:
            log.warning("No validation on %s: too little text to spare a sample.", some_of(small))
