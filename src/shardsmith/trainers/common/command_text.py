"""Writes a command as text for bash: its #SBATCH lines, its changes of folder, and its launch line."""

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
        self._references: dict[str, str] = {}  # by expression that is worked out before a `cd`: its `${variable}`

    def _word(self, word: str) -> str:
        """Quote one word. A name between two `MARK`s stands for a secret, and becomes a reference to that variable."""
        for expression, reference in self._references.items():
            word = word.replace(expression, reference)
        unresolved = [*self._command.unresolved, *self._references.values()]
        if MARK not in word:
            return quote(word, unresolved)
        quoted = []
        for index, part in enumerate(word.split(MARK)):
            is_secrets_name = index % 2 == 1  # which stands between two marks
            if is_secrets_name:
                quoted.append(as_word(f"{MARK}{part}{MARK}"))
            elif part:
                quoted.append(quote(part, unresolved))
        return "".join(quoted)

    def _words(self, words: list[str]) -> str:
        return " ".join(map(self._word, words_with_marks(words, self._secrets)))

    def folder_changes(self, depth: int) -> list[str]:
        """Return the lines that change the folder at this depth of `bash -c`.

        What a variable took before one of them, such as `$(pwd)`, is still worked out before it.
        """
        lines = []
        for change in self._command.folder_changes:
            if change.depth != depth:
                continue
            for expression in change.evaluated_before:
                is_new = expression in self._command.unresolved and expression not in self._references
                if is_new and _DEPENDS_ON_FOLDER.search(expression):
                    name = f"before_cd_{len(self._references) + 1}"
                    lines.append(f'export {name}="{expression}"')
                    self._references[expression] = f"${{{name}}}"
            lines.append(f"{self._words(change.words)} || exit")
        return lines

    def settings(self) -> list[str]:
        """Return the `NAME=value` words in front of the line. A secret one is left out, for the trainer to inherit."""
        settings = []
        for name, value in self._command.env.items():
            if MARK in value or not is_secret(name, value):
                marked = with_marks(value, self._secrets)
                quoted = as_word(marked) if MARK in marked else quote(marked, self._command.unresolved)
                settings.append(f"{name}={quoted}")
        return settings

    def line(self, start: list[str], flags: list[list[str]], depth: int = 0) -> str:
        """Return the words of `start` on one line, and each flag with its values on a line of its own.

        If `start` has a `bash -c`, all that follows it is quoted as that shell's one argument. `depth` counts the `bash
        -c`s around this line.
        """
        text_index = inner_shell(start)
        if text_index is None:
            return " \\\n    ".join(self._words(words) for words in [start, *flags] if words)
        outside = self._words(start[:text_index])
        inside = [*self.folder_changes(depth + 1), self.line(start[text_index:], flags, depth + 1)]
        return outside + " " + shlex.quote("\n".join(inside))


def command_text(command: "Command", secrets: Secrets) -> str:
    """Return the script that starts the command, and takes these secrets from its environment."""
    if not all(change.words for change in command.folder_changes):
        raise InputError(f"{command.origin}: only a shell could tell which `cd` comes before the trainer. {REMEDY}")
    lines = []
    if command.sbatch_lines:
        lines = ["#!/bin/bash", *(sbatch_option(line, secrets) for line in command.sbatch_lines)]
    writer = _Writer(command, secrets)
    lines += writer.folder_changes(depth=0)
    positional_words, *flags = grouped(command.flags)
    start = command.launcher
    if command.entrypoint:
        start = [*start, command.entrypoint, *positional_words]
    lines.append(" ".join([*writer.settings(), writer.line(start, flags)]))
    return "\n".join(lines) + "\n"
