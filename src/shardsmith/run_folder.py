"""Where a run keeps its files."""

import json
from dataclasses import dataclass
from pathlib import Path

from shardsmith.files import LineFollower, append_line, write_atomically

# From the weakest to the strongest. None is no reason to stop.
STOP_REASONS = (
    None,
    "run.stop_every",
    "run.stop_after_minutes",
    "SIGUSR1",
    "SIGTERM",
    "shardsmith stop",
    "run.kill_switch",
)


@dataclass(frozen=True)
class RunFolder:
    root: Path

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
        return SlurmFolder(self.root.absolute() / "slurm")

    @property
    def tune(self) -> "TuneFolder":
        return TuneFolder(self.root.absolute() / "tune")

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

    def discard_metrics_after(self, step: int) -> None:
        """Moves aside the lines of steps that are about to run again, so that each step stands once."""
        if not self.metrics.exists():
            return
        lines = LineFollower(self.metrics).read_new()
        for line in lines:
            if line["step"] > step:
                append_line(self.root / "metrics.discarded.jsonl", line)
        write_atomically(self.metrics, "".join(json.dumps(line) + "\n" for line in lines if line["step"] <= step))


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
