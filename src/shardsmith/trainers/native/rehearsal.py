"""Trials on one device: each distinct pipeline stage's first rank runs the real step, with no peers.

A rehearsal lets one device stand in for a cluster. The process plays one rank, and its collectives move no data
(`training/rehearsal.py`). So its computing and its memory are measured, and the time that it would wait for other ranks
is the planner's prediction.
"""

import math
import statistics
import time
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.layout import Layout
from shardsmith.launch.launcher import Launcher
from shardsmith.measurement import Measurement
from shardsmith.planner.setting import PipelineRank, Setting
from shardsmith.planner.waiting import Waiting
from shardsmith.trainers.common.trials import TimeLimits
from shardsmith.trainers.native.trials import NativeBackend
from shardsmith.training.job import Job

# With no peers the count of tokens is not summed, so fp16 gradients need scaling down and not up.
_LOSS_SCALE = 2**-6


class RehearsedStage(NamedTuple):
    """The result of rehearsing one pipeline stage."""

    stage: PipelineRank
    rank: int  # in the whole cluster
    folder: Path
    result: Measurement


class RehearsalBackend:
    """Measures a layout's compute and memory on one device, and adds the waiting that the planner predicts."""

    def __init__(self, job: Job, launcher: Launcher, setting: Setting) -> None:
        config = job.config.updated(train={"loss_scale": _LOSS_SCALE})
        self._native = NativeBackend(job.model_copy(update={"config": config}), launcher, learns=False)
        self._setting = setting
        self.waiting = Waiting(setting, job.config.cluster.device)

    def stages(self, layout: Layout, folder: Path, limits: TimeLimits) -> list[RehearsedStage]:
        """Rehearse each distinct pipeline stage in turn, up to the first that does not finish. They share `limits`."""
        rehearsed = []
        deadline = time.monotonic() + limits.max_seconds
        for stage in self._setting.distinct_ranks(layout.stages):
            # The first rank of this stage. Each stage has a block of consecutive ranks.
            rank = stage.position * layout.num_devices // layout.pp
            stage_folder = folder / f"stage-{stage.position}"
            stage_limits = limits._replace(max_seconds=deadline - time.monotonic())
            if not self.waiting.is_on_its_device:  # the prediction is for another device, so a long step is no hang
                stage_limits = stage_limits._replace(expected_step_seconds=math.inf)
            result = self._native.measure(layout, stage_folder, stage_limits, rehearsed_rank=rank)
            if result.reason:  # the lone process counts as rank 0, whichever rank it plays
                result = replace(result, reason=result.reason.replace("Rank 0", f"Rank {rank}", 1))
            rehearsed.append(RehearsedStage(stage=stage, rank=rank, folder=stage_folder, result=result))
            if result.status != "ok":
                break
        return rehearsed

    def measure(self, layout: Layout, folder: Path, limits: TimeLimits) -> Measurement:
        """Rehearse a layout as one trial, with the slowest stage's times and the fullest stage's memory."""
        results = [rehearsed.result for rehearsed in self.stages(layout, folder, limits)]
        last = results[-1]
        if not last.timings:
            return last
        slowest = max(results, key=lambda result: statistics.median(result.timings))
        compute_seconds = statistics.median(slowest.timings)
        waiting_seconds = sum(self.waiting.seconds(layout, compute_seconds))
        peak_gib = max(result.peak_gib or 0 for result in results) if last.status == "ok" else None
        first_reason = next((result.reason for result in results if result.reason), None)
        return Measurement(
            status=last.status,
            timings=[seconds + waiting_seconds for seconds in slowest.timings],
            peak_gib=peak_gib,
            reason=last.reason or first_reason,
            log=slowest.log,
            compute_seconds=compute_seconds,
        )
