"""Reads this node's rank and this allocation's address from a launch line, and takes them out of it.

What is written back must start on every node, and in another allocation, so it asks the shell for them again.
"""

import re
from collections.abc import Mapping, Sequence

from shardsmith.config.imported import Rendezvous
from shardsmith.launch.nodes.rendezvous import parse_rendezvous, rendezvous_in, with_environment
from shardsmith.trainers.common.flags import value_of, with_value

# The variables that say where one start of a job runs. Each start gets its own from whatever launches it.
PLACE_VARIABLES = re.compile(r"(PET_)?(NODE_RANK|MASTER_ADDR)")
_RANK_OPTIONS = ("node_rank", "machine_rank")
_ADDRESS_OPTIONS = ("master_addr", "main_process_ip", "rdzv_endpoint")
_NODE_OPTIONS = ("nnodes", "num_nodes", "num_machines")
_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[\da-fA-F:]+\])(?P<port>:\d+)?")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|\[::1\]")
_FIRST_SLURM_HOST = "$(scontrol show hostnames | head -n 1)"  # given no list, it takes the job's own


def rendezvous_in_line(launcher: Sequence[str], env: Mapping[str, str]) -> Rendezvous:
    """Read this node's place from the options of torchrun, accelerate or DeepSpeed, and then from the variables.

    `env` has the variables that the line itself sets.
    """

    def value(*options: str) -> str | None:
        return next(filter(None, (value_of(launcher, option) for option in options)), None)

    texts = {
        "node_rank": value(*_RANK_OPTIONS),
        "nnodes": value(*_NODE_OPTIONS),
        "nproc_per_node": None,  # which `launch_sizes.py` reads
        "master_addr": value("master_addr", "main_process_ip"),
        "master_port": value("master_port", "main_process_port"),
        "rdzv_endpoint": value("rdzv_endpoint"),
    }
    options = parse_rendezvous(texts)._replace(avoids_ssh="--no_ssh" in launcher)
    return with_environment(options.filled_from(rendezvous_in(env)))


def without_places(options: Sequence[str]) -> list[str]:
    """Return a launcher's options without those that differ from node to node, or from allocation to allocation."""
    words = list(options)
    for option in (*_RANK_OPTIONS, *_ADDRESS_OPTIONS, "rdzv_id"):
        words = with_value(words, option, None)
    return words


def _rank_expression(rank: str | None, has_several_nodes: bool) -> str | None:
    """Return the expression to put in place of a node's rank, or None if the rank is to stay."""
    if has_several_nodes and rank and rank.isdecimal():
        return "${NODE_RANK:-${PET_NODE_RANK:-${SLURM_NODEID:-${RANK:-" + rank + "}}}}"
    return None


def _host_expression(host: str, has_several_nodes: bool, is_in_slurm_job: bool) -> str | None:
    """Return the expression to put in place of the first node's name, or None if the name is to stay."""
    if _LOOPBACK.fullmatch(host) and not has_several_nodes:
        return None
    fallback = _FIRST_SLURM_HOST if is_in_slurm_job else host
    return "${MASTER_ADDR:-" + fallback + "}"


def with_open_places(
    launcher: Sequence[str], slurm: Mapping[str, str], num_nodes: int | None
) -> tuple[list[str], set[str]]:
    """Return the launcher's words with shell expressions for its rank and address, and those expressions.

    `slurm` holds the variables of the allocation that the line was expanded in, if there was one. `num_nodes` is
    the count that the environment gives, if it does.

    On several nodes, for example, `--node_rank 0` becomes `--node_rank ${NODE_RANK:-...}`, which ends in that 0.
    """
    words = list(launcher)
    expressions = set()
    job_id = slurm.get("SLURM_JOB_ID")

    def leave_open(option: str, expression: str | None, suffix: str = "") -> None:
        nonlocal words
        if expression:
            words = with_value(words, option, expression + suffix)
            expressions.add(expression)

    counts = [num_nodes, *(value_of(words, option) for option in _NODE_OPTIONS)]
    has_several_nodes = any(count not in (None, 1, "1") for count in counts)
    for option in _RANK_OPTIONS:
        leave_open(option, _rank_expression(value_of(words, option), has_several_nodes))
    for option in _ADDRESS_OPTIONS:
        if address := _ADDRESS.fullmatch(value_of(words, option) or ""):
            expression = _host_expression(address["host"], has_several_nodes, is_in_slurm_job=bool(job_id))
            leave_open(option, expression, suffix=address["port"] or "")
    if job_id and value_of(words, "rdzv_id") == job_id:
        leave_open("rdzv_id", "${SLURM_JOB_ID}")
    return words, expressions
