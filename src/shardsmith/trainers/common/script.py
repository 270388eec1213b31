"""Writes a launch script back, resized for the config's nodes and devices."""

import re
from collections.abc import Iterator

from shardsmith.config.secrets import Secrets
from shardsmith.config.settings import AnyConfig
from shardsmith.trainers.common.command import Command
from shardsmith.trainers.common.flags import value_of, with_value
from shardsmith.trainers.common.launch_sizes import NODES, PER_NODE

# sbatch's options that end in a count. A count of GPUs may follow their type, as in `--gres=gpu:h100:8`.
_NODES_OPTION = r"--nodes[= ]|-N ?"
_PER_NODE_OPTION = r"--ntasks-per-node[= ]|--gpus-per-(?:node|task)[= ](?:\S+:)?|--gres[= ]gpu:(?:[^\s,]+:)?"
_TOTAL_OPTION = r"--ntasks[= ]|-n ?|(?:--gpus[= ]|-G ?)(?:\S+:)?"


def _with_count(line: str, option: str, counts: dict[int, int]) -> str:
    """Replace the option's count in an #SBATCH line, if `counts` maps it to a new one."""

    def replace(match: re.Match[str]) -> str:
        typed_option, typed_count = match.groups()
        return f"{typed_option}{counts.get(int(typed_count), typed_count)}"

    return re.sub(rf"(?<=\s)({option})(\d{{1,9}})(?![^\s,])", replace, line)


def _resized_sbatch_lines(command: Command, config: AnyConfig) -> tuple[str, ...]:
    """Return the #SBATCH lines as they were, but for the counts that follow from the config's nodes and devices."""
    stated = config._imported.values if config._imported else {}
    old_nodes = stated.get("cluster.nodes") or 1
    old_per_node = stated.get("cluster.devices_per_node") or 0
    nodes = config.cluster.nodes
    per_node = config.cluster.devices_per_node or old_per_node
    lines = []
    for line in command.sbatch_lines:
        if per_node != old_per_node and line.count("gpu:") > 1:
            problem = f"cannot be shared out among the kinds of GPU in `{line}`. Change that line yourself."
            raise config.blame("cluster.devices_per_node", problem)
        line = _with_count(line, _NODES_OPTION, {old_nodes: nodes})
        if old_per_node > 1 or "gpu" in line:  # one task on a node stays one
            line = _with_count(line, _PER_NODE_OPTION, {old_per_node: per_node})
        # A total that was one for each device, or one for each node, stays so. Any other is left alone.
        line = _with_count(line, _TOTAL_OPTION, {old_nodes * old_per_node: nodes * per_node, old_nodes: nodes})
        lines.append(line)
    return tuple(lines)


def _resized_launcher(command: Command, config: AnyConfig) -> list[str]:
    """Return the launcher's words, with the config's nodes and devices in those size options that it has."""
    launcher = command.launcher
    if not config.cluster.devices_per_node:
        return launcher
    sizes = dict.fromkeys(NODES, config.cluster.nodes) | dict.fromkeys(PER_NODE, config.cluster.devices_per_node)
    for name, size in sizes.items():
        if value_of(launcher, name):
            launcher = with_value(launcher, name, size)
    return launcher


def script_text(command: Command, config: AnyConfig, secrets: Secrets) -> str:
    """Return the script that starts the command on the config's nodes and devices."""
    launcher = _resized_launcher(command, config)
    sbatch_lines = _resized_sbatch_lines(command, config)
    return command._replace(launcher=launcher, sbatch_lines=sbatch_lines).text(secrets)


def script_remarks(command: Command, config: AnyConfig) -> Iterator[str]:
    """Say what the user still has to do to a script that was written back."""
    stated = config._imported.values if config._imported else {}
    for key, names in (("cluster.nodes", NODES), ("cluster.devices_per_node", PER_NODE)):
        is_changed = stated.get(key) not in (None, config.value(key))
        if is_changed and not any(value_of(command.launcher, name) for name in names):
            yield f"Its launcher is written as it was. Change that to {key} = {config.value(key)}."
    if command.sbatch_lines:
        yield (
            f"Of {command.origin}, the #SBATCH lines, each `cd` and the launch line with its variables are kept. "
            "Copy any other commands that the job needs, such as `module load` or `source`."
        )
