"""A command as text for bash: its #SBATCH lines, its changes of folder, and its launch line."""

import re
import shlex
from typing import TYPE_CHECKING

from shardsmith.config.secrets import MARK, Secrets, as_word, is_secret, sbatch_option, with_marks, words_with_marks
from shardsmith.errors import InputError
from shardsmith.trainers.common.flags import grouped
from shardsmith.trainers.common.launch_line import inner_shell
from shardsmith.trainers.common.shell_values import REMEDY, quote

if TYPE_CHECKING:
    from shardsmith.trainers.common.command import Command

_DEPENDS_ON_FOLDER = re.compile(r"\$\((?!\()|PWD")


class _Writer:
    """Quotes a command's words so that a shell still works out what was left to it, and fills in the secrets."""

    def __init__(self, command: "Command", secrets: Secrets) -> None:
        self._command = command
        self._secrets = secrets
        self._variables: dict[str, str] = {}  # a piece that was worked out before a `cd`: its variable

    def _word(self, word: str) -> str:
        for piece, variable in self._variables.items():
            word = word.replace(piece, variable)
        unresolved = [*self._command.unresolved, *self._variables.values()]
        if MARK not in word:
            return quote(word, unresolved)
        quoted = []
        for place, piece in enumerate(word.split(MARK)):
            if place % 2:
                quoted.append(as_word(f"{MARK}{piece}{MARK}"))
            elif piece:
                quoted.append(quote(piece, unresolved))
        return "".join(quoted)

    def _words(self, words: list[str]) -> str:
        return " ".join(map(self._word, words_with_marks(words, self._secrets)))

    def moves(self, depth: int) -> list[str]:
        """Return the lines that change the folder at this depth of `bash -c`.

        What a variable took before one of them, such as `$(pwd)`, is still worked out before it.
        """
        lines = []
        for move in self._command.moves:
            if move.depth != depth:
                continue
            for piece in move.held:
                is_new = piece in self._command.unresolved and piece not in self._variables
                if is_new and _DEPENDS_ON_FOLDER.search(piece):
                    name = f"before_cd_{len(self._variables) + 1}"
                    lines.append(f'export {name}="{piece}"')
                    self._variables[piece] = f"${{{name}}}"
            lines.append(f"{self._words(move.words)} || exit")
        return lines

    def settings(self) -> list[str]:
        """Return the variables that stand in front of the line. The trainer inherits a secret one."""
        settings = []
        for name, value in self._command.env.items():
            if MARK in value or not is_secret(name, value):
                value = with_marks(value, self._secrets)
                settings.append(f"{name}={as_word(value) if MARK in value else quote(value)}")
        return settings

    def line(self, first: list[str], rest: list[list[str]], depth: int = 0) -> str:
        """Return the launcher's words on one line, and each flag on a line of its own."""
        if (at := inner_shell(first)) is None:
            return " \\\n    ".join(self._words(words) for words in [first, *rest] if words)
        outside = self._words(first[:at])
        inside = [*self.moves(depth + 1), self.line(first[at:], rest, depth + 1)]
        return outside + " " + shlex.quote("\n".join(inside))


def command_text(command: "Command", secrets: Secrets) -> str:
    """Return the script that starts the command, and takes these secrets from its environment."""
    if not all(move.words for move in command.moves):
        raise InputError(f"{command.origin}: only a shell could tell which `cd` comes before the trainer. {REMEDY}")
    lines = []
    if command.sbatch_lines:
        lines = ["#!/bin/bash", *(sbatch_option(line, secrets) for line in command.sbatch_lines)]
    writer = _Writer(command, secrets)
    lines += writer.moves(depth=0)
    start, *flags = grouped(command.flags)
    first = command.launcher
    if command.entrypoint:
        first = [*first, command.entrypoint, *start]
    lines.append(" ".join([*writer.settings(), writer.line(first, flags)]))
    return "\n".join(lines) + "\n"
