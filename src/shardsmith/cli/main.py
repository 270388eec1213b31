"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import errno
import io
import signal
import sys
from typing import Annotated, Any

import typer

from shardsmith.cli import configs, data, foreign, planning, running, runs, starting
from shardsmith.cli.arguments import TakesCommand
from shardsmith.errors import InputError, RunError, StoppedError, describe_os_error
from shardsmith.signals import STOP_SIGNALS

app = typer.Typer(
    help="Pretrains language models, and finds the fastest way to spread one over the devices at hand.",
    no_args_is_help=True,
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
config_app = typer.Typer(
    help="Look at a config, or write it for another trainer.", no_args_is_help=True, rich_markup_mode=None
)
app.add_typer(config_app, name="config")
data_app = typer.Typer(help="Tokenize text, or look into a dataset.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(data_app, name="data")

for command in (
    *(starting.init, planning.plan, running.tune, running.train, running.rehearse, runs.status, runs.stop),
    *(runs.export, runs.generate, runs.compare, planning.calibrate, planning.predict, starting.examples, foreign.run),
):
    app.command(cls=TakesCommand if command in (planning.plan, running.tune, running.train) else None)(command)
app.command("eval")(runs.evaluate)
app.command(context_settings={"allow_interspersed_args": False})(foreign.deepspeed)
config_app.command(cls=TakesCommand)(configs.show)
config_app.command(cls=TakesCommand)(configs.export)
data_app.command()(data.prepare)
data_app.command()(data.inspect)


def _show_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"shardsmith {version('shardsmith')}, torch {version('torch')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass


class _UntilItCloses(io.FileIO):
    """Standard output or error. When its reader or its terminal has gone, the work goes on unseen."""

    def write(self, content: Any) -> int:
        try:
            return super().write(content)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            return len(content)


def _lasting(stream: Any) -> Any:
    if not isinstance(stream, io.TextIOWrapper):
        return stream
    raw = io.BufferedWriter(_UntilItCloses(stream.fileno(), "w", closefd=False))
    # A terminal's encoding may lack the data's letters.
    return io.TextIOWrapper(raw, stream.encoding, "backslashreplace", line_buffering=True)


def main() -> None:
    for number in set(STOP_SIGNALS) - {signal.SIGUSR1}:
        signal.signal(number, lambda got, _: sys.exit(128 + got))  # unwinds, and so ends the ranks
    sys.stdout, sys.stderr = _lasting(sys.stdout), _lasting(sys.stderr)
    try:
        app(prog_name="shardsmith")
    except StoppedError as stop:
        print(stop, file=sys.stderr)
    except (InputError, RunError, OSError) as error:
        print(f"error: {describe_os_error(error) if isinstance(error, OSError) else error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
