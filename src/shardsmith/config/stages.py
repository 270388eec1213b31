"""A run's stages, each as a plain config. The same config without `data.stages` is a run of one stage."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from shardsmith.config.names import names_of
from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config, DataStage

# What a stage may set, and in which section.
SECTIONS = dict.fromkeys(["paths", "names", "weights", "seq_len"], "data") | {"global_batch": "train"}
SECTIONS |= {"rotary_base": "model", "rotary_scaling": "model"}
_MIX, _SIZES = ("paths", "names", "weights"), ("seq_len", "global_batch")


class Stage(NamedTuple):
    first: int  # step
    last: int
    samples_before: int
    tokens_before: int
    config: Config  # with no stages of its own. `train.steps` is still the whole run's

    def samples_after(self, step: int) -> int:
        """Consumed by then, counting the earlier stages'."""
        return self.samples_before + Rampup.of(self.config.train).samples_after(step - self.first + 1)

    def tokens_after(self, step: int) -> int:
        return self.tokens_before + (self.samples_after(step) - self.samples_before) * self.config.data.seq_len

    def step_reaching(self, tokens: int) -> int:
        """Were it to go on for ever."""
        samples = -(-(tokens - self.tokens_before) // self.config.data.seq_len)
        return self.first + Rampup.of(self.config.train).steps_within(samples - 1) if samples > 0 else self.first - 1


def _with(config: Config, values: dict[str, Any]) -> Config:
    sections: dict[str, dict[str, Any]] = {"data": {}, "train": {}, "model": {}}
    for key, value in values.items():
        sections[SECTIONS.get(key, "data")][key] = value
    return config.updated(**sections)


def _values(config: Config, keys: Collection[str]) -> dict[str, Any]:
    return {key: config.value(f"{SECTIONS.get(key, 'data')}.{key}") for key in keys}


def has_other_sizes(one: Config, other: Config) -> bool:
    return _values(one, _SIZES) != _values(other, _SIZES)


def _staged(config: Config, given: list[DataStage]) -> list[Config]:
    """The config before the first of these, and in each. A path keeps the name and the weight that it last had."""
    configs = [_with(config, {"stages": []})]
    known: dict[str, dict[str, Any]] = {"names": {}, "weights": {}}
    for number, stage in enumerate(given, 1):
        data, values = configs[-1].data, {key: value for key, value in stage if key in SECTIONS and value is not None}
        for key, by_path in known.items():
            by_path |= dict(zip(data.paths, getattr(data, key) or [], strict=False))
        if paths := stage.paths:
            names = [known["names"].get(path, name) for path, name in zip(paths, names_of(paths), strict=True)]
            weights = [known["weights"].get(path) for path in paths] if data.weights and paths[1:] else None
            if weights and not stage.weights and (None in weights or not any(weights)):
                raise config.blame("data.stages", f"needs weights for the paths of stage {number}, as before it.")
            values = {"names": names if known["names"] else None, "weights": weights, "file_list": None} | values
        configs.append(changed := _with(configs[-1], values))
        changed._layout_yields = config._layout_yields or has_other_sizes(changed, config)
        count = len(changed.data.paths)
        for key in [key for key in known if len(getattr(changed.data, key) or range(count)) != count]:
            raise config.blame("data.stages", f"should have {key} for {count} paths in stage {number}.")
    return configs


def all_stages(config: Config, step: int = 0, tokens: int = 0) -> list[Stage]:
    """Also those that begin after `train.steps`. The last has no end. The first follows `step` and `tokens`."""
    first_config, *configs = _staged(config, config.data.stages)
    stages = [Stage(step + 1, 10**18, 0, tokens, first_config)]
    for number, (given, changed) in enumerate(zip(config.data.stages, configs, strict=True)):
        first = given.step or stages[-1].step_reaching(given.tokens or 0) + 1
        if first < (before := stages[-1]).first + bool(number):
            raise config.blame("data.stages", f"is out of order: stage {number + 1} would begin at step {first:,}.")
        after = Stage(first, before.last, before.samples_after(first - 1), before.tokens_after(first - 1), changed)
        stages[-1:] = [before._replace(last=first - 1), after] if first > before.first else [after]
    return stages


def stages_of(config: Config, after: int = 0) -> list[Stage]:
    """Those that the run reaches. With `after`, only their steps past that one, counted as a run of their own."""
    steps = config.train.steps
    return [one._replace(last=min(one.last, steps)) for one in all_stages(config, after) if one.first <= steps]


def stage_at(config: Config, step: int) -> Stage:
    return next(one for one in all_stages(config) if step <= one.last)


def steps_reaching(stages: list[Stage], tokens: int) -> int:
    return next(step for one in stages if (step := one.step_reaching(tokens)) <= one.last)


def as_whole(staged: Config, whole: Config) -> Config:
    """With what has been worked out for one stage, and again with all stages."""
    return _with(staged, _values(whole, [*SECTIONS, "stages", "file_list"])) if whole.data.stages else staged


def begun_after(config: Config, step: int, tokens: int) -> list[DataStage]:
    """By the step that follows this one, when the run has had so many tokens."""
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
    """For a run that starts after `step`: the stages that have begun are folded in, and the rest have their steps.

    The `restated` keys keep the config's own values, whatever those stages say.
    """
    begun = begun_after(config, step, tokens)
    now, keys = _staged(config, begun)[-1], set(restated)
    if now.data.paths != config.data.paths and (of_mix := keys & set(_MIX)):
        if "paths" not in keys:
            problem = f"is for data.paths, but by step {step + 1:,} a stage has other paths. Give data.paths with it."
            raise config.blame(f"data.{min(of_mix)}", problem)
        keys |= {*_MIX, "file_list"}
    now = _with(now, _values(config, keys) | {"stages": config.data.stages[len(begun) :]})
    firsts = [one.first for one in all_stages(now, step, tokens)][-len(now.data.stages) :]
    later = [
        one.model_copy(update={"step": at, "tokens": None}) for one, at in zip(now.data.stages, firsts, strict=False)
    ]
    return _with(now, {"stages": later})
