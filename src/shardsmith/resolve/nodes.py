"""Tells whether `tune` or `train` was started once, once on each node, or once for each device."""

import logging
import os
import shutil

from shardsmith.config.imported import Rendezvous
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, SomeConfig
from shardsmith.errors import InputError
from shardsmith.launch import slurm
from shardsmith.launch.nodes.rendezvous import lone_place, rendezvous_of
from shardsmith.launch.places import Place, place_from_launcher, srun_place
from shardsmith.resolve.devices import find_device, placed

log = logging.getLogger(__name__)

_EITHER_MEANING = (
    "If this was started once on each node, pass cluster.launcher=per_node. If it was started once for each device, "
    "set LOCAL_RANK too."
)


def placed_to_run(config: SomeConfig, can_be_rank: bool) -> SomeConfig:
    """Return the config with the launcher and the nodes that this start has. `per_node` means that it joins others.

    `can_be_rank` says that the command could also be one of the ranks that another launcher has started.
    """
    config = placed(config)
    rendezvous = rendezvous_of(config)
    if not _is_started_on_each_node(config, rendezvous, can_be_rank):
        if config.cluster.launcher == "per_node":
            return config.updated(cluster={"launcher": "local"})
        return config
    cluster = config.cluster
    num_nodes = rendezvous.nodes or cluster.nodes
    if "nodes" in cluster.model_fields_set and cluster.nodes != num_nodes:
        problem = f"is not the {num_nodes} node(s) that this was started on. Pass cluster.nodes={num_nodes}."
        raise config.blame("cluster.nodes", problem)
    per_node = cluster.devices_per_node or rendezvous.devices_per_node or None
    return config.updated(cluster={"launcher": "per_node", "nodes": num_nodes, "devices_per_node": per_node})


def _is_started_on_each_node(config: AnyConfig, rendezvous: Rendezvous, can_be_rank: bool) -> bool:
    cluster = config.cluster
    num_nodes = rendezvous.nodes or cluster.nodes
    if place_from_launcher():
        place = lone_place()
        if not place or place.num_ranks == num_nodes == 1:
            return False
        return not can_be_rank or not _is_one_rank(config, place, num_nodes)
    if num_nodes == 1:
        return False
    if cluster.nodes == 1 and "nodes" in cluster.model_fields_set:
        if rendezvous.rank is not None:
            log.warning("cluster.nodes is 1, so this runs alone. To join the others, pass cluster.nodes=%d.", num_nodes)
        return False
    if cluster.launcher == "per_node":
        return True
    if rendezvous.rank is None and not rendezvous.has_endpoint:
        return False
    if cluster.launcher == "ssh":
        return rendezvous.avoids_ssh or not shutil.which("ssh")
    if slurm.current_job_id():  # a batch script may export a NODE_RANK, and still start this only once
        return not shutil.which("srun")
    return cluster.launcher == "local"


def _is_one_rank(config: AnyConfig, place: Place, num_nodes: int) -> bool:
    """Tell whether a process that may be alone on its node is meant to be one device's rank, and not a whole node.

    It is a rank wherever the job can run with just the processes that were started. Where that would leave devices
    idle and nothing says that it is meant, this refuses.
    """
    cluster = config.cluster
    if cluster.launcher == "per_node":
        return False
    if num_nodes != place.num_ranks:
        if "PET_NNODES" in os.environ:  # Kubeflow's WORLD_SIZE then counts devices, while its RANK is the node's
            return False
        raise InputError(
            f"There are {place.num_ranks} ranks on {num_nodes} node(s), by the variables. {_EITHER_MEANING}"
        )
    if cluster.devices_per_node is None:
        has_enough_ranks = Layout.of(config).num_devices <= place.num_ranks
    else:
        has_enough_ranks = config.num_devices == place.num_ranks
    if not has_enough_ranks:
        return False
    if not place.has_torchrun_variables:  # in a container, srun's tasks may have no way to find the first one's host
        return "MASTER_ADDR" in os.environ or not srun_place() or bool(shutil.which("scontrol"))
    if cluster.devices_per_node != 1 and "LOCAL_RANK" not in os.environ:
        device = find_device(cluster.device)
        if device.kind != "cpu" and device.number > 1:
            problem = f"RANK and WORLD_SIZE may count nodes or devices, and this node has {device.number} devices."
            raise InputError(f"{problem} {_EITHER_MEANING}")
    return True
