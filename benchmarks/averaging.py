"""The peak memory of a plain export, and of an average of three checkpoints.

python benchmarks/averaging.py
"""

import resource
import tempfile
from pathlib import Path
from typing import Any

import shardsmith
from shardsmith.api.model_export import export_with
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.supervisor.training import train_with

JOB = {
    "model": {"family": "llama", "layers": 8, "hidden": 512, "heads": 8, "vocab": 32000},
    "data": {"synthetic": True, "seq_len": 8},
    "train": {"global_batch": 1, "steps": 3, "precision": "fp32"},
    "cluster": {"device": "cpu", "devices_per_node": 1},
    "run": {"save_every": 1, "keep_last": 3, "eval_every": 0},
}


def measured_export(request: dict[str, Any]) -> None:
    """Export on this rank, and note the peak of its resident memory before and after."""
    from shardsmith.training import worker

    before_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    worker.export(request)
    peak_mib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    line = f"steps {request['steps']}, {request['precision']}: {peak_mib:.0f} MiB, from {before_mib:.0f} MiB"
    Path(request["folder"], "peak.txt").write_text(line)


class MeasuringLauncher(Launcher):
    """A launcher whose exports are measured."""

    def run(self, target: str, *arguments: Any, **options: Any) -> Any:
        return super().run(target.replace(f"{WORKER}:export", "averaging:measured_export"), *arguments, **options)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, MeasuringLauncher([WORKER, "averaging"]) as launcher:
        run = Path(scratch, "run")
        train_with(launcher, shardsmith.load_config(JOB, {"run": {"dir": str(run)}}), None, False, None)
        for precision in ("fp32", "bf16"):
            for average in (None, "last:3"):
                output = Path(scratch, f"{precision}-{average}")
                export_with(launcher, run, output, precision=precision, average=average)
                size_mib = (output / "model.safetensors").stat().st_size / 2**20
                print(f"{(output / 'peak.txt').read_text()}, for a file of {size_mib:.0f} MiB")
