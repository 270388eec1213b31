"""`run.init_from`: a new run that starts from another's checkpoint."""

import re
import shutil
from pathlib import Path

from shardsmith.checkpoint import catalog
from shardsmith.config.layout import KEYS
from shardsmith.config.settings import Config
from shardsmith.config.stages import SECTIONS, all_stages, changed_in_vain, from_step, outline, steps_reaching
from shardsmith.config.stored import read_stored
from shardsmith.files import write_atomically
from shardsmith.run_folder import Parent, RunFolder

_SET_BY_ANNEALING = ("optimizer.lr", "optimizer.schedule", "train.steps")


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
        problem = "should be a run's folder that has a checkpoint, or one of its checkpoints/step-N."
        raise config.blame("run.init_from", f"{problem} A copied step-N goes in a folder named checkpoints.")
    manifest = catalog.read_manifest(catalog.step_folder(RunFolder(run).checkpoints, step))
    state, line = manifest["state"], RunFolder(run).metrics_of(step) or {}
    lr = state.get("lr", line.get("lr", config.optimizer.lr))
    tokens, stored = catalog.consumed_tokens(manifest), read_stored(RunFolder(run))
    had = outline(stored, step, tokens) | {key: stored.value(key) for key in _SET_BY_ANNEALING} if stored else None
    return Parent(str(run), step, config.run.init_weights_only, state["consumed_samples"], tokens, lr, had)


def _going_on(config: Config, parent: Parent) -> Config:
    """What is given along with `run.init_from`, or differs from the parent's config, holds over the stages so far."""
    now, origins = outline(config, parent.step, parent.tokens), config._origins

    def is_given(key: str) -> bool:
        inherited = origins.get("data.stages") if now["stages"] else None
        return origins.get(key) == origins.get("run.init_from") and origins.get(key) not in (None, inherited)

    given = {key for key, section in SECTIONS.items() if is_given(f"{section}.{key}")}
    before = parent.outline or now
    branch = from_step(config, parent.step, parent.tokens, given | changed_in_vain(now, before))
    is_resized = (branch.data.seq_len, branch.train.global_batch) != (before["seq_len"], before["global_batch"])
    branch._layout_yields = is_resized and not any(is_given(f"layout.{key}") for key in KEYS)
    if config._tokens and not config.train.rampup_batch:
        steps = steps_reaching(all_stages(branch, parent.step, parent.tokens), config._tokens)
        return branch.updated(train={"steps": steps})
    return branch


def _refuse_overruled(given: Config, annealed: Config, parent: Parent) -> None:
    """A key that comes along with `optimizer.anneal_steps`, and is not the parent's, would be lost."""
    for key in _SET_BY_ANNEALING:
        is_along = key in given._origins and given._origins[key] == given._origins.get("optimizer.anneal_steps")
        if is_along and given.value(key) not in (
            annealed.value(key),
            (parent.outline or {}).get(key, given.value(key)),
        ):
            raise given.blame(key, f"cannot go with optimizer.anneal_steps, which makes it {annealed.value(key)}.")


def as_branch(config: Config) -> Config:
    """With its parent's step pinned, the stages so far folded in, and `optimizer.anneal_steps` as a schedule."""
    parent, steps = parent_of(config), config.optimizer.anneal_steps
    if config.run.init_weights_only and not parent:
        raise config.blame("run.init_weights_only", "needs run.init_from.")
    if steps and (not parent or parent.weights_only):
        problem = "counts from a parent's step, so it needs run.init_from, without run.init_weights_only."
        raise config.blame("optimizer.anneal_steps", problem)
    if not parent:
        return config
    config = config.updated(
        run={"init_from": str(catalog.step_folder(RunFolder(Path(parent.run)).checkpoints, parent.step))}
    )
    if parent.weights_only:
        return config
    config = _going_on(config, parent)
    if steps:
        schedule = {"schedule": "wsd", "decay_start": parent.step, "decay_steps": None, "warmup_steps": 0}
        rates = {"lr": parent.lr, "min_lr": min(parent.lr, config.optimizer.min_lr), "anneal_steps": None}
        given, config = config, config.updated(optimizer=schedule | rates, train={"steps": parent.step + steps})
        _refuse_overruled(given, config, parent)
    config._tokens = None
    if config.train.steps <= parent.step:
        raise config.blame(
            "train.steps", f"counts from the parent's beginning, and that is at step {parent.step:,}. Raise it."
        )
    return config


def record_parent(folder: RunFolder, parent: Parent | None) -> None:
    """For a run with no checkpoint yet. What an earlier try took from another parent is removed.

    It takes the parent's guard's decisions, which also skip steps ahead, and the settings of a published model.
    """
    if (recorded := folder.read_parent()) and recorded != parent:
        folder.guard.unlink(missing_ok=True)
        shutil.rmtree(folder.from_hf, ignore_errors=True)
        folder.parent.unlink()
    if not parent:
        return
    source = RunFolder(Path(parent.run))
    if source.guard.exists() and not parent.weights_only:
        write_atomically(folder.guard, source.guard.read_text())
    if source.from_hf.is_dir():
        shutil.copytree(source.from_hf, folder.from_hf, dirs_exist_ok=True)
    folder.write_parent(parent)
