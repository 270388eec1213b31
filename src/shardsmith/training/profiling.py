"""PyTorch's profiler, on the chosen steps and ranks."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch.distributed as dist
from torch import profiler

from shardsmith.config.run import RunSettings
from shardsmith.training.metrics import StepClock

log = logging.getLogger(__name__)


class Profiler:
    """Writes a trace of each of `run.profile_steps`. Its own failure never ends a run."""

    def __init__(self, run: RunSettings, clock: StepClock) -> None:
        self._clock = clock
        is_chosen = run.profile_ranks is None or dist.get_rank() in run.profile_ranks
        self._steps = set(run.profile_steps if is_chosen else [])
        self._folder = Path(run.dir, "profiles")

    @contextmanager
    def recording(self, step: int) -> Iterator[None]:
        trace = None
        if step in self._steps:
            with self._never_failing():  # it takes every kind of activity that this build of PyTorch can record
                trace = profiler.profile(record_shapes=True, acc_events=True).__enter__()
        yield
        if trace:
            with self._never_failing():
                trace.stop()
                self._folder.mkdir(exist_ok=True)
                trace.export_chrome_trace(str(self._folder / f"step-{step}.rank-{dist.get_rank()}.pt.trace.json.gz"))

    @contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            with self._clock.paused():
                yield
        except Exception as error:
            self._steps.clear()
            log.warning("The profiler failed, and is off from here on: %s", error)
