"""Whether a config may go on from a run's checkpoint, and what the run carries over."""

import logging
import shutil
from pathlib import Path

from shardsmith.checkpoint import catalog
from shardsmith.checkpoint.identity import allow, check_model, identify
from shardsmith.config.learning_rate import Rewarm, rewarm_after
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.stages import all_stages, stage_at, stages_of
from shardsmith.config.stored import read_stored
from shardsmith.config.validation import default_of, with_shape
from shardsmith.data.inheriting import inherited_order
from shardsmith.data.mixing import continued, lost_held_out, new_order, relocated, with_held_out
from shardsmith.data.order import DataOrder
from shardsmith.data.reconciliation import reconcile_sources
from shardsmith.data.shuffling import derive_key
from shardsmith.data.source import Source
from shardsmith.data.sources import prepare_sources
from shardsmith.errors import InputError, some_of
from shardsmith.resolve.branching import as_branch
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.parents import parent_of
from shardsmith.resolve.saved import Saved
from shardsmith.resolve.staging import through_stages
from shardsmith.run_folder import Parent, RunFolder
from shardsmith.training.health import Health
from shardsmith.training.job import Job

log = logging.getLogger(__name__)

_CHANGED = "Resuming with changed settings:", "Unlike its parent:"


def check_can_resume(config: AnyConfig, step: int | None = None, allow_changes: bool = False) -> None:
    """For before a search or a queue, which would be spent in vain. The data is not opened, so it is not compared."""
    if saved := Saved.of(config := as_branch(with_shape(config)), step):
        allow(saved.changes(config := resolve_model(saved.fill_in(config))), saved.folder, allow_changes)
        saved.check_changes_take_effect(config, allow_changes)
        saved.check_length(config)
    elif parent := parent_of(config):
        check_parents_model(saved := Saved.of_parent(parent, config), resolve_model(saved.fill_in(config)), parent)


def check_parents_model(saved: Saved, config: Config, parent: Parent) -> None:
    ignored = ("model.from_hf", "model.init_std", "model.residual_init_std") if parent.weights_only else ()
    check_model(saved.manifest["identity"], identify(config), saved.folder, ignored)


def _data_changes(before: DataOrder, order: DataOrder, sources: list[Source]) -> dict[str, str]:
    def drawn(one: DataOrder) -> set[int]:
        return {number for phase in one.phases[-1:] for number, weight in enumerate(phase.units) if weight}

    sums = {(source.digest, source.checksum) for source in before.sources if source.checksum is not None}
    summed = {digest for digest, _ in sums}
    edited = [s.label for s in sources if s.checksum and s.digest in summed and (s.digest, s.checksum) not in sums]
    found = {"edited": edited}
    if before.mix != order.mix:
        for how, numbers in (("added", drawn(order) - drawn(before)), ("removed", drawn(before) - drawn(order))):
            found[how] = [order.streams[number].label for number in sorted(numbers)]
    said = "; ".join(f"{some_of(names)} {how}" for how, names in found.items() if names)
    changes = {"data.paths and data.weights": said or "another mix"} if said or before.mix != order.mix else {}
    if before.mix == "unknown":
        changes["val_loss"] = "will be of another set, and all data starts anew, since the checkpoint's is gone"
    if lost := lost_held_out(order):
        remedy = "If they have only moved, list them with a weight of 0 to keep it"
        changes["val_loss"] = f"will be of another set, since the tokens of {some_of(lost)} are gone. {remedy}"
    return changes


def order_after(saved: Saved, config: Config, sources: list[Source]) -> tuple[DataOrder, dict[str, str]]:
    """Also returns all that the config changes."""
    changes, before = saved.changes(config), saved.order(config)
    order = continued(before, sources, config, saved.state["consumed_samples"])
    changes |= _data_changes(before, order, sources)
    if changes.keys() & {"val_loss", "data.seq_len", "run.eval_batches"}:
        return with_held_out(order, config), changes
    kept = {split: draw for split, draw in order.held_out.items() if draw.size}
    return order.model_copy(update={"held_out": with_held_out(order, config).held_out | kept}), changes


def _milestones(saved: Saved, config: Config, was_asked_for: bool) -> list[int]:
    """What the last start kept is not deleted merely because this one leaves a key out."""
    runs = [one.run for one in (config, read_stored(saved.run)) if one]
    usual = default_of("run.keep_last")
    keeps_all = runs[0].keep_last == usual and (runs[-1].keep_last is None or runs[-1].keep_last > usual)
    steps = catalog.saved_steps(saved.run.checkpoints)
    kept = [step for step in steps if keeps_all or any(catalog.is_milestone(step, run) for run in runs)]
    stage_ends = [stage.last for stage in stages_of(config)[:-1] if stage.last <= saved.step]
    asked_for = [saved.step] if was_asked_for else []
    return kept + stage_ends + asked_for


def _rewarm(saved: Saved, config: Config, changes: dict[str, str]) -> Rewarm | None:
    """A rate that the user has changed, in a run of the same length, is taken at its word."""
    state = saved.state
    if state["steps"] == config.train.steps and "optimizer.decay_steps" not in changes:
        return state["rewarm"] and Rewarm(*state["rewarm"])
    if rewarm := rewarm_after(config, saved.step, state["lr"]):
        message = "The longer run has a higher learning rate here, so it warms up again from %.3g, over %d steps."
        log.info(message, rewarm.lr, rewarm.steps)
    return rewarm


def _first_order(config: Config, sources: list[Source], parent: Saved | None) -> DataOrder:
    """Begin the data order of a run, which may have the weights of a `parent`."""
    if parent is None or not sources:
        return new_order(sources, config)
    try:
        before = parent.order(config)
    except InputError:  # format version 1 has no order of its own
        raise InputError(
            f"The data of {parent.run.root} has changed, so the tokens that it held out are not known. Put that data "
            "back. If this run has other data, move the parent's to another path."
        ) from None
    return inherited_order(before, sources, config)


def new_job(config: Config, sources: list[Source], parent: Saved | None) -> Job:
    """Make the job of a run that begins at step 0. A `parent` gives it only its weights."""
    folder, order = RunFolder(Path(config.run.dir)), _first_order(config, sources, parent)
    if folder.config.is_file() and not folder.config.with_suffix(".given.yaml").exists() and not read_stored(folder):
        shutil.copy(folder.config, folder.config.with_suffix(".given.yaml"))  # the user's own, about to be replaced
    identity = identify(config)
    return Job(config=config, data=order, identity=identity, recipe=f"{derive_key(repr(identity), order.mix):016x}")


def resumed_job(
    whole: Config, config: Config, sources: list[Source], saved: Saved, was_asked_for: bool, allow_changes: bool
) -> Job:
    """`config` is of the stage that comes next, and has these sources. What a stage changes needs no leave."""
    then, is_branch = stage_at(whole, saved.step), saved.parent is not None
    begins_stage = then.last == saved.step < config.train.steps
    before = (then.config, prepare_sources(then.config, is_quiet=True)) if begins_stage and not is_branch else None
    (order, changes), identity = order_after(saved, *before or (config, sources)), identify(config)
    if lines := allow(changes, saved.folder, allow_changes or is_branch):
        log.log(logging.INFO if is_branch else logging.WARNING, "\n".join([_CHANGED[is_branch], *lines]))
    if before:
        order = continued(order, sources, config, saved.state["consumed_samples"])
        if config.data.seq_len != then.config.data.seq_len:
            order = with_held_out(order, config)
    saved.check_length(config)
    health, recipe = Health.of(saved.state), saved.state["guard"]["recipe"]
    if saved.step == config.train.steps:
        health.check_ending()
    is_drawn_anew = (
        changes.keys() & {"data.seq_len", "run.eval_batches"} or config.data.seq_len != then.config.data.seq_len
    )
    return Job(
        config=config,
        data=order,
        further_samples=None if is_drawn_anew else saved.state.get("further_samples"),
        identity=identity,
        recipe=f"{derive_key(repr(identity), order.mix, recipe):016x}" if changes or before else recipe,
        resume_step=0 if is_branch else saved.step,
        milestones=[] if is_branch else _milestones(saved, whole, was_asked_for),
        first_loss=health.first_loss,
        rewarm=_rewarm(saved, config, changes),
    )


def _order_now(config: Config, saved: Saved | None, is_of_the_run: bool) -> tuple[DataOrder, bool]:
    folder, sources = RunFolder(Path(config.run.dir)), prepare_sources(config)
    parent = saved if saved and saved.gives_only_weights else None
    saved = None if parent else saved
    if folder.data_order.exists():
        before = DataOrder.model_validate_json(folder.data_order.read_bytes())
    else:
        before = saved.order(config) if saved else DataOrder()
    known = {digest for stream in before.streams for digest in stream.parts}
    if is_of_the_run and before.phases:  # whatever has been added to its folders since
        return relocated(before, sources), True
    if saved and any(part.digest in known for source in reconcile_sources(sources, before) for part in source.parts):
        return continued(before, sources, config, saved.state["consumed_samples"]), True
    return _first_order(config, sources, parent), False


def order_to_inspect(config: Config, is_of_the_run: bool) -> tuple[Config, DataOrder, bool]:
    """That of the run in `run.dir`, going on with this config. If that has other data, a new run's, and False."""
    saved = Saved.to_start_from(config := as_branch(config))
    config = resolve_model(saved.fill_in(config) if saved else config)
    step, consumed, _ = config._history.consumed
    stages = [stage for stage in all_stages(config) if stage.last >= step]
    order, goes_on = _order_now(stages[0].config, saved, is_of_the_run)
    return config, through_stages(order, stages, step, consumed)[0], goes_on
