"""`train` and `tune`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardsmith.cli.arguments import Json, Sources
from shardsmith.cli.output import Output

if TYPE_CHECKING:
    from shardsmith.config.settings import AnyConfig


def show_training(config: "AnyConfig", output: Output, **options: Any) -> dict[str, Any]:
    from shardsmith.api.training import train
    from shardsmith.report.progress import training_progress

    with training_progress(output.console, config.train.steps) as show:
        try:
            result = train(config, on_step=show, **options)
        except KeyboardInterrupt:
            output.say("Interrupted. The same command goes on from the last checkpoint, if there is one.")
            raise
    if Path(config.run.dir).exists():
        output.say(f"The run is in {config.run.dir}")
    summary = {"run_dir": config.run.dir, "layout": result.config.layout.model_dump(), "stopped_by": result.stopped_by}
    return summary | result.metrics


def show_tuning(config: "AnyConfig", output: Output, then_train: bool) -> dict[str, Any]:
    from shardsmith.api.tuning import tune
    from shardsmith.config.validation import refuse_to_learn_something_else
    from shardsmith.report.progress import tuning_progress
    from shardsmith.report.tables import trial_table

    if then_train and config.backend.kind == "native":
        refuse_to_learn_something_else(config)  # now, and not after the search
    with tuning_progress(output.console) as show:
        try:
            result = tune(config, on_progress=show)
        except KeyboardInterrupt:
            output.say("Interrupted. The same command goes on, and repeats no finished trial.")
            raise
    output.table("Measured:", trial_table(result.trials))
    output.say("\n".join(["", *result.verdict, f"best.yaml, results.csv and report.html are in {config.run.dir}/tune"]))
    summary = {"best": result.best.layout.model_dump(), "trials": result.trials}
    return summary | {"train": show_training(result.best, output)} if then_train else summary


def train(
    sources: Sources,
    step: Annotated[int | None, typer.Option(help="Resume from this step's checkpoint, not the newest.")] = None,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Resume although the data, seed, batch or schedule has changed.")
    ] = False,
    json: Json = False,
) -> None:
    """Train, resuming from run.dir if it holds a checkpoint."""
    from shardsmith.api.configs import load_config

    output = Output(json)
    output.result(show_training(load_config(*sources), output, step=step, allow_changes=allow_changes))


def tune(
    sources: Sources,
    then_train: Annotated[bool, typer.Option("--train", help="Go on to train with the winner.")] = False,
    json: Json = False,
) -> None:
    """Measure layouts, and write the results under run.dir/tune. Goes on from where it was stopped."""
    from shardsmith.api.configs import load_config

    output = Output(json)
    output.result(show_tuning(load_config(*sources), output, then_train))
