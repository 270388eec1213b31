"""Trials of Shardsmith's own trainer: the real loop in fresh processes, read from its metrics."""

import time
from pathlib import Path

from shardsmith.config.job import Job
from shardsmith.config.layout import Layout
from shardsmith.errors import OutOfMemoryError, RunError
from shardsmith.files import LineFollower
from shardsmith.launch.local import WORKER, LocalLauncher
from shardsmith.measurement import Measurement, Status
from shardsmith.run_folder import RunFolder


class NativeBackend:
    def __init__(self, job: Job, launcher: LocalLauncher) -> None:
        self._job, self._launcher = job, launcher
        # The first step compiles, and on the CPU counts memory. An accelerator's allocator settles in the second.
        self._warmup_steps = 1 if job.config.cluster.device == "cpu" else 2

    def measure(self, layout: Layout, folder: Path, max_seconds: float) -> Measurement:
        config = self._job.config.updated(layout=layout._asdict(), run={"dir": str(folder)})
        job = self._job.model_copy(
            update={"config": config, "trial_steps": self._warmup_steps + config.tune.trial_steps}
        )
        run, deadline = RunFolder(folder), time.monotonic() + max_seconds

        def watch() -> None:
            if time.monotonic() > deadline:
                raise TimeoutError

        status: Status = "ok"
        reason = None
        try:
            self._launcher.run(f"{WORKER}:train", job.model_dump(mode="json"), config.num_devices, run.logs, watch)
        except TimeoutError:
            status, reason = "timeout", f"ended after {max_seconds:.0f} s"
        except RunError as error:
            status, reason = "oom" if isinstance(error, OutOfMemoryError) else "failed", str(error).splitlines()[0]
        if status != "ok":
            return Measurement(status, reason=reason, log=str(run.logs))
        lines = LineFollower(run.metrics).read_new()
        timings = [line["step_seconds"] for line in lines[self._warmup_steps :]]
        return Measurement(status, timings, lines[-1]["peak_gib"], log=str(run.logs))
