"""FlagScale's tree of files, which drives Megatron or Shardsmith's trainer."""

import math
import shutil
from datetime import datetime
from pathlib import Path
from typing import Any

from shardsmith.config.documents import with_changes
from shardsmith.config.layout import Layout
from shardsmith.config.native import Override
from shardsmith.config.secrets import Secrets
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.validation import with_shape
from shardsmith.errors import InputError
from shardsmith.files import write_atomically, write_csv
from shardsmith.report.tables import layout_of
from shardsmith.trainers.common.command import Command
from shardsmith.trainers.common.flags import parse_flags
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.trainer import Files
from shardsmith.trainers.common.writing import yaml_text
from shardsmith.trainers.flagscale import reading as reader
from shardsmith.trainers.flagscale import writing as flagscale
from shardsmith.trainers.flagscale.tree import compose, is_flagscale
from shardsmith.trainers.megatron.dialect import MegatronScript

_ROOTS = ("experiment", "auto_tuner", "action", "hydra", "train")


class FlagScaleTree(MegatronScript):
    name, suffix, takes_engine_json = "flagscale", ".yaml", False

    def claims_command(self, command: Command) -> bool:
        return False

    def claims(self, values: dict[str, Any]) -> bool:
        return is_flagscale(values)

    def takes_override(self, override: Override, files: Files) -> bool:
        root = override.key.partition(".")[0]
        return bool(override.sign) or root in _ROOTS or any(root in document.values for document in files.documents)

    def read(self, files: Files, overrides: list[Override], reading: Reading) -> None:
        reading.imported.document = (tree := compose(files.documents, overrides)).values
        reader.read(tree, reading)

    def write(self, config: AnyConfig, layout: Layout | None, path: Path, secrets: Secrets) -> dict[Path, str]:
        flags, engine = self.changes(config := with_shape(config), layout)
        if engine is not None:
            raise InputError(
                "FlagScale cannot drive Megatron-DeepSpeed. Add backend.kind=native to export the settings alone."
            )
        if (tree := self.document(config)) is None:
            tree, flags = flagscale.new_tree(config), parse_flags(self.given(config)[0]) | flags
        runner = (tree.get("experiment") or {}).get("runner") or {}
        if config.cluster.devices_per_node and ("nproc_per_node" in runner or self.document(config) is None):
            sizes = {"nnodes": config.cluster.nodes, "nproc_per_node": config.cluster.devices_per_node}
            tree = with_changes(tree, {f"experiment.runner.{name}": size for name, size in sizes.items()})
        tree = flagscale.with_leaves(tree, flags)
        needed = self.environment(config, layout, config.backend.env).items()
        tree = with_changes(tree, {f"experiment.envs.{k}": v for k, v in needed if config.backend.env.get(k) != v})
        if config.tune.chosen:  # a winner, which is there to be run
            tree = tree | {"action": "run"}
        if secrets:
            tree = flagscale.without_secrets(tree, config, secrets)
        return {path: yaml_text(tree)}

    def write_history(self, config: AnyConfig, verdict: list[str], trials: list[tuple[dict[str, Any], Any]]) -> None:
        folder = Path(config.run.dir, "auto_tuner")
        history = [_history_row(with_shape(config), row, entry) for row, entry in _by_performance(config, trials)]
        write_csv(folder / "history.csv", history)
        lines = [f"task_{row['trial']}: {layout_of(row)}: {row['status']}" for row, _ in trials]
        write_atomically(folder / "tuner.log", "\n".join([*lines, *verdict, ""]))
        for row, entry in trials:
            if entry.result.log and (logs := Path(entry.result.log).parent).is_dir():
                shutil.copytree(logs, folder / f"task_{row['trial']}" / "logs", dirs_exist_ok=True)


def _performance(row: dict[str, Any]) -> float | None:
    """A trial's figure in history.csv: the user's metric, or else milliseconds per step. A failed trial has none."""
    if row["status"] not in ("ok", "stopped"):
        return None
    return round(row["metric"] or 1000 * row["step_seconds"], 3)


def _by_performance(config: AnyConfig, trials: list[tuple[dict[str, Any], Any]]) -> list[tuple[dict[str, Any], Any]]:
    """The winner, then the other trials from the best figure to the worst, and then those without one."""

    def place(trial: tuple[dict[str, Any], Any]) -> tuple[bool, float]:
        row, _ = trial
        figure = _performance(row)
        if figure is None:
            figure = math.inf
        elif row["metric"] and config.backend.step_unit == "higher":
            figure = -figure
        return not row["is_winner"], figure

    return sorted(trials, key=place)


def _history_row(config: Config, row: dict[str, Any], entry: Any) -> dict[str, Any]:
    performance = _performance(row)
    has_score = performance is not None
    history = {
        "idx": row["trial"],
        **flagscale.history_columns(config, entry.layout),
        "elapsed_time": round(entry.seconds, 2),
        "start_time": f"{datetime.fromtimestamp(entry.started_at):%Y-%m-%d %H:%M:%S}",
        "max_mem": "OOM" if row["status"] == "oom" else row["peak_gib"] and round(1024 * row["peak_gib"], 2),
        "performance": performance,
        "error": None if has_score else row["reason"],
        "stopped_by_tuner": row["status"] in ("stopped", "timeout") or None,
        "status": row["status"],
        "trainer": row["trainer"],
        "remark": row["reason"] if has_score else None,
    }
    return {column: str(value) if isinstance(value, bool) else value for column, value in history.items()}


FLAGSCALE_TREE = FlagScaleTree()
