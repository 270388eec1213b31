"""Trials on one device: each distinct pipeline stage's first rank runs the real step, with no peers."""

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
from shardsmith.trainers.common.trials import Limits
from shardsmith.trainers.native.trials import NativeBackend
from shardsmith.training.job import Job


class RehearsedStage(NamedTuple):
    stage: PipelineRank
    rank: int  # in the whole cluster
    folder: Path
    result: Measurement


class RehearsalBackend:
    def __init__(self, job: Job, launcher: Launcher, setting: Setting) -> None:
        # With no peers the count of tokens is not summed, so the gradients need scaling down and not up.
        config = job.config.updated(train={"loss_scale": 2**-6})
        self._native = NativeBackend(job.model_copy(update={"config": config}), launcher, learns=False)
        self._setting, self.waiting = setting, Waiting(setting, job.config.cluster.device)

    def stages(self, layout: Layout, folder: Path, limits: Limits) -> list[RehearsedStage]:
        """Up to the first that does not finish."""
        rehearsed, deadline = [], time.monotonic() + limits.max_seconds
        for stage in self._setting.distinct_ranks(layout.stages):
            rank, own_folder = stage.position * layout.num_devices // layout.pp, folder / f"stage-{stage.position}"
            left = limits._replace(max_seconds=deadline - time.monotonic())
            if not self.waiting.is_on_its_device:  # so a long first step is no hang
                left = left._replace(expected_step_seconds=math.inf)
            result = self._native.measure(layout, own_folder, left, rehearsed_rank=rank)
            result = replace(result, reason=result.reason and result.reason.replace("Rank 0", f"Rank {rank}", 1))
            rehearsed.append(RehearsedStage(stage, rank, own_folder, result))
            if result.status != "ok":
                break
        return rehearsed

    def measure(self, layout: Layout, folder: Path, limits: Limits) -> Measurement:
        results = [one.result for one in self.stages(layout, folder, limits)]
        if not results[-1].timings:
            return results[-1]
        busiest = max(results, key=lambda result: statistics.median(result.timings))
        compute = statistics.median(busiest.timings)
        waits = sum(self.waiting.seconds(layout, compute))
        peak = max(result.peak_gib or 0 for result in results) if results[-1].status == "ok" else None
        timings = [seconds + waits for seconds in busiest.timings]
        reason = results[-1].reason or next((result.reason for result in results if result.reason), None)
        return Measurement(results[-1].status, timings, peak, reason, busiest.log, compute_seconds=compute)
