"""`plan`. It imports no torch, needs no device, and opens no data."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from shardsmith.api.configs import ConfigLike, config_to_inspect
from shardsmith.architecture.shape import Shape
from shardsmith.config.effects import SPEED, keys_with
from shardsmith.config.layout import KEYS, Layout
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.stages import Stage, stages_of
from shardsmith.config.validation import with_shape
from shardsmith.planner.advice import what_fp8_would_gain, what_would_fit, with_devices
from shardsmith.planner.choice import choose_layout, own_layout, pick, search_space
from shardsmith.planner.deadline import fewest_devices
from shardsmith.planner.doubt import grounds
from shardsmith.planner.holds import explain_holds
from shardsmith.planner.predictor import Predictor
from shardsmith.planner.survey import survey
from shardsmith.report.plans import describe_layout, job_in_words, whole_steps
from shardsmith.resolve.branching import as_branch
from shardsmith.resolve.parents import parent_of
from shardsmith.resolve.resolving import ResolvedModel, resolve, with_layout
from shardsmith.trainers.loading import tell_of_import
from shardsmith.trainers.registry import traits_name

log = logging.getLogger(__name__)

_WORTH_A_TRIAL = 0.98


@dataclass(frozen=True)
class Plan:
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


def plan(config: ConfigLike, *, top: int = 10, trust_remote_code: bool = False) -> Plan:
    """Ranks the layouts of `tune.space` by predicted step time."""
    given = with_shape(config_to_inspect(config, trust_remote_code))
    resolved, (first, *later) = _resolve(given)
    whole, resolved = resolved.config, _of_first(resolved, first)
    config, predictor = resolved.config, resolved.predictor
    own = own_layout(config, predictor)
    found = search_space(config, predictor)
    chosen = pick(found) if any(prediction.fits for prediction in found.values()) else None
    fitting = [layout for layout, prediction in found.items() if prediction.fits]
    ranked = fitting
    if own is not None and own not in found and (prediction := predictor.predict(own)).fits:
        ranked = sorted([*fitting, own], key=lambda layout: found.get(layout, prediction))

    def row(layout: Layout, rank: int | None) -> dict[str, Any]:
        marks = {"is_pick": layout == chosen, "is_own": layout == own}
        logged = {"measured_step_seconds": seconds} if layout == own and (seconds := _logged_seconds(config)) else {}
        return {"rank": rank, **describe_layout(layout, predictor, config), **marks, **logged}

    rows = [row(layout, rank) for rank, layout in enumerate(ranked, 1) if rank <= top or layout in (own, chosen)]
    own_row = own and next((one for one in rows if one["is_own"]), row(own, None))
    advice = [] if chosen else what_would_fit(predictor, resolved.trainer.allowed_values(config), found)
    hardware, recipes = predictor.setting.hardware, resolved.trainer.offered_settings.get("train.fp8")
    hint = chosen and what_fp8_would_gain(predictor, chosen, recipes)
    best = chosen and with_layout(whole.updated(model={"vocab": given.model.vocab}), chosen)
    fastest = next((layout for layout, prediction in found.items() if prediction.fit != "no"), None)
    is_faster = fastest and fitting and found[fastest].step_seconds < _WORTH_A_TRIAL * found[fitting[0]].step_seconds
    doubtful = row(fastest, None) if fastest and is_faster else None
    subject = f"{resolved.on(hardware.name)}; {job_in_words([first, *later])}"
    stages = _stage_rows([first, *later], own or chosen) if later and chosen else []
    notes = explain_holds(config, resolved.trainer, predictor)
    notes += resolved.trainer.later_change(config, chosen) if chosen else []
    return Plan(
        rows, best, own_row or None, advice, subject, grounds(predictor.setting), hint or None, doubtful, stages, notes
    )


def _alone(stage: Stage) -> Config:
    return stage.config.updated(train={"steps": stage.last - stage.first + 1})


def _of_first(resolved: ResolvedModel, first: Stage) -> ResolvedModel:
    return resolve(_alone(first)) if resolved.config.data.stages or first.first > 1 else resolved


def _stage_rows(stages: list[Stage], first_layout: Layout) -> list[dict[str, Any]]:
    """Describe each stage in the layout that `train` would give it. Stages of the same sizes are planned once."""
    planned: dict[tuple[int, int], tuple[ResolvedModel, Layout]] = {}
    rows = []
    for stage in stages:
        seq_len, global_batch = sizes = stage.config.sizes
        if sizes not in planned:
            resolved = resolve(stage.config)
            is_like_first = sizes == stages[0].config.sizes
            layout = first_layout if is_like_first else choose_layout(resolved.config, resolved.predictor)
            planned[sizes] = resolved, layout
        resolved, layout = planned[sizes]
        config = resolved.config.updated(train={"steps": stage.last - stage.first + 1})
        row = {"first_step": stage.first, "last_step": stage.last, "seq_len": seq_len, "global_batch": global_batch}
        rows.append(row | describe_layout(layout, resolved.predictor, config))
    return rows


def within_days(config: AnyConfig, days: float) -> Config:
    """The config on the fewest devices that are predicted to end the run by then. Its own layout is dropped."""
    (resolved, ahead), given = _resolve(config, is_quiet=True), with_shape(config)
    stages = list(map(_alone, ahead))
    flops = [Shape.of(one).step_flops(one.train.global_batch) * whole_steps(one) for one in stages]
    heaviest = stages[flops.index(max(flops))]  # it decides, and has its share of the days
    step_seconds = days * 86400 * max(flops) / sum(flops) / whole_steps(heaviest)
    setting = (resolve(heaviest) if stages[1:] else resolved).predictor.setting
    found = fewest_devices(setting, resolved.trainer.allowed_values(heaviest), step_seconds)
    work = found.predictor.setting.work
    cluster = {"nodes": work.num_devices // work.devices_per_node, "devices_per_node": work.devices_per_node}
    log.info("The fewest devices that are predicted to end it within %g days: %s.", days, f"{work.num_devices:,}")
    if given.layout.model_dump(exclude_none=True):
        log.info("The config's layout is for its own devices, and is left out. To hold a key, set it in tune.space.")
    if given.cluster.hardware is None and work.num_devices > work.devices_per_node:
        raise given.blame("cluster.hardware", "is needed, since that takes several machines. Name their profile.")
    held = {key for hold in resolved.trainer.holds(heaviest) for key in hold.values}
    return given.updated(cluster=cluster, layout={key: None for key in KEYS if key not in held}, tune={"chosen": []})


def _logged_seconds(config: Config) -> float | None:
    """Of a log that the config came from, unless that was of another model, batch, layout or number of devices."""
    if not (imported := config._imported) or not (seconds := imported.measured_seconds):
        return None
    of_the_job = [key for key in keys_with(SPEED, Config) if not key.startswith(("cluster.", "backend."))]
    timed = ("model.", "layout.", *of_the_job)
    overridden = [key for key in imported.overridden if key.startswith(timed)]
    devices = imported.values["cluster.nodes"] * imported.values["cluster.devices_per_node"]
    return seconds if not overridden and devices == config.num_devices else None


def plan_device_counts(config: AnyConfig, counts: Iterable[int]) -> list[dict[str, Any]]:
    """The pick for each number of devices. Where nothing fits, `layout` is None and `reason` says why."""
    resolved, (first, *later) = _resolve(config)
    if later:
        log.info("This compares the first stage alone.")
    resolved = _of_first(resolved, first)
    config, predictor, rows = resolved.config, resolved.predictor, []
    for hold in resolved.trainer.holds(config):
        log.info("%s", hold)
    for count in counts:
        scaled = Predictor(with_devices(predictor.setting, count))
        found = survey(scaled, resolved.trainer.allowed_values(config))
        if count % scaled.setting.work.devices_per_node:
            reason = f"not whole nodes of {scaled.setting.work.devices_per_node}"
        elif not found:
            reason = "no valid layout for this model and batch"
        elif found[layout := pick(found)].fit == "no":
            reason = f"needs {found[layout].need}"
        else:
            rows.append({"devices": count, **describe_layout(layout, scaled, config), "reason": None})
            continue
        rows.append({"devices": count, "layout": None, "reason": reason})
    return rows


def _resolve(config: AnyConfig, is_quiet: bool = False) -> tuple[ResolvedModel, list[Stage]]:
    """Also returns its stages: of a branch, only the steps after its parent's."""
    tell_of_import(config := with_shape(config), "Approximated")
    parent = parent_of(config) if config.run.init_from else None
    config, predictor = (resolved := resolve(as_branch(config) if parent else config)).config, resolved.predictor
    stages = stages_of(config, parent.step if parent and not parent.weights_only else 0)
    if is_quiet:
        return resolved, stages
    size, trainer = predictor.setting.shape.num_parameters, traits_name(config)
    log.info(
        "%s, %s parameters, %s, %s, with the %s trainer's traits",
        *(config.model.family, f"{size / 1e6:,.1f}M", config.train.numbers, job_in_words(stages), trainer),
    )
    log.info("%d x %s", config.num_devices, grounds(predictor.setting))
    if config.data.mask_documents and config.data.document_tokens is None and predictor.setting.traits.is_ours:
        log.info("Documents are taken to fill whole samples. Shorter ones save attention: set data.document_tokens.")
    return resolved, stages
