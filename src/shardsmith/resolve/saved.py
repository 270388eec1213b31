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
from shardsmith.config.stages import SECTIONS, changed_in_vain, counted_from, outline, stage_at
from shardsmith.config.stored import read_stored, run_config
from shardsmith.data.order import DataOrder
from shardsmith.data.source import Source
from shardsmith.errors import InputError
from shardsmith.resolve.branching import as_branch
from shardsmith.resolve.parents import parent_of
from shardsmith.run_folder import Parent, RunFolder
from shardsmith.trainers.registry import trainer_of

log = logging.getLogger(__name__)


class Saved(NamedTuple):
    """A checkpoint, as today's format has it."""

    run: RunFolder  # that saved it
    step: int
    folder: Path
    manifest: dict[str, Any]
    parent: Parent | None = None  # if it is the checkpoint that a branch starts from

    @classmethod
    def of(cls, config: Config, wanted: int | None = None) -> "Saved | None":
        """Open the newest checkpoint in `run.dir`, or that of the `wanted` step."""
        return cls.within(RunFolder(Path(config.run.dir)), config, wanted)

    @classmethod
    def within(cls, run: RunFolder, config: Config, wanted: int | None) -> "Saved | None":
        step = catalog.chosen_step(run.checkpoints, wanted)
        return cls._opened(run, run.checkpoints, step, config) if step else None

    @classmethod
    def of_parent(cls, parent: Parent, config: Config) -> "Saved":
        checkpoints = RunFolder(Path(config.run.dir)).checkpoints_of(parent)
        step = catalog.chosen_step(checkpoints, parent.step)
        return cls._opened(RunFolder(Path(parent.run)), checkpoints, step, config)._replace(parent=parent)

    @classmethod
    def to_start_from(cls, config: Config, wanted: int | None = None) -> "Saved | None":
        """Open the run's own checkpoint, or else its parent's."""
        parent = parent_of(config)
        return cls.of(config, wanted) or (cls.of_parent(parent, config) if parent else None)

    @classmethod
    def _opened(cls, run: RunFolder, checkpoints: Path, step: int, config: Config) -> "Saved":
        folder = catalog.step_folder(checkpoints, step)
        manifest = catalog.read_manifest(folder)
        if manifest["format_version"] == 1:
            manifest = migration.upgraded(manifest, run, config)
        return cls(run=run, step=step, folder=folder, manifest=completed(manifest, run, config))

    @property
    def state(self) -> dict[str, Any]:
        return dict(self.manifest["state"])

    @property
    def gives_only_weights(self) -> bool:
        return self.parent is not None and self.parent.weights_only

    @property
    def history(self) -> History:
        tokens = catalog.consumed_tokens(self.manifest)
        consumed = Consumed(step=self.step, samples=self.state["consumed_samples"], tokens=tokens)
        return History(consumed, stage_steps=tuple((tokens, step) for tokens, step in self.state["stage_steps"]))

    @property
    def sources(self) -> list[Source]:
        """The sources that the run had then. Format version 1 does not list them."""
        return [Source.model_validate(one) for one in self.manifest.get("data", {}).get("sources", [])]

    def order(self, config: Config) -> DataOrder:
        if self.manifest["format_version"] == 1:
            return migration.data_order(self.manifest, self.run, self.folder, self._reading_as_then(config))
        return DataOrder.model_validate(self.manifest["data"])

    def _reading_as_then(self, config: Config, keeps_unchecked: bool = True) -> Config:
        identity, data = self.manifest["identity"], config.data
        had = identity["recipe"] | identity["kept"]
        kept = {"formats": had["data.formats"] | data.formats, "bos": had["data.bos"] if data.bos is None else data.bos}
        if "special_tokens" not in data.model_fields_set:
            kept["special_tokens"] = had["data.special_tokens"]
        if data.rebuild_tokenizer is None and had["data.rebuild_tokenizer"] and has_same_tokenizer(identity, config):
            kept["rebuild_tokenizer"] = True
        config = config.updated(data=kept)
        if keeps_unchecked:
            config.data._unchecked = frozenset(had["unchecked"])
        return config

    def fill_in(self, config: Config) -> Config:
        """Keep how text is read, unless the config says otherwise, and an untied head. Count tokens on from here."""
        config = self._reading_as_then(config, keeps_unchecked=not self.gives_only_weights)
        # Published weights may have turned out to have an output layer of their own, or no layers that look ahead.
        model = self.manifest["identity"]["model"]
        lacked = [key for key in ("tied_embeddings", "prediction_layers") if not model.get(f"model.{key}")]
        stored = {key: ModelSettings.model_fields[key].default for key in lacked if config.model.pretrained}
        config = config.updated(model=stored)
        return config if self.parent else counted_from(config, self.history)  # a branch's config has its parent's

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


def stored_at(folder: RunFolder, step: int | None, trust_remote_code: bool = False) -> tuple[Saved, Config]:
    """Open a checkpoint, with the run's config as it was at that step, to look at."""
    if not catalog.chosen_step(folder.checkpoints, step):
        raise InputError(
            f"{folder.root} has no checkpoints folder with one in it. Give the run.dir, and --step to choose."
        )
    config = with_plugins(run_config(folder), trust_remote_code)
    saved = Saved.within(folder, config, step)
    assert saved
    config._history = saved.history
    values = stage_at(config, saved.step).config.model_dump()
    had = (
        saved.manifest["identity"]["model"] | saved.manifest["identity"]["recipe"] | saved.manifest["identity"]["kept"]
    )
    for key in had.keys() & set(keys_with(PER_CHECKPOINT, Config)):
        section, _, name = key.partition(".")
        values[section][name] = had[key]
    if had.get("run.plugin_digests", {}) != config.run.plugin_digests:
        log.warning("The plug-ins' source is not what it was when step %d was saved.", saved.step)
    then = with_plugins(Config.model_validate(values), trust_remote_code)
    then.data._unchecked = frozenset(had["unchecked"])
    return saved, then


def filled_in(config: SomeConfig, step: int | None = None) -> SomeConfig:
    """Settle what a config's checkpoint or parent does, before it is written out and nothing counts as left out."""
    with suppress(InputError):  # which is for a resume to report
        if isinstance(config, Config) and trainer_of(config).is_ours:
            branch = as_branch(config)
            if saved := Saved.to_start_from(branch, step):
                return saved.fill_in(branch)  # type: ignore[return-value]
    return config
