"""Megatron's flags, in a launch script."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from shardsmith.config.documents import Document, parse, read_document, with_changes
from shardsmith.config.layout import Layout
from shardsmith.config.native import COMMAND_LINE, Override
from shardsmith.config.secrets import Secrets
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.validation import with_shape
from shardsmith.errors import InputError
from shardsmith.trainers.common.command import Command
from shardsmith.trainers.common.flags import parse_flags, respelled, spelled, value_of, with_flags
from shardsmith.trainers.common.keys import Keys, normal, tidy
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.script import script_remarks, script_text
from shardsmith.trainers.common.trainer import Dialect, Files
from shardsmith.trainers.common.writing import changed_groups, json_text
from shardsmith.trainers.deepspeed import reading as deepspeed_reading
from shardsmith.trainers.deepspeed import writing as deepspeed
from shardsmith.trainers.deepspeed.autotuning import MICRO_BATCH, STAGE
from shardsmith.trainers.deepspeed.dialect import engine_keys
from shardsmith.trainers.megatron import reading as megatron
from shardsmith.trainers.megatron import tables, writing
from shardsmith.trainers.megatron.constraints import needed_environment, unsuited_flags
from shardsmith.trainers.megatron.editions import Edition, edition_of
from shardsmith.trainers.megatron.log import JOIN_LOGS
from shardsmith.trainers.megatron.precision import precision_groups, read_fp8, read_optimizer_state
from shardsmith.trainers.megatron.schedule import BATCH_SCHEDULE
from shardsmith.trainers.megatron.stages import PLACING

_ITS_SCRIPT = re.compile(r"pretrain_(gpt|bert|t5|ict|retro|mamba|hybrid|vlm|vision)\w*\.py")
_FEWEST_MARKS = 3  # of its telling flags, for a script of another name


def with_precision(config: AnyConfig, args: list[str], edition: Edition) -> list[str]:
    """The user's flags with the config's FP8 and moments, on which some layout flags depend."""
    keys, reading = Keys(parse_flags(args), "backend.args", as_flags=True), Reading({})
    reading.assume("train.precision", "fp16" if "fp16" in keys else config.train.precision)
    read_fp8(keys, reading)
    read_optimizer_state(keys, reading)
    groups = precision_groups(config, keys.values, edition)
    for key, group, plain in (("train.fp8", "fp8", None), ("optimizer.state_precision", "moments", "fp32")):
        args = args if reading.values.get(key, plain) == config.value(key) else with_flags(args, groups[group])
    return args


def _named_json(
    flags: dict[str, Any], origins: dict[str, str], written: dict[str, str], reading: Reading
) -> list[Document]:
    if not isinstance(name := flags.get("deepspeed_config"), str):
        return []
    if name in written:
        return [parse(written[name], f"the {name} of {origins['deepspeed_config']}")]
    for path in (Path(name), Path(origins["deepspeed_config"]).parent / name):
        if path.is_file():
            return [read_document(path)]
    reading.warn(
        f"--deepspeed_config names {name}, which is not there. It decides the stage, so give it as a config too."
    )
    return []


class MegatronScript(Dialect):
    name = kind = "megatron"
    suffix, takes_engine_json = ".sh", True

    def claims_command(self, command: Command) -> bool:
        """Tell Megatron's command by its own flags. Any script may have `--lr`, `--num-layers` or `--hidden-size`."""
        if not command.entrypoint:  # a list of flags, or a log
            return True
        marks = parse_flags(command.flags).keys() & tables.TELLING
        is_its_script = bool(_ITS_SCRIPT.fullmatch(Path(command.entrypoint).name))
        return is_its_script or len(marks) >= (1 if command.unread else _FEWEST_MARKS)

    def read(self, files: Files, overrides: list[Override], reading: Reading) -> None:
        flags: dict[str, Any] = {}
        origins: dict[str, str] = {}
        for command in files.commands:
            command.read_launcher(reading)
            reading.assume("backend.entrypoint", command.entrypoint)
            for name, value in parse_flags(respelled(command.flags)).items():
                if tidy(flags.get(name, value)) != tidy(value):
                    raise InputError(
                        f"--{name.replace('_', '-')} differs in {origins[name]} and {command.origin}. Remove one."
                    )
                flags[name], origins[name] = value, command.origin
        for name, seconds in files.logs.items():
            reading.imported.measured_seconds = seconds
            part = "the model, its training and its layout, and not its kernels or its script"
            reading.remark(f"{name} gives {part}. To tune the job, put its command after `--`.")
            if seconds is None:
                reading.remark(f"{name} shows no step time after the first. {JOIN_LOGS}")
        for sign, key, value in overrides:
            reading.imported.measured_seconds = None
            if "." not in key:
                flags[normal(key)], origins[normal(key)] = None if sign == "~" else value, COMMAND_LINE
        placed = [name for name in PLACING if flags.get(name) not in (None, True) and origins[name] != COMMAND_LINE]
        if placed and origins.get("num_layers") == COMMAND_LINE:
            raise InputError(f"num_layers may not fit {spelled(placed[0])}. Pass model.layers, which places them anew.")
        documents = files.documents or _named_json(flags, origins, files.commands[0].files, reading)
        if documents:
            flags["deepspeed"], origins["deepspeed"] = True, documents[0].origin
        nested = [override for override in overrides if "." in override.key]
        if nested and not documents:
            raise InputError(f"{COMMAND_LINE}: {nested[0].key} is a setting of neither Shardsmith nor Megatron.")
        reading.assume(
            "backend.env", {name: value for command in files.commands for name, value in command.env.items()}
        )
        reading.imported.args, reading.imported.document = with_flags([], flags), files.commands[0]
        keys = Keys(flags, origins, as_flags=True)
        keys.causes = {normal(flag): cause for command in files.commands for flag, cause in command.causes.items()}
        megatron.read(keys, engine_keys(documents, nested, reading) if documents else None, reading)

    def edition(self, config: AnyConfig) -> Edition:
        backend, uses_deepspeed = config.backend, "--deepspeed" in self.given(config)[0]
        is_flagscale = "flagscale" in (self.name, config._imported and config._imported.dialect)
        return edition_of(uses_deepspeed, is_flagscale, backend.workdir, backend.entrypoint)

    def changes(self, config: Config, layout: Layout | None) -> tuple[dict[str, Any], dict[str, Any] | None]:
        """To its flags; and with DeepSpeed, the whole JSON."""
        (args, settings), edition = self.given(config), self.edition(config)
        keys = Keys(given := parse_flags(args), "backend.args", as_flags=True)
        engine = deepspeed_reading.as_keys(settings, "backend.settings") if settings else None

        def read(reading: Reading) -> None:
            if not config.train.rampup_batch and BATCH_SCHEDULE in given:  # the flag stays, as the job's own affair
                reading.later = {**reading.later, "train.rampup_batch": None}
            megatron.read(keys, engine, reading, edition)

        flags = changed_groups(config, read, lambda one: writing.setting_groups(one, args, edition), not args)
        if layout:
            flags |= writing.layout_flags(config, layout, with_precision(config, args, edition), settings, edition)
        else:
            flags |= writing.batch_flags(config, given, edition)
        for name in [name for name in tables.NOT_IN_DEEPSPEEDS if edition.is_deepspeeds and flags.get(name)]:
            if name not in given:
                raise InputError(f"This config needs {spelled(name)}, which Megatron-DeepSpeed does not have.")
        if "deepspeed" not in keys:
            return flags, None
        changes = changed_groups(config, read, deepspeed.engine_groups, not settings)
        if not settings:  # a new JSON wins over the flags, so it must repeat them
            changes |= {STAGE: config.layout.zero, MICRO_BATCH: config.layout.micro_batch}
        return flags, with_changes(settings, changes | deepspeed.layout_changes(config, layout, settings))

    def environment(self, config: AnyConfig, layout: Layout | None, env: Mapping[str, str]) -> dict[str, str]:
        """What Megatron needs over `env`."""
        given, is_deepspeeds = parse_flags(self.given(config)[0]), self.edition(config).is_deepspeeds
        return needed_environment(given, layout or Layout.of(config), env, is_deepspeeds)

    def remarks(self, config: AnyConfig, layout: Layout | None) -> Iterator[str]:
        given, (flags, _) = parse_flags(self.given(config)[0]), self.changes(with_shape(config), layout)
        own = (*PLACING, "recompute_modules")
        placing = [name for name in own if name in given and flags.get(name, True) in (None, False)]
        if unsuited := placing + (unsuited_flags(given, layout, config.train.global_batch) if layout else []):
            yield f"Left out, since they do not go with this layout: {', '.join(map(spelled, unsuited))}."
        if isinstance(command := self.document(config), Command):
            yield from script_remarks(command, config)
        if rare := [name for name in tables.ONLY_IN_ALCFS if flags.get(name) and name not in given]:
            yield f"Only ALCF's fork of Megatron-DeepSpeed takes {', '.join(map(spelled, rare))}."
        if flags.get("rope_scaling_factor") not in (None, 8) and "rope_scaling_factor" not in given:
            yield "--rope-scaling-factor needs megatron-core 0.21. Some earlier releases take it, and scale by 8."

    def write(self, config: AnyConfig, layout: Layout | None, path: Path, secrets: Secrets) -> dict[Path, str]:
        flags, engine = self.changes(with_shape(config), layout)
        args, settings = self.given(config)
        files, cluster = {}, config.cluster
        if engine is not None and (engine != settings or not Path(value_of(args, "deepspeed_config") or "").is_file()):
            files[beside := path.with_suffix(".ds_config.json")] = json_text(engine)
            is_started_elsewhere = self.document(config) and self.document(config).moves
            flags["deepspeed_config"] = str(beside.absolute() if is_started_elsewhere else beside)
        entrypoint = config.backend.entrypoint if config.backend.kind == self.kind else None
        launcher = ["torchrun", *(["--nnodes", "1", "--nproc_per_node", "1"] if cluster.devices_per_node else [])]
        command = self.document(config) or Command("", launcher, entrypoint or "pretrain_gpt.py", [], {}, set(), {}, [])
        if command.launcher and not command.entrypoint:  # a log names no script
            command = command._replace(entrypoint=entrypoint or "pretrain_gpt.py")
        env = config.backend.env | self.environment(config, layout, config.backend.env)
        command = command._replace(flags=with_flags(args, flags), env=env)
        return {path: script_text(command, config, secrets), **files}


MEGATRON_SCRIPT = MegatronScript()
