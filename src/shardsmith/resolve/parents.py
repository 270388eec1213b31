"""`run.init_from`: which checkpoint a branch starts from, and how the branch makes that its own."""

import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from shardsmith.checkpoint import catalog
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.stages import outline
from shardsmith.config.stored import read_stored
from shardsmith.errors import InputError, describe_os_error
from shardsmith.files import write_atomically
from shardsmith.locks import hold_folder
from shardsmith.run_folder import Parent, RunFolder, named_checkpoint

log = logging.getLogger(__name__)

SET_BY_ANNEALING = ("optimizer.lr", "optimizer.schedule", "train.steps")


def parent_of(config: Config) -> Parent | None:
    """Return a run's parent as it was first recorded, since that may have gone on, moved or been deleted since."""
    folder = RunFolder(Path(config.run.dir))
    recorded = folder.read_parent()
    has_saved = bool(catalog.saved_steps(folder.checkpoints))
    if not config.run.init_from:
        return recorded if has_saved else None
    run, step = named_checkpoint(Path(config.run.init_from))
    if folder.root.resolve() == run or RunFolder(run).owns(folder.root.resolve()):
        raise config.blame("run.dir", "is that of run.init_from. Give the new run a folder of its own.")
    if recorded and step in (None, recorded.step) and recorded.weights_only == config.run.init_weights_only:
        can_do_without = has_saved or folder.parent_checkpoint.exists()
        if run == Path(recorded.run) or (can_do_without and _has_moved_to(RunFolder(run), recorded)):
            return recorded
    if has_saved:
        remedy = "Choose a new run.dir, or set run.init_from=null to go on from those."
        raise config.blame("run.init_from", f"is not where {folder.root} began, which has checkpoints. {remedy}")
    if not (step := catalog.chosen_step(RunFolder(run).checkpoints, step)):
        problem = "should be a run's folder that has a checkpoint, or one of its checkpoints/step-N."
        raise config.blame("run.init_from", f"{problem} A copied step-N goes in a folder named checkpoints.")
    return _describe(RunFolder(run), step, config)


def _describe(run: RunFolder, step: int, config: Config) -> Parent:
    manifest = catalog.read_manifest(catalog.step_folder(run.checkpoints, step))
    state = manifest["state"]
    line = run.metrics_of(step) or {}
    tokens = catalog.consumed_tokens(manifest)
    had = None
    if stored := read_stored(run):
        had = outline(stored, step, tokens) | {key: stored.value(key) for key in SET_BY_ANNEALING}
    return Parent(
        run=str(run.root),
        step=step,
        weights_only=config.run.init_weights_only,
        samples=state["consumed_samples"],
        tokens=tokens,
        lr=state.get("lr", line.get("lr", config.optimizer.lr)),
        outline=had,
        digest=_digest(manifest),
        loss=line.get("loss"),
    )


def _digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest["files"], sort_keys=True).encode()).hexdigest()[:16]


def _has_moved_to(run: RunFolder, parent: Parent) -> bool:
    """Know a parent at another path: by its checkpoint, or else by its loss at that step, or else by its name."""
    if parent.digest and parent.step in catalog.saved_steps(run.checkpoints):
        return _digest(catalog.read_manifest(catalog.step_folder(run.checkpoints, parent.step))) == parent.digest
    if parent.loss is not None and run.metrics.exists():
        return (run.metrics_of(parent.step) or {}).get("loss") == parent.loss
    return run.root.name == Path(parent.run).name and not (run.root.exists() and Path(parent.run).exists())


@contextmanager
def owning_its_start(config: Config) -> Iterator[None]:
    """Make the checkpoint that a branch starts from its own, unless it has saved one. A refusal inside undoes that.

    The caller holds the run's folder.
    """
    folder = RunFolder(Path(config.run.dir))
    if catalog.saved_steps(folder.checkpoints):
        yield
        return
    if not (parent := parent_of(config)):
        yield
        _forget_parent(folder)  # that of an earlier try
        return
    is_new = folder.read_parent() != parent
    try:
        if is_new:
            _forget_parent(folder)
            _record_parent(folder, parent)
        elif not folder.parent_checkpoint.exists():
            _link_checkpoint(folder, parent)
        yield
    except InputError:
        if is_new:
            _forget_parent(folder, is_half_recorded=True)
        raise


@contextmanager
def owning_its_start_early(config: AnyConfig) -> Iterator[None]:
    """Do as `owning_its_start` does, before the wait of a queue or a search. This holds the run's folder itself."""
    folder = RunFolder(Path(config.run.dir))
    if not isinstance(config, Config) or not config.run.init_from or catalog.saved_steps(folder.checkpoints):
        yield
        return
    with hold_folder(folder.root, "trainer"), owning_its_start(config):
        yield


def _forget_parent(folder: RunFolder, is_half_recorded: bool = False) -> None:
    if folder.parent.exists() or is_half_recorded:
        folder.guard.unlink(missing_ok=True)
        shutil.rmtree(folder.from_hf, ignore_errors=True)
        folder.parent.unlink(missing_ok=True)
    shutil.rmtree(folder.parent_checkpoint, ignore_errors=True)


def _record_parent(folder: RunFolder, parent: Parent) -> None:
    """Take the parent's checkpoint, its guard's decisions, which also skip steps ahead, and its published settings."""
    source = RunFolder(Path(parent.run))
    _link_checkpoint(folder, parent)
    if source.guard.exists() and not parent.weights_only:
        write_atomically(folder.guard, source.guard.read_text())
    if source.from_hf.is_dir():
        shutil.copytree(source.from_hf, folder.from_hf, dirs_exist_ok=True)
    folder.write_parent(parent)


def _link_checkpoint(folder: RunFolder, parent: Parent) -> None:
    """Hard links take no time and no room. A checkpoint's files are never changed, so they are as good as a copy."""
    checkpoints = RunFolder(Path(parent.run)).checkpoints
    source = catalog.step_folder(checkpoints, catalog.chosen_step(checkpoints, parent.step))
    partial = folder.parent_checkpoint.with_name(".parent-checkpoint.partial")
    target = catalog.step_folder(partial, parent.step)
    try:
        shutil.rmtree(partial, ignore_errors=True)
        target.mkdir(parents=True)
        unlinked = [file for file in source.iterdir() if file.is_file() and not _try_to_link(file, target / file.name)]
        if unlinked:
            log.info("Copying %s, since it cannot be linked into %s.", source, folder.root)
        for file in unlinked:
            shutil.copy2(file, target)
        partial.rename(folder.parent_checkpoint)
    except OSError as error:
        raise InputError(f"Cannot keep {source} in {folder.root}: {describe_os_error(error)}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _try_to_link(file: Path, link: Path) -> bool:
    try:
        os.link(file.resolve(), link)
    except OSError:  # it is on another file system, or another user's
        return False
    return True
