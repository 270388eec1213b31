"""Arguments that several commands share."""

from typing import Annotated

import typer

_SOURCES = typer.Argument(metavar="CONFIG... [key=value ...]", help="Files merge left to right, then the overrides.")
Sources = Annotated[list[str], _SOURCES]
OptionalSources = Annotated[list[str] | None, _SOURCES]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value on stdout, and all else on stderr.")]
