"""`status`, `stop`, `export`, `eval`, `generate` and `compare`, which take the folders of runs."""

from datetime import timedelta
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from shardsmith.cli.arguments import (
    Force,
    Json,
    MergeFile,
    TokenizerName,
    TrustConfigCode,
    TrustRemoteCode,
    tokenizer_choice,
)
from shardsmith.cli.output import Output


class Precision(StrEnum):
    fp32 = "fp32"
    bf16 = "bf16"
    fp16 = "fp16"


class Axis(StrEnum):
    step = "step"
    tokens = "tokens"


def _show(found: dict[str, Any], output: Output) -> None:
    state = "stopping" if found["stopping"] else found["state"]
    detail = f"process {found['pid']} on {found['host']}" if found["alive"] and found["pid"] else found["reason"]
    output.say(f"{state} ({detail})" if detail else state)
    parts = [f"step {found['step']:,} of {found['steps']:,} ({found['step'] / found['steps']:.0%})"]
    if found["seconds_since_step"] is not None:
        parts[0] += f", {timedelta(seconds=max(0, round(found['seconds_since_step'])))} ago"
    figures = {"loss": "loss {:.4f}", "tokens_per_second": "{:,.0f} tokens/s", "mfu": "MFU {:.0%}"}
    output.say("  ".join(parts + [form.format(found[key]) for key, form in figures.items() if found[key] is not None]))
    output.say(f"newest checkpoint: {found['checkpoint'] or 'none'}")
    if found["seconds_left"]:
        output.say(f"about {timedelta(seconds=round(found['seconds_left']))} of training left")
    output.result(found)


def status(run_dir: Path, json: Json = False) -> None:
    """Show where a run stands, and whether it is alive."""
    from shardsmith.api import runs

    _show(runs.status(run_dir), Output(json))


def stop(
    run_dir: Path,
    wait: Annotated[bool, typer.Option("--wait", help="Return only when it has ended.")] = False,
    json: Json = False,
) -> None:
    """Ask a run to save and end after its current step."""
    from shardsmith.api import runs

    output = Output(json)
    _show(runs.stop(run_dir, wait), output)


def export(
    run_dir: Path,
    out_dir: Path,
    step: Annotated[int | None, typer.Option(help="Default: the newest checkpoint.")] = None,
    precision: Annotated[Precision, typer.Option(help="Of the stored weights.")] = Precision.fp32,
    tokenizer: TokenizerName = None,
    merge_file: MergeFile = None,
    trust_remote_code: TrustRemoteCode = False,
    json: Json = False,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    from shardsmith.api import model_export

    output = Output(json)
    made = model_export.export(
        run_dir,
        out_dir,
        step,
        precision.value,
        tokenizer_choice(tokenizer, merge_file, trust_remote_code),
        trust_remote_code,
    )
    output.say(f"Wrote step {made['step']} as a {made['architecture']} to {made['folder']}")
    output.result(made)


def evaluate(
    run_dir: Path,
    sources: Annotated[
        list[str] | None, typer.Argument(metavar="[FILE | key=value]...", help="Default: the run's validation data.")
    ] = None,
    step: Annotated[int | None, typer.Option(help="Default: the newest checkpoint.")] = None,
    trust_remote_code: TrustConfigCode = False,
    json: Json = False,
) -> None:
    """Give a checkpoint's loss, perplexity and bits per byte, for each source."""
    from shardsmith.api import evaluating
    from shardsmith.config.native import as_override
    from shardsmith.report.tables import loss_table

    output, overrides = Output(json), [word for word in sources or [] if as_override(word)]
    found = evaluating.evaluate(
        run_dir,
        step,
        [word for word in sources or [] if word not in overrides],
        overrides,
        trust_remote_code=trust_remote_code,
    )
    output.table(f"Step {found['step']:,}:", loss_table(found))
    output.result(found)


def generate(
    run_dir: Path,
    prompt: str,
    step: Annotated[int | None, typer.Option(help="Default: the newest checkpoint.")] = None,
    max_tokens: Annotated[int, typer.Option(min=1, max=2**20, help="It also ends where a document does.")] = 100,
    temperature: Annotated[float, typer.Option(min=0, max=100, help="0 takes the likeliest token.")] = 0.8,
    top_p: Annotated[float, typer.Option(min=0, max=1, help="Of the probability, the share to draw from.")] = 0.95,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1)] = 0,
    tokenizer: TokenizerName = None,
    merge_file: MergeFile = None,
    trust_remote_code: TrustRemoteCode = False,
    json: Json = False,
) -> None:
    """Sample a continuation from a checkpoint."""
    from shardsmith.api import evaluating

    output, choice = Output(json), tokenizer_choice(tokenizer, merge_file, trust_remote_code)
    sampling = {"max_tokens": max_tokens, "temperature": temperature, "top_p": top_p, "seed": seed}
    found = evaluating.generate(run_dir, prompt, step, choice=choice, trust_remote_code=trust_remote_code, **sampling)
    text = prompt + found["continuation"]  # in which no control code may reach the terminal
    output.say("".join(one if one.isprintable() or one in "\n\t" else repr(one)[1:-1] for one in text))
    output.result(found)


def compare(
    run_dirs: Annotated[
        list[Path], typer.Argument(help="Our runs, or TensorBoard folders. The first is the reference.")
    ],
    metric: Annotated[
        str, typer.Option(help="A field of metrics.jsonl such as val_losses/web, or a TensorBoard tag.")
    ] = "loss",
    against: Annotated[Axis, typer.Option(help="What the curves are drawn and matched by.")] = Axis.step,
    tolerance: Annotated[float, typer.Option(min=0, help="Relative to the reference's value.")] = 0.01,
    prefix: Annotated[Path, typer.Option("--output", "-o", help="Writes this with .csv and .html added.")] = Path(
        "compare"
    ),
    check: Annotated[bool, typer.Option("--check", help="Exit with status 1 if they part.")] = False,
    force: Force = False,
    json: Json = False,
) -> None:
    """Draw runs' curves together, say whether they agree, and which ended best."""
    from shardsmith.report import comparing

    output = Output(json)
    found = comparing.compare(run_dirs, metric, tolerance, prefix, force, against.value)
    output.say("\n".join([*found["verdict"], f"Wrote {found['csv']} and {found['page']}"]))
    output.result(found)
    if check and not found["agree"]:
        raise typer.Exit(1)
