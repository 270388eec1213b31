"""Prints a command's output. With `--json`, stdout is one JSON value and everything else goes to stderr."""

import json
import logging
from typing import Any

_WIDTH_WITHOUT_TERMINAL = 200  # in columns
_MAX_TABLE_WIDTH = 1000


class Output(logging.Handler):
    """The output of one command. It also prints the package's log messages, above any progress bar.

    With `prints_a_file`, stdout is kept for the file that the command prints, and the rest goes to stderr.
    """

    def __init__(self, as_json: bool, prints_a_file: bool = False) -> None:
        from rich.console import Console

        from shardsmith.launch.places import place_from_launcher

        super().__init__()
        self._as_json = as_json
        place = place_from_launcher()
        self._is_silent = bool(place and place.rank)  # one rank speaks for all
        # Without markup, so that a user's text is never read as a style.
        self.console = Console(
            stderr=as_json or prints_a_file, quiet=self._is_silent, markup=False, highlight=False, emoji=False
        )
        if not self.console.is_terminal:
            self.console.width = _WIDTH_WITHOUT_TERMINAL
        logger = logging.getLogger("shardsmith")
        logger.handlers = [self]
        logger.propagate = False
        logger.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        """Print a log message."""
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        self.say(prefix + record.getMessage())

    def say(self, text: str) -> None:
        """Print text for a person to read, without breaking its lines."""
        self.console.print(text, soft_wrap=True)

    def table(self, title: str, table: Any) -> None:
        """Print a table. One wider than the terminal is left to wrap, since squeezing it would cut its figures."""
        self.say(f"\n{title}" if title else "")
        wide_options = self.console.options.update_width(_MAX_TABLE_WIDTH)
        table.width = self.console.measure(table, options=wide_options).maximum
        self.console.print(table, crop=False)

    def result(self, value: Any) -> None:
        """Print the command's one JSON value, if `--json` asked for it."""
        if self._as_json and not self._is_silent:
            print(json.dumps(value, indent=2))
