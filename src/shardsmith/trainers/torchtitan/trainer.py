"""torchtitan: how it is started, and what its log says."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import tomlkit

from shardsmith.architecture.holds import Hold
from shardsmith.architecture.rules import Violation, Workload
from shardsmith.config.documents import nest
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.validation import with_shape
from shardsmith.errors import InputError
from shardsmith.files import write_atomically
from shardsmith.trainers.common.fidelity import check_model
from shardsmith.trainers.common.flags import as_words
from shardsmith.trainers.common.holding import Checkpoint
from shardsmith.trainers.common.keys import Keys
from shardsmith.trainers.common.launch import Launch, script_of, trial_length
from shardsmith.trainers.common.logs import Step
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.trainer import FEW_LEVERS, Dialect, Trainer, without
from shardsmith.trainers.torchtitan import arguments, holding, precision, rules, tables, writing
from shardsmith.trainers.torchtitan.dialect import TORCHTITAN_JOB
from shardsmith.trainers.torchtitan.job import TitanJob
from shardsmith.trainers.torchtitan.reading import read, read_model

_STEP = re.compile(r"(?<!validate )step: +(\d+) +loss: +(-?[\d.]+|nan|-?inf) .*\btps: ([\d,]+)")
_OFF_IN_TRIALS = (
    *("checkpoint.enable", "checkpoint.create_seed_checkpoint", "validation.enable", "fault_tolerance.enable"),
    *("metrics.enable_tensorboard", "metrics.enable_wandb"),
    *("profiling.enable_profiling", "profiling.enable_memory_snapshot"),
)


def _trial_keys(config: AnyConfig, folder: Path) -> dict[str, Any]:
    return dict.fromkeys(_OFF_IN_TRIALS, False) | {
        "job.dump_folder": str(folder / "outputs"),
        "job.save_config_file": None,
        "comm.save_traces_folder": tables.DEFAULTS["comm.save_traces_folder"],  # an absolute one would lead outside
        "metrics.log_freq": 1,
        "training.steps": max(config.train.steps, trial_length(config)),
    }


def _is_script(config: AnyConfig) -> bool:
    return str(config.backend.entrypoint).endswith(".py")


class Torchtitan(Trainer):
    kind = name = "torchtitan"
    traits, has_mock_data, takes_options, reports_reserved = "fsdp", False, False, True
    offered = without(FEW_LEVERS, "expert_tp", "stage_split")

    def __init__(self, job: TitanJob | None = None, tokens_per_device: float = 0) -> None:
        self._job, self._tokens_per_device = job or TitanJob({}, []), tokens_per_device
        self.offered_settings = precision.offered_settings(self._job)
        self.shares_out_tokens = self._job.is_function

    def variant(self, config: AnyConfig, dialect: Dialect | None = None) -> Trainer:
        if not isinstance(config, Config):
            return self
        job = TORCHTITAN_JOB.job(config)
        job = job.with_flags({tables.PRECISION: "float32" if config.train.precision == "fp32" else "bfloat16"})
        job = job.with_flags({"compile.enable": bool(config.train.compile)})
        with suppress(InputError):  # a model that it has no name for can still be planned
            job = job.with_flags(writing.model_keys(config, job))
        job = precision.with_recipe(config, job)
        return Torchtitan(job, config.train.global_batch * config.data.seq_len / config.num_devices)

    def implied(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        start = "backend.settings."
        settings = nest({key.removeprefix(start): value for key, value in stated.items() if key.startswith(start)})
        job, reading = TitanJob(settings, as_words(stated.get("backend.args"))), Reading(stated)
        with suppress(InputError):  # which launching it will name
            read(job, "backend.settings", ".", reading)
        keys = ["train.fp8", "optimizer.state_precision", "layout.stage_split"]
        is_own_mesh = all(job[plain.name] == stated.get(key, 1) for key, plain in tables.DEGREES.items())
        keys += ["layout.expert_tp"] * (is_own_mesh or job.is_function)
        return {key: reading.values[key] for key in keys if key in reading.values}

    def mesh_violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        return rules.mesh_violations(self._job, layout, work)

    def schedule_violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        return rules.schedule_violations(self._job, layout, work)

    def violations(self, layout: Layout, work: Workload) -> Iterator[Violation]:
        yield from self.key_violations(layout)
        yield from rules.violations(self._job, layout, work)

    def has_program(self, config: AnyConfig) -> bool:
        if _is_script(config):
            return super().has_program(config)
        backend, package = config.backend, str(config.backend.entrypoint).partition(".")[0]
        is_elsewhere = backend.python or backend.setup or "PYTHONPATH" in backend.env  # where we cannot look
        is_here = any(Path(backend.workdir, name).exists() for name in (package, f"{package}.py"))
        return bool(is_elsewhere or is_here or (package and find_spec(package)))

    def check_can_start(self, config: AnyConfig) -> None:
        if not config.backend.entrypoint:
            raise config.blame("backend.entrypoint", "is needed to run torchtitan. Set it to torchtitan.train.")
        super().check_can_start(config)
        config = with_shape(config)
        job = TORCHTITAN_JOB.job(config)
        job = job.with_flags(writing.changes(config, job, None))
        check_model(config, self.name, partial(read_model, job, Keys(job.stated, "backend.settings")))
        if len(paths := config.data.paths) > 1 or (paths and Path(paths[0]).is_file()):
            raise config.blame("data.paths", "cannot be told to torchtitan, which takes one folder.")
        if config.train.rampup_batch:
            raise config.blame("train.rampup_batch", "cannot be told to torchtitan, whose batch is fixed.")
        if config.optimizer.name != "adamw":
            raise config.blame("optimizer.name", "cannot be told to torchtitan, which has Adam and AdamW.")

    def check_can_measure(self, config: AnyConfig) -> None:
        super().check_can_measure(config)
        if (mode := self._job["comm.mode"]) in ("fake_backend", "local_tensor"):
            raise InputError(f"With comm.mode = {mode}, torchtitan's steps say nothing of its speed. Remove it.")

    def launch(self, config: AnyConfig, layout: Layout, folder: Path, is_trial: bool) -> Launch:
        job = TORCHTITAN_JOB.job(config)
        changes = writing.changes(with_shape(config), job, layout) | (_trial_keys(config, folder) if is_trial else {})
        job = job.with_flags(changes)
        args = arguments.without(job.args, *[tables.CONFIG_FILE] * bool(job.file_settings))
        if job.file_settings and not job.is_function:
            write_atomically(path := folder / "torchtitan.toml", tomlkit.dumps(job.file_settings))
            args = [f"--{tables.CONFIG_FILE}", str(path), *args]
        if not _is_script(config):
            return Launch(["-m", str(config.backend.entrypoint), *args], {}, "torchrun")
        inherited = config.backend.env.get("PYTHONPATH", os.environ.get("PYTHONPATH"))
        folders = os.pathsep.join(filter(None, [str(Path(config.backend.workdir).absolute()), inherited]))
        return Launch([str(script_of(config)), *args], {"PYTHONPATH": folders}, "torchrun")

    def read_step(self, line: str) -> Step | None:
        """It prints each device's tokens per second, rounded. A pipeline's ranks without the loss show a negative."""
        if not (found := _STEP.search(line)) or float(found[2]) < 0:
            return None
        seconds = self._tokens_per_device / max(0.5, int(found[3].replace(",", "")))
        return Step(seconds, loss=float(found[2]), number=int(found[1]))

    def ties(self, config: AnyConfig) -> Iterator[Hold]:
        return holding.ties_of(config, self._job)

    def find_checkpoint(self, config: AnyConfig) -> Checkpoint | None:
        return holding.find_checkpoint(config, self._job)

    def checkpoint_of(self, config: AnyConfig, layout: Layout) -> Checkpoint:
        return holding.checkpoint_of(self._job, layout.dp)
