"""Megatron's flags for operating a long run, both ways: stopping, logging, profiling and skipped steps."""

from typing import Any

from shardsmith.config.settings import AnyConfig, Config
from shardsmith.trainers.common.keys import Keys, count, natural, several, shares
from shardsmith.trainers.common.reading import Groups, Reading
from shardsmith.trainers.megatron import plain_flags, tables
from shardsmith.trainers.megatron.arguments import Flags
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.rotary import read_rope_scaling

_SKIPS = "train_range_to_skip"
_MAX_PROFILED_SPAN = 100  # steps from the first profiled one to the last


def read_operations(keys: Keys, reading: Reading) -> None:
    """Read when the job stops, where it logs, what it skips and profiles, and how it stretches rotary positions."""
    reading.take_if_usable(keys, tables.OPERATIONS)
    _read_skipped_steps(keys, reading)
    read_rope_scaling(keys, reading)
    _read_profiling(keys, reading)


def _read_skipped_steps(keys: Keys, reading: Reading) -> None:
    ends = keys.get(several(count), _SKIPS, default=[])
    if len(ends) % 2:
        raise keys.blame(_SKIPS, "should be pairs of a first and a last step.")
    ranges = [ends[place : place + 2] for place in range(0, len(ends), 2)]
    reading.put("train.skip_steps", ranges or None, keys, _SKIPS)


def _read_profiling(keys: Keys, reading: Reading) -> None:
    """Read the steps and ranks to profile, from the flags of either Megatron-DeepSpeed or Megatron-LM."""
    if keys.values.get("profile") in ("pt", "pt-full"):
        steps = keys.get(shares, "profile_steps", default=[2, 3])
        first, last = map(int, (steps * 2)[:2])  # a single step is both the first and the last
    else:
        first = keys.get(natural, "profile_step_start", default=10) + 1  # Megatron-LM counts from 0
        last = keys.get(natural, "profile_step_end", default=12)
    if keys.find("profile") and keys.values["profile"]:
        last = min(last, first + _MAX_PROFILED_SPAN)
        reading.assume("run.profile_steps", list(range(max(first, 1), last + 1)))
        reading.assume("run.profile_ranks", keys.get(several(natural), "profile_ranks"))


def takes_kill_switch(config: AnyConfig, job_flags: Flags, edition: Edition) -> bool:
    """Tell whether the job's Megatron has `--kill-switch-file`. ALCF's fork has, which Sophia and skips also need."""
    needs_alcf_fork = config.optimizer.name == "sophia" or bool(config.train.skip_steps)
    return edition.has_kill_switch or needs_alcf_fork or plain_flags.OPERATIONS["run.kill_switch"].name in job_flags


def operation_groups(config: Config, job_flags: Flags, edition: Edition) -> Groups:
    """Return the flags for stopping and logging, each in a group of its own."""
    groups: Groups = {flag.setting: {flag.name: flag.value_in(config)} for flag in plain_flags.OPERATIONS}
    if not takes_kill_switch(config, job_flags, edition):
        groups["run.kill_switch"] = dict.fromkeys(groups["run.kill_switch"])
    return groups


def skip_flags(config: Config) -> dict[str, Any]:
    """Return the flag that lists the first and the last step of each skipped range."""
    ends = [end for steps in config.train.skip_steps for end in steps]
    return {_SKIPS: ends or None}
