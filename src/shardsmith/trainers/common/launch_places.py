"""Takes this node's rank and this allocation's address out of a launch line whose variables have been filled in.

What is written back must start on every node, and in another allocation, so it asks the shell for them again.
"""

import re
from collections.abc import Mapping, Sequence

from shardsmith.trainers.common.flags import value_of, with_value

# The variables that say where one start of a job runs. Each start gets its own from whatever launches it.
PLACE_VARIABLES = re.compile(r"(PET_)?(NODE_RANK|MASTER_ADDR)")
_RANK_OPTIONS = ("node_rank", "machine_rank")
_ADDRESS_OPTIONS = ("master_addr", "main_process_ip", "rdzv_endpoint")
_NODE_OPTIONS = ("nnodes", "num_nodes", "num_machines")
_ADDRESS = re.compile(r"(?P<host>[\w.-]+|\[[\da-fA-F:]+\])(?P<port>:\d+)?")
_LOOPBACK = re.compile(r"localhost|127\.[\d.]+|\[::1\]")
_FIRST_SLURM_HOST = "$(scontrol show hostnames | head -n 1)"  # given no list, it takes the job's own


def _rank_expression(rank: str | None, has_several_nodes: bool) -> str | None:
    """Return the expression to put in place of a node's rank, or None if the rank is to stay."""
    if has_several_nodes and rank and rank.isdecimal():
        return "${NODE_RANK:-${SLURM_NODEID:-" + rank + "}}"
    return None


def _host_expression(host: str, has_several_nodes: bool, is_in_slurm_job: bool) -> str | None:
    """Return the expression to put in place of the first node's name, or None if the name is to stay."""
    if _LOOPBACK.fullmatch(host) and not has_several_nodes:
        return None
    fallback = _FIRST_SLURM_HOST if is_in_slurm_job else host
    return "${MASTER_ADDR:-" + fallback + "}"


def with_open_places(launcher: Sequence[str], slurm: Mapping[str, str]) -> tuple[list[str], set[str]]:
    """Return the launcher's words with shell expressions for its rank and address, and those expressions.

    `slurm` holds the variables of the allocation that the line was expanded in, if there was one.

    On several nodes, for example, `--node_rank 0` becomes `--node_rank ${NODE_RANK:-${SLURM_NODEID:-0}}`.
    """
    words = list(launcher)
    expressions = set()
    job_id = slurm.get("SLURM_JOB_ID")

    def leave_open(option: str, expression: str | None, suffix: str = "") -> None:
        nonlocal words
        if expression:
            words = with_value(words, option, expression + suffix)
            expressions.add(expression)

    has_several_nodes = any(value_of(words, option) not in (None, "1") for option in _NODE_OPTIONS)
    for option in _RANK_OPTIONS:
        leave_open(option, _rank_expression(value_of(words, option), has_several_nodes))
    for option in _ADDRESS_OPTIONS:
        if address := _ADDRESS.fullmatch(value_of(words, option) or ""):
            expression = _host_expression(address["host"], has_several_nodes, is_in_slurm_job=bool(job_id))
            leave_open(option, expression, suffix=address["port"] or "")
    if job_id and value_of(words, "rdzv_id") == job_id:
        leave_open("rdzv_id", "${SLURM_JOB_ID}")
    return words, expressions
