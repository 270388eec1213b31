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
    """Write the winning config in the form that the user's came in, and the files of DeepSpeed's autotuner if any."""
    _write_in_dialect(best, folder)
    _write_autotuner_files(best, layout, verdict, trials, folder)


def _write_in_dialect(best: AnyConfig, folder: TuneFolder) -> None:
    """Export the winner beside best.yaml, if its config came from another tool that can express it."""
    dialect = dialect_of(best)
    if not dialect:
        return
    path = folder.root / f"best.{dialect.name}{dialect.suffix_for(best)}"
    try:
        for file, text in export_config(best, dialect.name, path, is_winner=True).items():
            write_atomically(file, text)
        log.info("The winner, in the form that it came in: %s", path)
    except InputError as refusal:  # our trainer has layouts that the other lacks
        path.unlink(missing_ok=True)
        log.warning("The winner is only in best.yaml. %s", refusal)


def _write_autotuner_files(
    best: AnyConfig, layout: Layout, verdict: list[str], trials: list[Row], folder: TuneFolder
) -> None:
    """Write the config, command and summary that DeepSpeed's autotuner would leave, if the trainer has such files."""
    results_folder = folder.root
    if best._imported and best._imported.results_dir:
        results_folder = Path(best._imported.results_dir)
    launch = trainer_of(best).write_optimal(best, layout, results_folder.absolute())
    if not launch:
        return
    write_atomically(results_folder / "cmd_optimal.txt", launch.line(best) + "\n")
    batch_note = f"The global batch was kept at {best.train.global_batch} in every trial."
    summary = [*_summary_table(trials), "", *verdict, batch_note, ""]
    write_atomically(results_folder / "summary.txt", "\n".join(summary))
    log.info("%s %s, cmd_optimal.txt and summary.txt are in %s", batch_note, OPTIMAL_JSON, results_folder)


def _summary_table(trials: list[Row]) -> list[str]:
    """Return the lines of DeepSpeed's table of each ZeRO stage's best trial, from `trials` that are best first."""
    lines = [f"{'tuning_space':14}{'num_experiments':17}{'best_metric_val':17}best_exp_name"]
    for stage in dict.fromkeys(row["zero"] for row in trials):
        rows = [row for row in trials if row["zero"] == stage]
        best_row = rows[0]
        figure = best_row["metric"] or best_row["samples_per_second"]
        outcome = f"{figure:.4g}" if figure else best_row["status"]
        space = f"z{stage}"
        lines.append(f"{space:14}{len(rows):<17}{outcome:17}trial {best_row['trial']}: {layout_of(best_row)}")
    return lines
