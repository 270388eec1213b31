"""Whether a config may go on from a checkpoint, and what the run carries over: its data order, rate and milestones.

*Changes* are a dict from a key to a description for the user, such as {"train.seed": "1 in the checkpoint, 2 now"}. Two
of its keys are not settings: "data.paths and data.weights" says that the data differs, and "val_loss" that the
validation set cannot be kept. *Milestones* are the steps whose checkpoints are kept for good.
"""

import logging
import shutil
from pathlib import Path

from shardsmith.checkpoint import catalog
from shardsmith.checkpoint.identity import allow, check_model, has_same_tokenizer, identify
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
from shardsmith.data.tokenizers import ByteTokenizer, TokenizerChoice
from shardsmith.errors import InputError, some_of
from shardsmith.resolve.branching import as_branch
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.parents import parent_of
from shardsmith.resolve.saved import Saved
from shardsmith.resolve.staging import through_stages
from shardsmith.resolve.vocabulary import check_growth
from shardsmith.run_folder import Parent, RunFolder
from shardsmith.training.health import Health
from shardsmith.training.job import Job

log = logging.getLogger(__name__)

# A change of one of these draws the samples of the held-out sets anew.
_KEYS_THAT_REDRAW = {"data.seq_len", "run.eval_batches"}


def check_can_resume(config: AnyConfig, step: int | None = None, allow_changes: bool = False) -> None:
    """Refuse a resume or a branch now, before a search or a wait in the queue is spent in vain.

    The data is not opened, so it is not compared.
    """
    config = as_branch(with_shape(config))
    if saved := Saved.of(config, step):
        config = resolve_model(saved.fill_in(config))
        allow(saved.changes(config), saved.folder, allow_changes)
        saved.check_changes_take_effect(config, allow_changes)
        if not config.run.epoch_budget:  # whose steps are counted on from the checkpoint
            saved.check_length(config)
    elif parent := parent_of(config):
        saved = Saved.of_parent(parent, config)
        check_parents_model(saved, resolve_model(saved.fill_in(config)), parent)


def check_parents_model(saved: Saved, config: Config, parent: Parent) -> None:
    """Refuse a branch whose model is not the one in its parent's checkpoint. One that takes only weights may grow."""
    ignored_keys = []
    if parent.weights_only:
        ignored_keys = ["model.from_hf", "model.init_std", "model.residual_init_std"]
        if (config.model.vocab or 0) > _rows_of(saved):
            ignored_keys.append("model.vocab")
    check_model(saved.manifest["identity"], identify(config), saved.folder, ignored_keys)


def _rows_of(saved: Saved) -> int:
    """Return the number of rows in a checkpoint's embedding."""
    return int(saved.manifest["identity"]["model"]["model.vocab"])


def _tokenizer_of_parent(parent: Saved) -> TokenizerChoice | None:
    """Return the tokenizer that a parent's weights were trained with, or None if that can no longer be told."""
    if catalog.is_average(parent.folder):
        return TokenizerChoice(name=str(parent.folder))
    stored = read_stored(parent.run)
    if not stored or not has_same_tokenizer(parent.manifest["identity"], stored):
        return None
    if stored.data.tokenizer == "bytes" and stored.data.eod_id != ByteTokenizer.eod_id:  # it was only the default
        return None
    return TokenizerChoice.of(stored.data)._replace(trust_remote_code=False)


def new_job(config: Config, sources: list[Source], parent: Saved | None) -> Job:
    """Make the job of a run that begins at step 0. A `parent` gives it only its weights."""
    if parent:
        check_growth(config, _rows_of(parent), _tokenizer_of_parent(parent))
    order = first_order(config, sources, parent)
    _back_up_users_config(RunFolder(Path(config.run.dir)))
    identity = identify(config)
    return Job(config=config, data=order, identity=identity, recipe=_recipe_digest(repr(identity), order.mix))


def _back_up_users_config(folder: RunFolder) -> None:
    """Copy a config.yaml that the user wrote into the run's folder, since the run is about to replace it."""
    backup = folder.config.with_suffix(".given.yaml")
    if folder.config.is_file() and not backup.exists() and not read_stored(folder):
        shutil.copy(folder.config, backup)


def _recipe_digest(*parts: str) -> str:
    """Return a job's `recipe`: a digest that stays the same over all starts that change no setting and no data."""
    return f"{derive_key(*parts):016x}"


def first_order(config: Config, sources: list[Source], parent: Saved | None) -> DataOrder:
    """Begin the data order of a run, which may have the weights of a `parent`.

    Such a run takes over what the parent held out, so it needs the parent's order. An exported average in
    `model.from_hf` counts as a parent here.
    """
    pretrained = config.model.pretrained
    if parent is None and pretrained and catalog.is_average(Path(pretrained)):
        parent = Saved.of_average(Path(pretrained))
    if parent is None or not sources:
        return new_order(sources, config)
    try:
        parent_order = parent.order(config)
    except InputError:
        # A checkpoint of format version 1 stores no order. It is rebuilt from the data, which fails if that has
        # changed. That error's advice is for a resume, so it is replaced.
        raise InputError(
            f"The data of {parent.run.root} has changed, so the tokens that it held out are not known. Put that data "
            "back. If this run has other data, move the parent's to another path."
        ) from None
    return inherited_order(parent_order, sources, config)


def resumed_job(
    whole: Config, config: Config, sources: list[Source], saved: Saved, was_asked_for: bool, allow_changes: bool
) -> Job:
    """Make the job of a run that goes on from `saved`, which is its own checkpoint or its parent's.

    `whole` has all the run's stages. `config` is of the stage that comes next, and has these `sources`.
    `was_asked_for` says that the user named the checkpoint's step.
    """
    is_branch = saved.parent is not None
    saved_stage = stage_at(whole, saved.step)
    # The checkpoint is of a stage's last step, and the run goes on into the next stage.
    begins_stage = not is_branch and saved_stage.last == saved.step < config.train.steps
    changes_seq_len = config.data.seq_len != saved_stage.config.data.seq_len

    # What a new stage changes needs no --allow-changes, so the checkpoint is compared with the stage that saved it.
    if begins_stage:
        earlier_sources = prepare_sources(saved_stage.config, is_quiet=True)
        order, changes = _continued_order(saved, saved_stage.config, earlier_sources)
    else:
        order, changes = _continued_order(saved, config, sources)
    identity = identify(config)
    _accept_changes(changes, saved, allow_changes)
    if begins_stage:
        order = continued(order, sources, config, saved.state["consumed_samples"])
        if changes_seq_len:
            order = with_held_out(order, config)

    saved.check_length(config)
    health = Health.of(saved.state)
    if saved.step == config.train.steps:
        health.check_ending()
    # The guard and `Health` compare losses only within one recipe, since other data or settings give other losses. A
    # checkpoint has it under "guard" because the guard saves it with its history of losses (`Guard.state`).
    recipe = saved.state["guard"]["recipe"]
    if changes or begins_stage:
        recipe = _recipe_digest(repr(identity), order.mix, recipe)
    redraws_held_out = changes_seq_len or changes.keys() & _KEYS_THAT_REDRAW
    return Job(
        config=config,
        data=order,
        # The samples taken from each set of `data.validation_paths`. Keeping the count keeps their losses comparable.
        # With None, `resolve/training.py` works it out anew.
        further_samples=None if redraws_held_out else saved.state.get("further_samples"),
        identity=identity,
        recipe=recipe,
        # This names one of the run's own checkpoints, and a branch has none yet. With 0, its ranks load `Job.parent`,
        # and count on from the parent's step.
        resume_step=0 if is_branch else saved.step,
        milestones=[] if is_branch else _milestones(saved, whole, was_asked_for),
        first_loss=health.first_loss,
        rewarm=_rewarm(saved, config, changes),
    )


def _accept_changes(changes: dict[str, str], saved: Saved, allow_changes: bool) -> None:
    """Log how a config differs from its checkpoint, or refuse that. A branch may always differ from its parent."""
    is_branch = saved.parent is not None
    lines = allow(changes, saved.folder, allow_changes or is_branch)
    if not lines:
        return
    if is_branch:
        log.info("\n".join(["Unlike its parent:", *lines]))
    else:
        log.warning("\n".join(["Resuming with changed settings:", *lines]))


def _continued_order(saved: Saved, config: Config, sources: list[Source]) -> tuple[DataOrder, dict[str, str]]:
    """Return the data order that goes on from a checkpoint, and all that the config changes, by key."""
    changes = saved.changes(config)
    saved_order = saved.order(config)
    order = continued(saved_order, sources, config, saved.state["consumed_samples"])
    changes |= _data_changes(saved_order, order, sources)
    redrawn = with_held_out(order, config)
    if "val_loss" in changes or changes.keys() & _KEYS_THAT_REDRAW:
        return redrawn, changes
    # A held-out set that has samples is kept, so that its losses stay comparable. Only an empty one is drawn anew.
    earlier_draws = {split: draw for split, draw in order.held_out.items() if draw.size}
    return order.model_copy(update={"held_out": redrawn.held_out | earlier_draws}), changes


def _data_changes(saved_order: DataOrder, order: DataOrder, sources: list[Source]) -> dict[str, str]:
    """Describe how the training data and the validation set differ from those of a checkpoint."""
    has_other_mix = saved_order.mix != order.mix
    labels_by_change = {"edited": _edited_labels(saved_order, sources)}
    if has_other_mix:
        drawn_before = _drawn_streams(saved_order)
        drawn_now = _drawn_streams(order)
        labels_by_change["added"] = [order.streams[number].label for number in sorted(drawn_now - drawn_before)]
        labels_by_change["removed"] = [order.streams[number].label for number in sorted(drawn_before - drawn_now)]
    summary = "; ".join(f"{some_of(labels)} {change}" for change, labels in labels_by_change.items() if labels)

    changes = {}
    if summary or has_other_mix:
        changes["data.paths and data.weights"] = summary or "another mix"
    # `migration.data_order` sets this for a checkpoint of format version 1 whose data cannot be found any more.
    if saved_order.mix == "unknown":
        changes["val_loss"] = "will be of another set, and all data starts anew, since the checkpoint's is gone"
    if lost := lost_held_out(order):
        remedy = "If they have only moved, list them with a weight of 0 to keep it"
        changes["val_loss"] = f"will be of another set, since the tokens of {some_of(lost)} are gone. {remedy}"
    return changes


def _drawn_streams(order: DataOrder) -> set[int]:
    """Return the numbers of the streams that the order's last phase draws from."""
    if not order.phases:
        return set()
    return {number for number, weight in enumerate(order.phases[-1].units) if weight}


def _edited_labels(saved_order: DataOrder, sources: list[Source]) -> list[str]:
    """Return the labels of the sources that a checkpoint knows by their digest, but with another checksum.

    The digest hashes only a source's length and some blocks of its tokens, and is how the source is recognised. The
    checksum covers every token, so it shows an edit between those blocks. It is None for data too large to read whole.
    """
    saved_pairs = {(source.digest, source.checksum) for source in saved_order.sources if source.checksum is not None}
    saved_digests = {digest for digest, _ in saved_pairs}
    return [
        source.label
        for source in sources
        if source.checksum is not None
        and source.digest in saved_digests
        and (source.digest, source.checksum) not in saved_pairs
    ]


def _milestones(saved: Saved, config: Config, was_asked_for: bool) -> list[int]:
    """Return the steps whose checkpoints a resumed run must not delete.

    What the last start kept is not deleted merely because this start leaves a key out.
    """
    last_start = (read_stored(saved.run) or config).run
    default_keep_last = default_of("run.keep_last")
    kept_more_before = last_start.keep_last is None or last_start.keep_last > default_keep_last
    # A `keep_last` at its default may merely have been left out, so it deletes nothing that the last start kept.
    keeps_all = config.run.keep_last == default_keep_last and kept_more_before
    milestones = [
        step
        for step in catalog.saved_steps(saved.run.checkpoints)
        if keeps_all or catalog.is_milestone(step, config.run) or catalog.is_milestone(step, last_start)
    ]
    milestones += [stage.last for stage in stages_of(config)[:-1] if stage.last <= saved.step]
    if was_asked_for:
        milestones.append(saved.step)
    return milestones


def _rewarm(saved: Saved, config: Config, changes: dict[str, str]) -> Rewarm | None:
    """Return the warm-up from the checkpoint's learning rate to that of a stretched schedule, if one is needed.

    A rate that the user has changed, in a run of the same length, is taken at its word.
    """
    state = saved.state
    if state["steps"] == config.train.steps and "optimizer.decay_steps" not in changes:
        return Rewarm(*state["rewarm"]) if state["rewarm"] else None
    rewarm = rewarm_after(config, saved.step, state["lr"])
    if rewarm:
        message = "The longer run has a higher learning rate here, so it warms up again from %.3g, over %d steps."
        log.info(message, rewarm.lr, rewarm.steps)
    return rewarm


def order_to_inspect(config: Config, is_of_the_run: bool) -> tuple[Config, DataOrder, bool]:
    """Return the resolved config, its data order through all stages, and whether that continues the run in `run.dir`.

    If that run has other data, the order is a new run's. `is_of_the_run` says that the config is the run's own.
    """
    config = as_branch(config)
    saved = Saved.to_start_from(config)
    if saved:
        config = saved.fill_in(config)
    config = resolve_model(config)
    # `_history` is no setting. `as_branch` or `fill_in` has attached it, with the steps and samples that the starting
    # checkpoint had consumed. For a new run those are 0.
    consumed = config._history.consumed
    stages = [stage for stage in all_stages(config) if stage.last >= consumed.step]
    order, continues_run = _current_order(stages[0].config, saved, is_of_the_run)
    order, _ = through_stages(order, stages, consumed.step, consumed.samples)
    return config, order, continues_run


def _current_order(config: Config, start: Saved | None, is_of_the_run: bool) -> tuple[DataOrder, bool]:
    """Return the data order of a run's current stage, and whether that continues the run in `run.dir`.

    `start` is the checkpoint that the run would start from, if it has one.
    """
    folder = RunFolder(Path(config.run.dir))
    sources = prepare_sources(config)
    weights_parent = start if start and start.gives_only_weights else None
    saved = None if weights_parent else start
    if folder.data_order.exists():  # each start of a run writes this, so it is there before any checkpoint
        saved_order = DataOrder.model_validate_json(folder.data_order.read_bytes())
    elif saved:
        saved_order = saved.order(config)
    else:
        saved_order = DataOrder()
    # The user named a run that has started. It gets the order that it trained in, even if files have since been added
    # to its folders of data. Only the places of the tokens are brought up to date.
    if is_of_the_run and saved_order.phases:
        return relocated(saved_order, sources), True
    # The config would go on from a checkpoint, with some of the same data. It gets the order that a resume would.
    if saved and _shares_data(saved_order, sources):
        return continued(saved_order, sources, config, saved.state["consumed_samples"]), True
    # There is no checkpoint, or it gives only weights, or all the data is new. The order is that of a new run.
    return first_order(config, sources, weights_parent), False


def _shares_data(order: DataOrder, sources: list[Source]) -> bool:
    """Return whether any part of these sources is in one of the order's streams."""
    known_digests = {digest for stream in order.streams for digest in stream.parts}
    return any(part.digest in known_digests for source in reconcile_sources(sources, order) for part in source.parts)
