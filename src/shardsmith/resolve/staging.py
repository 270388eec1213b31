"""Looks ahead through the stages of a run: the data that they will draw, and which of them has the most work."""

import logging
from collections import defaultdict

from shardsmith.architecture.shape import Shape
from shardsmith.config.settings import Config
from shardsmith.config.stages import Stage, all_stages, stages_of
from shardsmith.data.conversation_streams import PackedPosition
from shardsmith.data.mixing import continued
from shardsmith.data.order import DataOrder
from shardsmith.data.packing_checks import check_conversations
from shardsmith.data.source import Source
from shardsmith.data.sources import prepare_sources
from shardsmith.data.streams import Stream
from shardsmith.errors import InputError

log = logging.getLogger(__name__)


def through_stages(order: DataOrder, stages: list[Stage], step: int, consumed: int) -> tuple[DataOrder, int]:
    """Extend a data order through these stages, and return it with the count of samples at their end.

    `order` holds from `step`, which is in the first of the stages, and by which `consumed` samples have been drawn.
    """
    sources_by_data: dict[str, list[Source]] = {}  # many stages may differ only in their batch
    for number, stage in enumerate(stages):
        if number > 0:
            data_json = stage.config.data.model_dump_json()
            if data_json not in sources_by_data:
                sources_by_data[data_json] = _sources_of_later_stage(stage)
            order = continued(order, sources_by_data[data_json], stage.config, consumed)
        last_done_step = max(step, stage.first - 1)
        consumed += stage.samples_after(stage.last) - stage.samples_after(last_done_step)
    return order, consumed


def _sources_of_later_stage(stage: Stage) -> list[Source]:
    """Open a stage's data, and check that the stage can take its conversations."""
    sources = prepare_sources(stage.config, is_quiet=True)
    try:
        check_conversations(sources, stage.config)
    except InputError as error:
        raise InputError(f"The stage from step {stage.first:,} cannot run. {error}") from None
    return sources


def _epoch_tokens(order: DataOrder, number: int) -> int:
    """Count the tokens in an epoch of the stream with this number. Those of conversations include the padding."""
    stream = order.streams[number]
    if isinstance(stream, Stream):
        return stream.sections * stream.ends[0]
    for phase in reversed(order.phases):
        if any(phase.units[number : number + 1]):
            position = phase.positions[number]
            assert isinstance(position, PackedPosition)
            return position.epoch_samples * position.seq_len
    return stream.num_tokens


def epochs(order: DataOrder, consumed: int) -> dict[str, float]:
    """Return the epochs of each source after `consumed` samples: the tokens drawn from it, over those that it has.

    For example, {"web": 0.5, "books": 2.0} says that half of `web` has been read, and all of `books` twice. A source
    whose tokens are gone is listed only if it was drawn from.
    """
    names = [stream.name or stream.label for stream in order.streams]
    drawn_tokens: defaultdict[str, int] = defaultdict(int)
    phase_ends = [*(phase.first_sample for phase in order.phases[1:]), consumed]
    for phase, end in zip(order.phases, phase_ends, strict=True):
        sample_counts = phase.blend.counts(end - phase.first_sample)
        for name, num_samples in zip(names, sample_counts, strict=False):
            drawn_tokens[name] += num_samples * phase.seq_len

    training_tokens: defaultdict[str, int] = defaultdict(int)
    present_names = set()
    for number, (name, stream) in enumerate(zip(names, order.streams, strict=True)):
        training_tokens[name] += _epoch_tokens(order, number)
        if stream.extents:
            present_names.add(name)
    return {
        name: tokens / max(1, training_tokens[name])
        for name, tokens in drawn_tokens.items()
        if tokens or name in present_names
    }


def stage_to_tune(config: Config) -> Stage:
    """Pick the longest stage with the sizes at which most of the run's remaining work is done, and say so.

    A stage's *sizes* are its sequence length and global batch, and work is counted in FLOPs. The choice is logged if
    the stages differ in their sizes.
    """
    stages = stages_of(config)
    done_steps = config._history.consumed.step
    if done_steps >= config.train.steps:  # a finished run is weighed as a whole
        done_steps = 0
    # Both are by a stage's sizes: (sequence length, global batch).
    step_flops: dict[tuple[int, int], float] = {}
    remaining_flops: defaultdict[tuple[int, int], float] = defaultdict(float)
    for stage in stages:
        sizes = stage.config.sizes
        if sizes not in step_flops:
            step_flops[sizes] = Shape.of(stage.config).step_flops(stage.config.train.global_batch)
        remaining_steps = max(0, stage.last - max(done_steps, stage.first - 1))
        remaining_flops[sizes] += step_flops[sizes] * remaining_steps

    heaviest_sizes = max(remaining_flops, key=lambda sizes: remaining_flops[sizes])
    if len(remaining_flops) > 1:
        seq_len, global_batch = heaviest_sizes
        share = remaining_flops[heaviest_sizes] / sum(remaining_flops.values())
        message = "Tuning for sequence %s and global batch %s, which have %s of the work that is left."
        log.info(message, f"{seq_len:,}", f"{global_batch:,}", f"{share:.0%}")
    heaviest_stages = [stage for stage in stages if stage.config.sizes == heaviest_sizes]
    return max(heaviest_stages, key=lambda stage: stage.last - stage.first)


def warn_of_unreached(config: Config) -> None:
    """Warn of the first stage that would begin after the run's last step."""
    late_starts = [stage.first for stage in all_stages(config) if stage.first > config.train.steps]
    if late_starts:
        message = "The stage from step %d is not reached, since train.steps is %d."
        log.warning(message, late_starts[0], config.train.steps)
