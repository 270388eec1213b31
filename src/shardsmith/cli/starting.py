"""The commands `init` and `examples`, which write files to start from."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from shardsmith.cli.arguments import Force, Json
from shardsmith.cli.output import Output

_MODEL_HELP = "A name such as demo, llama3-8b or deepseek-v3, or a Hugging Face model whose shape to take."
_CLUSTER_HELP = "Devices, such as 64xh100-80gb, or a hostfile. Several nodes mean Slurm. Default: a preset's, or here."


def init(
    model: Annotated[str, typer.Argument(help=_MODEL_HELP)] = "demo",
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[key=value ...]")] = None,
    cluster: Annotated[str | None, typer.Option(help=_CLUSTER_HELP)] = None,
    write: Annotated[Path | None, typer.Option("--output", "-o", help="Default: the model's name, here.")] = None,
    force: Force = False,
    json: Json = False,
) -> None:
    """Write a commented config to start from."""
    from shardsmith.api import starting

    output = Output(json)
    path = starting.init(model, cluster, overrides or [], write, force)
    name = shlex.quote(str(path))
    output.say(f"Wrote {path}. Look it over, and then:\n  shardsmith plan {name}\n  shardsmith tune {name} --train")
    output.result({"config": str(path)})


def examples(folder: Annotated[Path, typer.Argument()] = Path("examples"), json: Json = False) -> None:
    """Copy the example configs and scripts to a folder."""
    from shardsmith.api import starting

    output = Output(json)
    starting.copy_examples(folder)
    names = sorted(path.name for path in folder.iterdir())
    output.say(f"Copied the examples to {folder}: {', '.join(names)}")
    output.result({"folder": str(folder)})
