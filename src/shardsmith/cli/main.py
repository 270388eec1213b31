"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import signal
import sys
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardsmith.cli import planning
from shardsmith.cli.arguments import Json, Sources
from shardsmith.cli.output import Output
from shardsmith.errors import InputError, RunError

if TYPE_CHECKING:
    from shardsmith.config.settings import Config

app = typer.Typer(
    help="Pretrains language models, and finds the fastest way to spread one over the devices at hand.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
config_app = typer.Typer(help="Look at a config.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(config_app, name="config")

for command in (planning.plan, planning.calibrate, planning.predict):
    app.command()(command)


def _train(config: "Config", output: Output, **options: Any) -> dict[str, Any]:
    from shardsmith.api.training import train
    from shardsmith.report.progress import training_progress

    with training_progress(output.console, config.train.steps) as show:
        try:
            result = train(config, on_step=show, **options)
        except KeyboardInterrupt:
            output.say("Interrupted. The same command goes on from the last checkpoint, if there is one.")
            raise
    output.say(f"The run is in {config.run.dir}")
    return {"run_dir": config.run.dir, "layout": result.config.layout.model_dump(), **result.metrics}


@app.command()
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
    output.result(_train(load_config(*sources), output, step=step, allow_changes=allow_changes))


@app.command()
def tune(
    sources: Sources,
    then_train: Annotated[bool, typer.Option("--train", help="Go on to train with the winner.")] = False,
    json: Json = False,
) -> None:
    """Measure layouts, and write the results under run.dir/tune. Goes on from where it was stopped."""
    from shardsmith.api.configs import load_config
    from shardsmith.api.tuning import tune
    from shardsmith.report.progress import tuning_progress
    from shardsmith.report.tables import trial_table

    output, config = Output(json), load_config(*sources)
    with tuning_progress(output.console) as show:
        try:
            result = tune(config, on_progress=show)
        except KeyboardInterrupt:
            output.say("Interrupted. The same command goes on, and repeats no finished trial.")
            raise
    output.table("Measured:", trial_table(result.trials))
    output.say("\n".join(["", *result.verdict, f"best.yaml, results.csv and report.html are in {config.run.dir}/tune"]))
    summary = {"best": result.best.layout.model_dump(), "trials": result.trials}
    output.result(summary | {"train": _train(result.best, output)} if then_train else summary)


@config_app.command()
def show(sources: Sources, json: Json = False) -> None:
    """Print the merged config, even an incomplete one."""
    from dataclasses import asdict

    from shardsmith.api.configs import review_config
    from shardsmith.dialects.native import to_yaml

    output, review = Output(json), review_config(*sources)
    if not json:
        notes = [f"# missing: {key}" for key in review.missing]
        notes += [f"# not honoured: {item['key']}: {item['reason']}" for item in review.not_honoured]
        print("\n".join([to_yaml(review.config).rstrip(), *notes]))
    output.result(asdict(review))


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # unwinds, and so ends the ranks
    try:
        app(prog_name="shardsmith")
    except (InputError, RunError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
