"""A search's outcome in the forms of the tool that the config came from."""

import logging
from pathlib import Path

from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError
from shardsmith.files import write_atomically
from shardsmith.report.tables import layout_of
from shardsmith.run_folder import TuneFolder
from shardsmith.trainers.deepspeed.trainer import OPTIMAL_JSON
from shardsmith.trainers.exporting import export_config
from shardsmith.trainers.registry import dialect_of, trainer_of
from shardsmith.tuner.results import Row

log = logging.getLogger(__name__)


def write_winner(best: AnyConfig, layout: Layout, verdict: list[str], trials: list[Row], folder: TuneFolder) -> None:
    if dialect := dialect_of(best):
        path = folder.root / f"best.{dialect.name}{dialect.suffix_for(best)}"
        try:
            for file, text in export_config(best, dialect.name, path, is_winner=True).items():
                write_atomically(file, text)
            log.info("The winner, in the form that it came in: %s", path)
        except InputError as refusal:  # our trainer has layouts that theirs lacks
            path.unlink(missing_ok=True)
            log.warning("The winner is only in best.yaml. %s", refusal)
    results = Path((best._imported and best._imported.results_dir) or folder.root)
    if launch := trainer_of(best).write_optimal(best, layout, results.absolute()):
        write_atomically(results / "cmd_optimal.txt", launch.line(best) + "\n")
        kept = f"The global batch was kept at {best.train.global_batch} in every trial."
        write_atomically(results / "summary.txt", "\n".join([*_summary(trials), "", *verdict, kept, ""]))
        log.info("%s %s, cmd_optimal.txt and summary.txt are in %s", kept, OPTIMAL_JSON, results)


def _summary(trials: list[Row]) -> list[str]:
    """DeepSpeed's table: the best of each stage in samples per second, best first."""
    lines = [f"{'tuning_space':14}{'num_experiments':17}{'best_metric_val':17}best_exp_name"]
    for stage in dict.fromkeys(row["zero"] for row in trials):
        rows = [row for row in trials if row["zero"] == stage]
        figure = rows[0]["metric"] or rows[0]["samples_per_second"]
        shown = f"{figure:.4g}" if figure else rows[0]["status"]
        lines.append(f"{f'z{stage}':14}{len(rows):<17}{shown:17}trial {rows[0]['trial']}: {layout_of(rows[0])}")
    return lines
