"""Writes a search as FlagScale's own tuner would leave it: history.csv, tuner.log, and each task's logs."""

import math
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from shardsmith.architecture.stages import uneven_ends
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.validation import with_shape
from shardsmith.files import write_atomically, write_csv
from shardsmith.report.tables import layout_of
from shardsmith.trainers.flagscale.tuner import DIMENSIONS
from shardsmith.trainers.megatron.recomputation import granularity_of

Trial = tuple[dict[str, Any], Any]  # its row of the search's results, and its entry in the journal

_MS_PER_SECOND = 1000
_MIB_PER_GIB = 1024


def write_history(config: AnyConfig, verdict: list[str], trials: list[Trial]) -> None:
    """Write the trials so far, and the lines of the verdict, into the run's folder `auto_tuner`."""
    folder = Path(config.run.dir, "auto_tuner")
    history = [_history_row(with_shape(config), row, entry) for row, entry in _by_performance(config, trials)]
    write_csv(folder / "history.csv", history)
    lines = [f"task_{row['trial']}: {layout_of(row)}: {row['status']}" for row, _ in trials]
    write_atomically(folder / "tuner.log", "\n".join([*lines, *verdict, ""]))
    for row, entry in trials:
        if entry.result.log and (logs := Path(entry.result.log).parent).is_dir():
            shutil.copytree(logs, folder / f"task_{row['trial']}" / "logs", dirs_exist_ok=True)


def _performance(row: dict[str, Any]) -> float | None:
    """Return a trial's figure: the user's metric, or else milliseconds per step. A failed trial has none."""
    if row["status"] not in ("ok", "stopped"):
        return None
    return round(row["metric"] or _MS_PER_SECOND * row["step_seconds"], 3)


def _by_performance(config: AnyConfig, trials: list[Trial]) -> list[Trial]:
    """Sort trials: the winner, then the others from the best figure to the worst, and then those without one."""

    def place(trial: Trial) -> tuple[bool, float]:
        row, _ = trial
        figure = _performance(row)
        if figure is None:
            figure = math.inf
        elif row["metric"] and config.backend.step_unit == "higher":
            figure = -figure
        return not row["is_winner"], figure

    return sorted(trials, key=place)


def _max_memory(row: dict[str, Any]) -> str | float | None:
    """Return a trial's peak memory in MiB, or "OOM" if it ran out."""
    if row["status"] == "oom":
        return "OOM"
    peak_gib = row["peak_gib"]
    return round(_MIB_PER_GIB * peak_gib, 2) if peak_gib else peak_gib


def _history_row(config: Config, row: dict[str, Any], entry: Any) -> dict[str, Any]:
    """Return a trial's row of history.csv, in which truth values are spelt as Python prints them."""
    performance = _performance(row)
    has_score = performance is not None
    history = {
        "idx": row["trial"],
        **_layout_columns(config, entry.layout),
        "elapsed_time": round(entry.seconds, 2),
        "start_time": f"{datetime.fromtimestamp(entry.started_at):%Y-%m-%d %H:%M:%S}",
        "max_mem": _max_memory(row),
        "performance": performance,
        "error": None if has_score else row["reason"],
        "stopped_by_tuner": True if row["status"] in ("stopped", "timeout") else None,
        "status": row["status"],
        "trainer": row["trainer"],
        "remark": row["reason"] if has_score else None,
    }
    return {column: str(value) if isinstance(value, bool) else value for column, value in history.items()}


def _end_stage_layers(config: Config, layout: Layout) -> tuple[int | None, int | None]:
    """Return the layers of the first and of the last stage, if the split is uneven."""
    layers = config.model.layers
    if layout.stage_split and layout.virtual_stages == 1:
        return layout.stage_split[0], layout.stage_split[-1]
    if layers % layout.pp and config.backend.kind != "native":
        return uneven_ends(layers, layout.pp)
    return None, None


def _layout_columns(config: Config, layout: Layout) -> dict[str, Any]:
    """Return a layout as history.csv has it."""
    columns: dict[str, Any] = dict.fromkeys(DIMENSIONS)
    for name, dimension in DIMENSIONS.items():
        if dimension.layout_key:
            columns[name] = getattr(layout, dimension.layout_key)
    is_full = layout.recompute == "full"
    is_interleaved = layout.virtual_stages > 1
    first_layers, last_layers = _end_stage_layers(config, layout)
    return columns | {
        "use_distributed_optimizer": layout.zero > 0,
        "num_layers_per_virtual_pipeline_stage": config.model.layers // layout.num_stages if is_interleaved else None,
        "use_recompute": layout.recompute != "none",
        "recompute_method": layout.recompute_method if is_full else None,
        "recompute_granularity": granularity_of(layout),
        "recompute_num_layers": layout.recompute_layers if is_full else None,
        "decoder_first_pipeline_num_layers": first_layers,
        "decoder_last_pipeline_num_layers": last_layers,
        "acc_step": layout.num_micro_batches(config.train.global_batch),
    }
