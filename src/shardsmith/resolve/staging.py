"""What a run of several stages needs before it trains one: the data of those that follow."""

import logging
from collections import defaultdict

from shardsmith.config.settings import Config
from shardsmith.config.stages import Stage, all_stages
from shardsmith.data.mixing import continued
from shardsmith.data.order import DataOrder
from shardsmith.data.sources import prepare_sources

log = logging.getLogger(__name__)


def through_stages(order: DataOrder, stages: list[Stage], step: int, consumed: int) -> tuple[DataOrder, int]:
    """`order` holds from this step, in the first of the stages. Returns the order and the samples at their end."""
    for number, stage in enumerate(stages):
        if number:
            order = continued(order, prepare_sources(stage.config, is_quiet=True), stage.config, consumed)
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
    return {name: tokens / sizes[name] for name, tokens in given.items()}


def warn_of_unreached(config: Config) -> None:
    if late := [stage.first for stage in all_stages(config) if stage.first > config.train.steps]:
        log.warning("The stage from step %d is not reached, since train.steps is %d.", late[0], config.train.steps)
