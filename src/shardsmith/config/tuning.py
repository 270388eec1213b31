"""The settings that say which trainer to tune, and how."""

import re
import shlex
from typing import Annotated, Any, Literal

from pydantic import Field, field_validator

from shardsmith.config.effects import (
    COMMAND,
    OPERATION,
    SPEED,
    Settings,
    setting,
)
from shardsmith.config.layout import SpaceSettings
from shardsmith.config.values import Count, Dotted, Folder, Listed, Positive

Scalar = bool | int | float | str
TraitsName = Literal[
    "native", "megatron", "nemo", "deepspeed", "fsdp", "transformers", "composer", "nanotron", "default"
]


class BackendSettings(Settings):
    """The `backend` section: which trainer runs the job, and how another trainer is started."""

    kind: str = setting("native", SPEED)
    """The trainer to plan and tune for: `native`, `transformers`, `megatron`, `neox`, `torchtitan`, `deepspeed` or
    `command`. A foreign config or a launch line selects its own."""
    entrypoint: str | None = setting(None, OPERATION)
    """Another trainer's script; for `command`, any program."""
    args: list[str] = setting([], OPERATION | COMMAND)
    """The entrypoint's arguments, as a list or a line. For `command` they are a template, with names such as
    `{micro_batch}`."""
    python: str | None = setting(None, OPERATION)
    """The Python that runs the entrypoint. Default: this Python, or the one that `setup` activates."""
    workdir: Folder = setting(".", OPERATION)
    """The folder in which the entrypoint runs."""
    env: dict[str, str] = setting({}, OPERATION | COMMAND)
    """Variables to add to the environment of any trainer."""
    setup: str | None = setting(None, OPERATION | COMMAND)
    """Shell text to run before another trainer."""
    settings: dict[str, Any] = setting({}, OPERATION | COMMAND)
    """The contents of the trainer's DeepSpeed JSON or NeoX files. For `transformers`, Shardsmith keeps here what it
    has found out about the job."""
    options: Annotated[dict[str, Scalar], Dotted] = setting({}, OPERATION | COMMAND)
    """Values for paths in `settings`, such as `zero_optimization.overlap_comm`, or for names in the template."""
    step_pattern: str | None = setting(None, OPERATION)
    """A regular expression whose first group finds each step's figure in the trainer's output. Default: the pattern of
    that trainer's usual log."""
    step_unit: Literal["s", "ms", "lower", "higher"] = setting("s", OPERATION)
    """What the figure of `step_pattern` is: a time in `s` or `ms`, or a metric of which the `lower` or the `higher`
    wins."""
    traits: TraitsName | None = setting(None, OPERATION)
    """The trainer whose use of memory and time the planner assumes. Default: that of `kind`."""
    flash_attention: bool = setting(True, OPERATION)
    """Whether another trainer has a fused attention kernel. Shardsmith's trainer always has one."""
    lacking: dict[str, str] = setting({}, OPERATION)
    """Written on reading a foreign config: its keys that affect learning and that Shardsmith's trainer lacks, with the
    reasons."""
    waive: Annotated[list[str], Listed] = setting([], OPERATION)
    """Keys of `lacking` to train without, or `all`."""

    @field_validator("args", mode="before")
    @classmethod
    def _as_words(cls, args: Any) -> Any:
        return shlex.split(args) if isinstance(args, str) else args

    @field_validator("step_pattern")
    @classmethod
    def _has_a_group(cls, pattern: str | None) -> str | None:
        try:
            if pattern is not None and not re.compile(pattern).groups:
                raise ValueError(r"should have the figure in brackets, as in 'took ([\d.]+) s'")
        except re.error as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        return pattern


class TuneSettings(Settings):
    """The `tune` section: what the search may try, and its budget."""

    space: SpaceSettings = setting(SpaceSettings(), OPERATION)
    """For each layout key, the list of values to search. Only this restricts the search; `layout` is the one to beat.
    `stage_layers` lists layers per virtual stage in place of `virtual_stages`, with 0 for none."""
    options: Annotated[dict[str, Annotated[list[Scalar], Listed, Field(min_length=1)]], Dotted] = setting({}, OPERATION)
    """Values to search for each of `backend.options`."""
    max_seconds: Positive | None = setting(600.0, OPERATION)
    """The budget of all trials together, counting those before a resume; null is no limit."""
    max_trials: Count | None = setting(None, OPERATION)
    """The most layouts to measure. Default: no limit."""
    strategy: Literal["guided", "grid"] = setting("guided", OPERATION)
    """`grid` measures every layout that running out of memory has not ruled out, in the planner's order."""
    grid_order: Literal["speed", "memory"] = setting("speed", OPERATION)
    """What the grid tries first: the fastest, or the smallest."""
    trial_steps: Count = setting(5, OPERATION)
    """Timed steps per trial, after the warm-up."""
    trial_seconds: Positive | None = setting(None, OPERATION)
    """A trial is ended after this many seconds. Default: only when it hangs, or the budget ends."""
    chosen: list[str] = setting([], OPERATION)
    """Written by Shardsmith: the layout keys that it chose. They are planned anew for another number of devices."""
    layout_sizes: tuple[Count, Count] | None = setting(None, OPERATION)
    """Written by Shardsmith: the sequence length and global batch that `layout` is for. At other sizes its keys hold
    while they are valid and predicted to fit."""
