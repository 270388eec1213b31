"""`train`, `tune` and `rehearse`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardsmith.cli.arguments import DryRun, Json, Sources, TrustParentCode
from shardsmith.cli.output import Output
from shardsmith.errors import InputError

if TYPE_CHECKING:
    from shardsmith.config.settings import AnyConfig
    from shardsmith.supervisor.queueing import Submission


def show_submission(submission: "Submission", output: Output) -> dict[str, Any]:
    if submission.job_id:
        output.say(f"Submitted Slurm job {submission.job_id}. Its output goes to {submission.log}")
    else:
        output.say(submission.script.rstrip())
    return vars(submission)


def queue(config: "AnyConfig", output: Output, words: list[str], sources: list[str], dry_run: bool = False) -> bool:
    """Submits the command, if it has to wait for an allocation. `words` are its name and flags."""
    from shardsmith.launch.clusters import must_queue
    from shardsmith.supervisor.queueing import submit

    if dry_run and config.cluster.launcher != "slurm":
        raise config.blame("cluster.launcher", "has no script for --dry-run to print. Pass cluster.launcher=slurm.")
    if not dry_run and not must_queue(config.cluster):
        return False
    is_foreign = config._imported and config._imported.dialect  # its files say more than a copy of the config would
    output.result(
        show_submission(submit(config, *words, sources=sources if is_foreign else None, dry_run=dry_run), output)
    )
    return True


def show_training(config: "AnyConfig", output: Output, **options: Any) -> dict[str, Any]:
    from shardsmith.api.training import train
    from shardsmith.report.progress import training_progress
    from shardsmith.resolve.saved import filled_in

    steps = filled_in(config, options.get("step")).train.steps
    with training_progress(output.console, steps) as show:
        try:
            result = train(config, on_step=show, **options)
        except KeyboardInterrupt:
            output.say("Interrupted. The same command goes on from the last checkpoint, if there is one.")
            raise
    if Path(config.run.dir).exists():
        output.say(f"The run is in {config.run.dir}")
    summary = {"run_dir": config.run.dir, "layout": result.config.layout.model_dump(), "stopped_by": result.stopped_by}
    return summary | result.metrics


def show_tuning(config: "AnyConfig", output: Output, then_train: bool, rehearses: bool = False) -> dict[str, Any]:
    from shardsmith.api.tuning import tune
    from shardsmith.config.validation import refuse_to_learn_something_else
    from shardsmith.report.progress import tuning_progress
    from shardsmith.report.tables import trial_table
    from shardsmith.resolve.parents import owning_its_start_early
    from shardsmith.resolve.resuming import check_can_resume
    from shardsmith.trainers.registry import trainer_of

    if then_train and trainer_of(config).is_ours:
        refuse_to_learn_something_else(config)  # now, and not after the search
        with owning_its_start_early(config):
            check_can_resume(config)
    with tuning_progress(output.console) as show:
        try:
            result = tune(config, rehearse=rehearses, on_progress=show)
        except KeyboardInterrupt:
            output.say("Interrupted. The same command goes on, and repeats no finished trial.")
            raise
    output.table("Rehearsed:" if rehearses else "Measured:", trial_table(result.trials, output.console.width))
    output.say("\n".join(["", *result.verdict, f"best.yaml, results.csv and report.html are in {result.folder}"]))
    summary = {"best": result.best.layout.model_dump(), "trials": result.trials}
    return summary | {"train": show_training(result.best, output)} if then_train else summary


def train(
    sources: Sources,
    step: Annotated[int | None, typer.Option(help="Resume from this step's checkpoint, not the newest.")] = None,
    allow_changes: Annotated[
        bool, typer.Option("--allow-changes", help="Resume although the data, seed, batch or schedule has changed.")
    ] = False,
    dry_run: DryRun = False,
    trust_remote_code: TrustParentCode = False,
    json: Json = False,
) -> None:
    """Train, resuming from run.dir if it holds a checkpoint."""
    from shardsmith.api.configs import load_to_run

    output, config = Output(json), load_to_run(*sources, trust_remote_code=trust_remote_code)
    flags = [*[f"--step={step}"] * (step is not None), *["--allow-changes"] * allow_changes]
    if not queue(config, output, ["train", *flags], sources, dry_run):
        output.result(show_training(config, output, step=step, allow_changes=allow_changes))


def tune(
    sources: Sources,
    then_train: Annotated[bool, typer.Option("--train", help="Go on to train with the winner.")] = False,
    rehearses: Annotated[bool, typer.Option("--rehearse", help="Rehearse each layout on one device.")] = False,
    dry_run: DryRun = False,
    trust_remote_code: TrustParentCode = False,
    json: Json = False,
) -> None:
    """Measure layouts, and write the results under run.dir/tune. Goes on from where it was stopped."""
    from shardsmith.api.configs import load_to_run

    output, config = Output(json), load_to_run(*sources, trust_remote_code=trust_remote_code)
    if rehearses and (then_train or dry_run):
        raise InputError("--rehearse runs here, on one device. Use --train or --dry-run in a later command.")
    if rehearses or not queue(config, output, ["tune", *["--train"] * then_train], sources, dry_run):
        output.result(show_tuning(config, output, then_train, rehearses))


def rehearse(sources: Sources, trust_remote_code: TrustParentCode = False, json: Json = False) -> None:
    """Measure a large layout on one device.

    One rank of each pipeline stage runs, which gives its memory and its compute time.
    """
    from shardsmith.api import rehearsing
    from shardsmith.api.configs import load_to_run
    from shardsmith.report.tables import stage_table

    output = Output(json)
    found = rehearsing.rehearse(load_to_run(*sources, trust_remote_code=trust_remote_code))
    output.table(f"Measured on one {found['rehearsed_on']}:", stage_table(found["stages"]))
    fits = {"safe": "fits", "narrow": "barely fits", "no": "does not fit"}[found["fit"]]
    output.say(
        "\nMeasured: a peak of {peak_gib:.3g} GiB, which {fits} in {room_gib:.3g},"
        " and {compute_seconds:.3g} s of computing."
        "\nPredicted: {predicted_communication_seconds:.3g} s of communication and {predicted_idle_seconds:.3g} s idle,"
        " which makes {predicted_step_seconds:.3g} s a step.".format(**found, fits=fits)
    )
    output.result(found)
