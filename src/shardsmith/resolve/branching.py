"""The config of a branch, which goes on from its parent's step with its parent's counts."""

from pathlib import Path

from shardsmith.checkpoint import catalog
from shardsmith.config.consumed import Consumed, History
from shardsmith.config.layout import KEYS
from shardsmith.config.settings import Config
from shardsmith.config.stages import SECTIONS, changed_in_vain, counted_from, from_step, outline, with_layout_for
from shardsmith.resolve.parents import SET_BY_ANNEALING, parent_of
from shardsmith.run_folder import Parent, RunFolder


def _going_on(config: Config, parent: Parent) -> Config:
    """What is given along with `run.init_from`, or differs from the parent's config, holds over the stages so far."""
    now, origins = outline(config, parent.step, parent.tokens), config._origins

    def is_given(key: str) -> bool:
        inherited = origins.get("data.stages") if now["stages"] else None
        return origins.get(key) == origins.get("run.init_from") and origins.get(key) not in (None, inherited)

    given = {key for key, section in SECTIONS.items() if is_given(f"{section}.{key}")}
    before = parent.outline or now
    branch = from_step(config, parent.step, parent.tokens, given | changed_in_vain(now, before))
    # The copy that a queued job reads has every key, and says itself whether its layout is for other sizes.
    says_its_sizes = config.tune.layout_sizes and is_given("tune.layout_sizes")
    if any(is_given(f"layout.{key}") for key in KEYS) and not says_its_sizes:
        branch = branch.updated(tune={"layout_sizes": None})
    else:
        branch = with_layout_for(branch, (before["seq_len"], before["global_batch"]))
    return counted_from(branch, History(Consumed(step=parent.step, samples=parent.samples, tokens=parent.tokens)))


def _refuse_overruled(given: Config, annealed: Config, parent: Parent) -> None:
    """A key that comes along with `optimizer.anneal_steps`, and is not the parent's, would be lost."""
    for key in SET_BY_ANNEALING:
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
        given = config
        config = config.updated(
            optimizer=schedule | rates, train={"steps": parent.step + steps}, run={"token_budget": None}
        )
        _refuse_overruled(given, config, parent)
    if config.train.steps <= parent.step:
        raise config.blame(
            "train.steps", f"counts from the parent's beginning, and that is at step {parent.step:,}. Raise it."
        )
    return config
