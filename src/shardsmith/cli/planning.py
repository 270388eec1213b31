"""The planner's commands."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from shardsmith.cli.arguments import DryRun, Force, Json, OptionalSources, Sources, TrustConfigCode
from shardsmith.cli.output import Output
from shardsmith.cli.running import show_submission
from shardsmith.errors import InputError, RunError

if TYPE_CHECKING:
    from shardsmith.api.planning import Plan

_MAX_DEVICES = 2**17
_PAST_HELP = "Learn from tables of runs, run and tuning folders, and Megatron and torchtitan logs."


def _counts(text: str) -> list[int]:
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and 0 < int(word) <= _MAX_DEVICES for word in words):
        raise InputError(f"--devices {text} should be counts from 1 to {_MAX_DEVICES}, such as 8,16,32.")
    return [int(word) for word in words]


def plan(
    sources: Sources,
    top: Annotated[int, typer.Option(min=1, help="How many layouts to list.")] = 10,
    explain: Annotated[
        int | None, typer.Option(min=1, help="Break down the layout of this rank. Default: yours, or else the pick.")
    ] = None,
    devices: Annotated[str | None, typer.Option(help="Compare these device counts, such as 8,16,32.")] = None,
    days: Annotated[float | None, typer.Option(help="Plan on the fewest devices that end the run in time.")] = None,
    write: Annotated[Path | None, typer.Option("--output", "-o", help="Write the pick as a config.")] = None,
    html: Annotated[Path | None, typer.Option(help="Write the plan as a page.")] = None,
    force: Force = False,
    trust_remote_code: TrustConfigCode = False,
    json: Json = False,
) -> None:
    """Rank layouts by predicted step time, with their memory. Needs no accelerator."""
    from shardsmith.api import planning
    from shardsmith.api.configs import load_config
    from shardsmith.config.native import to_yaml
    from shardsmith.files import write_atomically
    from shardsmith.outputs import writing
    from shardsmith.report.plans import plan_table, total_of

    output, config = Output(json), load_config(*sources, trust_remote_code=trust_remote_code)
    if days is not None:
        if devices is not None or not 0 < days < math.inf:
            raise InputError("--days should be a positive number. It chooses the devices, so it excludes --devices.")
        config = planning.within_days(config, days)
    if devices is not None:
        if write or explain or html:
            raise InputError(
                "--output, --explain and --html are about one cluster; --devices compares several. Choose."
            )
        rows = planning.plan_device_counts(config, _counts(devices))
        output.table("The predicted pick for each number of devices:", plan_table(rows, "devices"))
        output.result(rows)
        return
    result = planning.plan(config, top=max(top, explain or 0))
    whole = {"stages": result.stages, "total": total_of(result.stages)} if result.stages else {}
    output.result([row | whole if row["is_pick"] else row for row in result.layouts])
    if result.best is None:
        raise RunError("\n".join([*result.advice, *result.notes]))
    _show(result, explain, output)
    with writing("plan", [write, html], force):
        if write:
            write_atomically(write, to_yaml(result.best))
            output.say(f"Wrote the pick to {write}")
        if html:
            from shardsmith.report.page import plan_page

            write_atomically(html, plan_page(result.subject, _with_own(result), result.provenance, result.stages))
            output.say(f"Wrote the page to {html}")


def _with_own(result: "Plan") -> list[dict[str, Any]]:
    doubtful = [result.doubtful] if result.doubtful and not result.doubtful["is_own"] else []
    return [*doubtful, *result.layouts, *([result.own] if result.own and result.own["rank"] is None else [])]


def _show(result: "Plan", explain: int | None, output: Output) -> None:
    from shardsmith.config.layout import Layout
    from shardsmith.report.plans import memory_table, outlook, plan_table, stages_table, time_table

    own, rows = result.own, result.layouts
    output.table(
        f"Predicted{' for the first stage' * bool(result.stages)}, not measured:", plan_table(_with_own(result))
    )
    chosen = next(row for row in rows if row["is_pick"])
    output.say(f"The pick is {Layout(**chosen['layout'])}.\n{outlook(chosen)}")
    if own and own["rank"] and not own["is_pick"]:
        ratio = own["predicted_step_seconds"] / chosen["predicted_step_seconds"]
        output.say(f"Your layout ranks {own['rank']}, at {ratio:.2f} times the pick's step time.")
    if result.doubtful:
        output.say("A doubtful fit is too large by less than the planner's error. `tune` tries such layouts.")
    if result.hint:
        output.say(result.hint)
    for note in result.notes:
        output.say(note)
    if own and (measured := own.get("measured_step_seconds")):
        output.say(
            f"Its log measured {measured:.3g} s a step; the prediction is {own['predicted_step_seconds']:.3g} s."
        )
    row = next((row for row in rows if row["rank"] == explain), None) if explain else own or chosen
    if row is None:
        raise InputError(f"--explain {explain} is past the {len(rows)} layouts that fit.")
    output.table(f"{Layout(**row['layout'])}, with room for {row['room_gib']:.3g} GiB of tensors:", time_table(row))
    output.table("", memory_table(row))
    if row["predicted_host_gib"]:
        output.say(f"Each device also needs {row['predicted_host_gib']:.3g} GiB of its host's memory.")
    if result.stages:
        output.table("Each stage, and the whole run:", stages_table(result.stages))
        for stage in [stage for stage in result.stages if stage["fit"] in ("doubtful", "no")]:
            output.say(f"warning: the stage from step {stage['first_step']:,} is not predicted to fit in any layout.")


def _learn(past: list[Path], sources: list[str], write: Path | None, force: bool, output: Output) -> None:
    """`--from` takes one word, so the further paths of a pattern are among the arguments, beside any config."""
    from shardsmith.api.configs import load_cluster
    from shardsmith.api.predicting import learn_profile
    from shardsmith.config.native import as_override
    from shardsmith.outputs import writing

    settings = [word for word in sources if as_override(word) or Path(word).suffix in (".yaml", ".yml")]
    paths = [*past, *(Path(word) for word in sources if word not in settings)]
    with writing("calibrate", [write], force):
        hardware, path, lessons, sentences = learn_profile(load_cluster(*settings)[0], paths, write)
    output.say("\n".join([*sentences, f"The profile is in {path}"]))
    errors = {"time_error_before": lessons.error_before, "time_error_left_out": lessons.error_left_out}
    output.result({"path": str(path), **errors, "profile": hardware.model_dump(mode="json")})


def calibrate(
    sources: OptionalSources = None,
    past: Annotated[list[Path] | None, typer.Option("--from", metavar="PAST...", help=_PAST_HELP)] = None,
    write: Annotated[Path | None, typer.Option("--output", "-o", help="Write the profile here instead.")] = None,
    force: Force = False,
    dry_run: DryRun = False,
    json: Json = False,
) -> None:
    """Measure this hardware for the planner, or learn it from past runs, and keep the profile."""
    if past:
        if dry_run:
            raise InputError("--from starts no job, so it has no --dry-run.")
        _learn(past, sources or [], write, force, Output(json))
        return
    from shardsmith.api.calibrating import calibrate
    from shardsmith.api.configs import load_cluster
    from shardsmith.launch.clusters import must_queue
    from shardsmith.outputs import check_replaceable, writing
    from shardsmith.supervisor.queueing import submit_calibration

    output, (cluster, references) = Output(json), load_cluster(*sources or [])
    if dry_run or must_queue(cluster):
        check_replaceable("calibrate", [write], force)
        flags = [f"--output={write}"] * bool(write) + ["--force"] * force
        output.result(show_submission(submit_calibration(cluster, references, flags, dry_run), output))
        return
    with writing("calibrate", [write], force):
        hardware, path, laggards = calibrate(cluster, write)
    for variant in hardware.variants:
        rate = variant["tflops"][variant["precision"]] * variant["matmul_efficiency"]
        links = f", links {variant['link_gb_per_second']:.3g} GB/s" if variant["ranks"] > 1 else ""
        output.say(
            f"{variant['ranks']} rank(s), {variant['precision']}: each {rate:.3g} TFLOP/s, "
            f"memory {variant['memory_gb_per_second']:.3g} GB/s{links}"
        )
    if hardware.network_efficiency == 1:
        output.say(f"Between nodes: {hardware.network_gbps:.3g} Gbit/s")
    for sentence in laggards:
        output.say(f"warning: {sentence}")
    output.say(f"The profile is in {path}")
    output.result({"path": str(path), "slow": laggards, "profile": hardware.model_dump(mode="json")})


def predict(
    runs: Annotated[list[Path], typer.Argument(metavar="RUNS.csv", help="A row per run; see docs/planning.md.")],
    write: Annotated[Path, typer.Option("--output", "-o", help="The same table, with the predictions.")],
    past: Annotated[list[Path] | None, typer.Option("--learn-from", metavar="PAST...", help=_PAST_HELP)] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Predict each run of a table. Name the table before --learn-from."""
    from shardsmith.api.predicting import predict_runs
    from shardsmith.outputs import writing

    output, (table, *further) = Output(json), runs
    if further and not past:
        raise InputError(f"predict takes one table. To learn from {further[0]}, put --learn-from before it.")
    with writing("predict", [write], force):
        rows = predict_runs(table, write, [*(past or []), *further])
    count = sum(not row["predicted_failure"] for row in rows)
    output.say(f"Wrote {count:,} predictions to {write}")
    output.result({"runs": len(rows), "predicted": count, "output": str(write)})
