"""Which machines a config means, and a launcher that reaches them."""

import logging
import os
import shutil
from collections.abc import Sequence

from shardsmith.config import hostfile
from shardsmith.config.cluster import ClusterSettings, SlurmSettings
from shardsmith.config.run import RunSettings
from shardsmith.errors import InputError
from shardsmith.launch import slurm
from shardsmith.launch.hosts import Host, SshHost
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.launch.nodes.group import NodeGroup
from shardsmith.launch.nodes.launcher import NodeLauncher
from shardsmith.launch.places import place_from_launcher

log = logging.getLogger(__name__)


def in_its_allocation(cluster: ClusterSettings) -> ClusterSettings:
    """Inside a Slurm allocation, take from it the launcher and the number of nodes that the config leaves out."""
    if not slurm.current_job_id() or place_from_launcher() or not shutil.which("srun"):
        return cluster
    num_nodes = int(os.environ.get("SLURM_JOB_NUM_NODES", 1))
    explicit_keys = cluster.model_fields_set
    has_other_nodes = num_nodes > 1 or "SLURMD_NODENAME" not in os.environ  # salloc's shell may be on the login node
    needs_srun = cluster.nodes > 1 or ("launcher" not in explicit_keys and has_other_nodes)
    if cluster.launcher == "local" and needs_srun:
        cluster = cluster.model_copy(update={"launcher": "slurm"})
    if cluster.launcher == "slurm" and "nodes" not in explicit_keys:
        cluster = cluster.model_copy(update={"nodes": num_nodes})
    return cluster


def must_queue(cluster: ClusterSettings) -> bool:
    """Tell whether the config needs a Slurm allocation that this process is not yet in."""
    return cluster.launcher == "slurm" and not slurm.current_job_id() and not place_from_launcher()


def _all_hosts(cluster: ClusterSettings) -> tuple[Sequence[Host], str]:
    """Return the hosts of a Slurm or ssh cluster, spares included, and what to call their source in a message."""
    if must_queue(cluster):
        raise InputError("With cluster.launcher = slurm, this runs inside an allocation. `submit` asks for one.")
    if cluster.launcher == "per_node":
        raise InputError(
            "cluster.launcher = per_node is for tune and train. Pass cluster.launcher=local cluster.nodes=1."
        )
    if cluster.launcher == "slurm":
        return slurm.hosts_of(os.environ["SLURM_JOB_NODELIST"]), "the allocation"
    if not cluster.hostfile:
        raise InputError("cluster.launcher = ssh needs cluster.hostfile, with a line like `host slots=8` for each.")
    if not shutil.which("ssh"):
        raise InputError("cluster.launcher = ssh needs the ssh client, which is not on this machine.")
    setup = tuple(cluster.setup)
    # This machine comes first, since the others need not know it by any name.
    names = sorted(hostfile.read(cluster.hostfile).names, key=lambda name: name not in hostfile.THIS_MACHINE)
    hosts = []
    for name in names:
        if name in hostfile.THIS_MACHINE:
            hosts.append(Host(name=name, setup=setup))
        else:
            hosts.append(SshHost(name=name, setup=setup, options=tuple(cluster.ssh_options)))
    return hosts, cluster.hostfile


def open_launcher(
    cluster: ClusterSettings,
    modules: Sequence[str] = (WORKER,),
    run: RunSettings | None = None,
    group: NodeGroup | None = None,
) -> Launcher:
    """Start a launcher on the cluster's hosts, with `modules` imported. Hosts beyond `cluster.nodes` are spares.

    `group` has the nodes that this one has joined, if the command was started on each.
    """
    start_seconds = (run or RunSettings()).hang_long_seconds
    if cluster.launcher != "slurm" and cluster.slurm != SlurmSettings():
        log.warning("cluster.slurm is not used, since cluster.launcher is %s.", cluster.launcher)
    if group or cluster.launcher == "local":
        if cluster.setup:
            log.warning("cluster.setup is for ssh hosts and sbatch scripts, so it is not run.")
        return NodeLauncher(group, modules, start_seconds) if group else Launcher(modules)
    hosts, source = _all_hosts(cluster)
    if cluster.nodes > len(hosts):
        remedy = f"Pass cluster.nodes={len(hosts)} to go on with those."
        raise InputError(f"cluster.nodes = {cluster.nodes} is more than the {len(hosts)} of {source}. {remedy}")
    if spares := hosts[cluster.nodes :]:
        log.info("%d host(s) of %s are spares, beyond cluster.nodes = %d.", len(spares), source, cluster.nodes)
    return Launcher(modules, hosts=hosts[: cluster.nodes], spares=spares, start_seconds=start_seconds)


def refuse_joining(verb: str, how_often: str = "once") -> None:
    """Refuse to run a command that starts its own ranks as one of several ranks of another launcher."""
    place = place_from_launcher()
    if place and place.num_ranks > 1:
        remedy = f"Run it {how_often}, and not as a rank of torchrun, srun or mpiexec."
        raise InputError(f"{verb} starts ranks of its own. {remedy}")
