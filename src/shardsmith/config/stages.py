"""A run's stages, each as a plain config. The same config without `data.stages` is a run of one stage.

A stage here is a span of steps, and has nothing to do with a pipeline. A `DataStage` is an entry as the user wrote it,
and a `Stage` is that entry worked out, with its steps and its whole config. The steps before the first entry are a
`Stage` too. `all_stages` works them all out; `stages_of` and `stage_at` select from its result.
"""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from shardsmith.config.consumed import Consumed, History
from shardsmith.config.layout import KEYS
from shardsmith.config.names import free_name, names_of
from shardsmith.config.rampup import Rampup
from shardsmith.config.settings import Config, DataSettings, DataStage

# What a stage may set, and in which section.
SECTIONS = {
    "paths": "data",
    "names": "data",
    "weights": "data",
    "seq_len": "data",
    "global_batch": "train",
    "rotary_base": "model",
    "rotary_scaling": "model",
}
_MIX = ("paths", "names", "weights")  # the mix: which sources are trained on, and in what proportions
_NO_END = 10**18  # as a stage's last step, which no run reaches


class Stage(NamedTuple):
    """A stretch of steps over which a run's data, sizes and rotary settings stay the same."""

    first: int  # its first step, counted from 1
    last: int  # its last step, inclusive
    known: Consumed  # the counts after one of this stage's steps, or the step before it; the others follow from them
    config: Config  # with no stages of its own. `train.steps` is still the whole run's
    tokens: int | None = None  # at which it begins, unless it begins at a step

    def samples_after(self, step: int) -> int:
        """Count the samples that the run has consumed after one of this stage's steps."""
        rampup = Rampup.of(self.config.train)
        if step < self.known.step:
            return self.known.samples - (rampup.samples_after(self.known.step) - rampup.samples_after(step))
        return rampup.samples_after(step - self.known.step, self.known.samples)

    def tokens_after(self, step: int) -> int:
        """Count the tokens that the run has consumed after one of this stage's steps."""
        return self.known.tokens + (self.samples_after(step) - self.known.samples) * self.config.data.seq_len

    def step_reaching(self, tokens: int) -> int:
        """Find the step by which the run has had so many tokens, were this stage to go on for ever."""
        samples = -(-(tokens - self.known.tokens) // self.config.data.seq_len)
        if samples <= 0:
            return self.known.step
        return self.known.step + Rampup.of(self.config.train).steps_within(samples - 1, self.known.samples) + 1


def _with(config: Config, values: dict[str, Any]) -> Config:
    """Return a config with some of a stage's keys replaced. A key that `SECTIONS` lacks is one of `data`."""
    sections: dict[str, dict[str, Any]] = {"data": {}, "train": {}, "model": {}}
    for key, value in values.items():
        sections[SECTIONS.get(key, "data")][key] = value
    return config.updated(**sections)


def _values(config: Config, keys: Collection[str]) -> dict[str, Any]:
    """Return a config's values for some of a stage's keys."""
    return {key: config.value(f"{SECTIONS.get(key, 'data')}.{key}") for key in keys}


def with_layout_for(config: Config, sizes: tuple[int, int]) -> Config:
    """Note that a config's layout was meant for these sizes, unless it already says which.

    What the planner chose for them is dropped, since it can choose again. The user's keys and a tuned layout stay.
    """
    if config.tune.layout_sizes or sizes == config.sizes:
        return config
    chosen = [key for key in config.tune.chosen if key in KEYS]
    return config.updated(layout=dict.fromkeys(chosen), tune={"chosen": [], "layout_sizes": sizes})


def _staged(config: Config, stages: list[DataStage]) -> list[Config]:
    """Return the config before the first of these stages, and in each. A path keeps the name and weight it last had."""
    configs = [_with(config, {"stages": []})]
    known_names: dict[str, str] = {}
    known_weights: dict[str, float] = {}
    for number, stage in enumerate(stages, 1):
        data = configs[-1].data
        known_names.update(zip(data.paths, data.names or [], strict=False))
        known_weights.update(zip(data.paths, data.weights or [], strict=False))
        values = {key: value for key, value in stage if key in SECTIONS and value is not None}
        if stage.paths:
            names = _names_beside(known_names, stage.paths) if known_names else None
            weights = None
            if data.weights and len(stage.paths) > 1 and not stage.weights:
                weights = _inherited_weights(config, number, stage.paths, known_weights)
            values = {"names": names, "weights": weights, "file_list": None} | values
        configs.append(_with(configs[-1], values))
        _check_one_per_path(config, number, configs[-1].data)
    return [with_layout_for(staged, config.sizes) for staged in configs]


def _inherited_weights(config: Config, number: int, paths: list[str], known: dict[str, float]) -> list[float | None]:
    """Return the weights that a stage's paths last had. Refuse the stage if a path has had none, or all have 0."""
    weights = [known.get(path) for path in paths]
    if None in weights or not any(weights):
        raise config.blame("data.stages", f"needs weights for the paths of stage {number}, as before it.")
    return weights


def _check_one_per_path(config: Config, number: int, data: DataSettings) -> None:
    """Refuse a stage whose names or weights are not as many as its paths."""
    for key, values in (("names", data.names), ("weights", data.weights)):
        if values and len(values) != len(data.paths):
            raise config.blame("data.stages", f"should have {key} for {len(data.paths)} paths in stage {number}.")


def _names_beside(known: dict[str, str], paths: list[str]) -> list[str]:
    """Name a stage's paths: as they are `known`, or else by a default that no other path has had."""
    taken = set(known.values())
    defaults = zip(paths, names_of(paths), strict=True)
    return [known.get(path) or free_name(default, path, taken) for path, default in defaults]


def all_stages(config: Config, refuses_disorder: bool = False) -> list[Stage]:
    """Return a run's stages, also those that begin after `train.steps`. The last has no end.

    Tokens are counted on from the config's history, which says what the run had consumed by its checkpoint. Until that
    is known, stages may only seem to be out of order. So only `refuses_disorder` makes that an error. Otherwise a stage
    that would begin too early begins where the one before it does, and takes its place.
    """
    consumed = config._history.consumed
    step_by_tokens = dict(config._history.stage_steps)

    def from_checkpoint(stage: Stage) -> Stage:
        """Count a stage's samples and tokens from the checkpoint, if that is later than what the stage knows."""
        return stage._replace(known=consumed) if stage.known.step < consumed.step else stage

    first_config, *configs = _staged(config, config.data.stages)
    stages = [Stage(first=1, last=_NO_END, known=Consumed(), config=first_config)]
    for number, (entry, changed) in enumerate(zip(config.data.stages, configs, strict=True), 1):
        before = stages.pop()
        # This is None for a stage that begins at a count of tokens which the run has not reached yet.
        first = entry.step or step_by_tokens.get(entry.tokens or 0)
        if first is None or first > consumed.step:
            before = from_checkpoint(before)
        if first is None:
            first = before.step_reaching(entry.tokens or 0) + 1
        is_early = first < before.first or (first == before.first and number > 1)
        if is_early and refuses_disorder:
            raise config.blame("data.stages", f"is out of order: stage {number} would begin at step {first:,}.")
        first = max(first, before.first)
        if first > before.first:
            stages.append(before._replace(last=first - 1))
        known = Consumed(step=first - 1, samples=before.samples_after(first - 1), tokens=before.tokens_after(first - 1))
        stages.append(Stage(first=first, last=_NO_END, known=known, config=changed, tokens=entry.tokens))
    return [*stages[:-1], from_checkpoint(stages[-1])]


def stages_of(config: Config, after: int = 0) -> list[Stage]:
    """Return the stages that the run reaches. With `after`, they have only their steps past that one."""
    steps = config.train.steps
    reached = [stage for stage in all_stages(config) if stage.last > after and stage.first <= steps]
    return [stage._replace(first=max(stage.first, after + 1), last=min(stage.last, steps)) for stage in reached]


def stage_at(config: Config, step: int) -> Stage:
    """Return the stage that a step belongs to."""
    return next(stage for stage in all_stages(config) if step <= stage.last)


def stage_steps(config: Config, step: int) -> tuple[tuple[int, int], ...]:
    """Return `History.stage_steps` as it is at this step."""
    return tuple((stage.tokens, stage.first) for stage in all_stages(config) if stage.tokens and stage.first <= step)


def with_token_budget(config: Config, tokens: int) -> Config:
    """Set `train.steps` to the step by which the run has had so many tokens."""
    ahead = [stage for stage in all_stages(config) if stage.last >= config._history.consumed.step]
    last_stage = next(stage for stage in ahead if stage.step_reaching(tokens) <= stage.last)
    steps = last_stage.step_reaching(tokens)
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
    """Put the stages of `whole` back into one stage's config, keeping all else that was worked out for that stage."""
    return _with(staged, _values(whole, [*SECTIONS, "stages", "file_list"])) if whole.data.stages else staged


def begun_after(config: Config, step: int, tokens: int) -> list[DataStage]:
    """Return the stages that have begun by the step that follows this one, when the run has had so many tokens."""

    def has_begun(stage: DataStage) -> bool:
        if stage.step:
            return stage.step <= step + 1
        return (stage.tokens or 0) <= tokens

    return [stage for stage in config.data.stages if has_begun(stage)]


def outline(config: Config, step: int, tokens: int) -> dict[str, Any]:
    """Return the values of the keys that a stage could change, and the `stages` that have begun after this step.

    The result is JSON that is the same from any working directory. A resume or a branch compares its own outline with
    that of the run that it goes on from, by `superseded_changes`.
    """

    def plain(values: dict[str, Any]) -> dict[str, Any]:
        paths = [os.path.realpath(Path(path).expanduser()) for path in values["paths"] or []]
        return dict(to_jsonable_python(values | {"paths": paths}))

    begun = [plain(dict(stage)) for stage in begun_after(config, step, tokens)]
    return plain(_values(config, SECTIONS)) | {"stages": begun}


def superseded_changes(now: dict[str, Any], had: dict[str, Any]) -> set[str]:
    """Compare two outlines, and return the keys whose change has no effect, since a past stage has replaced them.

    For example, the user changes `data.seq_len`, but a stage that has begun sets its own. The result is {"seq_len"}.
    """
    stages = had["stages"]
    if not stages or now["stages"][: len(stages)] != stages:
        return set()
    replaced: set[str] = set()
    for stage in stages:
        replaced.update(key for key in SECTIONS if stage[key])
        if stage["paths"]:
            replaced.update(_MIX)
    return {key for key in replaced if now[key] not in (None, had[key])}


def from_step(config: Config, step: int, tokens: int, restated: Collection[str]) -> Config:
    """Return the config of a run that starts after `step`, with the stages that have begun folded into it.

    The `restated` keys keep the config's own values, whatever those stages say.
    """
    begun = begun_after(config, step, tokens)
    now = _staged(config, begun)[-1]
    keys = set(restated)
    if now.data.paths != config.data.paths and (of_mix := keys & set(_MIX)):
        if "paths" not in keys:
            problem = f"is for data.paths, but by step {step + 1:,} a stage has other paths. Give data.paths with it."
            raise config.blame(f"data.{min(of_mix)}", problem)
        keys |= {*_MIX, "file_list"}
    return _with(now, _values(config, keys) | {"stages": config.data.stages[len(begun) :]})
