"""The job that the ranks of a run are handed."""

import logging
import time

from shardsmith.checkpoint.identity import allow
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.native import to_yaml
from shardsmith.config.settings import Config
from shardsmith.data.listing import some_of
from shardsmith.huggingface.hub import fetch_weights
from shardsmith.planner.choice import choose_layout, without_outdated_choices
from shardsmith.planner.predictor import Predictor
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.devices import AnyLauncher, peak_flops
from shardsmith.resolve.pretrained import as_stored
from shardsmith.resolve.resolving import resolve, with_layout
from shardsmith.resolve.resuming import Saved, new_job, resumed_job
from shardsmith.training.job import Job

log = logging.getLogger(__name__)


def training_job(launcher: AnyLauncher, config: Config, step: int | None, allow_changes: bool, leads: bool) -> Job:
    began_at, saved = time.time(), Saved.of(config, step)
    if saved:  # before any text is tokenized in vain
        allow(saved.changes(config := resolve_model(saved.fill_in(config))), saved.folder, allow_changes)
    config = (resolved := resolve(config, launcher)).config
    if config.run.profile_steps and max(config.run.profile_ranks or [0]) >= config.num_devices:
        raise config.blame("run.profile_ranks", f"names a rank beyond the {config.num_devices} that there are.")
    if saved:
        job = resumed_job(config, resolved.sources, saved, step is not None, allow_changes)
    else:
        if weights := fetch_weights(config.model.pretrained) if config.model.pretrained else None:
            resolved = as_stored(resolved, weights, launcher)
        job = new_job(resolved.config, resolved.sources)
        job.pretrained = str(weights) if weights else None
    job.config, chosen = _with_planned_layout(resolved.config, resolved.predictor)
    job.config_text, job.began_at = to_yaml(job.config), began_at
    if job.resume_step >= config.train.steps:
        log.info("%s is complete at step %d. Raise train.steps to go on.", config.run.dir, job.resume_step)
        return job
    job.peak_flops = peak_flops(job.config, resolved.device, launcher) if leads else None
    _announce(job, str(resolved), chosen)
    return job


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


def _announce(job: Job, subject: str, chosen: list[str]) -> None:
    config = job.config
    log.info("Training %s%s", subject, f", resuming after step {job.resume_step}" if job.resume_step else "")
    log.info("Layout: %s%s", Layout.of(config), f" (the planner chose {', '.join(chosen)})" if chosen else "")
    if config.run.eval_every and any(config.data.split[1:2]) and not job.resume_step:
        streams = zip(job.data.streams, job.data.phases[-1].units, strict=True)
        if small := [one.label for one, n in streams if n and not one.num_windows("validation", config.data.seq_len)]:
            log.warning("No validation on %s: too little text to spare a sample.", some_of(small))
