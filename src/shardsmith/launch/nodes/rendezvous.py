"""Which node this is, of how many, and where they meet, according to a launch line and to the environment."""

import os
import re
from collections.abc import Mapping

from shardsmith.config.imported import Rendezvous
from shardsmith.config.settings import AnyConfig
from shardsmith.errors import InputError
from shardsmith.launch.hosts import expand_counts
from shardsmith.launch.places import Place, place_from_launcher, srun_place

_COUNT = re.compile(r"(?:\d{1,6}:)?(\d{1,6})")  # of a range, such as 2:4, the top is taken
_ENDPOINT = re.compile(r"(?:\[(?P<ipv6>[\da-fA-F:]+)\]|(?P<host>[\w.-]+))(?::(?P<port>\d{1,5}))?")
_MAX_PORT = 65535


def _number(text: str | None) -> int | None:
    match = _COUNT.fullmatch(text or "")
    return int(match[1]) if match else None


def parse_rendezvous(texts: Mapping[str, str | None]) -> Rendezvous:
    """Read the texts of torchrun's options, by their names. One that is no number or address counts as not given."""
    address = texts["master_addr"] or None
    port = _number(texts["master_port"])
    if endpoint := _ENDPOINT.fullmatch(texts["rdzv_endpoint"] or ""):  # which torchrun prefers too
        address = endpoint["ipv6"] or endpoint["host"]
        port = _number(endpoint["port"]) or port
    return Rendezvous(
        rank=_number(texts["node_rank"]),
        nodes=_number(texts["nnodes"]),
        devices_per_node=_number(texts["nproc_per_node"]),
        address=address,
        port=port,
        has_endpoint=bool(endpoint),
    )


def rendezvous_in(env: Mapping[str, str]) -> Rendezvous:
    """Read the variables that torchrun takes for its options, such as PET_NNODES, or else the usual, such as NNODES."""
    texts = {name: env.get(f"PET_{name.upper()}") for name in ("nproc_per_node", "rdzv_endpoint")}
    for name in ("node_rank", "nnodes", "master_addr", "master_port"):
        texts[name] = env.get(f"PET_{name.upper()}") or env.get(name.upper())
    return parse_rendezvous(texts)


def lone_place() -> Place | None:
    """Return the place that a launcher has given this process, if it may be the only process on its node.

    Whatever starts a process for each device sets LOCAL_RANK. Kubeflow, which starts one for each node, does not.
    """
    place = place_from_launcher()
    if not place or "TORCHELASTIC_RUN_ID" in os.environ:
        return None
    if _is_task_of_srun(place):  # for which a container's hooks may have set torchrun's variables too
        is_alone = set(expand_counts(os.environ["SLURM_STEP_TASKS_PER_NODE"])) == {1}
    elif place.has_torchrun_variables:
        is_alone = "LOCAL_RANK" not in os.environ
    else:
        is_alone = place.local_ranks == 1
    return place if is_alone else None


def _is_task_of_srun(place: Place) -> bool:
    task = srun_place()
    return task is not None and (task.rank, task.num_ranks) == (place.rank, place.num_ranks)


def with_environment(line: Rendezvous) -> Rendezvous:
    """Complete what a launch line says with this process's variables, and with the place that a launcher gave it."""
    stated = line.filled_from(rendezvous_in(os.environ))
    place = lone_place()
    if not place:
        return stated
    given = Rendezvous(rank=place.rank, nodes=place.num_ranks)
    if place.num_ranks > 1 and _is_task_of_srun(place):
        return given.filled_from(stated)  # a batch script's shell fills in the same $NODE_RANK for all of srun's tasks
    return stated.filled_from(given)


def rendezvous_of(config: AnyConfig) -> Rendezvous:
    """Return all that is known of this node's place, for a config that may have come from a launch line."""
    return with_environment(config._imported.rendezvous if config._imported else Rendezvous())


def check_rendezvous(rendezvous: Rendezvous, num_nodes: int) -> None:
    """Refuse a place from which this node could not join `num_nodes` nodes."""
    if rendezvous.rank is None and not rendezvous.has_endpoint and num_nodes > 1:
        raise InputError(
            f"This is to be started once on each of {num_nodes} nodes, and nothing says which one this is. Set "
            "NODE_RANK on each, from 0. To start it only once, set cluster.launcher to slurm or ssh."
        )
    if rendezvous.rank is not None and rendezvous.rank >= num_nodes:
        raise InputError(f"This node's rank is {rendezvous.rank}, but {num_nodes} node(s) have 0 to {num_nodes - 1}.")
    if rendezvous.port is not None and rendezvous.port > _MAX_PORT:
        raise InputError(f"The nodes cannot meet at port {rendezvous.port}. Choose one up to {_MAX_PORT}.")
