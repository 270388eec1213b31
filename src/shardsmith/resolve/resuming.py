"""Whether a config may go on from a run's checkpoint, and what the run carries over."""

import logging
import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.checkpoint import catalog, migration
from shardsmith.checkpoint.identity import CONTEXT_KEYS, allow, check_model, identify, recipe_changes
from shardsmith.config.learning_rate import Rewarm, rewarm_after
from shardsmith.config.model import ModelSettings
from shardsmith.config.settings import AnyConfig, Config, SomeConfig
from shardsmith.config.stages import SECTIONS, all_stages, changed_in_vain, outline, stage_at
from shardsmith.config.stored import read_stored, run_config
from shardsmith.config.validation import default_of, with_shape
from shardsmith.data.kinship import as_known
from shardsmith.data.listing import some_of
from shardsmith.data.mixing import continued, lost_held_out, new_order, relocated, with_held_out
from shardsmith.data.order import DataOrder
from shardsmith.data.shuffling import derive_key
from shardsmith.data.sources import Source, prepare_sources
from shardsmith.errors import InputError
from shardsmith.resolve.branching import as_branch, parent_of
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.staging import through_stages
from shardsmith.run_folder import Parent, RunFolder
from shardsmith.trainers.registry import trainer_of
from shardsmith.training.health import Health
from shardsmith.training.job import Job

log = logging.getLogger(__name__)

_CHANGED = "Resuming with changed settings:", "Unlike its parent:"


class Saved(NamedTuple):
    """A checkpoint, as today's format has it."""

    run: RunFolder
    step: int
    manifest: dict[str, Any]

    @classmethod
    def of(cls, config: Config, wanted: int | None = None) -> "Saved | None":
        return cls.within(RunFolder(Path(config.run.dir)), config, wanted)

    @classmethod
    def within(cls, run: RunFolder, config: Config, wanted: int | None) -> "Saved | None":
        if not (step := catalog.chosen_step(run.checkpoints, wanted)):
            return None
        manifest = catalog.read_manifest(catalog.step_folder(run.checkpoints, step))
        return cls(
            run, step, migration.upgraded(manifest, run, config) if manifest["format_version"] == 1 else manifest
        )

    @classmethod
    def of_parent(cls, parent: Parent, config: Config) -> "Saved":
        saved = cls.within(RunFolder(Path(parent.run)), config, parent.step)
        assert saved
        return saved

    @property
    def folder(self) -> Path:
        return catalog.step_folder(self.run.checkpoints, self.step)

    @property
    def state(self) -> dict[str, Any]:
        return dict(self.manifest["state"])

    def order(self, config: Config) -> DataOrder:
        if self.manifest["format_version"] == 1:
            return migration.data_order(self.manifest, self.run, self.folder, config)
        return DataOrder.model_validate(self.manifest["data"])

    def fill_in(self, config: Config) -> Config:
        """How text is read stays as the run had it, unless the config says otherwise. So does an untied head."""
        identity, data = self.manifest["identity"], config.data
        had = identity["recipe"] | identity["kept"]
        kept = {"formats": had["data.formats"] | data.formats, "bos": had["data.bos"] if data.bos is None else data.bos}
        if "special_tokens" not in data.model_fields_set:
            kept["special_tokens"] = had["data.special_tokens"]
        # Published weights may have turned out to have an output layer of their own, or no layers that look ahead.
        lacked = [key for key in ("tied_embeddings", "prediction_layers") if not identity["model"].get(f"model.{key}")]
        stored = {key: ModelSettings.model_fields[key].default for key in lacked if config.model.pretrained}
        return config.updated(data=kept, model=stored)

    def changes(self, config: Config) -> dict[str, str]:
        """Of the settings. Raises for those that cannot be allowed."""
        changes = recipe_changes(self.manifest["identity"], identify(stage_at(config, self.step).config), self.folder)
        if "data.split" in changes:
            changes["data.split"] += ", which holds only for data that is new to the run"
        return changes

    def check_changes_take_effect(self, config: Config, allow_changes: bool) -> None:
        """Other paths count as a change only when changes are meant, since the first stage's data may have moved."""
        if config.data.stages and (stored := read_stored(self.run)):
            now, had = (outline(one, self.step, catalog.consumed_tokens(self.manifest)) for one in (config, stored))
            for key in sorted(changed_in_vain(now, had) - (set() if allow_changes else {"paths"})):
                problem = f"would change nothing, since a stage has replaced it by step {self.step + 1:,}."
                raise config.blame(f"{SECTIONS[key]}.{key}", f"{problem} Add a stage that begins there, and sets it.")

    def check_length(self, config: Config) -> None:
        if self.step > config.train.steps:
            raise config.blame("train.steps", f"is before {self.folder}. Raise it, or resume from another with --step.")


def stored_at(folder: RunFolder, step: int | None) -> tuple[Saved, Config]:
    """A checkpoint, and the run's config as it was at that step, to look at."""
    if not catalog.chosen_step(folder.checkpoints, step):
        raise InputError(
            f"{folder.root} has no checkpoints folder with one in it. Give the run.dir, and --step to choose."
        )
    saved = Saved.within(folder, config := run_config(folder), step)
    assert saved
    had = saved.manifest["identity"]["model"] | saved.manifest["identity"]["recipe"]
    values = (config := stage_at(config, saved.step).config).model_dump()
    for key in had.keys() & {*CONTEXT_KEYS, "data.seq_len", "run.eval_batches"}:
        section, _, name = key.partition(".")
        values[section][name] = had[key]
    then = Config.model_validate(values)
    then._layout_yields = config._layout_yields
    return saved, then


def filled_in(config: SomeConfig, step: int | None = None) -> SomeConfig:
    """For before a config is written out, after which nothing in it counts as left out."""
    with suppress(InputError):  # which is for a resume to report
        if isinstance(config, Config) and trainer_of(config).is_ours:
            parent = parent_of(config)
            if saved := Saved.of(config, step) or (parent and Saved.of_parent(parent, config)):
                return saved.fill_in(as_branch(config))  # type: ignore[return-value]
    return config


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
    return kept + [saved.step] * was_asked_for


def _rewarm(saved: Saved, config: Config, changes: dict[str, str]) -> Rewarm | None:
    """A rate that the user has changed, in a run of the same length, is taken at its word."""
    state = saved.state
    if state["steps"] == config.train.steps and "optimizer.decay_steps" not in changes:
        return state["rewarm"] and Rewarm(*state["rewarm"])
    if rewarm := rewarm_after(config, saved.step, state["lr"]):
        message = "The longer run has a higher learning rate here, so it warms up again from %.3g, over %d steps."
        log.info(message, rewarm.lr, rewarm.steps)
    return rewarm


def new_job(config: Config, sources: list[Source]) -> Job:
    folder, order = RunFolder(Path(config.run.dir)), new_order(sources, config)
    if folder.config.is_file() and not folder.config.with_suffix(".given.yaml").exists() and not read_stored(folder):
        shutil.copy(folder.config, folder.config.with_suffix(".given.yaml"))  # the user's own, about to be replaced
    identity = identify(config)
    return Job(config=config, data=order, identity=identity, recipe=f"{derive_key(repr(identity), order.mix):016x}")


def resumed_job(
    whole: Config, config: Config, sources: list[Source], saved: Saved, was_asked_for: bool, allow_changes: bool
) -> Job:
    """`config` is of the stage that comes next, and has these sources. What a stage changes needs no leave."""
    then, is_branch = stage_at(whole, saved.step), saved.run.root != Path(config.run.dir)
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
        milestones=[] if is_branch else _milestones(saved, config, was_asked_for),
        first_loss=health.first_loss,
        rewarm=_rewarm(saved, config, changes),
    )


def _order_now(config: Config, saved: Saved | None, is_of_the_run: bool) -> tuple[DataOrder, bool]:
    folder, sources = RunFolder(Path(config.run.dir)), prepare_sources(config)
    if folder.data_order.exists():
        before = DataOrder.model_validate_json(folder.data_order.read_bytes())
    else:
        before = saved.order(config) if saved else DataOrder()
    known = {digest for stream in before.streams for digest in stream.parts}
    if is_of_the_run and before.phases:  # whatever has been added to its folders since
        return relocated(before, sources), True
    if saved and any(part.digest in known for source in as_known(sources, before) for part in source.parts):
        return continued(before, sources, config, saved.state["consumed_samples"]), True
    return new_order(sources, config), False


def order_to_inspect(config: Config, is_of_the_run: bool) -> tuple[Config, DataOrder, bool]:
    """That of the run in `run.dir`, going on with this config. If that has other data, a new run's, and False."""
    saved = Saved.of(config := as_branch(config))
    if not saved and (parent := parent_of(config)) and not parent.weights_only:
        saved = Saved.of_parent(parent, config)
    config = resolve_model(saved.fill_in(config) if saved else config)
    step, consumed = (saved.step, saved.state["consumed_samples"]) if saved else (0, 0)
    stages = [stage for stage in all_stages(config) if stage.last >= step]
    order, goes_on = _order_now(stages[0].config, saved, is_of_the_run)
    return config, through_stages(order, stages, step, consumed)[0], goes_on
