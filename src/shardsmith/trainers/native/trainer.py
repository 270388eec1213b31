"""Shardsmith's own trainer, behind the same interface as the others."""

from collections.abc import Iterator
from typing import Any

from shardsmith.architecture.rules import Workload
from shardsmith.architecture.specs import Violation
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.trainer import Trainer

_NO_LIMITS: dict[str, list[Any]] = {}


class Native(Trainer):
    """Shardsmith's own trainer. It offers every value of every layout key, and its pipeline schedules are PyTorch's."""

    kind = "native"
    name = "Shardsmith's trainer"
    traits = "native"
    runs_in_our_ranks = True
    reads_run_folder = True
    can_rehearse = True
    has_comparable_numbers = True
    reports_cpu_peak = True
    takes_options = False
    has_own_transfers = True
    offered = _NO_LIMITS
    offered_settings = _NO_LIMITS

    def schedule_violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        """Yield what keeps PyTorch's pipeline schedule from running the layout's count of micro batches."""
        schedule = layout.schedule
        pp = layout.pp
        num_micro_batches = layout.num_micro_batches(work.global_batch)
        # A ramp-up starts with a smaller global batch, its first number, which has the fewest micro batches.
        fewest = layout.num_micro_batches(work.rampup_batch[0]) if work.rampup_batch else num_micro_batches
        if schedule != "gpipe" and fewest < pp:
            yield Violation(
                "micro_batch", f"{schedule} needs at least pp = {pp} micro batches, and this gives {fewest}"
            )
            return
        if schedule not in ("interleaved", "zero_bubble"):
            return
        # These two run the micro batches in equal rounds, each of at least pp.
        num_rounds = num_micro_batches // pp
        if work.rampup_batch and work.common_micro_batches(layout) % pp:
            yield Violation("micro_batch", f"with a ramp-up, {schedule} needs a multiple of pp = {pp} micro batches")
        elif num_micro_batches % num_rounds:
            rule = f"{schedule} needs its {num_micro_batches} micro batches to fall into {num_rounds} equal rounds"
            yield Violation("micro_batch", rule)
