"""`tune`."""

import csv
import io
import logging
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from shardsmith.api.resolving import (
    describe,
    look_at_device,
    peak_flops,
    predictor_for,
    resolve_devices,
    resolve_model,
    with_layout,
)
from shardsmith.backends.native import NativeBackend
from shardsmith.config.job import Job
from shardsmith.config.layout import Layout
from shardsmith.config.rules import Workload
from shardsmith.config.settings import Config
from shardsmith.config.shape import Shape
from shardsmith.config.validation import refuse_what_is_not_honoured
from shardsmith.data.sources import prepare_sources
from shardsmith.dialects.native import to_yaml
from shardsmith.errors import InputError, RunError
from shardsmith.files import hold_folder, write_atomically
from shardsmith.launch.local import LocalLauncher
from shardsmith.measurement import Measurement
from shardsmith.planner.choice import choose_layout
from shardsmith.planner.space import valid_layouts
from shardsmith.run_folder import RunFolder
from shardsmith.tuner.search import Search

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TuneResult:
    best: Config  # complete, for `train`
    trials: list[dict[str, Any]]  # the rows of results.csv, best first


def tune(config: Config, *, on_trial: Callable[[dict[str, Any]], object] | None = None) -> TuneResult:
    """Measures layouts, and writes `results.csv` and `best.yaml` under `run.dir`/tune."""
    refuse_what_is_not_honoured(config)
    folder = RunFolder(Path(config.run.dir)).tune
    with LocalLauncher() as launcher:
        config = resolve_devices(resolve_model(config), launcher)
        device = look_at_device(config.cluster.device, launcher)
        own = choose_layout(config, predictor_for(config, device))
        space = list(valid_layouts(Workload.of(config), config.tune.space.model_dump(exclude_none=True)))
        if not space:
            raise InputError("tune.space holds no valid layout. Widen it.")
        job = Job(config=config, sources=prepare_sources(config), peak_flops=peak_flops(config, device, launcher))
        log.info("Tuning %s: %d layouts", describe(job), len(space))
        search = Search(sorted(space, key=lambda layout: (layout != own, -layout.micro_batch)))
        backend, deadline = NativeBackend(job, launcher), time.monotonic() + config.tune.max_seconds
        rows: list[dict[str, Any]] = []
        with hold_folder(folder, "tuner"):
            shutil.rmtree(folder / "trials", ignore_errors=True)
            while (layout := search.ask()) and len(rows) != config.tune.max_trials:
                if (left := deadline - time.monotonic()) <= 0:
                    break
                name = f"{len(rows) + 1:03}-" + str(layout).replace(" ", "-").replace("=", "")
                result = backend.measure(layout, folder / "trials" / name, min(left, config.tune.trial_seconds or left))
                search.tell(layout, result)
                rows.append(_row(len(rows) + 1, layout, result, job))
                if on_trial:
                    on_trial(rows[-1])
            rows.sort(key=lambda row: row["step_seconds"] or float("inf"))
            table = io.StringIO()
            writer = csv.DictWriter(table, rows[0])
            writer.writeheader()
            writer.writerows(rows)
            write_atomically(folder / "results.csv", table.getvalue())
            if search.best is None:
                raise RunError(f"No layout finished. See {folder / 'results.csv'}")
            best = with_layout(config, search.best).updated(tune={"chosen": list(Layout._fields)})
            write_atomically(folder / "best.yaml", to_yaml(best))
    return TuneResult(best, rows)


def _row(trial: int, layout: Layout, result: Measurement, job: Job) -> dict[str, Any]:
    config, seconds = job.config, result.step_seconds
    flops = Shape.of(config).step_flops(config.train.global_batch)
    return {
        "trial": trial,
        "status": result.status,
        "evidence": "measured",
        **layout._asdict(),
        "step_seconds": seconds,
        "spread_seconds": result.spread_seconds,
        "tokens_per_second": seconds and config.train.global_batch * config.data.seq_len / seconds,
        "mfu": seconds and job.peak_flops and flops / (seconds * job.peak_flops * config.num_devices),
        "peak_gib": result.peak_gib,
        "predicted_step_seconds": None,
        "predicted_peak_gib": None,
        "reason": result.reason,
        "log": result.log,
    }
