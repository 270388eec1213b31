"""Why a rank would stop. The ranks take the largest of their votes, so all stop at the same step or none does."""

import time
from pathlib import Path

import torch.distributed as dist

from shardsmith.run_folder import STOP_REASONS, RunFolder
from shardsmith.training.job import Job


class Stopping:
    """Collects this rank's reasons to stop."""

    def __init__(self, job: Job) -> None:
        self.signals: set[str] = set()  # the names of those that have arrived
        self._run = job.config.run
        self._began_at = job.began_at
        self._is_trial = job.trial_updates is not None
        self._folder = RunFolder(Path(self._run.dir))

    def vote(self, step: int | None) -> int:
        """Return the strongest reason as an index into `STOP_REASONS`, after a step or, with None, before the first."""
        if self._is_trial:
            return STOP_REASONS.index(None)
        run = self._run
        reasons = set(self.signals)
        if step is not None and run.stop_every and step % run.stop_every == 0:
            reasons.add("run.stop_every")
        if dist.get_rank() == 0:  # one clock, and one look at the file system however many ranks there are
            minutes = (time.time() - self._began_at) / 60
            if step is not None and run.stop_after_minutes and minutes > run.stop_after_minutes:
                reasons.add("run.stop_after_minutes")
            if run.kill_switch_is_on:
                reasons.add("run.kill_switch")
            if request := self._folder.read_stop_request():
                reasons.add(request)
        return max(map(STOP_REASONS.index, reasons), default=STOP_REASONS.index(None))
