"""The flags that place Megatron's layers on pipeline stages, both ways.

Megatron has four ways to state a split. It shares the layers out evenly. It does so with the embedding or the loss
counted as a layer. It takes the layers of the first and the last rank, and shares out the rest. Or it takes a plan, a
text that spells out every stage, such as `Ett|ttt|tttL` for the split (2, 3, 3). A hybrid stack has the `|` in its
pattern instead (`stacks.py`).
"""

import re
from functools import lru_cache
from itertools import groupby
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.architecture.stages import split_by_count
from shardsmith.config.layout import Layout
from shardsmith.config.values import MAX_LAYERS
from shardsmith.trainers.common.keys import Keys, count, natural, text
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.megatron import stacks
from shardsmith.trainers.megatron.arguments import Flags, as_keys
from shardsmith.trainers.megatron.editions import Edition

Split = tuple[int, ...]  # the number of layers in each stage

_LAYERS_PER_STAGE = "num_layers_per_virtual_pipeline_stage"
_VIRTUAL_STAGES = ("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size")
# A plan spells out the stages: E is the embedding, t a layer, m one of multi-token prediction, and L the loss.
_PLAN = "pipeline_model_parallel_layout"
_FIRST_RANK_LAYERS = "decoder_first_pipeline_num_layers"
_LAST_RANK_LAYERS = "decoder_last_pipeline_num_layers"
_EMBEDDING_AS_LAYER = "account_for_embedding_in_pipeline_split"
_LOSS_AS_LAYER = "account_for_loss_in_pipeline_split"
_EMBEDDING_ALONE = "standalone_embedding_stage"
# The flags that make a split uneven.
PLACEMENT_FLAGS = (_PLAN, _FIRST_RANK_LAYERS, _LAST_RANK_LAYERS, _EMBEDDING_AS_LAYER, _LOSS_AS_LAYER, _EMBEDDING_ALONE)

_MAX_STAGES = MAX_LAYERS + 2  # the embedding and the loss may each have one to itself
_MAX_PLAN_CHARACTERS = 3 * MAX_LAYERS


def _unrolled_plan(value: Any) -> str:
    """Parse a plan such as `Et*3|(tt|)*2,m|L` into `Ettt|tt|tt|m|L`. Megatron's brackets do not nest."""
    plan = re.sub(r"[,'\"\\]", "", text(value))
    for repetition in (r"(\w|\|)\*(\d{1,9})", r"\(([^()]+)\)\*(\d{1,9})"):
        unrolled_length = sum(len(part) * int(times) for part, times in re.findall(repetition, plan))
        if unrolled_length > _MAX_PLAN_CHARACTERS:
            raise ValueError(f"a layout of at most {MAX_LAYERS:,} layers")
        plan = re.sub(repetition, lambda match: match[1] * int(match[2]), plan)
    if not re.fullmatch(r"E[tm|]*L", plan):
        raise ValueError("E, then t for each layer with | between the stages, and then L")
    return plan


def _pattern_split(keys: Keys) -> Split | None:
    """Return the layers between the `|` of a stack's pattern, or None if the flags have no such pattern."""
    stack = stacks.patterned_stack(keys)
    return stack.split if stack else None


def _placing_flag(keys: Keys) -> str | None:
    """Return a flag of the job's that may place its layers unevenly, if it has one."""
    name = keys.find(*PLACEMENT_FLAGS)
    return keys.find(stacks.PATTERN, stacks.OLD_PATTERN) if _pattern_split(keys) else name


def _virtual_stages(keys: Keys, layers: int, pp: int) -> float:
    """Return the stages on each rank, which is not a whole number if the flags do not fit these layers and ranks."""
    layers_per_stage = keys.get(natural, _LAYERS_PER_STAGE)
    stated = keys.get(count, *_VIRTUAL_STAGES, default=1)
    if pp > 1 and (split := _pattern_split(keys)):
        return len(split) / pp
    if pp > 1 and _PLAN in keys:
        stages = keys.get(_unrolled_plan, _PLAN).count("|") + 1
        return stages / pp
    if pp > 1 and layers_per_stage:
        ranks_with_layers = pp - 1 if _EMBEDDING_ALONE in keys else pp
        counted_layers = layers + sum(name in keys for name in (_EMBEDDING_AS_LAYER, _LOSS_AS_LAYER))
        return counted_layers / (ranks_with_layers * layers_per_stage)
    return stated


def _split_of(keys: Keys, layers: int, pp: int) -> Split | None:
    """Return the layers that the flags give each stage, or None if they do not place just these layers."""
    virtual_stages = _virtual_stages(keys, layers, pp)
    # There must be a pipeline, with a whole number of stages on each rank, and no more stages than any model can fill.
    if virtual_stages % 1 or not 1 < pp <= pp * virtual_stages <= _MAX_STAGES:
        return None
    first = keys.get(natural, _FIRST_RANK_LAYERS)
    last = keys.get(natural, _LAST_RANK_LAYERS)
    if _EMBEDDING_ALONE in keys:
        first = 0

    if split := _pattern_split(keys):
        sizes = list(split)
    elif _PLAN in keys:
        sizes = [stage.count("t") for stage in keys.get(_unrolled_plan, _PLAN).split("|")]
    elif first is not None or last is not None:
        middle = [None] * (pp - 2)
        sizes = _fill_ranks([first, *middle, last], layers, int(virtual_stages))
    else:
        embedding = int(_EMBEDDING_AS_LAYER in keys)
        loss = int(_LOSS_AS_LAYER in keys)
        stages = pp * int(virtual_stages)
        sizes = [(layers + embedding + loss) // stages] * stages
        sizes[0] -= embedding
        sizes[-1] -= loss
    return tuple(sizes) if sum(sizes) == layers and min(sizes) >= 0 else None


def _fill_ranks(stated: list[int | None], layers: int, virtual_stages: int) -> list[int]:
    """Return each stage's layers, where some ranks' layers are stated and the other ranks share the rest evenly.

    `stated` has an item for each pipeline rank, which is None if its layers are not stated. For example, `[2, None,
    None, 4]` with 14 layers and one stage on each rank gives `[2, 4, 4, 4]`.
    """
    remaining = layers - sum(size for size in stated if size)
    share = remaining // max(1, stated.count(None))
    rank_sizes = [share if size is None else size for size in stated]
    return [size // virtual_stages for size in rank_sizes] * virtual_stages


def _job_layers_and_pp(keys: Keys) -> tuple[int, int]:
    """Return the layers and the pp that the flags themselves state, or 1 for both if either is no number."""
    stack = stacks.patterned_stack(keys)
    layers = str(len(stack.symbols) if stack else keys.values.get("num_layers", 1))
    pp = str(keys.values.get("pipeline_model_parallel_size", 1))
    if re.fullmatch(r"\d{1,9}", layers) and re.fullmatch(r"\d{1,9}", pp):
        return int(layers), int(pp)
    return 1, 1


def job_split(job_flags: Flags) -> Split | None:
    """Return the layers that a job's flags give each of its stages, or None if it has no pipeline."""
    keys = as_keys(job_flags)
    return _split_of(keys, *_job_layers_and_pp(keys))


def read_pipeline_schedule(keys: Keys, reading: Reading) -> None:
    """Read the pipeline's schedule and its virtual stages."""
    pp = reading.final("layout.pp") or 1
    layers = reading.final("model.layers") or 1
    virtual_stages = _virtual_stages(keys, layers, pp)
    is_zero_bubble = keys.is_on("enable_zbh1_pipeline")
    if virtual_stages % 1:
        is_overridden = reading.later.keys() & {"layout.pp", "model.layers", "layout.virtual_stages"}
        if not is_overridden and (_PLAN in keys or _pattern_split(keys)):
            raise keys.blame(_placing_flag(keys) or _PLAN, f"should have a multiple of {pp} stages.")
        if not is_overridden:
            raise keys.blame(_LAYERS_PER_STAGE, f"should divide the {layers / pp:g} layers of a pipeline rank.")
        virtual_stages = 1

    if is_zero_bubble:
        schedule = "zero_bubble"
    elif virtual_stages > 1:
        schedule = "interleaved"
    else:
        schedule = "1f1b"
    reading.schedule_as(schedule, int(virtual_stages))


def read_split(keys: Keys, reading: Reading) -> None:
    """Read a split that is not what the stages would get anyway, unless native settings have changed those stages."""
    name = _placing_flag(keys)
    layers, pp = _job_layers_and_pp(keys)
    if not name or pp == 1 or (layers, pp) != (reading.final("model.layers"), reading.final("layout.pp")):
        return
    split = _split_of(keys, layers, pp)
    if split is None:
        raise keys.blame(name, f"does not share out {layers} layers between {pp} pipeline ranks.")
    can_be_run = 0 not in split[1:-1] or reading.is_for("megatron")  # only Megatron takes an empty stage in the middle
    if can_be_run and split != split_by_count(layers, len(split)):
        reading.split_as(split, keys.where(name))


def _plan_for(split: Split, prediction_layers: int) -> str:
    """Spell a split as a plan, with repeated layers and stages abbreviated."""
    plan = "E"
    for size, alike in groupby(split[:-1]):
        stage = "t" * size if size < 3 else f"t*{size}"
        times = len(list(alike))
        plan += f"({stage}|)*{times}" if times > 1 else f"{stage}|"
    return plan + "t" * split[-1] + "m" * prediction_layers + "L"


@lru_cache(maxsize=1024)
def _plainest_flags(split: Split, pp: int, prediction_layers: int, edition: Edition) -> dict[str, Any] | None:
    """Try this Megatron's ways to state a split, from the plainest, and return the first that reads back as it."""
    largest = max(split)
    is_interleaved = len(split) > pp
    even = {_LAYERS_PER_STAGE: largest} if is_interleaved else {}
    ways: list[dict[str, Any]] = [even]
    if edition.has_short_ends and not is_interleaved and split[0] and split[-1]:
        ways.append({_FIRST_RANK_LAYERS: split[0], _LAST_RANK_LAYERS: split[-1]})
    if edition.counts_ends:
        end_sizes = {_EMBEDDING_AS_LAYER: split[0], _LOSS_AS_LAYER: split[-1]}
        ways.append(even | {name: True for name, size in end_sizes.items() if size < largest})
    if edition.has_stage_plans:
        ways.append({_PLAN: _plan_for(split, prediction_layers)})
    return next((way for way in ways if _split_of(Keys(way, ""), sum(split), pp) == split), None)


class Placer:
    """Chooses the flags that place a layout's layers. The job's own flags stay wherever they give the wanted split."""

    def __init__(self, job_flags: Flags, edition: Edition) -> None:
        self._edition = edition
        keys = as_keys(job_flags)
        self._job_keys = keys
        self._job_stack = stacks.stack_of(keys)
        layers, self._job_pp = _job_layers_and_pp(keys)
        # None unless the job's flags place its layers unevenly.
        self._job_split = _split_of(keys, layers, self._job_pp) if _placing_flag(keys) else None
        # The layers of multi-token prediction in the job's plan, or None if it has no plan. A plan that names another
        # number of them than the model has cannot be kept.
        self._planned_prediction_layers = None
        if self._job_split and _PLAN in keys:
            self._planned_prediction_layers = keys.get(_unrolled_plan, _PLAN).count("m")

    def flags(self, layout: Layout, shape: Shape) -> dict[str, Any] | None:
        """Return the changes to the job's flags, or None if this Megatron cannot be told the layout's stages."""
        cleared = dict.fromkeys([_LAYERS_PER_STAGE, *_VIRTUAL_STAGES, *PLACEMENT_FLAGS])
        is_stack = stacks.symbols_of(shape) is not None
        if layout.pp == 1:
            return cleared | self._pattern_flags(shape, None) if is_stack else cleared
        split = layout.stage_split or split_by_count(shape.layers, layout.num_stages)
        is_job_split = split == self._job_split and layout.pp == self._job_pp
        if is_job_split and self._planned_prediction_layers in (None, shape.prediction_layers):
            return {}
        if is_stack:
            flags = self._stack_flags(shape, split, layout.pp)
        else:
            flags = _plainest_flags(split, layout.pp, shape.prediction_layers, self._edition)
        return None if flags is None else cleared | flags

    @property
    def cuts_patterns(self) -> bool:
        """Whether a stack's stages can be written into its pattern."""
        return stacks.is_for_new_release(self._job_stack, self._edition)

    def _stack_flags(self, shape: Shape, split: Split, pp: int) -> dict[str, Any] | None:
        """Return the flags for a stack's stages. Without `|`, it has one stage on each rank, and they are equal."""
        if self.cuts_patterns:
            return self._pattern_flags(shape, split)
        if len(split) == pp and len(set(split)) == 1:
            return self._pattern_flags(shape, None)
        return None

    def _pattern_flags(self, shape: Shape, split: Split | None) -> dict[str, Any]:
        """Return the pattern with a `|` between these stages, or no change if neither it nor the job's has any."""
        if split is None and not (self._job_stack and self._job_stack.split):
            return {}
        return stacks.pattern_flags(shape, split, self._job_keys, self._job_stack, self._edition)
