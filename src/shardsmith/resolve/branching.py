"""The config of a branch: a run that goes on from a step of its parent, with the parent's counts.

A run's *counts* are the steps, samples and tokens that it has consumed. To *fold in* a stage is to write what it sets
into the config's own sections. An *outline* (`config/stages.py`) is the values of the keys that a stage could change,
with the stages that have begun. A key's *origin* is where its value came from, such as a file.
"""

from pathlib import Path

from shardsmith.checkpoint import catalog
from shardsmith.config.consumed import Consumed, History
from shardsmith.config.layout import KEYS
from shardsmith.config.settings import Config
from shardsmith.config.stages import SECTIONS, counted_from, from_step, outline, superseded_changes, with_layout_for
from shardsmith.resolve.parents import SET_BY_ANNEALING, parent_of
from shardsmith.run_folder import Parent, RunFolder


def as_branch(config: Config) -> Config:
    """Return the config as it goes on from its parent. A config without a parent is returned as it is.

    The parent's step is pinned in `run.init_from`, the stages up to that step are folded in, and
    `optimizer.anneal_steps` becomes a schedule.
    """
    parent = parent_of(config)
    anneal_steps = config.optimizer.anneal_steps
    if config.run.init_weights_only and not parent:
        raise config.blame("run.init_weights_only", "needs run.init_from.")
    if anneal_steps and (not parent or parent.weights_only):
        problem = "counts from a parent's step, so it needs run.init_from, without run.init_weights_only."
        raise config.blame("optimizer.anneal_steps", problem)
    if not parent:
        return config
    if parent.is_export:
        return config.updated(run={"init_from": parent.run})

    checkpoint = catalog.step_folder(RunFolder(Path(parent.run)).checkpoints, parent.step)
    config = config.updated(run={"init_from": str(checkpoint)})
    if parent.weights_only:
        return config

    config = _from_parents_step(config, parent)
    if anneal_steps:
        config = _annealed(config, parent, anneal_steps)
    if config.train.steps <= parent.step and not config.run.epoch_budget:
        problem = f"counts from the parent's beginning, and that is at step {parent.step:,}. Raise it."
        raise config.blame("train.steps", problem)
    return config


def _from_parents_step(config: Config, parent: Parent) -> Config:
    """Fold the stages up to the parent's step into the config, and count samples and tokens on from there.

    A setting wins over those stages if it is given along with `run.init_from`, or differs from the parent's config.
    """
    origins = config._origins
    branch_outline = outline(config, parent.step, parent.tokens)
    parent_outline = parent.outline or branch_outline
    origin_of_stages = origins.get("data.stages") if branch_outline["stages"] else None

    def is_given_for_branch(key: str) -> bool:
        """Say whether a key has the same origin as `run.init_from`, and that is not also the origin of the stages."""
        origin = origins.get(key)
        return origin == origins.get("run.init_from") and origin not in (None, origin_of_stages)

    winning_keys = {key for key, section in SECTIONS.items() if is_given_for_branch(f"{section}.{key}")}
    winning_keys |= superseded_changes(branch_outline, parent_outline)
    branch = from_step(config, parent.step, parent.tokens, winning_keys)

    gives_layout = any(is_given_for_branch(f"layout.{key}") for key in KEYS)
    # The copy that a queued job reads has every key, and says itself whether its layout is for other sizes.
    gives_layout_sizes = config.tune.layout_sizes and is_given_for_branch("tune.layout_sizes")
    if gives_layout and not gives_layout_sizes:
        branch = branch.updated(tune={"layout_sizes": None})
    else:
        branch = with_layout_for(branch, (parent_outline["seq_len"], parent_outline["global_batch"]))

    consumed = Consumed(step=parent.step, samples=parent.samples, tokens=parent.tokens)
    return counted_from(branch, History(consumed=consumed))


def _annealed(config: Config, parent: Parent, anneal_steps: int) -> Config:
    """Return the config with a learning rate that decays from the parent's over `anneal_steps`, where the run ends."""
    # The schedule is warmup, stable, decay, here with no warmup and a decay that begins at once.
    annealed = config.updated(
        optimizer={
            "schedule": "wsd",
            "decay_start": parent.step,
            "decay_steps": None,
            "warmup_steps": 0,
            "lr": parent.lr,
            "min_lr": min(parent.lr, config.optimizer.min_lr),
            "anneal_steps": None,
        },
        train={"steps": parent.step + anneal_steps},
        run={"token_budget": None, "epoch_budget": None},
    )
    _refuse_overruled_settings(config, annealed, parent)
    return annealed


def _refuse_overruled_settings(config: Config, annealed: Config, parent: Parent) -> None:
    """Refuse a value that annealing would replace, if it comes with `optimizer.anneal_steps` and isn't the parent's."""
    origins = config._origins
    parent_outline = parent.outline or {}
    if config.run.epoch_budget and origins.get("train.epochs", "") == origins.get("optimizer.anneal_steps"):
        raise config.blame("optimizer.anneal_steps", "sets the run's length, so it cannot go with train.epochs.")
    for key in SET_BY_ANNEALING:
        value = config.value(key)
        comes_with_annealing = key in origins and origins[key] == origins.get("optimizer.anneal_steps")
        is_inherited = value == parent_outline.get(key, value)
        if comes_with_annealing and not is_inherited and value != annealed.value(key):
            raise config.blame(key, f"cannot go with optimizer.anneal_steps, which makes it {annealed.value(key)}.")
