"""Reads the machines that a foreign config names, into the `cluster` settings."""

from pathlib import Path

from shardsmith.config.hostfile import Hosts, read
from shardsmith.trainers.common.reading import Reading


def read_hosts(hosts: Hosts, reading: Reading, max_nodes: int | None = None, max_slots: int | None = None) -> None:
    """Take the cluster from a hostfile, using no more nodes, and devices on each, than the limits allow."""
    settings = hosts.settings()
    for key, limit in (("nodes", max_nodes), ("devices_per_node", max_slots)):
        if limit:
            settings[key] = min(limit, settings.get(key, limit))
    for key, value in settings.items():
        reading.state(f"cluster.{key}", value, hosts.origin)
    if hosts.device and settings["hardware"] != hosts.device.lower() and "cluster.hardware" not in reading.later:
        reading.remark(
            f"{hosts.origin} says {hosts.device}, which is taken as {settings['hardware']}. See cluster.hardware."
        )


def read_sizes(reading: Reading, where: str, hostfile: str | None, nodes: int | None, per_node: int | None) -> None:
    """Take a launcher's counts, which use part of its hostfile. As upstream does, ignore a hostfile that is missing.

    `where` names the script or file that gave the counts, and "upstream" is the launcher. A count is None if it was not
    given.
    """
    if hostfile and Path(hostfile).is_file():
        read_hosts(read(hostfile), reading, max_nodes=nodes, max_slots=per_node)
        return
    if hostfile:
        reading.remark(f"{where} names the hostfile {hostfile}, which is not there.")
    if nodes:
        reading.state("cluster.nodes", nodes, where)
    if per_node:
        reading.state("cluster.devices_per_node", per_node, where)
