"""Shardsmith's own trainer, whose pipeline schedules are PyTorch's."""

from collections.abc import Iterator

from shardsmith.architecture.rules import Workload
from shardsmith.architecture.specs import Violation
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.trainer import Trainer


class Native(Trainer):
    kind, name, traits = "native", "Shardsmith's trainer", "native"
    is_ours, takes_options = True, False
    has_own_transfers = True
    offered, offered_settings = {}, {}

    def schedule_violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        schedule, pp, count = layout.schedule, layout.pp, layout.num_micro_batches(work.global_batch)
        least = layout.num_micro_batches(work.rampup_batch[0]) if work.rampup_batch else count
        has_rounds = schedule in ("interleaved", "zero_bubble")
        if schedule != "gpipe" and least < pp:
            yield Violation("micro_batch", f"{schedule} needs at least pp = {pp} micro batches, and this gives {least}")
        elif has_rounds and work.rampup_batch and work.common_micro_batches(layout) % pp:
            yield Violation("micro_batch", f"with a ramp-up, {schedule} needs a multiple of pp = {pp} micro batches")
        elif has_rounds and count % (count // pp):
            rounds = f"{count // pp} equal rounds"
            yield Violation("micro_batch", f"{schedule} needs its {count} micro batches to fall into {rounds}")
