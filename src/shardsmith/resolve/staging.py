"""What a run of several stages needs before it trains one: the data of those that follow."""

import logging
from collections import defaultdict

from shardsmith.architecture.shape import Shape
from shardsmith.config.settings import Config
from shardsmith.config.stages import Stage, all_stages, stages_of
from shardsmith.data.mixing import continued
from shardsmith.data.order import DataOrder
from shardsmith.data.source import Source
from shardsmith.data.sources import prepare_sources

log = logging.getLogger(__name__)


def through_stages(order: DataOrder, stages: list[Stage], step: int, consumed: int) -> tuple[DataOrder, int]:
    """`order` holds from this step, in the first of the stages. Returns the order and the samples at their end."""
    sources: dict[str, list[Source]] = {}  # many stages may differ only in their batch
    for number, stage in enumerate(stages):
        if number:
            if (data := stage.config.data.model_dump_json()) not in sources:
                sources[data] = prepare_sources(stage.config, is_quiet=True)
            order = continued(order, sources[data], stage.config, consumed)
        consumed += stage.samples_after(stage.last) - stage.samples_after(max(step, stage.first - 1))
    return order, consumed


def epochs(order: DataOrder, consumed: int) -> dict[str, float]:
    """By each source's name: the tokens that it has given after so many samples, over those that it has."""
    given, sizes = defaultdict[str, int](int), defaultdict[str, int](int)
    ends = [*(phase.first_sample for phase in order.phases[1:]), consumed]
    for phase, end in zip(order.phases, ends, strict=True):
        for stream, count in zip(order.streams, phase.blend.counts(end - phase.first_sample), strict=False):
            given[stream.name or stream.label] += count * phase.seq_len
    for stream in order.streams:
        sizes[stream.name or stream.label] += stream.sections * stream.ends[0]
    present = {stream.name or stream.label for stream in order.streams if stream.extents}
    return {name: tokens / max(1, sizes[name]) for name, tokens in given.items() if tokens or name in present}


def stage_to_tune(config: Config) -> Stage:
    """Pick a stage with the sizes at which most of the run's remaining work is done, and say so."""
    stages = stages_of(config)
    done = config._history.consumed.step
    if done >= config.train.steps:
        done = 0
    step_flops: dict[tuple[int, int], float] = {}
    work = defaultdict[tuple[int, int], float](float)
    for stage in stages:
        sizes = stage.config.sizes
        if sizes not in step_flops:
            step_flops[sizes] = Shape.of(stage.config).step_flops(stage.config.train.global_batch)
        work[sizes] += step_flops[sizes] * max(0, stage.last - max(done, stage.first - 1))
    heaviest = max(work, key=work.__getitem__)
    if len(work) > 1:
        share = f"{work[heaviest] / sum(work.values()):.0%}"
        message = "Tuning for sequence %s and global batch %s, which have %s of the work that is left."
        log.info(message, *(f"{size:,}" for size in heaviest), share)
    return max((one for one in stages if one.config.sizes == heaviest), key=lambda one: one.last - one.first)


def warn_of_unreached(config: Config) -> None:
    if late := [stage.first for stage in all_stages(config) if stage.first > config.train.steps]:
        log.warning("The stage from step %d is not reached, since train.steps is %d.", late[0], config.train.steps)
