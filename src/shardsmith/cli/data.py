"""`data prepare` and `data inspect`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from shardsmith.cli.arguments import Force, Json, MergeFile, TokenizerName, TrustRemoteCode, tokenizer_choice
from shardsmith.cli.output import Output
from shardsmith.errors import InputError


def _counts(found: dict[str, Any]) -> str:
    return "{documents:,} documents, {sequences:,} sequences, {tokens:,} tokens of {dtype}".format(**found)


def prepare(
    inputs: Annotated[
        list[str],
        typer.Argument(help="Files, folders or patterns. A .yaml config or a key=value gives its data section."),
    ],
    prefix: Annotated[Path, typer.Option("--output", "-o", help="Writes this with .bin and .idx added.")],
    tokenizer: TokenizerName = None,
    merge_file: MergeFile = None,
    trust_remote_code: TrustRemoteCode = False,
    text_key: Annotated[str | None, typer.Option(help="The JSON field or Parquet column. Default: text.")] = None,
    append_eod: Annotated[bool, typer.Option(help="End each document with a token.")] = True,
    eod_id: Annotated[
        int | None, typer.Option(min=0, max=2**31 - 1, help="That token. Default: the tokenizer's.")
    ] = None,
    bos: Annotated[bool | None, typer.Option(help="Begin each document with the tokenizer's start token.")] = None,
    force: Force = False,
    workers: Annotated[int | None, typer.Option(min=1, help="Default: one per core.")] = None,
    json: Json = False,
) -> None:
    """Tokenize text, JSON lines or Parquet into Megatron's .bin and .idx."""
    from shardsmith.api import data
    from shardsmith.report.progress import reading_progress

    output = Output(json)
    options = {"tokenizer": tokenizer, "merge_file": merge_file, "trust_remote_code": trust_remote_code or None}
    settings = data.data_settings(inputs, options | {"text_key": text_key, "eod_id": eod_id, "bos": bos})
    output.say(f"Tokenizing with {settings.tokenizer}")
    with reading_progress(output.console) as show:
        made = data.prepare(settings, prefix, append_eod, workers, show, force)
    output.say(f"Wrote {made['prefix']}.bin and .idx in {made['seconds']:,.1f} s: {_counts(made)}")
    output.result(made)


def inspect(
    sources: Annotated[list[str], typer.Argument(metavar="PREFIX | --step N RUN_DIR | --step N CONFIG...")],
    step: Annotated[int | None, typer.Option(min=1, help="Show the samples that this step trains on.")] = None,
    samples: Annotated[int | None, typer.Option(min=0, help="How many to show. Default: 3, or a whole step.")] = None,
    max_tokens: Annotated[int, typer.Option(min=0, help="Of each; 0 is all.")] = 256,
    tokenizer: TokenizerName = None,
    merge_file: MergeFile = None,
    trust_remote_code: TrustRemoteCode = False,
    json: Json = False,
) -> None:
    """Show a dataset's counts and some documents, or the samples of one step."""
    from shardsmith.api import data

    output, choice = Output(json), tokenizer_choice(tokenizer, merge_file, trust_remote_code)
    is_folder = Path(sources[0]).is_dir() and not Path(f"{sources[0]}.idx").is_file()
    if step is not None:
        found = data.inspect_step(sources, step, choice, samples, max_tokens, trust_remote_code)
        output.say(f"Step {step} has {found['batch']} samples.")
    elif len(sources) > 1 or is_folder or sources[0].endswith((".yaml", ".yml")):
        raise InputError("Give one dataset's prefix, or add --step N to look into a run or a config.")
    else:
        found = data.inspect_dataset(Path(sources[0]), choice, 3 if samples is None else samples, max_tokens)
        output.say(_counts(found))
    for one in [] if json else found["samples"]:
        place = "sample {sample:,}: {source} at token {position:,}" if step else "document {document:,}"
        is_cut = len(one["ids"]) < one["tokens"]
        output.say(f"\n{place.format(**one)}, {one['tokens']:,} tokens")
        output.say(repr(one["ids"] if one["text"] is None else one["text"]) + " ..." * is_cut)  # escapes control codes
    if any(one["text"] is None for one in found["samples"]):
        output.say("\nPass the --tokenizer that made this data to see it as text.")
    output.result(found)
