"""Where a run keeps its files."""

import json
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter

from shardsmith.errors import InputError
from shardsmith.files import LineFollower, append_line, write_atomically

# From the weakest to the strongest. None is no reason to stop.
STOP_REASONS = (
    None,
    "run.stop_every",
    "run.stop_after_minutes",
    "SIGHUP",
    "SIGUSR1",
    "SIGTERM",
    "shardsmith stop",
    "on_step",
    "Ctrl-C",
    "run.kill_switch",
)
# All that a run writes, directly under its folder.
_OWN_NAMES = {
    *("config.yaml", "config.given.yaml", "metrics.jsonl", "metrics.discarded.jsonl", "guard.jsonl", "status.json"),
    *("data-order.json", "started-from", "logs", "checkpoints", "tensorboard", "wandb", "profiles", "slurm", "tune"),
    *("parent.json", "parent-checkpoint", "last-start.json", "rehearse", "dryrun", "auto_tuner"),
}


class Parent(NamedTuple):
    """The checkpoint that a run started from."""

    run: str  # its folder
    step: int
    weights_only: bool
    samples: int = 0  # that it had had
    tokens: int = 0
    lr: float = 0.0
    outline: dict[str, Any] | None = None  # of its config then: see `config.stages.outline`
    # By these the parent is known again when it has moved.
    digest: str | None = None  # of the checkpoint's files
    loss: float | None = None  # at that step


class LastStart(BaseModel):
    """What the ranks ran from their last start on. In a later stage, `config.yaml` has other values."""

    first_step: int
    seq_len: int
    global_batch: int
    layout: dict[str, Any]


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @classmethod
    def holding(cls, config: Path) -> "RunFolder | None":
        """The run that has a config of its own at this path."""
        for own in ("config.yaml", "slurm/config.yaml", "tune/best.yaml", "tune/rehearsal/best.yaml"):
            if config.absolute().match(own):
                folder = cls(Path(os.path.normpath(config.joinpath(*[".."] * len(Path(own).parts)))))
                if folder.has_been_used:
                    return folder
        return None

    @property
    def has_been_used(self) -> bool:
        signs = (self.root / ".trainer.lock", self.tune.journal, self.tune.rehearsal.journal, self.slurm.script)
        has_trained = self.config.exists() and (self.metrics.exists() or self.checkpoints.exists())
        return has_trained or any(map(Path.exists, signs))

    def owns(self, path: Path) -> bool:
        return path.is_relative_to(self.root) and path.relative_to(self.root).parts[0] in _OWN_NAMES

    @property
    def data_order(self) -> Path:
        """As the steps since the last checkpoint have it."""
        return self.root / "data-order.json"

    @property
    def from_hf(self) -> Path:
        """The settings of the model that it started from, for an export."""
        return self.root / "started-from"

    @property
    def config(self) -> Path:
        return self.root / "config.yaml"

    @property
    def metrics(self) -> Path:
        return self.root / "metrics.jsonl"

    @property
    def logs(self) -> Path:
        return self.root / "logs"

    @property
    def checkpoints(self) -> Path:
        return self.root / "checkpoints"

    @property
    def guard(self) -> Path:
        return self.root / "guard.jsonl"

    @property
    def parent(self) -> Path:
        return self.root / "parent.json"

    @property
    def parent_checkpoint(self) -> Path:
        """The folder with a branch's own copy of its parent's `step-N`, for as long as the branch may need that."""
        return self.root / "parent-checkpoint"

    def checkpoints_of(self, parent: Parent) -> Path:
        """Return the folder in which a branch finds its parent's `step-N`."""
        if self.parent_checkpoint.exists() and self.read_parent() == parent:
            return self.parent_checkpoint
        return RunFolder(Path(parent.run)).checkpoints

    @property
    def last_start(self) -> Path:
        """The file with the `LastStart` of the run's ranks."""
        return self.root / "last-start.json"

    @property
    def status(self) -> Path:
        return self.root / "status.json"

    @property
    def stop_request(self) -> Path:
        return self.root / ".stop"

    @property
    def feed(self) -> Path:
        """What rank 0 has told its launcher since this start, in order. Unlike the metrics, it is never rewritten."""
        return self.root / ".feed.jsonl"

    @property
    def slurm(self) -> "SlurmFolder":
        return SlurmFolder(self.root.resolve() / "slurm")

    @property
    def tune(self) -> "TuneFolder":
        return TuneFolder(self.root.absolute() / "tune")

    def read_parent(self) -> Parent | None:
        if not (path := self.parent).exists():
            return None
        try:
            return TypeAdapter(Parent).validate_json(path.read_bytes())
        except ValueError:
            raise InputError(f"{path} is damaged. Restore it, or delete it and remove run.init_from.") from None

    def write_parent(self, parent: Parent) -> None:
        write_atomically(self.parent, json.dumps(parent._asdict(), indent=1))

    def request_stop(self, reason: str) -> None:
        write_atomically(self.stop_request, self.strongest_reason(reason))

    def strongest_reason(self, reason: str) -> str:
        """Of this one and that of the request, if there is one."""
        return max(reason, self.read_stop_request() or reason, key=STOP_REASONS.index)

    def read_stop_request(self) -> str | None:
        try:
            reason = self.stop_request.read_text()
        except FileNotFoundError:
            return None
        return reason if reason in STOP_REASONS else "shardsmith stop"

    def metrics_of(self, step: int) -> dict[str, Any] | None:
        lines = LineFollower(self.metrics)
        lines.offset = _offset_before(self.metrics, step) if self.metrics.exists() else 0
        return next((line for line in lines if line["step"] == step), None)

    def discard_metrics_after(self, step: int) -> None:
        """Moves aside the lines of steps that are about to run again, so that each step stands once."""
        if not self.metrics.exists():
            return
        lines = LineFollower(self.metrics)
        lines.offset = _offset_before(self.metrics, step)
        first_later = next((lines.offset for line in lines if line["step"] > step), None)
        if first_later is not None:
            for line in lines:
                append_line(self.root / "metrics.discarded.jsonl", line)
        os.truncate(self.metrics, lines.offset if first_later is None else first_later)  # and a line that was cut off


def _offset_before(metrics: Path, step: int) -> int:
    """Of a line up to this step, near the end of those. A long run has millions."""
    lines, back = LineFollower(metrics), 2**16
    with metrics.open("rb") as file:
        while (start := metrics.stat().st_size - back) > 0:
            file.seek(start)
            lines.offset = start + len(file.readline())
            if next(iter(lines), {"step": math.inf})["step"] <= step:
                return lines.offset
            back *= 2
    return 0


class TuneFolder:
    def __init__(self, root: Path) -> None:
        self.root, self.trials, self.journal = root, root / "trials", root / "journal.jsonl"
        self.results, self.best, self.report = root / "results.csv", root / "best.yaml", root / "report.html"

    @property
    def rehearsal(self) -> "TuneFolder":
        return TuneFolder(self.root / "rehearsal")


class SlurmFolder:
    def __init__(self, root: Path) -> None:
        self.root, self.script, self.config = root, root / "job.sbatch", root / "config.yaml"
        self.job, self.restarts = root / "job.json", root / "restarts.json"
        self.faulty_nodes = root / "faulty-nodes.txt"

    def log(self, job_id: str) -> Path:
        return self.root / f"job-{job_id}.log"


def rank_log(logs: Path, rank: int) -> Path:
    return logs / f"rank-{rank}.log"
