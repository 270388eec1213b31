"""The settings that say where the ranks run, and how they are started there."""

import re
import shlex
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from shardsmith.config.effects import (
    COMMAND,
    OPERATION,
    PATH,
    PATH_OR_NAME,
    SPEED,
    Settings,
    setting,
)
from shardsmith.config.values import MAX_DEVICES, Count, Devices, Folder, Listed, Rate, Section, SettingError

_SLURM_TIME = re.compile(r"(?:(\d+)-)?(\d+(?::\d+){0,2})")
_USUAL_SAVE_SECONDS = 300


def _one_line(text: str) -> str:
    if not text or not text.isprintable():
        raise ValueError("should be one line of text")
    return text


Line = Annotated[str, AfterValidator(_one_line)]
Words = Annotated[list[Line], BeforeValidator(lambda given: shlex.split(given) if isinstance(given, str) else given)]


def _slurm_seconds(time: str) -> int:
    if not (found := _SLURM_TIME.fullmatch(time)):
        raise ValueError("should be minutes, hours:minutes:seconds, or days-hours:minutes")
    parts = [int(part) for part in found[2].split(":")]
    units = (3600, 60, 1) if found[1] or len(parts) == 3 else (60, 1)
    return 86400 * int(found[1] or 0) + sum(part * unit for part, unit in zip(parts, units, strict=False))


class SlurmSettings(Section):
    partition: Line | None = None
    """The queue. Default: the cluster's."""
    account: Line | None = None
    """What is charged. Default: the user's."""
    time: str | None = None
    """The limit of each turn in the queue, as sbatch takes it, such as `12:00:00`. Default: the partition's."""
    save_seconds: Annotated[Count, Field(le=65535)] | None = None
    """How long before that limit the job begins to save. Default: 300, or a quarter of `time` if that is less."""
    exclusive: bool = True
    """Asks for whole nodes. Otherwise, ask for enough cores and memory in `options`."""
    options: Words = []
    """More of sbatch's options, such as `--qos=high`. They win over Shardsmith's."""

    @field_validator("time")
    @classmethod
    def _is_a_time(cls, time: str | None) -> str | None:
        _slurm_seconds(time or "0")
        return time

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.options and not self.options[0].startswith("-"):
            raise SettingError("options", "should be sbatch's options, such as --qos=high.")
        if any(re.match(r"--time(=|$)|-t", word) for word in self.options):
            raise SettingError("options", "has a time limit. Put it in cluster.slurm.time, which the warning goes by.")
        if self.save_seconds and 0 < _slurm_seconds(self.time or "0") <= self.save_seconds:
            raise SettingError("save_seconds", f"leaves nothing of the time limit, {self.time}. Lower it.")
        return self

    @property
    def warning_seconds(self) -> int:
        quarter = _slurm_seconds(self.time or "0") // 4
        return self.save_seconds or min(_USUAL_SAVE_SECONDS, quarter or _USUAL_SAVE_SECONDS)


class ClusterSettings(Settings):
    device: Literal["auto", "cpu", "cuda", "xpu", "hpu"] = setting("auto", SPEED)
    """What runs it. ROCm is `cuda`."""
    hardware: str | None = setting(None, OPERATION | PATH_OR_NAME)
    """What the planner assumes: a profile's name or file. Default: this machine."""
    network_gbps: Rate | None = setting(None, OPERATION)
    """Gigabits per second between nodes, per node. Default: the profile's."""
    price_per_device_hour: Rate | None = setting(None, OPERATION)
    """In any currency. `plan` then gives the run's cost."""
    nodes: Devices = setting(1, SPEED)
    """Machines. Left out, it is all those of a hostfile or an allocation; with fewer, the rest are spares."""
    devices_per_node: Devices | None = setting(None, SPEED)
    """On cpu: processes, which may outnumber the cores. Default: the layout's; all accelerators; up to 4 on cpu."""
    memory_limit_gib: Rate | None = setting(None, SPEED)
    """Per device; enforced, on cpu too."""
    launcher: Literal["local", "ssh", "slurm"] = setting("local", OPERATION)
    """What starts the ranks. With a hostfile, the default is `ssh`."""
    hostfile: Folder | None = setting(None, OPERATION | PATH)
    """For `ssh`: a file with a line such as `host slots=8` for each machine."""
    ssh_options: Words = setting([], OPERATION | COMMAND)
    """Given to ssh, such as `-p 2222`."""
    setup: Annotated[list[str], Listed] = setting([], OPERATION | COMMAND)
    """Shell lines for the top of the sbatch script, or for each ssh host, such as `module load cuda`."""
    slurm: SlurmSettings = setting(SlurmSettings(), OPERATION | COMMAND)
    """See the next table."""

    @field_validator("slurm", mode="before")
    @classmethod
    def _may_be_empty(cls, given: Any) -> Any:
        return {} if given is None else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.nodes * (self.devices_per_node or 1) > MAX_DEVICES:
            raise SettingError("nodes", f"makes more devices than the limit of {MAX_DEVICES:,}.")
        return self

    @property
    def is_remote(self) -> bool:
        return self.launcher != "local" or self.nodes > 1
