"""The dialect of a launch line that starts `Trainer`: recognising it, and writing it back with a layout."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from shardsmith.config.layout import Layout
from shardsmith.config.native import Override
from shardsmith.config.secrets import Secrets
from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError
from shardsmith.trainers.common.command import Command
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.script import script_remarks, script_text
from shardsmith.trainers.common.trainer import Dialect, Files
from shardsmith.trainers.transformers.job import KIND, PROBE, Job, changed_arguments, changed_variables, with_arguments
from shardsmith.trainers.transformers.reading import TRL_SCRIPT, read, starts_trainer


def _as_python(arguments: dict[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in arguments.items()]


def _takes_flags(config: AnyConfig) -> bool:
    return config.backend.entrypoint == TRL_SCRIPT or Job.of(config).takes_flags


class TrainerLine(Dialect):
    """The launch line of a script on `Trainer`, or `trl sft`. Only its layout is ever changed."""

    name = KIND
    kind = KIND
    suffix = ".sh"
    needs_devices = True
    can_be_read_back = False

    def claims_words(self, words: Sequence[str]) -> bool:
        return starts_trainer(words)

    def claims_command(self, command: Command) -> bool:
        return starts_trainer([*command.launcher, command.entrypoint or "", *command.flags])

    def takes_override(self, override: Override, files: Files) -> bool:
        """Take none, since a script's flags cannot be checked here. They belong in the line."""
        return False

    def read(self, files: Files, overrides: list[Override], reading: Reading) -> None:
        if len(files.commands) > 1:
            raise InputError("Several launch lines of transformers' Trainer were given. Give one.")
        if not reading.is_for(KIND):
            raise InputError(
                "A script on transformers' Trainer has its own data and loss, so no other backend.kind can run it."
            )
        read(files.commands[0], reading, is_to_run=files.may_run_code)

    def remarks(self, config: AnyConfig, layout: Layout | None) -> Iterator[str]:
        """Name the arguments to change, where no flag can change them."""
        arguments = changed_arguments(config, layout) if layout else {}
        if arguments and not _takes_flags(config):
            yield (
                "The script does not take its TrainingArguments from flags. Change them where it builds or reads "
                f"them: {', '.join(_as_python(arguments))}."
            )
        if command := self.document(config):
            yield from script_remarks(command, config)

    def write(self, config: AnyConfig, layout: Layout | None, path: Path, secrets: Secrets) -> dict[Path, str]:
        """Return the user's own line with the layout's flags, or else with the probe in front of the script."""
        command: Command | None = self.document(config)
        if command is None:
            raise InputError("Only a launch line of transformers' Trainer can be written as one. Put it after `--`.")
        arguments = changed_arguments(config, layout) if layout else {}
        variables = changed_variables(config, layout) if layout else {}
        command = command._replace(flags=config.backend.args, env=config.backend.env | variables)
        if _takes_flags(config) or not arguments:
            command = command._replace(flags=with_arguments(command.flags, arguments))
            return {path: script_text(command, config, secrets)}

        comments = [
            "The script does not take its TrainingArguments from flags. Change these where it builds or reads them:",
            *(f"    {argument}" for argument in _as_python(arguments)),
            "Until then, this line sets them from outside.",
        ]
        names_module = command.launcher[-1:] in (["-m"], ["--module"])
        command = command._replace(
            launcher=command.launcher[:-1] if names_module else command.launcher,
            entrypoint=str(PROBE),
            flags=[json.dumps({"arguments": arguments}), str(config.backend.entrypoint), *command.flags],
        )
        return {path: "".join(f"# {line}\n" for line in comments) + script_text(command, config, secrets)}


TRAINER_LINE = TrainerLine()
