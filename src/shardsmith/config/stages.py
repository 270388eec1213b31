"""A run's stages, each as a plain config. The same config without `data.stages` is a run of one stage."""

from typing import Any, NamedTuple

from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config, DataStage

# What a stage may set, and in which section.
SECTIONS = dict.fromkeys(["paths", "names", "weights", "seq_len"], "data") | {"global_batch": "train"}
SECTIONS |= {"rotary_base": "model", "rotary_scaling": "model"}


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


def _changed(config: Config, stage: DataStage) -> Config:
    given = {key: getattr(stage, key) for key in SECTIONS if getattr(stage, key) is not None}
    sections: dict[str, dict[str, Any]] = {"data": {}, "train": {}, "model": {}}
    if stage.paths:
        sections["data"] = {"names": None, "weights": None, "file_list": None}
    for key, value in given.items():
        sections[SECTIONS[key]][key] = value
    return config.updated(**sections)


def all_stages(config: Config) -> list[Stage]:
    """Also those that begin after `train.steps`. The last one has no end."""
    stages = [Stage(1, 10**18, 0, 0, config.updated(data={"stages": []}))]
    for number, given in enumerate(config.data.stages):
        before, changed = stages[-1], _changed(stages[-1].config, given)
        first, data = given.step or before.step_reaching(given.tokens or 0) + 1, changed.data
        if first <= before.first and (number or first < 1):
            raise config.blame("data.stages", f"is out of order: stage {number + 1} would begin at step {first:,}.")
        for key in [key for key in ("weights", "names") if len(getattr(data, key) or data.paths) != len(data.paths)]:
            raise config.blame("data.stages", f"should have {key} for {len(data.paths)} paths in stage {number + 1}.")
        after = Stage(first, before.last, before.samples_after(first - 1), before.tokens_after(first - 1), changed)
        stages[-1:] = [before._replace(last=first - 1), after] if first > 1 else [after]
    return stages


def stages_of(config: Config) -> list[Stage]:
    """Those that the run reaches."""
    steps = config.train.steps
    return [one._replace(last=min(one.last, steps)) for one in all_stages(config) if one.first <= steps]


def stage_at(config: Config, step: int) -> Stage:
    return next(one for one in all_stages(config) if step <= one.last)


def steps_reaching(config: Config, tokens: int) -> int:
    return next(step for one in all_stages(config) if (step := one.step_reaching(tokens)) <= one.last)


def as_whole(staged: Config, whole: Config) -> Config:
    """With what has been worked out for one stage, and again with all stages."""
    sections: dict[str, dict[str, Any]] = {"data": {}, "train": {}, "model": {}}
    for key, section in (SECTIONS | {"stages": "data", "file_list": "data"}).items():
        sections[section][key] = whole.value(f"{section}.{key}")
    return staged.updated(**sections) if whole.data.stages else staged
