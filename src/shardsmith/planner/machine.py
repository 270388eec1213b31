"""Which hardware a config means, found without importing torch.

A config's profile is the first of these that exists: the one that `cluster.hardware` names; the one that `calibrate`
saved for this machine or cluster; and a rough one, made from the built-in profile nearest to the device.
"""

import hashlib
import os
import shutil
import socket
import subprocess
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from shardsmith.config.cluster import ClusterSettings
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.files import cache_folder
from shardsmith.planner.hardware import Hardware, built_in, load_hardware, read_profile, recognise

_DEVICE_KINDS = ("cuda", "xpu", "hpu", "cpu")  # in the order in which their calibrated profiles are looked for
_STAND_IN_PROFILE = "a100-80gb"  # for an accelerator that no built-in profile describes
_MIB_PER_GIB = 1024


class Device(NamedTuple):
    """The devices that one machine has."""

    kind: str  # as in `cluster.device`
    name: str
    memory_gib: float  # of one accelerator, or of the machine
    number: int  # of accelerators, or of cores


def this_cpu() -> Device:
    """Describe this machine's CPU, with the cores that this process may use."""
    if hasattr(os, "sched_getaffinity"):
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return Device(kind="cpu", name="CPU", memory_gib=memory_bytes / 2**30, number=cores)


def nvidia_gpus() -> Device | None:
    """Describe this machine's NVIDIA GPUs, if `nvidia-smi` reports any. The first speaks for all."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=name,memory.total", "--format=csv,noheader,nounits"]
    lines = subprocess.run(query, capture_output=True, text=True, check=False).stdout.splitlines()
    if not lines:
        return None
    name, _, memory_mib = lines[0].rpartition(", ")
    if not memory_mib.isdecimal():
        return None
    return Device(kind="cuda", name=name, memory_gib=int(memory_mib) / _MIB_PER_GIB, number=len(lines))


def calibrated_profile_path(cluster: ClusterSettings, kind: str) -> Path:
    """Return the path at which `calibrate` saves the profile of this machine or cluster, for one kind of device.

    Machines that share a home folder each have their own, and a cluster's is never its login node's.
    """
    if cluster.launcher == "slurm":
        partition = quote(cluster.slurm.partition or "default", safe="")
        place = f"slurm-{partition}"
    elif cluster.launcher == "ssh":
        hostfile = Path(cluster.hostfile or "").resolve()
        place = f"ssh-{hashlib.sha256(bytes(hostfile)).hexdigest()[:12]}"
    else:
        scope = "cluster" if cluster.is_remote else "machine"
        place = f"{socket.gethostname()}-{scope}"
    return cache_folder() / "profiles" / f"{place}-{kind}.yaml"


def rough_profile(device: Device) -> Hardware:
    """Make a profile for a device that has not been calibrated, from the nearest built-in one."""
    changes: dict[str, Any] = {"memory_gib": device.memory_gib}
    if device.kind == "cpu":  # the built-in rates are one core's, so they hold where each rank has one
        changes["cores"] = device.number
        changes["variants"] = [{"ranks": device.number, "precision": "fp32"}]
        return built_in("cpu").model_copy(update=changes)
    changes["devices_per_node"] = device.number
    if known := recognise(device.name):
        return known.model_copy(update=changes)
    changes |= {"name": device.name, "device": device.kind, "basis": "rough"}
    return built_in(_STAND_IN_PROFILE).model_copy(update=changes)


def hardware_of(config: Config, device: Device | None = None) -> Hardware:
    """Return the profile for a config. `device` is one of the job's, where the caller has been able to look at one."""
    cluster = config.cluster
    if cluster.hardware is None:
        hardware = _unnamed_hardware(config, device)
    else:
        try:
            hardware = load_hardware(cluster.hardware)
        except InputError as error:
            raise config.blame("cluster.hardware", f"cannot be used: {error}") from None
    if cluster.network_gbps:
        return hardware.model_copy(update={"network_gbps": cluster.network_gbps})
    return hardware


def _unnamed_hardware(config: Config, device: Device | None) -> Hardware:
    """Return the calibrated profile of a config that names none, or else a rough profile of this machine."""
    cluster = config.cluster
    if device is None and not cluster.is_remote and cluster.device in ("auto", "cuda"):
        device = nvidia_gpus()

    wanted = device.kind if device else cluster.device
    kinds = _DEVICE_KINDS if wanted == "auto" and device is None else (wanted,)
    for kind in kinds:
        path = calibrated_profile_path(cluster, kind)
        if path.is_file():
            return read_profile(path)

    if device is not None:
        return rough_profile(device)
    if cluster.is_remote:
        reason = "a cluster is not this machine"
    elif wanted not in ("auto", "cpu"):
        reason = f"no {wanted} device is known here"
    else:
        return rough_profile(this_cpu())
    remedy = "Name a profile, such as h100-80gb, or measure one with `shardsmith calibrate`."
    raise config.blame("cluster.hardware", f"is needed, since {reason}. {remedy}")
