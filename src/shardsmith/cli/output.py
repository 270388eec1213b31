"""Where a command's words go. With `--json`, stdout is one JSON value and everything else goes to stderr."""

import json
import logging
from typing import Any


class Output(logging.Handler):
    """Also prints the package's log messages, above any progress bar."""

    def __init__(self, as_json: bool, prints_a_file: bool = False) -> None:
        from rich.console import Console

        from shardsmith.launch.places import place_from_launcher

        super().__init__()
        self._as_json = as_json
        self._is_silent = bool((place := place_from_launcher()) and place.rank)  # one rank speaks for all
        # Without markup, so that a user's text is never read as a style.
        self.console = Console(
            stderr=as_json or prints_a_file, quiet=self._is_silent, markup=False, highlight=False, emoji=False
        )
        if not self.console.is_terminal:
            self.console.width = 200
        logger = logging.getLogger("shardsmith")
        logger.handlers, logger.propagate = [self], False
        logger.setLevel(logging.INFO)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage())

    def say(self, text: str) -> None:
        self.console.print(text, soft_wrap=True)

    def table(self, title: str, table: Any) -> None:
        """A table wider than the terminal is left to wrap, since squeezing it would cut its figures."""
        self.say(f"\n{title}" if title else "")
        table.width = self.console.measure(table, options=self.console.options.update_width(1000)).maximum
        self.console.print(table, crop=False)

    def result(self, value: Any) -> None:
        if self._as_json and not self._is_silent:
            print(json.dumps(value, indent=2))
