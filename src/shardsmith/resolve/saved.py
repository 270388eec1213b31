"""A checkpoint, and what it settles about a config that goes on from it or looks at it."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.checkpoint import catalog, migration
from shardsmith.checkpoint.completing import completed
from shardsmith.checkpoint.identity import has_same_tokenizer, identify, recipe_changes
from shardsmith.config.consumed import Consumed, History
from shardsmith.config.effects import PER_CHECKPOINT, keys_with
from shardsmith.config.model import ModelSettings
from shardsmith.config.plugins import with_plugins
from shardsmith.config.settings import Config, SomeConfig
from shardsmith.config.stages import SECTIONS, counted_from, outline, stage_at, superseded_changes
from shardsmith.config.stored import read_stored, run_config
from shardsmith.data.order import DataOrder
from shardsmith.data.source import Source
from shardsmith.errors import InputError
from shardsmith.resolve.branching import as_branch
from shardsmith.resolve.parents import parent_of
from shardsmith.resolve.vocabulary import has_grown_to
from shardsmith.run_folder import Parent, RunFolder
from shardsmith.trainers.registry import trainer_of

log = logging.getLogger(__name__)


class Saved(NamedTuple):
    """An opened checkpoint, whose manifest has every key of the current format.

    The manifest's `identity` has the sections `model`, `recipe` and `kept`, which `checkpoint/identity.py` describes.
    `to_start_from` is the usual way to open one. It, `of` and `within` return None if there is no checkpoint.
    """

    run: RunFolder  # the run that saved it
    step: int
    folder: Path
    manifest: dict[str, Any]
    parent: Parent | None = None  # set if this is the checkpoint that a branch starts from

    @classmethod
    def of(cls, config: Config, wanted: int | None = None) -> "Saved | None":
        """Open the newest checkpoint in `run.dir`, or that of the `wanted` step."""
        return cls.within(RunFolder(Path(config.run.dir)), config, wanted)

    @classmethod
    def within(cls, run: RunFolder, config: Config, wanted: int | None) -> "Saved | None":
        """Open the newest checkpoint of `run`, or that of the `wanted` step."""
        step = catalog.chosen_step(run.checkpoints, wanted)
        return cls._open(run, run.checkpoints, step, config) if step else None

    @classmethod
    def of_parent(cls, parent: Parent, config: Config) -> "Saved":
        """Open the checkpoint of `parent` from which the branch with this config starts."""
        branch = RunFolder(Path(config.run.dir))
        if parent.is_export:
            saved = cls.of_average(catalog.start_folder(branch, parent))
            return saved._replace(run=RunFolder(Path(parent.run)), parent=parent)
        checkpoints = branch.checkpoints_of(parent)
        step = catalog.chosen_step(checkpoints, parent.step)
        saved = cls._open(RunFolder(Path(parent.run)), checkpoints, step, config)
        return saved._replace(parent=parent)

    @classmethod
    def of_average(cls, export: Path) -> "Saved":
        """Open an exported average, whose record stands for the manifest of its newest checkpoint."""
        record = catalog.read_average_record(export)
        return cls(run=RunFolder(export), step=record["averaged_steps"][-1], folder=export, manifest=record)

    @classmethod
    def to_start_from(cls, config: Config, wanted: int | None = None) -> "Saved | None":
        """Open the run's own checkpoint, or else its parent's."""
        parent = parent_of(config)
        if saved := cls.of(config, wanted):
            return saved
        return cls.of_parent(parent, config) if parent else None

    @classmethod
    def _open(cls, run: RunFolder, checkpoints: Path, step: int, config: Config) -> "Saved":
        folder = catalog.step_folder(checkpoints, step)
        manifest = catalog.read_manifest(folder)
        if manifest["format_version"] == 1:
            manifest = migration.upgraded(manifest, run, config)
        return cls(run=run, step=step, folder=folder, manifest=completed(manifest, run, config))

    @property
    def state(self) -> dict[str, Any]:
        """The training loop's own state: its counts, its learning rate and its guard."""
        return dict(self.manifest["state"])

    @property
    def gives_only_weights(self) -> bool:
        """Whether a branch takes the weights of this checkpoint, and nothing else."""
        return self.parent is not None and self.parent.weights_only

    @property
    def history(self) -> History:
        """What the run had consumed by this step, and the steps at which its stages began."""
        consumed = Consumed(
            step=self.step, samples=self.state["consumed_samples"], tokens=catalog.consumed_tokens(self.manifest)
        )
        stage_steps = tuple((tokens, step) for tokens, step in self.state["stage_steps"])
        return History(consumed=consumed, stage_steps=stage_steps)

    @property
    def sources(self) -> list[Source]:
        """The sources that the run had at this step. Format version 1 does not list them."""
        stored_sources = self.manifest.get("data", {}).get("sources", [])
        return [Source.model_validate(source) for source in stored_sources]

    def order(self, config: Config) -> DataOrder:
        """Return the run's data order. Format version 1 stores none, so its order is rebuilt from the config's data."""
        if self.manifest["format_version"] == 1:
            return migration.data_order(self.manifest, self.run, self.folder, self._with_saved_reading(config))
        if "data" not in self.manifest:  # an average of version 1 checkpoints, whose data was gone by the export
            raise InputError(f"{self.folder} does not say what its run held out.")
        return DataOrder.model_validate(self.manifest["data"])

    def _with_saved_reading(self, config: Config, keeps_unchecked: bool = True) -> Config:
        """Return the config, reading its data as the run did wherever the config does not say otherwise.

        With `keeps_unchecked`, files that the run already trained on stay exempt from the checks that refuse data.
        """
        identity = self.manifest["identity"]
        saved_values = identity["recipe"] | identity["kept"]
        data = config.data
        reading = {
            "formats": saved_values["data.formats"] | data.formats,
            "bos": saved_values["data.bos"] if data.bos is None else data.bos,
        }
        if "special_tokens" not in data.model_fields_set:
            reading["special_tokens"] = saved_values["data.special_tokens"]
        inherits_rebuilding = data.rebuild_tokenizer is None and saved_values["data.rebuild_tokenizer"]
        if inherits_rebuilding and has_same_tokenizer(identity, config):
            reading["rebuild_tokenizer"] = True
        config = config.updated(data=reading)
        if keeps_unchecked:
            config.data._unchecked = frozenset(saved_values["unchecked"])
        return config

    def fill_in(self, config: Config) -> Config:
        """Return the config with what this checkpoint settles: how text is read, and the counts so far.

        Published weights may also have turned out to have an untied output layer, or no multi-token prediction, and
        given weights may have grown for the tokenizer.
        """
        config = self._with_saved_reading(config, keeps_unchecked=not self.gives_only_weights)
        saved_model = self.manifest["identity"]["model"]
        switched_off = {}
        for key in ("tied_embeddings", "prediction_layers"):
            if config.model.pretrained and not saved_model.get(f"model.{key}"):
                switched_off[key] = ModelSettings.model_fields[key].default
        config = config.updated(model=switched_off)
        if has_grown_to(config, saved_model["model.vocab"]):
            config = config.updated(model={"vocab": saved_model["model.vocab"]})
        if self.parent:  # a branch's config already has its parent's counts
            return config
        return counted_from(config, self.history)

    def changes(self, config: Config) -> dict[str, str]:
        """Describe each setting that differs from the checkpoint's, by key. Refuse those that can never change."""
        identity = identify(stage_at(config, self.step).config)
        changes = recipe_changes(self.manifest["identity"], identity, self.folder)
        if "data.split" in changes:
            changes["data.split"] += ", which holds only for data that is new to the run"
        return changes

    def check_changes_take_effect(self, config: Config, allow_changes: bool) -> None:
        """Refuse a changed setting that a stage has already replaced by this step.

        Other paths count as a change only when changes are meant, since the first stage's data may have moved.

        For example, a new `train.global_batch` would do nothing at step 2,000 if a stage has set its own from step
        1,000.
        """
        if not config.data.stages:
            return
        stored = read_stored(self.run)
        if not stored:
            return
        tokens = catalog.consumed_tokens(self.manifest)
        idle_keys = superseded_changes(outline(config, self.step, tokens), outline(stored, self.step, tokens))
        if not allow_changes:
            idle_keys = idle_keys - {"paths"}
        if idle_keys:
            key = min(idle_keys)
            problem = f"would change nothing, since a stage has replaced it by step {self.step + 1:,}."
            raise config.blame(f"{SECTIONS[key]}.{key}", f"{problem} Add a stage that begins there, and sets it.")

    def check_length(self, config: Config) -> None:
        """Refuse a run that would end before this checkpoint's step."""
        if self.step > config.train.steps:
            raise config.blame("train.steps", f"is before {self.folder}. Raise it, or resume from another with --step.")


def stored_at(folder: RunFolder, step: int | None, trust_remote_code: bool = False) -> tuple[Saved, Config]:
    """Open a checkpoint to look at, and return it with the run's config as it was at that step."""
    if not catalog.chosen_step(folder.checkpoints, step):
        raise InputError(
            f"{folder.root} has no checkpoints folder with one in it. Give the run.dir, and --step to choose."
        )
    config = with_plugins(run_config(folder), trust_remote_code)
    saved = Saved.within(folder, config, step)
    assert saved
    config._history = saved.history

    identity = saved.manifest["identity"]
    saved_values = identity["model"] | identity["recipe"] | identity["kept"]
    values = stage_at(config, saved.step).config.model_dump()
    # The stored config is that of the run's last start. For these keys, the checkpoint has the values at its own step.
    for key in saved_values.keys() & set(keys_with(PER_CHECKPOINT, Config)):
        section, _, name = key.partition(".")
        values[section][name] = saved_values[key]
    if saved_values.get("run.plugin_digests", {}) != config.run.plugin_digests:
        log.warning("The plug-ins' source is not what it was when step %d was saved.", saved.step)
    config_at_step = with_plugins(Config.model_validate(values), trust_remote_code)
    config_at_step.data._unchecked = frozenset(saved_values["unchecked"])
    return saved, config_at_step


def filled_in(config: SomeConfig, step: int | None = None) -> SomeConfig:
    """Return the config with what its checkpoint or its parent settles, if it has either.

    Call this before a config is written out. A checkpoint fills in some keys only if the user left them out, and a
    written copy states them all.
    """
    with suppress(InputError):  # which is for the resume itself to report
        if isinstance(config, Config) and trainer_of(config).reads_run_folder:
            branch = as_branch(config)
            if saved := Saved.to_start_from(branch, step):
                return saved.fill_in(branch)  # type: ignore[return-value]
    return config
