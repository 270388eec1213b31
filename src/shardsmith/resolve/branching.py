"""`run.init_from`: a new run that starts from another's checkpoint."""

import re
import shutil
from pathlib import Path

from shardsmith.checkpoint import catalog
from shardsmith.config.settings import Config
from shardsmith.config.stages import stage_at
from shardsmith.errors import InputError
from shardsmith.files import write_atomically
from shardsmith.run_folder import Parent, RunFolder


def _named(config: Config) -> tuple[Path, int | None]:
    """The run's folder, and the step if it names one."""
    path = Path(config.run.init_from or "").resolve()
    if path.parent.name == "checkpoints" and (found := re.fullmatch(r"step-(\d+)", path.name)):
        return path.parents[1], int(found[1])
    return path.parent if path.name == "checkpoints" else path, None


def parent_of(config: Config) -> Parent | None:
    """As first recorded, since the parent may have gone on, moved or been deleted since."""
    folder = RunFolder(Path(config.run.dir))
    recorded, has_saved = folder.read_parent(), bool(catalog.saved_steps(folder.checkpoints))
    if not config.run.init_from:
        return recorded if has_saved else None
    run, step = _named(config)
    if folder.root.resolve().is_relative_to(run) and (
        folder.root.resolve() == run or RunFolder(run).owns(folder.root.resolve())
    ):
        raise config.blame("run.dir", "is that of run.init_from. Give the new run a folder of its own.")
    is_same = recorded and step in (None, recorded.step) and recorded.weights_only == config.run.init_weights_only
    if (
        recorded
        and is_same
        and (run == Path(recorded.run) or (has_saved and not (run.exists() and Path(recorded.run).exists())))
    ):
        return recorded
    if has_saved:
        raise config.blame(
            "run.init_from", f"is not where {folder.root} began, which has checkpoints. Choose a new run.dir."
        )
    if not (step := catalog.chosen_step(RunFolder(run).checkpoints, step)):
        raise config.blame(
            "run.init_from", "should be a run's folder that has a checkpoint, or one of its checkpoints/step-N."
        )
    manifest = catalog.read_manifest(catalog.step_folder(RunFolder(run).checkpoints, step))
    state, line = manifest["state"], RunFolder(run).metrics_of(step) or {}
    lr = state.get("lr", line.get("lr", config.optimizer.lr))
    return Parent(str(run), step, config.run.init_weights_only, catalog.consumed_tokens(manifest), lr)


def as_branch(config: Config) -> Config:
    """With its parent's step pinned, and `optimizer.anneal_steps` spelt out as a schedule."""
    parent, steps = parent_of(config), config.optimizer.anneal_steps
    if config.run.init_weights_only and not parent:
        raise config.blame("run.init_weights_only", "needs run.init_from.")
    if steps and (not parent or parent.weights_only):
        raise config.blame("optimizer.anneal_steps", "counts from a parent's step, so it needs all of run.init_from.")
    if not parent:
        return config
    config = config.updated(
        run={"init_from": str(catalog.step_folder(RunFolder(Path(parent.run)).checkpoints, parent.step))}
    )
    if parent.weights_only:
        return config
    counts_tokens = "train.tokens" in config._origins or any(stage.tokens for stage in config.data.stages)
    if counts_tokens and stage_at(config, parent.step).tokens_after(parent.step) != parent.tokens:
        raise InputError(
            f"{parent.run} had other batches or lengths than this config has up to step {parent.step:,}, so a count of "
            "tokens could be meant from either. Give train.steps, and the stages by their steps."
        )
    if steps:
        schedule = {"schedule": "wsd", "decay_start": parent.step, "decay_steps": None, "warmup_steps": 0}
        rates = {"lr": parent.lr, "min_lr": min(parent.lr, config.optimizer.min_lr), "anneal_steps": None}
        config = config.updated(optimizer=schedule | rates, train={"steps": parent.step + steps})
    if config.train.steps <= parent.step:
        raise config.blame(
            "train.steps", f"counts from the parent's beginning, and that is at step {parent.step:,}. Raise it."
        )
    return config


def record_parent(folder: RunFolder, parent: Parent) -> None:
    """With the parent's guard's decisions, which also skip steps ahead, and the settings of a published model."""
    source = RunFolder(Path(parent.run))
    if source.guard.exists() and not parent.weights_only:
        write_atomically(folder.guard, source.guard.read_text())
    if source.from_hf.is_dir():
        shutil.copytree(source.from_hf, folder.from_hf, dirs_exist_ok=True)
    folder.write_parent(parent)
