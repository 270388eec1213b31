"""`run.init_from`: which checkpoint a branch starts from, and how the branch keeps a copy of it in its own folder."""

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
from shardsmith.checkpoint.identity import WEIGHT_FILES, content_identity
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.stages import outline
from shardsmith.config.stored import read_stored
from shardsmith.errors import InputError, describe_os_error
from shardsmith.files import write_atomically
from shardsmith.huggingface.hub import keep_settings
from shardsmith.locks import hold_folder
from shardsmith.run_folder import Parent, RunFolder, named_checkpoint

log = logging.getLogger(__name__)

# The keys whose values `optimizer.anneal_steps` replaces. `branching` refuses other values that come along with it.
SET_BY_ANNEALING = ("optimizer.lr", "optimizer.schedule", "train.steps")
_DIGEST_LENGTH = 16  # hexadecimal digits


def parent_of(config: Config) -> Parent | None:
    """Return a run's parent as it was first recorded, since that may have gone on, moved or been deleted since.

    The result is None for a run that is no branch. A run that has no matching record and no checkpoint yet gets its
    parent from `run.init_from`. Nothing is written here: `owning_its_start` makes the record.
    """
    folder = RunFolder(Path(config.run.dir))
    recorded = folder.read_parent()
    has_saved = bool(catalog.saved_steps(folder.checkpoints))
    if not config.run.init_from:
        return recorded if has_saved else None

    named_root, named_step = named_checkpoint(Path(config.run.init_from))
    named_run = RunFolder(named_root)
    if folder.root.resolve() == named_root or named_run.owns(folder.root.resolve()):
        raise config.blame("run.dir", "is that of run.init_from. Give the new run a folder of its own.")
    if recorded and named_step in (None, recorded.step) and recorded.weights_only == config.run.init_weights_only:
        has_own_start = has_saved or folder.parent_checkpoint.exists()
        if named_root == Path(recorded.run) or (has_own_start and _has_moved_to(named_run, recorded)):
            return recorded
    if has_saved:
        remedy = "Choose a new run.dir, or set run.init_from=null to go on from those."
        raise config.blame("run.init_from", f"is not where {folder.root} began, which has checkpoints. {remedy}")
    if catalog.is_average(named_root):
        return _read_export(named_root, config)
    return _read_parent(named_run, named_step, config)


def _read_export(export: Path, config: Config) -> Parent:
    """Describe an exported average as the parent of the branch with this config."""
    if not config.run.init_weights_only:
        raise config.blame("run.init_from", "is an export, which has only weights. Set run.init_weights_only=true.")
    newest_step = catalog.read_average_record(export)["averaged_steps"][-1]
    return Parent(run=str(export), step=newest_step, weights_only=True, digest=_export_digest(export), is_export=True)


def _export_digest(export: Path) -> str | None:
    """Return a digest of an export's weights, by which it is known at any path."""
    identity = content_identity(str(export), WEIGHT_FILES)
    return identity["digest"] if identity else None


def _read_parent(run: RunFolder, wanted_step: int | None, config: Config) -> Parent:
    """Describe `run` at the wanted step, or at its newest checkpoint, as the parent of the branch with this config."""
    step = catalog.chosen_step(run.checkpoints, wanted_step)
    if not step and (run.root / "config.json").is_file():
        remedy = "Name it in model.from_hf, or branch from a checkpoint, or from an export made with --average."
        raise config.blame("run.init_from", f"is a Hugging Face folder with no {catalog.AVERAGE_RECORD}. {remedy}")
    if not step:
        problem = "should be a run's folder that has a checkpoint, or one of its checkpoints/step-N."
        raise config.blame("run.init_from", f"{problem} A copied step-N goes in a folder named checkpoints.")
    manifest = catalog.read_manifest(catalog.step_folder(run.checkpoints, step))
    state = manifest["state"]
    metrics = run.metrics_of(step) or {}
    tokens = catalog.consumed_tokens(manifest)
    parent_outline = None
    if stored := read_stored(run):
        parent_outline = outline(stored, step, tokens) | {key: stored.value(key) for key in SET_BY_ANNEALING}
    return Parent(
        run=str(run.root),
        step=step,
        weights_only=config.run.init_weights_only,
        samples=state["consumed_samples"],
        tokens=tokens,
        lr=state.get("lr", metrics.get("lr", config.optimizer.lr)),
        outline=parent_outline,
        digest=_digest(manifest),
        loss=metrics.get("loss"),
    )


def _digest(manifest: dict[str, Any]) -> str:
    """Return a digest of a checkpoint's list of files, by which it is known at any path."""
    files = json.dumps(manifest["files"], sort_keys=True)
    return hashlib.sha256(files.encode()).hexdigest()[:_DIGEST_LENGTH]


def _has_moved_to(run: RunFolder, parent: Parent) -> bool:
    """Return whether `run` is the parent at another path, going by its checkpoint, or its loss, or else its name."""
    if parent.is_export and catalog.is_average(run.root):
        return _export_digest(run.root) == parent.digest
    if parent.digest and parent.step in catalog.saved_steps(run.checkpoints):
        manifest = catalog.read_manifest(catalog.step_folder(run.checkpoints, parent.step))
        return _digest(manifest) == parent.digest
    if parent.loss is not None and run.metrics.exists():
        metrics = run.metrics_of(parent.step) or {}
        return metrics.get("loss") == parent.loss
    recorded_root = Path(parent.run)
    return run.root.name == recorded_root.name and not (run.root.exists() and recorded_root.exists())


@contextmanager
def owning_its_start(config: Config) -> Iterator[None]:
    """Keep a branch's starting checkpoint in its own folder, unless it has saved one. A refusal inside undoes that.

    The branch then no longer depends on the parent, which may delete that checkpoint. A refusal is an `InputError` from
    the body of the `with`. The caller must have locked the run's folder, with `hold_folder`.
    """
    folder = RunFolder(Path(config.run.dir))
    if catalog.saved_steps(folder.checkpoints):
        yield
        return
    parent = parent_of(config)
    if not parent:
        yield
        _forget_parent(folder)  # an earlier try may have recorded one
        return
    is_new_parent = folder.read_parent() != parent
    try:
        if is_new_parent:
            _forget_parent(folder)
            _record_parent(folder, parent)
        elif not folder.parent_checkpoint.exists():
            _link_checkpoint(folder, parent)
        yield
    except InputError:
        if is_new_parent:
            _forget_parent(folder, is_half_recorded=True)
        raise


@contextmanager
def keeping_parent_checkpoint_early(config: AnyConfig) -> Iterator[None]:
    """Do as `owning_its_start` does, before the wait of a queue or a search. This holds the run's folder itself."""
    folder = RunFolder(Path(config.run.dir))
    if not isinstance(config, Config) or not config.run.init_from or catalog.saved_steps(folder.checkpoints):
        yield
        return
    with hold_folder(folder.root, "trainer"), owning_its_start(config):
        yield


def _forget_parent(folder: RunFolder, is_half_recorded: bool = False) -> None:
    """Remove what `_record_parent` put into a run's folder.

    The record of the parent is written last. `is_half_recorded` removes the other files even if that is missing.
    """
    if folder.parent.exists() or is_half_recorded:
        folder.guard.unlink(missing_ok=True)
        shutil.rmtree(folder.from_hf, ignore_errors=True)
        folder.parent.unlink(missing_ok=True)
    shutil.rmtree(folder.parent_checkpoint, ignore_errors=True)


def _record_parent(folder: RunFolder, parent: Parent) -> None:
    """Take the parent's checkpoint, its guard's decisions, which also skip steps ahead, and its published settings.

    The guard's file lists steps to skip, some of which may lie after the branching step. The published settings are the
    files of the Hugging Face model, if any, from which the parent started.
    """
    parent_run = RunFolder(Path(parent.run))
    _link_checkpoint(folder, parent)
    if parent_run.guard.exists() and not parent.weights_only:
        write_atomically(folder.guard, parent_run.guard.read_text())
    if parent.is_export:
        keep_settings(parent_run.root, folder.from_hf)
    elif parent_run.from_hf.is_dir():
        shutil.copytree(parent_run.from_hf, folder.from_hf, dirs_exist_ok=True)
    folder.write_parent(parent)


def _link_checkpoint(folder: RunFolder, parent: Parent) -> None:
    """Hard-link the parent's checkpoint or export into the branch's folder, and copy the files that cannot be linked.

    Links take no time and no room. A checkpoint's files are never changed, so links are as good as a copy.
    """
    source = Path(parent.run)
    if not parent.is_export:
        checkpoints = RunFolder(source).checkpoints
        source = catalog.step_folder(checkpoints, catalog.chosen_step(checkpoints, parent.step))
    partial = folder.parent_checkpoint.with_name(".parent-checkpoint.partial")
    target = catalog.step_folder(partial, parent.step)
    try:
        shutil.rmtree(partial, ignore_errors=True)
        target.mkdir(parents=True)
        to_copy = []
        for file in source.iterdir():
            if file.is_file() and not _try_to_link(file, target / file.name):
                to_copy.append(file)
        if to_copy:
            log.info("Copying %s, since it cannot be linked into %s.", source, folder.root)
        for file in to_copy:
            shutil.copy2(file, target)
        partial.rename(folder.parent_checkpoint)
    except OSError as error:
        raise InputError(f"Cannot keep {source} in {folder.root}: {describe_os_error(error)}.") from None
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _try_to_link(file: Path, link: Path) -> bool:
    """Make a hard link to `file`, and return whether that worked."""
    try:
        os.link(file.resolve(), link)
    except OSError:  # it is on another file system, or another user's
        return False
    return True
