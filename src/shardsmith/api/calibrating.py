"""Measures the devices at hand for `calibrate`, and writes the hardware profile that the planner then uses.

The profile begins as a *rough* one, which is made from the device's description without measuring. A *variant* holds
the values that were measured for one number of ranks and one precision. *Peers* are the cluster's devices and links,
which are timed side by side to find the slow ones.
"""

import logging
from datetime import date
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.config.cluster import ClusterSettings
from shardsmith.config.native import to_yaml
from shardsmith.config.values import Precision
from shardsmith.errors import InputError
from shardsmith.files import write_atomically
from shardsmith.launch.clusters import in_its_allocation, open_launcher, refuse_joining
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.planner.calibration import fit_variant
from shardsmith.planner.hardware import Hardware
from shardsmith.planner.machine import calibrated_profile_path, rough_profile
from shardsmith.planner.peers import Peers
from shardsmith.resolve.devices import count_devices, look_at_device

log = logging.getLogger(__name__)

_CPU_RANK_COUNTS = (1, 2, 4)  # ranks share a CPU, so each count of them behaves as another device


class Calibration(NamedTuple):
    """A measured hardware profile, and the file that it was written to."""

    hardware: Hardware
    path: Path
    laggards: list[str]  # a sentence for each device or link that is much slower than its peers


def calibrate(cluster: ClusterSettings, output: Path | None = None) -> Calibration:
    """Measure the devices, and write their profile to `output`, or else to where `plan` finds it."""
    refuse_joining("calibrate")
    cluster = in_its_allocation(cluster)
    if cluster.nodes > 1 and cluster.launcher == "local":
        raise InputError("calibrate cannot reach cluster.nodes. Set cluster.hostfile or cluster.launcher=slurm.")

    with open_launcher(cluster) as launcher:
        device_type, num_available = count_devices(cluster.device, launcher)
        rank_counts = _rank_counts(cluster, device_type, num_available)
        base = rough_profile(look_at_device(device_type, launcher))
        variants = []
        for num_ranks in rank_counts:
            variants += _measure_node(base, num_ranks, launcher)
        peers = _measure_peers(device_type, rank_counts[0], launcher)

    hardware = _measured_profile(base, variants, peers, has_network=cluster.nodes > 1)
    path = output or calibrated_profile_path(cluster, device_type)
    write_atomically(path, to_yaml(hardware.model_dump(mode="json", exclude_none=True)))
    laggards = peers.laggards(cluster.network_gbps or base.network_gbps)
    return Calibration(hardware=hardware, path=path, laggards=laggards)


def _rank_counts(cluster: ClusterSettings, device_type: str, num_available: int) -> list[int]:
    """Return the numbers of ranks with which to measure a node, smallest first. Refuse more than it has devices."""
    wants_too_many = device_type != "cpu" and (cluster.devices_per_node or 0) > num_available
    if not num_available or wants_too_many:
        raise InputError(
            f"A node has {num_available} {device_type} device(s). Change cluster.device or devices_per_node."
        )
    if cluster.devices_per_node:
        return [cluster.devices_per_node]
    if device_type == "cpu":
        return list(_CPU_RANK_COUNTS)
    return [num_available]


def _measure_node(base: Hardware, num_ranks: int, launcher: Launcher) -> list[dict[str, Any]]:
    """Measure one node with this many ranks, and return a variant of the profile for each of two precisions."""
    log.info("Measuring %d x %s", num_ranks, base.name)
    half_precision: Precision = "bf16" if "bf16" in base.tflops else "fp16"
    precisions: list[Precision] = ["fp32", half_precision]
    request = {"device": base.device, "precisions": precisions}
    timings = launcher.run(f"{WORKER}:probe", request, num_ranks, nodes=1)[0]
    return [fit_variant(base, num_ranks, precision, timings[precision]) for precision in precisions]


def _measure_peers(device_type: str, ranks_per_node: int, launcher: Launcher) -> Peers:
    """Time every device and link of the cluster, so that each can be compared with the others."""
    hosts = [host.name for host in launcher.hosts]
    if len(hosts) == 1 and (device_type == "cpu" or ranks_per_node == 1):  # processes on one CPU are no peers
        return Peers([], hosts)
    log.info("Comparing the devices and links of %d node(s)", len(hosts))
    return Peers(launcher.run(f"{WORKER}:probe_peers", device_type, ranks_per_node * len(hosts)), hosts)


def _measured_profile(base: Hardware, variants: list[dict[str, Any]], peers: Peers, has_network: bool) -> Hardware:
    """Put the measurements over a rough profile. The network is measured only where there are several nodes."""
    measured: dict[str, Any] = {
        "basis": "calibrated",
        "variants": variants,
        "sources": [f"shardsmith calibrate, {date.today()}"],
    }
    if has_network:
        measured["network_gbps"] = float(f"{peers.network_gbps:.4g}")
        # The rate above is a measured one, so it needs no discount from a nominal rate.
        measured["network_efficiency"] = 1
        for variant in variants:
            # The latency within a node includes waiting for late ranks, which holds between nodes too.
            latency_us = max(peers.network_latency_us, variant.get("link_latency_us", 0))
            variant["network_latency_us"] = round(latency_us, 1)
    return Hardware.model_validate(base.model_dump() | measured)
