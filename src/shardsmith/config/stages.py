"""A run's stages, each as a plain config. The same config without `data.stages` is a run of one stage."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from shardsmith.config.consumed import Consumed, History
from shardsmith.config.layout import KEYS
from shardsmith.config.names import free_name, names_of
from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config, DataStage

# What a stage may set, and in which section.
SECTIONS = dict.fromkeys(["paths", "names", "weights", "seq_len"], "data") | {"global_batch": "train"}
SECTIONS |= {"rotary_base": "model", "rotary_scaling": "model"}
_MIX = ("paths", "names", "weights")
_NO_END = 10**18


class Stage(NamedTuple):
    first: int  # step
    last: int
    known: Consumed  # by a step that is one of this stage, or the one before it. Its other counts follow from these
    config: Config  # with no stages of its own. `train.steps` is still the whole run's
    tokens: int | None = None  # at which it begins, unless it begins at a step

    def samples_after(self, step: int) -> int:
        """Count the samples that the run has consumed after one of this stage's steps."""
        rampup = Rampup.of(self.config.train)
        if step < self.known.step:
            return self.known.samples - (rampup.samples_after(self.known.step) - rampup.samples_after(step))
        return rampup.samples_after(step - self.known.step, self.known.samples)

    def tokens_after(self, step: int) -> int:
        return self.known.tokens + (self.samples_after(step) - self.known.samples) * self.config.data.seq_len

    def step_reaching(self, tokens: int) -> int:
        """Find the step by which the run has had so many tokens, were this stage to go on for ever."""
        samples = -(-(tokens - self.known.tokens) // self.config.data.seq_len)
        if samples <= 0:
            return self.known.step
        return self.known.step + Rampup.of(self.config.train).steps_within(samples - 1, self.known.samples) + 1


def _with(config: Config, values: dict[str, Any]) -> Config:
    sections: dict[str, dict[str, Any]] = {"data": {}, "train": {}, "model": {}}
    for key, value in values.items():
        sections[SECTIONS.get(key, "data")][key] = value
    return config.updated(**sections)


def _values(config: Config, keys: Collection[str]) -> dict[str, Any]:
    return {key: config.value(f"{SECTIONS.get(key, 'data')}.{key}") for key in keys}


def with_layout_for(config: Config, sizes: tuple[int, int]) -> Config:
    """Note that a config's layout was meant for these sizes, unless it already says which.

    What the planner chose for them is dropped, since it can choose again. The user's keys and a tuned layout stay.
    """
    if config.tune.layout_sizes or sizes == config.sizes:
        return config
    chosen = [key for key in config.tune.chosen if key in KEYS]
    return config.updated(layout=dict.fromkeys(chosen), tune={"chosen": [], "layout_sizes": sizes})


def _staged(config: Config, given: list[DataStage]) -> list[Config]:
    """Return the config before the first of these stages, and in each. A path keeps the name and weight it last had."""
    configs = [_with(config, {"stages": []})]
    known: dict[str, dict[str, Any]] = {"names": {}, "weights": {}}
    for number, stage in enumerate(given, 1):
        data, values = configs[-1].data, {key: value for key, value in stage if key in SECTIONS and value is not None}
        for key, by_path in known.items():
            by_path |= dict(zip(data.paths, getattr(data, key) or [], strict=False))
        if paths := stage.paths:
            names = _names_beside(known["names"], paths) if known["names"] else None
            weights = [known["weights"].get(path) for path in paths] if data.weights and paths[1:] else None
            if weights and not stage.weights and (None in weights or not any(weights)):
                raise config.blame("data.stages", f"needs weights for the paths of stage {number}, as before it.")
            values = {"names": names, "weights": weights, "file_list": None} | values
        configs.append(changed := _with(configs[-1], values))
        count = len(changed.data.paths)
        for key in [key for key in known if len(getattr(changed.data, key) or range(count)) != count]:
            raise config.blame("data.stages", f"should have {key} for {count} paths in stage {number}.")
    return [with_layout_for(one, config.sizes) for one in configs]


def _names_beside(known: dict[str, str], paths: list[str]) -> list[str]:
    """Name a stage's paths: as they are `known`, or else by a default that no other path has had."""
    taken = set(known.values())
    defaults = zip(paths, names_of(paths), strict=True)
    return [known.get(path) or free_name(default, path, taken) for path, default in defaults]


def all_stages(config: Config, refuses_disorder: bool = False) -> list[Stage]:
    """Return a run's stages, also those that begin after `train.steps`. The last has no end.

    Tokens are counted on from the config's history. Until that is known, stages may only seem to be out of order.
    """
    consumed, stage_steps = config._history.consumed, dict(config._history.stage_steps)

    def from_checkpoint(stage: Stage) -> Stage:
        return stage._replace(known=consumed) if stage.known.step < consumed.step else stage

    first_config, *configs = _staged(config, config.data.stages)
    stages = [Stage(first=1, last=_NO_END, known=Consumed(), config=first_config)]
    for number, (given, changed) in enumerate(zip(config.data.stages, configs, strict=True), 1):
        before = stages.pop()
        first = given.step or stage_steps.get(given.tokens or 0)
        if first is None or first > consumed.step:
            before = from_checkpoint(before)
        if first is None:
            first = before.step_reaching(given.tokens or 0) + 1
        is_early = first < before.first or (first == before.first and number > 1)
        if is_early and refuses_disorder:
            raise config.blame("data.stages", f"is out of order: stage {number} would begin at step {first:,}.")
        first = max(first, before.first)
        if first > before.first:
            stages.append(before._replace(last=first - 1))
        known = Consumed(step=first - 1, samples=before.samples_after(first - 1), tokens=before.tokens_after(first - 1))
        stages.append(Stage(first=first, last=_NO_END, known=known, config=changed, tokens=given.tokens))
    return [*stages[:-1], from_checkpoint(stages[-1])]


def stages_of(config: Config, after: int = 0) -> list[Stage]:
    """Return the stages that the run reaches. With `after`, they have only their steps past that one."""
    steps = config.train.steps
    reached = [one for one in all_stages(config) if one.last > after and one.first <= steps]
    return [one._replace(first=max(one.first, after + 1), last=min(one.last, steps)) for one in reached]


def stage_at(config: Config, step: int) -> Stage:
    return next(one for one in all_stages(config) if step <= one.last)


def stage_steps(config: Config, step: int) -> tuple[tuple[int, int], ...]:
    """Return `History.stage_steps` as it is at this step."""
    return tuple((one.tokens, one.first) for one in all_stages(config) if one.tokens and one.first <= step)


def with_token_budget(config: Config, tokens: int) -> Config:
    """Set `train.steps` to the step by which the run has had so many tokens."""
    ahead = [one for one in all_stages(config) if one.last >= config._history.consumed.step]
    steps = next(step for one in ahead if (step := one.step_reaching(tokens)) <= one.last)
    return config.updated(train={"steps": steps, "tokens": None}, run={"token_budget": (tokens, steps)})


def counted_from(config: Config, history: History) -> Config:
    """Count a config's tokens on from a run's history: those at which its stages begin, and those at which it ends."""
    config = config.model_copy()
    config._history = history
    if config.data.stages:
        all_stages(config, refuses_disorder=True)
    tokens, steps = config.run.token_budget or (0, 0)
    if steps != config.train.steps:
        return config.updated(run={"token_budget": None})
    return with_token_budget(config, tokens)


def as_whole(staged: Config, whole: Config) -> Config:
    """With what has been worked out for one stage, and again with all stages."""
    return _with(staged, _values(whole, [*SECTIONS, "stages", "file_list"])) if whole.data.stages else staged


def begun_after(config: Config, step: int, tokens: int) -> list[DataStage]:
    """Return the stages that have begun by the step that follows this one, when the run has had so many tokens."""
    return [one for one in config.data.stages if (one.step <= step + 1 if one.step else (one.tokens or 0) <= tokens)]


def outline(config: Config, step: int, tokens: int) -> dict[str, Any]:
    """What a stage could change, and the `stages` that have begun, as JSON that is the same from any folder."""

    def plain(values: dict[str, Any]) -> dict[str, Any]:
        paths = [os.path.realpath(Path(path).expanduser()) for path in values["paths"] or []]
        return dict(to_jsonable_python(values | {"paths": paths}))

    return plain(_values(config, SECTIONS)) | {
        "stages": [plain(dict(one)) for one in begun_after(config, step, tokens)]
    }


def changed_in_vain(now: dict[str, Any], had: dict[str, Any]) -> set[str]:
    """Of two outlines: the keys that differ, though the same stages have since replaced them."""
    if not (stages := had["stages"]) or now["stages"][: len(stages)] != stages:
        return set()
    replaced = {key for stage in stages for key in SECTIONS if stage[key] or (stage["paths"] and key in _MIX)}
    return {key for key in replaced if now[key] not in (None, had[key])}


def from_step(config: Config, step: int, tokens: int, restated: Collection[str]) -> Config:
    """For a run that starts after `step`: the stages that have begun are folded in.

    The `restated` keys keep the config's own values, whatever those stages say.
    """
    begun = begun_after(config, step, tokens)
    now, keys = _staged(config, begun)[-1], set(restated)
    if now.data.paths != config.data.paths and (of_mix := keys & set(_MIX)):
        if "paths" not in keys:
            problem = f"is for data.paths, but by step {step + 1:,} a stage has other paths. Give data.paths with it."
            raise config.blame(f"data.{min(of_mix)}", problem)
        keys |= {*_MIX, "file_list"}
    return _with(now, _values(config, keys) | {"stages": config.data.stages[len(begun) :]})
