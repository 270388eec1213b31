"""How often a run has been started again since it last got further."""

import json
from typing import Any

from shardsmith.checkpoint import catalog
from shardsmith.config.settings import AnyConfig
from shardsmith.files import write_atomically
from shardsmith.launch import slurm
from shardsmith.run_folder import RunFolder

_ON_A_CLUSTER = 3


class Restarts:
    """In a Slurm job the count is kept in a file, since it must outlive a requeue."""

    def __init__(self, config: AnyConfig, folder: RunFolder) -> None:
        usual = 0 if config.cluster.launcher == "local" else _ON_A_CLUSTER
        self.limit = usual if config.run.max_restarts is None else config.run.max_restarts
        self._folder, self._job = folder, slurm.current_job_id() if config.cluster.launcher == "slurm" else None
        self._record: dict[str, Any] = {"job": self._job, "count": 0, "reached": self._reached(), "trained_in": None}
        if self._job and folder.slurm.restarts.exists():
            saved = json.loads(folder.slurm.restarts.read_bytes())
            self._record = saved if saved["job"] == self._job else self._record
        self._update()

    def _reached(self) -> list[float]:
        """The newest checkpoint, the trials, and the files in which other trainers name their newest checkpoint."""
        folder, journal = self._folder, self._folder.tune.journal
        theirs = [path.stat().st_mtime for path in sorted(folder.root.glob("*/latest*")) if path.is_file()]
        newest = max(catalog.saved_steps(folder.checkpoints), default=0)
        return [newest, journal.stat().st_size if journal.exists() else 0, *theirs]

    def _update(self, **changes: Any) -> None:
        self._record |= changes
        if self._job:
            write_atomically(self._folder.slurm.restarts, json.dumps(self._record))

    @property
    def count(self) -> int:
        return int(self._record["count"])

    def take(self, is_fault: bool = True) -> bool:
        """Whether one more is allowed. A start that is cut short by no fault counts only if it got no further."""
        if (reached := self._reached()) != self._record["reached"]:
            self._update(count=0, reached=reached)
            if not is_fault:
                return True
        if self.count >= self.limit:
            return False
        self._update(count=self.count + 1)
        return True

    def note_training(self) -> None:
        if self._record["trained_in"] is None:
            self._update(trained_in=slurm.requeue_count())

    @property
    def has_trained_before_requeue(self) -> bool:
        return self._record["trained_in"] is not None and self._record["trained_in"] < slurm.requeue_count()
