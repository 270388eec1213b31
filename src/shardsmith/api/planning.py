"""Predicts each layout's time and memory, for `plan`. It imports no torch, needs no device, and tokenizes no data.

The *pick* is the layout that the planner recommends: the fastest that safely fits, or a simpler one that is about as
fast (`planner/choice.py`). The config's *own* layout is the one that follows from its `layout` section. The *space* is
the layouts that `tune.space` and the trainer allow. A *stage* here is one of a run, and not of a pipeline.
"""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shardsmith.api.configs import ConfigLike, config_to_inspect
from shardsmith.architecture.parameter_counts import parameters_in_words
from shardsmith.architecture.shape import Shape
from shardsmith.config.effects import SPEED, keys_with
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.stages import Stage, stages_of
from shardsmith.config.validation import with_shape
from shardsmith.planner.advice import what_fp8_would_gain, what_would_fit, with_devices
from shardsmith.planner.choice import choose_layout, own_layout, pick, search_space
from shardsmith.planner.deadline import fewest_devices
from shardsmith.planner.holds import explain_holds
from shardsmith.planner.predictor import Prediction, Predictor
from shardsmith.planner.survey import survey
from shardsmith.planner.uncertainty import grounds
from shardsmith.report.plans import describe_layout, job_in_words, whole_steps
from shardsmith.resolve.branching import as_branch
from shardsmith.resolve.parents import parent_of
from shardsmith.resolve.resolving import ResolvedModel, resolve, with_conversations_found, with_layout
from shardsmith.trainers.loading import log_import_notes
from shardsmith.trainers.registry import traits_name

log = logging.getLogger(__name__)

_WORTH_A_TRIAL = 0.98  # a layout that may not fit is shown if it takes less than this share of the best one's time
_SECONDS_PER_DAY = 86400


@dataclass(frozen=True)
class Plan:
    """The predictions for a job. Each layout is a row, with the keys that `plan --json` prints."""

    layouts: list[dict[str, Any]]  # those that fit, fastest first, and the config's own if it fits
    best: Config | None  # with the pick as its layout; None when nothing fits
    own: dict[str, Any] | None  # the config's own layout, if it sets any key
    advice: list[str]  # when nothing fits, what would
    subject: str  # the model and the cluster, in a line
    provenance: str  # what has been checked of the hardware profile and the trainer
    hint: str | None = None  # what a setting that only the user may choose would gain
    doubtful: dict[str, Any] | None = None  # the fastest that is a little too large, if it would beat them all
    stages: list[dict[str, Any]] = field(default_factory=list)  # of a run that has several. The rest is of the first
    notes: list[str] = field(default_factory=list)  # the keys that another trainer's job holds, and how to free them


class _Ranking:
    """The layouts of a job with one stage, in the order of their predicted step times."""

    def __init__(self, config: Config, predictor: Predictor) -> None:
        self._config = config
        self._predictor = predictor
        self.configured = own_layout(config, predictor)  # None if the config sets no key of `layout`
        self.predictions = search_space(config, predictor)  # fastest first
        self._fitting = [layout for layout, prediction in self.predictions.items() if prediction.fits]
        self.pick = pick(self.predictions) if self._fitting else None

    def rows(self, top: int) -> list[dict[str, Any]]:
        """Describe the `top` fastest layouts that fit, and the pick and the config's layout wherever they rank."""
        return [
            self._row(layout, rank)
            for rank, layout in enumerate(self._ranked(), start=1)
            if rank <= top or layout in (self.configured, self.pick)
        ]

    def configured_row(self, rows: list[dict[str, Any]]) -> dict[str, Any] | None:
        """Find the config's layout among `rows`. If it does not fit, describe it without a rank."""
        if self.configured is None:
            return None
        for row in rows:
            if row["is_own"]:
                return row
        return self._row(self.configured, rank=None)

    def doubtful_row(self) -> dict[str, Any] | None:
        """Describe the fastest layout that might just fit, if it would clearly beat all those that do."""
        if not self._fitting:
            return None
        fastest = next(layout for layout, prediction in self.predictions.items() if prediction.fit != "no")
        best_fitting_seconds = self.predictions[self._fitting[0]].step_seconds
        if self.predictions[fastest].step_seconds < _WORTH_A_TRIAL * best_fitting_seconds:
            return self._row(fastest, rank=None)
        return None

    def _ranked(self) -> list[Layout]:
        """List the layouts that fit, fastest first. The config's layout counts even if it is outside the space."""
        if self.configured is None or self.configured in self.predictions:
            return self._fitting
        prediction = self._predictor.predict(self.configured)
        if not prediction.fits:
            return self._fitting
        predictions: dict[Layout, Prediction] = self.predictions | {self.configured: prediction}
        return sorted([*self._fitting, self.configured], key=lambda layout: predictions[layout])

    def _row(self, layout: Layout, rank: int | None) -> dict[str, Any]:
        """Describe a layout. The config's layout also gets the step time of the log that the config came from."""
        row = {
            "rank": rank,
            **describe_layout(layout, self._predictor, self._config),
            "is_pick": layout == self.pick,
            "is_own": layout == self.configured,
        }
        if layout == self.configured and (logged_seconds := _logged_seconds(self._config)):
            row["measured_step_seconds"] = logged_seconds
        return row


def plan(config: ConfigLike, *, top: int = 10, trust_remote_code: bool = False) -> Plan:
    """Rank the layouts of `tune.space` by predicted step time, and list the `top` fastest that fit."""
    stated_config = with_shape(config_to_inspect(config, trust_remote_code))
    whole_run, stages = _resolve_stages(stated_config)
    _log_job(whole_run, stages)
    first_stage = _resolve_first_stage(whole_run, stages[0])
    config = first_stage.config
    predictor = first_stage.predictor
    trainer = first_stage.trainer

    ranking = _Ranking(config, predictor)
    rows = ranking.rows(top)
    advice = []
    hint = None
    best = None
    stage_rows = []
    if ranking.pick is None:
        advice = what_would_fit(predictor, trainer.allowed_values(config), ranking.predictions)
    else:
        hint = what_fp8_would_gain(predictor, ranking.pick, trainer.offered_settings.get("train.fp8"))
        # What resolving took from the tokenizer and from the files stays as the user left it.
        as_stated = whole_run.config.updated(
            model={"vocab": stated_config.model.vocab}, data={"has_conversations": stated_config.data.has_conversations}
        )
        best = with_layout(as_stated, ranking.pick)
        if len(stages) > 1:
            stage_rows = _stage_rows(stages, ranking.configured or ranking.pick)

    notes = explain_holds(config, trainer, predictor)
    if ranking.pick is not None:
        notes += trainer.later_change(config, ranking.pick)
    return Plan(
        layouts=rows,
        best=best,
        own=ranking.configured_row(rows),
        advice=advice,
        subject=f"{first_stage.on(predictor.setting.hardware.name)}; {job_in_words(stages)}",
        provenance=grounds(predictor.setting),
        hint=hint or None,
        doubtful=ranking.doubtful_row(),
        stages=stage_rows,
        notes=notes,
    )


def _resolve_stages(config: AnyConfig) -> tuple[ResolvedModel, list[Stage]]:
    """Resolve a whole run, and list its stages. Those of a branch have only the steps after its parent's."""
    config = with_shape(config)
    log_import_notes(config, "Approximated")
    parent = parent_of(config) if config.run.init_from else None
    if parent:
        config = as_branch(config)
    steps_done = parent.step if parent and not parent.weights_only else 0
    if not config.data.stages:
        resolved = resolve(with_conversations_found(config))
        return resolved, stages_of(resolved.config, steps_done)
    resolved = resolve(config)
    stages = stages_of(resolved.config, steps_done)
    return resolved, [stage._replace(config=with_conversations_found(stage.config)) for stage in stages]


def _log_job(resolved: ResolvedModel, stages: list[Stage]) -> None:
    """Say what is being planned, on which hardware, and what the planner assumes of the documents."""
    config = resolved.config
    setting = resolved.predictor.setting
    log.info(
        "%s, %s parameters, %s, %s, with the %s trainer's traits",
        config.model.family,
        parameters_in_words(setting.shape),
        config.train.numbers,
        job_in_words(stages),
        traits_name(config),
    )
    log.info("%d x %s", config.num_devices, grounds(setting))
    if config.uncounted_epochs:
        message = (
            "A plan tokenizes no data, so it cannot count train.epochs. Its totals are for %d steps: set train.tokens."
        )
        log.warning(message, config.train.steps)
    if any(stage.config.data.has_conversations for stage in stages):
        log.info("The data has conversations, which are planned with a mask in attention.")
    separates_documents = any(stage.config.data.separates_documents for stage in stages)
    if separates_documents and config.data.document_tokens is None and setting.traits.uses_torch_kernels:
        log.info("Documents are taken to fill whole samples. Shorter ones save attention: set data.document_tokens.")


def _with_steps_of(stage: Stage, config: Config) -> Config:
    """Return a config whose run is as long as this stage alone."""
    return config.updated(train={"steps": stage.last - stage.first + 1})


def _resolve_first_stage(whole_run: ResolvedModel, first: Stage) -> ResolvedModel:
    """Resolve a run's first stage as a run of its own, unless it is the whole run."""
    if whole_run.config.data.stages or first.first > 1:
        return resolve(_with_steps_of(first, first.config))
    return whole_run


def _stage_rows(stages: list[Stage], first_layout: Layout) -> list[dict[str, Any]]:
    """Describe each stage in the layout that `train` would give it. Stages that cost the same are planned once."""
    planned: dict[tuple[tuple[int, int], bool], tuple[ResolvedModel, Layout]] = {}
    rows = []
    for stage in stages:
        sizes = stage.config.sizes
        kind = (sizes, stage.config.data.separates_documents)
        if kind not in planned:
            resolved = resolve(stage.config)
            is_like_first = sizes == stages[0].config.sizes
            layout = first_layout if is_like_first else choose_layout(resolved.config, resolved.predictor)
            planned[kind] = (resolved, layout)
        resolved, layout = planned[kind]
        seq_len, global_batch = sizes
        row = {"first_step": stage.first, "last_step": stage.last, "seq_len": seq_len, "global_batch": global_batch}
        rows.append(row | describe_layout(layout, resolved.predictor, _with_steps_of(stage, resolved.config)))
    return rows


def _logged_seconds(config: Config) -> float | None:
    """Return the step time in the log that a config came from, if any.

    It is None if overrides have since changed the model, the batch, the layout or the number of devices.
    """
    imported = config._imported
    if not imported or not imported.measured_seconds:
        return None
    speed_keys = [key for key in keys_with(SPEED, Config) if not key.startswith(("cluster.", "backend."))]
    prefixes = ("model.", "layout.", *speed_keys)
    is_changed = any(key.startswith(prefixes) for key in imported.overridden)
    logged_devices = imported.values["cluster.nodes"] * imported.values["cluster.devices_per_node"]
    if is_changed or logged_devices != config.num_devices:
        return None
    return imported.measured_seconds


def within_days(config: AnyConfig, days: float) -> Config:
    """Put a config on the fewest devices that are predicted to end its run within `days`, and drop its layout."""
    whole_run, stages = _resolve_stages(config)
    config = with_shape(config)
    heaviest, step_seconds = _heaviest_stage(stages, days)
    resolved = resolve(heaviest) if whole_run.config.data.stages else whole_run
    smallest = fewest_devices(resolved.predictor.setting, whole_run.trainer.allowed_values(heaviest), step_seconds)
    work = smallest.predictor.setting.work

    log.info("The fewest devices that are predicted to end it within %g days: %s.", days, f"{work.num_devices:,}")
    if config.layout.model_dump(exclude_none=True):
        log.info("The config's layout is for its own devices, and is left out. To hold a key, set it in tune.space.")
    if config.cluster.hardware is None and work.num_devices > work.devices_per_node:
        raise config.blame("cluster.hardware", "is needed, since that takes several machines. Name their profile.")
    held_keys = {key for hold in whole_run.trainer.holds(heaviest) for key in hold.values}
    return config.updated(
        cluster={"nodes": work.num_devices // work.devices_per_node, "devices_per_node": work.devices_per_node},
        layout={key: None for key in KEYS if key not in held_keys},
        tune={"chosen": []},
    )


def _heaviest_stage(stages: list[Stage], days: float) -> tuple[Config, float]:
    """Return the config of the stage with the most FLOPs, and the seconds that each of its steps may take.

    That stage decides the number of devices. Its share of the days is its share of the run's FLOPs.
    """
    configs = [_with_steps_of(stage, stage.config) for stage in stages]
    flops = [Shape.of(config).step_flops(config.train.global_batch) * whole_steps(config) for config in configs]
    heaviest = configs[flops.index(max(flops))]
    stage_seconds = days * _SECONDS_PER_DAY * max(flops) / sum(flops)
    return heaviest, stage_seconds / whole_steps(heaviest)


def plan_device_counts(config: AnyConfig, counts: Iterable[int]) -> list[dict[str, Any]]:
    """Describe the pick for each number of devices. Where nothing fits, `layout` is None and `reason` says why."""
    whole_run, stages = _resolve_stages(config)
    _log_job(whole_run, stages)
    if len(stages) > 1:
        log.info("This compares the first stage alone.")
    first_stage = _resolve_first_stage(whole_run, stages[0])
    for hold in first_stage.trainer.holds(first_stage.config):
        log.info("%s", hold)
    return [{"devices": count, **_pick_on_devices(first_stage, count)} for count in counts]


def _pick_on_devices(resolved: ResolvedModel, num_devices: int) -> dict[str, Any]:
    """Describe the pick for a job on this many devices, or say why there is none."""
    predictor = Predictor(with_devices(resolved.predictor.setting, num_devices))
    predictions = survey(predictor, resolved.trainer.allowed_values(resolved.config))
    devices_per_node = predictor.setting.work.devices_per_node
    if num_devices % devices_per_node:
        return {"layout": None, "reason": f"not whole nodes of {devices_per_node}"}
    if not predictions:
        return {"layout": None, "reason": "no valid layout for this model and batch"}
    layout = pick(predictions)
    if predictions[layout].fit == "no":
        return {"layout": None, "reason": f"needs {predictions[layout].need}"}
    return {**describe_layout(layout, predictor, resolved.config), "reason": None}
