"""The dialect of torchtitan's jobs: reading and writing a TOML file, a command line, or both."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from shardsmith.config import native
from shardsmith.config.documents import Document, nest, parse_toml, read_text, with_changes
from shardsmith.config.layout import Layout
from shardsmith.config.native import COMMAND_LINE, Override
from shardsmith.config.secrets import Secrets
from shardsmith.config.settings import AnyConfig
from shardsmith.config.validation import complete, with_shape
from shardsmith.config.values import flatten
from shardsmith.errors import InputError
from shardsmith.trainers.common.command import Command
from shardsmith.trainers.common.keys import normal
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.script import script_remarks
from shardsmith.trainers.common.trainer import Dialect, Files
from shardsmith.trainers.torchtitan import arguments, commands, writing
from shardsmith.trainers.torchtitan.asking import NEEDS_TRUST, ask
from shardsmith.trainers.torchtitan.job import PROBED_FLAVOUR, TitanJob, backend_settings
from shardsmith.trainers.torchtitan.reading import read
from shardsmith.trainers.torchtitan.recipe import fields_set_by, recipe_for
from shardsmith.trainers.torchtitan.tables import CONFIG_FILE, is_torchtitan_key

# The native keys that say how to run the user's installation.
_INSTALLATION_KEYS = ("backend.python", "backend.workdir", "backend.setup", "backend.env")


class _Sources(NamedTuple):
    """What a job was read from, which is kept in order to write it back in the same form."""

    command: Command | None
    file: str | None  # the path of the TOML file
    flags: list[str]  # those that the command gave torchtitan


def _at_most_one(sources: list[Any], noun: str) -> Any:
    """Return the only file or command of a job, or None if it has none. Refuse two."""
    if len(sources) > 1:
        raise InputError(f"torchtitan takes one {noun}, and {sources[0].origin} and {sources[1].origin} are two.")
    return sources[0] if sources else None


def _read_named_file(name: Any, origin: str, workdir: str) -> Document:
    """Read the TOML file that the command in `origin` names, from the working folder or from beside that script."""
    for path in (Path(workdir, str(name)), Path(origin).parent / str(name)):
        if path.is_file():
            return parse_toml(read_text(path), str(path))
    remedy = "Run this in torchtitan's folder, or set backend.workdir."
    raise InputError(f"{origin}: --{CONFIG_FILE} names {name}, which is not there. {remedy}")


def _installation_config(reading: Reading) -> AnyConfig:
    """Build a config that says only how to run the user's installation, from what has been read so far."""
    layers: list[tuple[str, dict[str, Any]]] = [("", {"train": {"global_batch": 1}})]  # every config needs a batch
    for values in (native.escaped(reading.values), reading.later):
        installation = {key: value for key, value in values.items() if key.startswith(_INSTALLATION_KEYS)}
        layers.append(("", nest(installation)))
    draft = native.merge(layers, {})
    draft.needs_model = False
    return complete(draft)


def _with_probed_settings(job: TitanJob, document: Document | None, may_ask: bool, reading: Reading) -> TitanJob:
    """Add to a job what only the installation can say, unless the native settings hold an earlier answer.

    Only the installation knows a model that is not a stock one, and the settings of a function. An earlier answer is
    under `backend.settings`, where `needed_to_read` puts it. `may_ask` says whether the user's code may be run. If it
    may not, a function is refused, and a TOML job with an unknown model comes back without a flavour.
    """
    if earlier_answer := backend_settings(reading.later):
        job = TitanJob(settings=with_changes(job.settings, earlier_answer), args=job.args)
    if job.flavour:
        return job
    if job.is_function and not may_ask:
        raise InputError(f"--config {job['config']} is a Python function. {NEEDS_TRUST}")
    user_describes_model = "model.layers" in reading.later and not job.is_function
    if not may_ask or user_describes_model:
        return job
    args = job.args
    if document:
        args = [f"--{CONFIG_FILE}", str(Path(document.origin).absolute()), *args]
    answer = ask(_installation_config(reading), args, reading.warn)
    return TitanJob(settings=job.settings | answer, args=job.args)


def _override_values(overrides: list[Override]) -> dict[str, Any]:
    """Return the values that our command line gives to torchtitan's keys. `~key` unsets one."""
    values = {}
    for sign, key, value in overrides:
        values[normal(key)] = None if sign == "~" else arguments.typed(key, value)
    return values


class TorchtitanJob(Dialect):
    """A torchtitan job. In 0.2 it is a TOML file with flags over it; from 0.3 on, a Python function."""

    name = "torchtitan"
    kind = "torchtitan"
    suffix = ".toml"
    needs_devices = True
    # Native configs have `model` and `optimizer` sections too. These keys in them are torchtitan's.
    own_keys = (
        "model.name",
        "model.flavor",
        "model.hf_assets_path",
        "model.converters",
        "model.print_after_conversion",
        "optimizer.beta1",
        "optimizer.beta2",
        "optimizer.implementation",
        "optimizer.early_step_in_backward",
    )

    def claims_toml(self, values: dict[str, Any]) -> bool:
        return any(map(is_torchtitan_key, flatten(values)))

    def claims_command(self, command: Command) -> bool:
        return commands.is_torchtitan_command(command)

    def read(self, files: Files, overrides: list[Override], reading: Reading) -> None:
        """Read the job that the file, the command's flags and the overrides make, each over the one before."""
        document = _at_most_one(files.documents, "file")
        command = _at_most_one(files.commands, "command")
        workdir = str(reading.later.get("backend.workdir", "."))
        flags: list[str] = []
        if command:
            command = commands.with_wrapper_as_entrypoint(command)
            flags = commands.read_command(command, reading)
        reading.assume("backend.entrypoint", commands.MODULE)
        if not document and (file_name := arguments.parse(flags).get(CONFIG_FILE)):
            document = _read_named_file(file_name, command.origin, workdir)

        users_job = TitanJob(settings=document.values if document else {}, args=arguments.without(flags, CONFIG_FILE))
        overridden = _override_values(overrides)
        args = arguments.with_values(users_job.args, overridden, has_choices=users_job.is_function)
        job = TitanJob(settings=users_job.settings, args=args)
        job = _with_probed_settings(job, document, files.may_run_code, reading)
        for text in files.generated_modules:
            job = TitanJob(settings=with_changes(job.settings, fields_set_by(text)), args=job.args)

        origins = dict.fromkeys(job.stated, document.origin if document else f"--config {job['config']}")
        origins |= {job.old_name(key): command.origin for key in users_job.flags}
        # An unknown key from our command line is refused. For a function, torchtitan's parser has checked them.
        if not job.is_function:
            origins |= dict.fromkeys(overridden, COMMAND_LINE)
        reading.imported.args = job.args
        reading.imported.settings = job.settings
        reading.imported.document = _Sources(command=command, file=document.origin if document else None, flags=flags)
        read(job, origins, workdir, reading)

    def job(self, config: AnyConfig) -> TitanJob:
        """Return the job as the user gave it to torchtitan. It is empty for a config that came in another form."""
        args, settings = self.given(config)
        return TitanJob(settings=settings, args=args)

    def _sources(self, config: AnyConfig) -> _Sources:
        return self.document(config) or _Sources(command=None, file=None, flags=[])

    def suffix_for(self, config: AnyConfig) -> str:
        """Choose a script for a job that came as a command or is a function, and a TOML file for any other."""
        if self.job(config).is_function or self._sources(config).command:
            return ".sh"
        return self.suffix

    def needed_to_read(self, config: AnyConfig) -> dict[str, Any]:
        """Return the working folder and the installation's answer, so that reading an export back runs no code."""
        job = self.job(config)
        backend: dict[str, Any] = {"workdir": config.backend.workdir}
        answer = {key: value for key, value in job.settings.items() if job.is_function or key == PROBED_FLAVOUR}
        if answer:
            backend["settings"] = answer
        return {"backend": backend}

    def remarks(self, config: AnyConfig, layout: Layout | None) -> Iterator[str]:
        if config.train.fp8 == "tensorwise" and with_shape(config).model.experts:
            yield "torchtitan has no tensorwise FP8 for experts, which stay in bf16 there."
        command = self._sources(config).command
        if command and command.sbatch_lines:
            yield from script_remarks(command, config)

    def write(self, config: AnyConfig, layout: Layout | None, path: Path, secrets: Secrets) -> dict[Path, str]:
        """Return a TOML file, or a script that makes the changes with flags or with a recipe beside it."""
        job = self.job(config)
        changes = writing.changes(with_shape(config), job, layout)
        sources = self._sources(config)
        wants_toml = path.suffix == self.suffix
        if not job.is_function and (wants_toml or not sources.command):
            return {path: _toml_text(job.as_file(changes), sources.file)}
        if wants_toml:
            raise InputError(f"From 0.3 on, torchtitan reads no TOML. Write a script, such as {path.stem}.sh.")

        changed_job = job.with_flags(changes)
        command = sources.command or _new_command()
        if job.is_recipe:
            recipe = recipe_for(changed_job, path.parent)
            script = commands.command_text(command, recipe.args, config, secrets, path.parent.absolute())
            return {path: script, recipe.path: recipe.text}
        for key, value in flatten(job.settings).items():
            if value and changed_job[key] == []:
                raise InputError(f"No flag can empty {key}. Write a TOML file, such as {path.stem}{self.suffix}.")
        flags = [*_config_file_flag(sources, config.backend.workdir), *changed_job.args]
        return {path: commands.command_text(command, flags, config, secrets)}


def _config_file_flag(sources: _Sources, workdir: str) -> list[str]:
    """Return the flag that names the job's TOML file: as it was typed if that path leads there, or else absolute."""
    if not sources.file:
        return []
    typed_name = arguments.parse(sources.flags).get(CONFIG_FILE)
    if typed_name and Path(workdir, typed_name) == Path(sources.file):
        return [f"--{CONFIG_FILE}", str(typed_name)]
    return [f"--{CONFIG_FILE}", str(Path(sources.file).absolute())]


def _new_command() -> Command:
    """Return the command for a job that came without one. Writing the script fills in the launcher's sizes."""
    return Command(
        origin="",
        launcher=["torchrun", "--nnodes", "1", "--nproc_per_node", "1", "-m"],
        entrypoint=commands.MODULE,
        flags=[],
        env={},
        unresolved=set(),
        files={},
        unread=[],
    )


def _toml_text(settings: dict[str, Any], file: str | None) -> str:
    """Return the settings as TOML. They are written as an edit of the job's own file, so that its comments stay."""
    original = read_text(Path(file)) if file and Path(file).is_file() else ""
    document = tomlkit.parse(original)
    _edit_table(document, settings)
    return tomlkit.dumps(document)


def _edit_table(table: Any, values: dict[str, Any]) -> None:
    """Make a table of a TOML document hold just these values, touching only the entries that differ."""
    removed_keys = [key for key in table if key not in values]
    for key in removed_keys:
        del table[key]
    for key, value in values.items():
        if isinstance(value, dict) and key in table:
            _edit_table(table[key], value)
        elif key not in table or table[key] != value:
            table[key] = value


TORCHTITAN_JOB = TorchtitanJob()
