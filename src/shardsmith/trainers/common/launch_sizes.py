"""How many nodes and devices a launch line is for, from its launchers and from Slurm.

A line may have two launchers. A task starter, such as srun or mpirun, reaches the nodes. A process starter, such as
torchrun, starts a process for each device. Where there is no process starter, each task is one device's process.
"""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from shardsmith.config import hostfile
from shardsmith.errors import InputError
from shardsmith.trainers.common.hosts import read_sizes
from shardsmith.trainers.common.launch_line import ENVIRONMENTS, PROCESS_STARTERS, program
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.common.shell_values import EXCERPT_LENGTH

# The names of the process starters' options for the two sizes.
NODES = ("nnodes", "num_nodes")
PER_NODE = ("nproc_per_node", "num_gpus", "num_accelerators")
_TASK_STARTERS = re.compile(r"srun|mpirun|mpiexec(\.hydra)?|aprun")
_AFTER_TASK_STARTER = re.compile(f"{PROCESS_STARTERS.pattern}|{ENVIRONMENTS.pattern}|numactl|nice|nsys|bash|sh")
# A guess at a node's devices, for a line that gives only the total of its tasks.
_USUAL_PER_NODE = 8
_MAX_SBATCH_LINE_LENGTH = 4096


class _Sizes(NamedTuple):
    """A job's nodes, and its devices on each. None stands for a size that is not known."""

    nodes: int | None = None
    per_node: int | None = None

    def filled_from(self, other: "_Sizes") -> "_Sizes":
        return _Sizes(nodes=self.nodes or other.nodes, per_node=self.per_node or other.per_node)


class _Tasks(NamedTuple):
    """How many tasks are started. None stands for a count that is not known."""

    total: int | None
    per_node: int | None


class _Launchers(NamedTuple):
    """The words of a line's two launchers. Either list is empty if the line has no such launcher."""

    process_starter: list[str]
    task_starter: list[str]


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def _option(words: Sequence[str], *names: str) -> str | None:
    """Return the value of the last option with one of these names. A one-letter name may have its number joined on."""
    for word, following in reversed(list(pairwise([*words, ""]))):
        name, equals, value = word.lstrip("-").partition("=")
        if word.startswith("-") and name.replace("-", "_") in names:
            return value if equals else following
        if re.fullmatch(r"-\w\d+", word) and word[1] in names:
            return word[2:]
    return None


def _count(text: str | None) -> int | None:
    """Read the count in `8`, `h100:8` or `8(x2)`. A range gives its top, which an elastic job takes if it can."""
    match = re.fullmatch(r"(?:[\w.:]*[:-])?(\d{1,6})(?:\(x\d+\))?", text or "")
    if not match:
        return None
    return int(match[1]) or None


def _count_gpus(request: str | None) -> int | None:
    """Add up a request of Slurm's for GPUs, such as `8` or `a100:2,h100:2`. A type with no count stands for one."""
    total = 0
    for part in filter(None, (request or "").split(",")):
        last = part.rpartition(":")[2]
        if re.fullmatch(r"\d{1,6}", last):
            total += int(last)
        elif re.fullmatch(r"[\w.-]+", last):
            total += 1
        else:  # only a shell could work it out
            return None
    return total or None


# Slurm's options


def _gpus_on_node(options: Sequence[str], nodes: int | None, tasks_per_node: int | None) -> int | None:
    """Return the GPUs on each node, from whichever of Slurm's four ways of asking for them the options use."""
    resources = (_option(options, "gres") or "").split(",")
    gpu_resources = ",".join(resource for resource in resources if re.match(r"(gres[:/])?gpu(:|$)", resource))
    gpus = _count_gpus(_option(options, "gpus_per_node")) or _count_gpus(gpu_resources.replace("/", ":"))
    if not gpus and nodes and (total := _count_gpus(_option(options, "gpus", "G"))):
        gpus = total // nodes
    if not gpus and tasks_per_node and (per_task := _count_gpus(_option(options, "gpus_per_task"))):
        gpus = tasks_per_node * per_task
    return gpus


def slurm_variables(options: Sequence[str]) -> dict[str, str]:
    """Return the variables that Slurm would set for these options of sbatch or srun."""
    nodes = _count(_option(options, "nodes", "N"))
    tasks = _count(_option(options, "ntasks", "n"))
    tasks_per_node = _count(_option(options, "ntasks_per_node", "tasks_per_node"))
    if not nodes and tasks and tasks_per_node:
        nodes = _divide_rounding_up(tasks, tasks_per_node)
    if not tasks and nodes and tasks_per_node:
        tasks = nodes * tasks_per_node
    values = {
        "SLURM_JOB_NUM_NODES": nodes,
        "SLURM_NNODES": nodes,
        "SLURM_NTASKS": tasks,
        "SLURM_NPROCS": tasks,
        "SLURM_NTASKS_PER_NODE": tasks_per_node,
        "SLURM_GPUS_ON_NODE": _gpus_on_node(options, nodes, tasks_per_node),
        "SLURM_GPUS_PER_NODE": _option(options, "gpus_per_node"),
        "SLURM_CPUS_PER_TASK": _count(_option(options, "cpus_per_task", "c")),
        "SLURM_JOB_NAME": _option(options, "job_name", "J"),
    }
    return {name: str(value) for name, value in values.items() if value}


def sbatch_lines(script: str) -> list[str]:
    """Return a script's #SBATCH lines. As sbatch does, this reads no further than the first command."""
    lines = []
    for line in script.splitlines():
        if line.strip() and not line.lstrip().startswith("#"):
            break
        if line.startswith("#SBATCH"):
            lines.append(line)
    return lines


def sbatch_variables(script: str) -> dict[str, str]:
    """Return the variables that Slurm would set for the job that a script's #SBATCH lines ask for."""
    options: list[str] = []
    for line in sbatch_lines(script):
        with suppress(ValueError):  # a quote that is not closed
            options += shlex.split(line[:_MAX_SBATCH_LINE_LENGTH].removeprefix("#SBATCH"), comments=True)
    return slurm_variables(options)


# DeepSpeed's --include and --exclude


def _devices_by_host(text: str, where: str) -> dict[str, set[int]]:
    """Parse `host:0,2@other`. A bare host stands for all of its devices, and gets an empty set."""
    if not re.fullmatch(r"([\w.-]+(:\d{1,4}(,\d{1,4})*)?(@|$))+", text):
        raise InputError(f"{where}: {text[:EXCERPT_LENGTH]!r} should name hosts and devices, as in host1:0,1@host2.")
    devices = {}
    for part in filter(None, text.split("@")):
        host, _, numbers = part.partition(":")
        devices[host] = {int(number) for number in numbers.split(",") if number}
    return devices


def _device_counts(named: dict[str, set[int]], is_included: bool, hosts: hostfile.Hosts | None) -> list[int | None]:
    """Count the devices of each host that is left, once the named ones are included or excluded."""
    slots = hosts.slots if hosts else None
    if is_included:
        return [len(devices) or slots for devices in named.values()]
    if not named or not hosts or not slots:
        return []
    counts: list[int | None] = []
    for host in hosts.names:
        is_wholly_excluded = named.get(host) == set()
        num_left = slots - len(named.get(host, ()))
        if num_left and not is_wholly_excluded:
            counts.append(num_left)
    return counts


def _filtered_sizes(words: list[str], where: str, reading: Reading) -> _Sizes:
    """Return the sizes that DeepSpeed's `--include` or `--exclude` leaves, if its launcher has either."""
    included = _option(words, "include", "i")
    text = included or _option(words, "exclude", "e")
    if not text:
        return _Sizes()
    flag = "--include" if included else "--exclude"
    path = _option(words, "hostfile", "H")
    hosts = hostfile.read(path) if path and Path(path).is_file() else None
    is_left_to_a_shell = re.search("[$`]", text)
    named = {} if is_left_to_a_shell else _devices_by_host(text, f"{where} ({flag})")
    counts = _device_counts(named, bool(included), hosts)
    if len(set(counts)) != 1:
        problem = "leaves the hosts unlike numbers of devices" if counts else "cannot be counted from the files"
        reading.warn(f"{where}: {flag} {text} {problem}, so it is not honoured. Set cluster.devices_per_node.")
        return _Sizes()
    reading.remark(f"{where}: {flag} gives the number of devices. Trials take the first hosts and visible devices.")
    return _Sizes(nodes=len(counts), per_node=counts[0])


# The launch line


def _words_from(launcher: Sequence[str], programs: re.Pattern[str]) -> list[str]:
    """Return the words from the first of these programs on, or none if the launcher has no such program."""
    for index, word in enumerate(launcher):
        if programs.fullmatch(program(word)):
            return list(launcher[index:])
    return []


def _task_starter_words(launcher: Sequence[str]) -> list[str]:
    """Return the task starter with its options, up to the next program."""
    words = _words_from(launcher, _TASK_STARTERS)
    for index in range(1, len(words)):
        if _AFTER_TASK_STARTER.fullmatch(program(words[index])):
            return words[:index]
    return words


def _find_launchers(launcher: Sequence[str]) -> _Launchers:
    """Find a line's two launchers. A process starter of an unknown name is recognised by its options for the sizes."""
    process_starter = _words_from(launcher, PROCESS_STARTERS)
    task_starter = _task_starter_words(launcher)
    if task_starter and not process_starter:
        for index, word in enumerate(launcher):
            if _option([word], *NODES, *PER_NODE) is not None:
                process_starter = list(launcher[index:])
                task_starter = _task_starter_words(launcher[:index])
                break
    return _Launchers(process_starter=process_starter, task_starter=task_starter)


def _count_tasks(task_starter: list[str], allocation: Mapping[str, str]) -> tuple[_Tasks, _Sizes]:
    """Return the tasks that are started, and the sizes that Slurm gives them. srun's options override the job's."""
    is_srun = bool(task_starter) and program(task_starter[0]) == "srun"
    # A step is Slurm's word for one `srun` inside a job.
    step = slurm_variables(task_starter) if is_srun else {}
    slurm = {**allocation, **step}
    sizes = _Sizes(nodes=_count(slurm.get("SLURM_JOB_NUM_NODES")), per_node=_count(slurm.get("SLURM_GPUS_ON_NODE")))
    if task_starter and not is_srun:  # one of MPI's
        mapping = re.match(r"ppr:(\d+):node", _option(task_starter, "map_by") or "")
        per_node = mapping[1] if mapping else _option(task_starter, "ppn", "npernode", "N")
        return _Tasks(total=_count(_option(task_starter, "np", "n")), per_node=_count(per_node)), sizes
    total = _count(step.get("SLURM_NTASKS"))
    step_has_own_shape = "SLURM_NNODES" in step or "SLURM_NTASKS_PER_NODE" in step
    if not total and not step_has_own_shape:
        total = _count(slurm.get("SLURM_NTASKS"))
    return _Tasks(total=total, per_node=_count(slurm.get("SLURM_NTASKS_PER_NODE"))), sizes


def _nodes_for_tasks(tasks: _Tasks, launchers: _Launchers) -> int | None:
    """Return the number of nodes that the task starter's tasks fill, or None if that cannot be told."""
    if not launchers.task_starter or not tasks.total:
        return None
    if launchers.process_starter:  # of which each node runs one
        return tasks.total
    return _divide_rounding_up(tasks.total, tasks.per_node) if tasks.per_node else None


def _sizes_with_a_task_per_device(tasks: _Tasks, nodes: int | None, has_task_starter: bool) -> _Sizes:
    """Return the sizes of a line without a process starter, in which each task is one device's process."""
    per_node = tasks.per_node
    if not per_node and tasks.total:
        per_node = _divide_rounding_up(tasks.total, nodes) if nodes else min(_USUAL_PER_NODE, tasks.total)
    if per_node == 1 and not has_task_starter:  # an allocation's one task on a node says nothing of its devices
        per_node = None
    if not nodes and tasks.total and per_node:
        nodes = max(1, tasks.total // per_node)
    return _Sizes(nodes=nodes, per_node=per_node)


def _completed(
    stated: _Sizes, launchers: _Launchers, has_hostfile: bool, allocation: Mapping[str, str], env: Mapping[str, str]
) -> _Sizes:
    """Fill in the sizes that the process starter does not state, from the tasks, the visible devices and Slurm."""
    process_starter, task_starter = launchers
    nodes, per_node = stated
    num_processes = _count(_option(process_starter, "num_processes"))  # accelerate's, on all machines together
    if num_processes:
        nodes = _count(_option(process_starter, "num_machines"))
    tasks, slurm_sizes = _count_tasks(task_starter, allocation)
    if not nodes and not has_hostfile:
        nodes = _nodes_for_tasks(tasks, launchers) or slurm_sizes.nodes
    if num_processes:
        per_node = max(1, num_processes // (nodes or 1))
    if per_node:
        return _Sizes(nodes=nodes, per_node=per_node)
    if not process_starter:
        nodes, per_node = _sizes_with_a_task_per_device(tasks, nodes, has_task_starter=bool(task_starter))
    elif not has_hostfile and (visible := env.get("CUDA_VISIBLE_DEVICES")):
        per_node = len(visible.split(","))
    return _Sizes(nodes=nodes, per_node=per_node or slurm_sizes.per_node)


def _warn_if_unread(reading: Reading, where: str, key: str, typed: str | None, size: int | None) -> None:
    """Warn if the line gives a size as `typed`, but no count came of it and the user has not set `key` either."""
    if typed and not size and key not in reading.later:
        shown = typed[:EXCERPT_LENGTH]
        reading.warn(f"{where} gives {shown} for {key}, which is no count that can be read here. Set {key}.")


def read_launch_sizes(
    reading: Reading, where: str, launcher: Sequence[str], slurm: Mapping[str, str], env: Mapping[str, str]
) -> None:
    """Read a launch line's nodes and devices. The innermost launcher that tells a size wins.

    `slurm` has the variables of the allocation.
    """
    launchers = _find_launchers(launcher)
    process_starter = launchers.process_starter
    is_any_known = process_starter or launchers.task_starter
    size_options = process_starter if is_any_known else launcher
    typed_nodes = _option(size_options, *NODES)
    typed_per_node = _option(size_options, *PER_NODE)
    sizes = _Sizes(nodes=_count(typed_nodes), per_node=_count(typed_per_node))
    if sizes.nodes and not str(typed_nodes).isdecimal() and "cluster.nodes" not in reading.later:
        reading.remark(f"{where} is for {typed_nodes} nodes, which is taken as {sizes.nodes}. See cluster.nodes.")
    if any(re.match("deepspeed|ds$", program(word)) for word in process_starter):
        sizes = sizes.filled_from(_filtered_sizes(process_starter, where, reading))
    # To mpirun, -H lists hosts, and names no file.
    hostfile_path = _option(process_starter, "hostfile", "H") if process_starter else _option(launcher, "hostfile")
    sizes = _completed(sizes, launchers, bool(hostfile_path), slurm, env)
    _warn_if_unread(reading, where, "cluster.nodes", typed_nodes, sizes.nodes)
    _warn_if_unread(reading, where, "cluster.devices_per_node", typed_per_node, sizes.per_node)
    read_sizes(reading, where, hostfile_path, sizes.nodes, sizes.per_node)
