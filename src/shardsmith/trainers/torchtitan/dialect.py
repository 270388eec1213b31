"""torchtitan's TOML file and its command line."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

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
from shardsmith.trainers.torchtitan.job import ASKED, TitanJob
from shardsmith.trainers.torchtitan.reading import read
from shardsmith.trainers.torchtitan.tables import CONFIG_FILE, is_its_key

_TO_RUN_IT = ("backend.python", "backend.workdir", "backend.setup", "backend.env")


def _only(given: list[Any], what: str) -> Any:
    if len(given) > 1:
        raise InputError(f"torchtitan takes one {what}, and {given[0].origin} and {given[1].origin} are two.")
    return given[0] if given else None


def _named_file(name: Any, origin: str, workdir: str) -> Document:
    for path in (Path(workdir, str(name)), Path(origin).parent / str(name)):
        if path.is_file():
            return parse_toml(read_text(path), str(path))
    remedy = "Run this in torchtitan's folder, or set backend.workdir."
    raise InputError(f"{origin}: --{CONFIG_FILE} names {name}, which is not there. {remedy}")


def _where_it_runs(reading: Reading) -> AnyConfig:
    layers = [native.escaped(reading.values), reading.later]
    keys = [{key: value for key, value in one.items() if key.startswith(_TO_RUN_IT)} for one in layers]
    draft = native.merge([("", {"train": {"global_batch": 1}}), *(("", nest(one)) for one in keys)], {})
    draft.needs_model = False
    return complete(draft)


def _answered(job: TitanJob, document: Document | None, may_ask: bool, reading: Reading) -> TitanJob:
    """With what only the installation can say, unless the native settings hold an earlier answer."""
    start = "backend.settings."
    if earlier := {key.removeprefix(start): value for key, value in reading.later.items() if key.startswith(start)}:
        job = TitanJob(with_changes(job.settings, earlier), job.args)
    if job.is_function and not job.flavour and not may_ask:
        raise InputError(f"--config {job['config']} is a Python function. {NEEDS_TRUST}")
    if job.flavour or not may_ask or ("model.layers" in reading.later and not job.is_function):
        return job
    named = [f"--{CONFIG_FILE}", str(Path(document.origin).absolute())] if document else []
    return TitanJob(job.settings | ask(_where_it_runs(reading), named + job.args), job.args)


class TorchtitanJob(Dialect):
    name = kind = "torchtitan"
    suffix, needs_devices = ".toml", True
    own_keys = (
        *("model.name", "model.flavor", "model.hf_assets_path", "model.converters", "model.print_after_conversion"),
        *("optimizer.beta1", "optimizer.beta2", "optimizer.implementation", "optimizer.early_step_in_backward"),
    )

    def claims_toml(self, values: dict[str, Any]) -> bool:
        return any(map(is_its_key, flatten(values)))

    def claims_command(self, command: Command) -> bool:
        return commands.is_its_command(command)

    def read(self, files: Files, overrides: list[Override], reading: Reading) -> None:
        document, command = _only(files.documents, "file"), _only(files.commands, "command")
        command, workdir = command and commands.tidied(command), str(reading.later.get("backend.workdir", "."))
        flags = commands.read_command(command, reading) if command else []
        reading.assume("backend.entrypoint", commands.MODULE)
        if not document and (name := arguments.parse(flags).get(CONFIG_FILE)):
            document = _named_file(name, command.origin, workdir)
        given = TitanJob(document.values if document else {}, arguments.without(flags, CONFIG_FILE))
        changes = {normal(key): None if sign == "~" else arguments.typed(key, value) for sign, key, value in overrides}
        args = arguments.with_values(given.args, changes, given.is_function)
        job = _answered(TitanJob(given.settings, args), document, files.may_run_code, reading)
        origins = dict.fromkeys(job.stated, document.origin if document else f"--config {job['config']}")
        origins |= {job.old_name(key): command.origin for key in given.flags}
        origins |= {job.old_name(key): COMMAND_LINE for key in changes if not job.is_function}  # 0.3 has checked them
        imported = reading.imported
        imported.args, imported.settings = job.args, job.settings
        imported.document = command, document and document.origin, flags
        read(job, origins, workdir, reading)

    def job(self, config: AnyConfig) -> TitanJob:
        args, settings = self.given(config)
        return TitanJob(settings, args)

    def suffix_for(self, config: AnyConfig) -> str:
        return ".sh" if self.job(config).is_function or (self.document(config) or [None])[0] else self.suffix

    def needed_to_read(self, config: AnyConfig) -> dict[str, Any]:
        job = self.job(config)
        answer = {key: value for key, value in job.settings.items() if job.is_function or key == ASKED}
        return {"backend": {"workdir": config.backend.workdir} | ({"settings": answer} if answer else {})}

    def remarks(self, config: AnyConfig, layout: Layout | None) -> Iterator[str]:
        if config.train.fp8 == "tensorwise" and with_shape(config).model.experts:
            yield "torchtitan has no tensorwise FP8 for experts, which stay in bf16 there."
        command, _, _ = self.document(config) or (None, None, [])
        if command and command.sbatch_lines:
            yield from script_remarks(command, config)

    def write(self, config: AnyConfig, layout: Layout | None, path: Path, secrets: Secrets) -> dict[Path, str]:
        job = self.job(config)
        changes = writing.changes(with_shape(config), job, layout)
        command, file, flags = self.document(config) or (None, None, [])
        if not job.is_function and (not command or path.suffix == self.suffix):
            return {path: _toml_text(job.as_file(changes), file)}
        if path.suffix == self.suffix:
            raise InputError(f"From 0.3 on, torchtitan reads no TOML. Write a script, such as {path.stem}.sh.")
        name = arguments.parse(flags).get(CONFIG_FILE)
        if file and not (name and Path(config.backend.workdir, name) == Path(file)):
            name = str(Path(file).absolute())
        launcher = ["torchrun", "--nnodes", "1", "--nproc_per_node", "1", "-m"]
        command = command or Command("", launcher, commands.MODULE, [], {}, set(), {}, [])
        changed = job.with_flags(changes)
        for key in [key for key, value in flatten(job.settings).items() if value and changed[key] == []]:
            raise InputError(f"No flag can empty {key}. Write a TOML file, such as {path.stem}{self.suffix}.")
        words = [*[f"--{CONFIG_FILE}", str(name)] * bool(file), *changed.args]
        return {path: commands.command_text(command, words, config, secrets)}


def _toml_text(settings: dict[str, Any], file: str | None) -> str:
    """As an edit of the file that it came in, so that its comments stay."""

    def edit(table: Any, values: dict[str, Any]) -> None:
        for key in [key for key in table if key not in values]:
            del table[key]
        for key, value in values.items():
            if isinstance(value, dict) and key in table:
                edit(table[key], value)
            elif key not in table or table[key] != value:
                table[key] = value

    edit(document := tomlkit.parse(read_text(Path(file)) if file and Path(file).is_file() else ""), settings)
    return tomlkit.dumps(document)


TORCHTITAN_JOB = TorchtitanJob()
