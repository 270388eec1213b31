"""The flags that place Megatron's layers on pipeline stages, both ways."""

import re
from collections.abc import Mapping
from functools import lru_cache
from itertools import groupby
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.architecture.stages import split_by_count
from shardsmith.config.layout import Layout
from shardsmith.config.values import MAX_LAYERS
from shardsmith.trainers.common.keys import Keys, count, natural, text
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.megatron.editions import Edition

Split = tuple[int, ...]

_CHUNK, _PLAN = "num_layers_per_virtual_pipeline_stage", "pipeline_model_parallel_layout"
_COUNTS = ("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size")
_ENDS = ("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers")
_AS_LAYERS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")
_ALONE = "standalone_embedding_stage"
PLACING = (_PLAN, *_ENDS, *_AS_LAYERS, _ALONE)


def _unrolled(value: Any) -> str:
    """`Et*3|(tt|)*2,m|L` as `Ettt|tt|tt|m|L`. Upstream's brackets do not nest."""
    plan = re.sub(r"[,'\"\\]", "", text(value))
    for repeated in (r"(\w|\|)\*(\d{1,9})", r"\(([^()]+)\)\*(\d{1,9})"):
        if sum(len(part) * int(times) for part, times in re.findall(repeated, plan)) > 3 * MAX_LAYERS:
            raise ValueError(f"a layout of at most {MAX_LAYERS:,} layers")
        plan = re.sub(repeated, lambda found: found[1] * int(found[2]), plan)
    if not re.fullmatch(r"E[tm|]*L", plan):
        raise ValueError("E, then t for each layer with | between the stages, and then L")
    return plan


def _virtual_stages(keys: Keys, layers: int, pp: int) -> float:
    """Not a whole number, where the flags do not fit these layers and ranks."""
    chunk, stated = keys.get(natural, _CHUNK), keys.get(count, *_COUNTS, default=1)
    if pp > 1 and _PLAN in keys:
        return (keys.get(_unrolled, _PLAN).count("|") + 1) / pp
    ranks = pp - (_ALONE in keys)
    return (layers + sum(name in keys for name in _AS_LAYERS)) / (ranks * chunk) if chunk and pp > 1 else stated


def _split(keys: Keys, layers: int, pp: int) -> Split | None:
    """The layers that the flags give each stage, if they place just these."""
    if (virtual := _virtual_stages(keys, layers, pp)) % 1 or not 1 < pp <= pp * virtual <= MAX_LAYERS + 2:
        return None
    first, last = (keys.get(natural, name) for name in _ENDS)
    ends = [0 if _ALONE in keys else first, *[None] * (pp - 2), last]
    if _PLAN in keys:
        counts = [stage.count("t") for stage in keys.get(_unrolled, _PLAN).split("|")]
    elif ends.count(None) < pp:
        others = (layers - sum(filter(None, ends))) // max(1, ends.count(None))
        counts = [(others if end is None else end) // int(virtual) for end in ends] * int(virtual)
    else:
        embedding, loss = (name in keys for name in _AS_LAYERS)
        each = (layers + embedding + loss) // (stages := pp * int(virtual))
        counts = [each - embedding, *[each] * (stages - 2), each - loss]
    return tuple(counts) if sum(counts) == layers and min(counts) >= 0 else None


def _own_sizes(keys: Keys) -> tuple[int, int]:
    layers, pp = (str(keys.values.get(name, 1)) for name in ("num_layers", "pipeline_model_parallel_size"))
    return (int(layers), int(pp)) if re.fullmatch(r"\d{1,9} \d{1,9}", f"{layers} {pp}") else (1, 1)


def own_split(given: Mapping[str, Any]) -> Split | None:
    """The layers that a job's flags give each of its stages. Without a pipeline, it is None."""
    keys = Keys(given, "backend.args", as_flags=True)
    return _split(keys, *_own_sizes(keys))


def read_schedule_of_stages(keys: Keys, reading: Reading) -> None:
    pp, layers = (reading.final(key) or 1 for key in ("layout.pp", "model.layers"))
    stages, is_zero_bubble = _virtual_stages(keys, layers, pp), keys.is_on("enable_zbh1_pipeline")
    if stages % 1 and not reading.later.keys() & {"layout.pp", "model.layers", "layout.virtual_stages"}:
        if _PLAN in keys:
            raise keys.blame(_PLAN, f"should have a multiple of {pp} stages.")
        raise keys.blame(_CHUNK, f"should divide the {layers / pp:g} layers of a pipeline rank.")
    stages = 1 if stages % 1 else int(stages)
    reading.schedule_as("zero_bubble" if is_zero_bubble else "interleaved" if stages > 1 else "1f1b", stages)


def read_split(keys: Keys, reading: Reading) -> None:
    """One that is not what its stages would get anyway, unless the native settings have changed those stages."""
    name, (layers, pp) = keys.find(*PLACING), _own_sizes(keys)
    if not name or pp == 1 or (layers, pp) != (reading.final("model.layers"), reading.final("layout.pp")):
        return
    if (split := _split(keys, layers, pp)) is None:
        raise keys.blame(name, f"does not share out {layers} layers between {pp} pipeline ranks.")
    is_for_theirs = 0 not in split[1:-1] or reading.is_for("megatron")
    if is_for_theirs and split != split_by_count(layers, len(split)):
        reading.split_as(split, keys.where(name))


@lru_cache(maxsize=1024)
def _plainest_flags(split: Split, pp: int, prediction_layers: int, edition: Edition) -> dict[str, Any] | None:
    most = max(split)
    ways: list[dict[str, Any]] = [even := {_CHUNK: most} if len(split) > pp else {}]
    if edition.has_short_ends and not even and split[0] and split[-1]:
        ways.append(dict(zip(_ENDS, (split[0], split[-1]), strict=True)))
    if edition.counts_ends:
        ways.append(even | {name: True for name, end in zip(_AS_LAYERS, (0, -1), strict=True) if split[end] < most})
    if edition.has_stage_plans:
        runs = [("t" * size if size < 3 else f"t*{size}", len(list(alike))) for size, alike in groupby(split[:-1])]
        stages = "".join(f"({stage}|)*{times}" if times > 1 else f"{stage}|" for stage, times in runs)
        ways.append({_PLAN: f"E{stages}{'t' * split[-1]}{'m' * prediction_layers}L"})
    return next((way for way in ways if _split(Keys(way, ""), sum(split), pp) == split), None)


class Placer:
    """With the user's own flags, which stay wherever they give the split that is wanted."""

    def __init__(self, given: Mapping[str, Any], edition: Edition) -> None:
        keys, self._edition = Keys(given, "backend.args", as_flags=True), edition
        layers, self._pp = _own_sizes(keys)
        self._own = _split(keys, layers, self._pp) if keys.find(*PLACING) else None
        self._prediction_layers = keys.get(_unrolled, _PLAN).count("m") if self._own and _PLAN in keys else None

    def flags(self, layout: Layout, shape: Shape) -> dict[str, Any] | None:
        """None, if this Megatron cannot be told the layout's stages."""
        cleared = dict.fromkeys([_CHUNK, *_COUNTS, *PLACING])
        if layout.pp == 1:
            return cleared
        split = layout.stage_split or split_by_count(shape.layers, layout.num_stages)
        if (self._own, self._pp) == (split, layout.pp) and self._prediction_layers in (None, shape.prediction_layers):
            return {}
        flags = _plainest_flags(split, layout.pp, shape.prediction_layers, self._edition)
        return None if flags is None else cleared | flags
