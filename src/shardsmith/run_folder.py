"""Where a run keeps its files."""

import json
from dataclasses import dataclass
from pathlib import Path

from shardsmith.files import LineFollower, append_line, write_atomically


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
    def tune(self) -> "TuneFolder":
        return TuneFolder(self.root.absolute() / "tune")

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


def rank_log(logs: Path, rank: int) -> Path:
    return logs / f"rank-{rank}.log"
