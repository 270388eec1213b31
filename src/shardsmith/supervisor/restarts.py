"""How often a run has been started again since it last got further."""

import json
from typing import Any

from shardsmith.checkpoint import catalog
from shardsmith.config.settings import AnyConfig
from shardsmith.files import write_atomically
from shardsmith.launch import slurm
from shardsmith.run_folder import RunFolder

_DEFAULT_LIMIT_ON_CLUSTER = 3


class Restarts:
    """Counts a run's restarts against `run.max_restarts`. The count begins anew whenever the run has got further.

    In a Slurm job the count is kept in a file, since it must outlive a requeue.
    """

    def __init__(self, config: AnyConfig, folder: RunFolder) -> None:
        launcher = config.cluster.launcher
        default_limit = 0 if launcher == "local" else _DEFAULT_LIMIT_ON_CLUSTER
        self.limit = default_limit if config.run.max_restarts is None else config.run.max_restarts
        self._folder = folder
        self._job_id = slurm.current_job_id() if launcher == "slurm" else None
        self._record: dict[str, Any] = {
            "job": self._job_id,
            "count": 0,
            # What `_progress` gave when the count last began anew.
            "reached": self._progress(),
            "trained_in": None,  # how often the job had been requeued when its ranks first began
        }
        if self._job_id and folder.slurm.restarts.exists():
            saved_record = json.loads(folder.slurm.restarts.read_bytes())
            if saved_record["job"] == self._job_id:
                self._record = saved_record
        self._update()

    def _progress(self) -> list[float]:
        """Return figures that change whenever the run gets further.

        They are the newest checkpoint's step, the size of the search's journal, and the times of the files in which
        other trainers name their newest checkpoint.
        """
        pointer_files = sorted(self._folder.root.glob("*/latest*"))
        pointer_times = [path.stat().st_mtime for path in pointer_files if path.is_file()]
        newest_step = max(catalog.saved_steps(self._folder.checkpoints), default=0)
        journal = self._folder.tune.journal
        journal_bytes = journal.stat().st_size if journal.exists() else 0
        return [newest_step, journal_bytes, *pointer_times]

    def _update(self, **changes: Any) -> None:
        """Change the record, and in a Slurm job write it to its file."""
        self._record |= changes
        if self._job_id:
            write_atomically(self._folder.slurm.restarts, json.dumps(self._record))

    @property
    def count(self) -> int:
        """The restarts since the run last got further."""
        return int(self._record["count"])

    def take(self, is_fault: bool = True) -> bool:
        """Count one more restart, and return whether it is allowed.

        `is_fault` is false for a job that merely met its time limit. If the run has got further since the last restart,
        that one is free, so a long run can be requeued any number of times.
        """
        progress = self._progress()
        if progress != self._record["reached"]:
            self._update(count=0, reached=progress)
            if not is_fault:
                return True
        if self.count >= self.limit:
            return False
        self._update(count=self.count + 1)
        return True

    def note_training(self) -> None:
        """Record that the ranks have begun, for `has_trained_before_requeue`."""
        if self._record["trained_in"] is None:
            self._update(trained_in=slurm.requeue_count())

    @property
    def has_trained_before_requeue(self) -> bool:
        """Whether this Slurm job's ranks had begun before it was last requeued."""
        trained_in = self._record["trained_in"]
        return trained_in is not None and trained_in < slurm.requeue_count()
