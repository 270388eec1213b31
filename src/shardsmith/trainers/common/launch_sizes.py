"""How many nodes and devices a launch line is for, from its launchers and from Slurm."""

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from shardsmith.config import hostfile
from shardsmith.errors import InputError
from shardsmith.trainers.common.hosts import read_sizes
from shardsmith.trainers.common.launch_line import ENVIRONMENTS, PROCESS_STARTERS, program
from shardsmith.trainers.common.reading import Reading

NODES, PER_NODE = ("nnodes", "num_nodes"), ("nproc_per_node", "num_gpus", "num_accelerators")
_TASK_STARTERS = re.compile(r"srun|mpirun|mpiexec(\.hydra)?|aprun")
_NEXT_PROGRAM = re.compile(f"{PROCESS_STARTERS.pattern}|{ENVIRONMENTS.pattern}|numactl|nice|nsys|bash|sh")
_USUAL_PER_NODE = 8


def _option(words: Sequence[str], *names: str) -> str | None:
    """The last one's value. A name of one letter may have its number joined on."""
    for word, after in reversed(list(zip(words, [*words[1:], ""], strict=False))):
        name, has_value, value = word.lstrip("-").partition("=")
        if word.startswith("-") and name.replace("-", "_") in names:
            return value if has_value else after
        if re.fullmatch(r"-\w\d+", word) and word[1] in names:
            return word[2:]
    return None


def _count(text: str | None) -> int | None:
    """Of `8`, `h100:8` or `8(x2)`; and of a range, its top, which is what an elastic job takes if it can."""
    found = re.fullmatch(r"(?:[\w.:]*[:-])?(\d{1,6})(?:\(x\d+\))?", text or "")
    return int(found[1]) or None if found else None


def _count_gpus(request: str | None) -> int | None:
    """Adds up a request of Slurm's for GPUs, such as `8` or `a100:2,h100:2`. A kind with no count stands for one."""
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


def _own_words(launcher: Sequence[str], pattern: re.Pattern[str]) -> list[str]:
    """From that program up to the next launcher."""
    words: list[str] = []
    for word in launcher:
        if words and pattern is _TASK_STARTERS and _NEXT_PROGRAM.fullmatch(program(word)):
            break
        if words or pattern.fullmatch(program(word)):
            words.append(word)
    return words


def _inner_and_outer(launcher: Sequence[str]) -> tuple[list[str], list[str]]:
    """Returns the words of the launcher that starts a process per device, and of the one that starts it on each node.

    An inner launcher of an unknown name is recognised by torchrun's options for the sizes.
    """
    inner = _own_words(launcher, PROCESS_STARTERS)
    outer = _own_words(launcher, _TASK_STARTERS)
    if outer and not inner:
        for place, word in enumerate(launcher):
            if _option([word], *NODES, *PER_NODE) is not None:
                return list(launcher[place:]), _own_words(launcher[:place], _TASK_STARTERS)
    return inner, outer


def slurm_variables(options: Sequence[str]) -> dict[str, str]:
    """Those that follow from the options of sbatch or srun."""
    nodes, tasks = _count(_option(options, "nodes", "N")), _count(_option(options, "ntasks", "n"))
    each = _count(_option(options, "ntasks_per_node", "tasks_per_node"))
    nodes = nodes or (-(-tasks // each) if tasks and each else None)
    resources = (_option(options, "gres") or "").split(",")
    gres = ",".join(one for one in resources if re.match(r"(gres[:/])?gpu(:|$)", one))
    gpus = _count_gpus(_option(options, "gpus_per_node")) or _count_gpus(gres.replace("/", ":"))
    if not gpus and nodes and (total := _count_gpus(_option(options, "gpus", "G"))):
        gpus = total // nodes
    if not gpus and each and (per_task := _count_gpus(_option(options, "gpus_per_task"))):
        gpus = each * per_task
    tasks = tasks or (nodes and each and nodes * each)
    values = {
        **dict.fromkeys(("JOB_NUM_NODES", "NNODES"), nodes),
        **dict.fromkeys(("NTASKS", "NPROCS"), tasks),
        "NTASKS_PER_NODE": each,
        "GPUS_ON_NODE": gpus,
        "GPUS_PER_NODE": _option(options, "gpus_per_node"),
        "CPUS_PER_TASK": _count(_option(options, "cpus_per_task", "c")),
        "JOB_NAME": _option(options, "job_name", "J"),
    }
    return {f"SLURM_{name}": str(value) for name, value in values.items() if value}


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
        with suppress(ValueError):
            options += shlex.split(line[:4096].removeprefix("#SBATCH"), comments=True)
    return slurm_variables(options)


def _slots(text: str, where: str) -> dict[str, set[int]]:
    """Of `host:0,2@other`, in which a bare host stands for all of its devices."""
    if not re.fullmatch(r"([\w.-]+(:\d{1,4}(,\d{1,4})*)?(@|$))+", text):
        raise InputError(f"{where}: {text[:60]!r} should name hosts and devices, as in host1:0,1@host2.")
    parts = [part.partition(":") for part in text.split("@") if part]
    return {host: set(map(int, filter(None, numbers.split(",")))) for host, _, numbers in parts}


def _chosen(words: list[str], where: str, reading: Reading) -> tuple[int | None, int | None]:
    """What DeepSpeed's `--include` or `--exclude` leaves."""
    included, excluded = _option(words, "include", "i"), _option(words, "exclude", "e")
    if not (text := included or excluded):
        return None, None
    flag, path = "--include" if included else "--exclude", _option(words, "hostfile", "H")
    hosts = hostfile.read(path) if path and Path(path).is_file() else None
    named = {} if re.search("[$`]", text) else _slots(text, f"{where} ({flag})")
    slots, left = hosts and hosts.slots, []
    if named and included:
        left = [len(numbers) or slots for numbers in named.values()]
    elif named and hosts and slots:
        kept = [name for name in hosts.names if named.get(name) != set()]
        left = [count for name in kept if (count := slots - len(named.get(name, ())))]
    if len(counts := set(left)) != 1:
        problem = "leaves the hosts unlike numbers of devices" if counts else "cannot be counted from the files"
        reading.warn(f"{where}: {flag} {text} {problem}, so it is not honoured. Set cluster.devices_per_node.")
        return None, None
    reading.remark(f"{where}: {flag} gives the number of devices. Trials take the first hosts and visible devices.")
    return len(left), counts.pop()


def read_launch_sizes(
    reading: Reading, where: str, launcher: Sequence[str], slurm: Mapping[str, str], env: Mapping[str, str]
) -> None:
    """The innermost launcher that tells a size wins. `slurm` has the variables of the allocation."""
    inner, outer = _inner_and_outer(launcher)
    is_srun = bool(outer) and program(outer[0]) == "srun"
    own = inner or [word for word in launcher if not outer]  # a launcher that we do not know
    typed = {"cluster.nodes": _option(own, *NODES), "cluster.devices_per_node": _option(own, *PER_NODE)}
    nodes, per_node = map(_count, typed.values())
    if nodes and not str(typed["cluster.nodes"]).isdecimal() and "cluster.nodes" not in reading.later:
        reading.remark(f"{where} is for {typed['cluster.nodes']} nodes, which is taken as {nodes}. See cluster.nodes.")
    if any(re.match("deepspeed|ds$", program(word)) for word in inner):
        chosen = _chosen(inner, where, reading)
        nodes, per_node = nodes or chosen[0], per_node or chosen[1]
    if processes := _count(_option(inner, "num_processes")):  # accelerate's, on all machines together
        nodes = _count(_option(inner, "num_machines"))
    path = _option(inner or launcher, "hostfile", *["H"] * bool(inner))
    step = slurm_variables(outer) if is_srun else {}
    told = {name.removeprefix("SLURM_"): _count(value) for name, value in {**slurm, **step}.items()}
    tasks, each = _count(step.get("SLURM_NTASKS")), told.get("NTASKS_PER_NODE")
    if outer and not is_srun:
        mapped = re.match(r"ppr:(\d+):node", _option(outer, "map_by") or "")
        tasks = _count(_option(outer, "np", "n"))
        each = _count(mapped[1] if mapped else _option(outer, "ppn", "npernode", "N"))
    elif not step.keys() & {"SLURM_NNODES", "SLURM_NTASKS_PER_NODE"}:
        tasks = tasks or told.get("NTASKS")
    if not path:
        is_one_per_node = inner and outer and tasks
        from_tasks = tasks if is_one_per_node else -(-tasks // each) if tasks and each and outer else None
        nodes = nodes or from_tasks or told.get("JOB_NUM_NODES")
    if not inner and not per_node and (outer or slurm):
        per_node = each or (tasks and (-(-tasks // nodes) if nodes else min(_USUAL_PER_NODE, tasks)))
        per_node = None if per_node == 1 and not outer else per_node
        nodes = nodes or (tasks and per_node and max(1, tasks // per_node))
    if processes:
        per_node = max(1, processes // (nodes or 1))
    if inner and not path and (visible := env.get("CUDA_VISIBLE_DEVICES")):
        per_node = per_node or len(visible.split(","))
    per_node = per_node or told.get("GPUS_ON_NODE")
    for (key, word), size in zip(typed.items(), (nodes, per_node), strict=True):
        if word and not size and key not in reading.later:
            reading.warn(f"{where} gives {word[:60]} for {key}, which is no count that can be read here. Set {key}.")
    read_sizes(reading, where, path, nodes, per_node)
