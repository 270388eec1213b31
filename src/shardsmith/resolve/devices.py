"""Which devices a job runs on, how many it takes, and what their peak rate is.

A `Launcher` starts ranks itself. A `JoinedLauncher` stands for ranks that torchrun or srun has started, of which this
process is one. `launcher.run` calls a function on ranks, and returns a list of their answers.
"""

import logging
import os

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout, divisors
from shardsmith.config.settings import AnyConfig, Config, SomeConfig
from shardsmith.errors import HostError, InputError
from shardsmith.launch.clusters import in_its_allocation
from shardsmith.launch.joined import JoinedLauncher
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.planner.hardware import Hardware, recognise
from shardsmith.planner.machine import Device, nvidia_gpus, this_cpu
from shardsmith.trainers.registry import trainer_of

log = logging.getLogger(__name__)

AnyLauncher = Launcher | JoinedLauncher

_MAX_DEFAULT_CPU_PROCESSES = 4  # on each node


def count_devices(wanted: str, launcher: AnyLauncher) -> tuple[str, int]:
    """Return the kind of device that `cluster.device` = `wanted` means, and the fewest that any host has.

    Hosts may differ in their cores, but not in their accelerators.

    `wanted` is a kind, such as "cuda" or "cpu", or else "auto". For the CPU, the count is of cores.
    """
    if isinstance(launcher, JoinedLauncher):
        return launcher.run(f"{WORKER}:count_devices", wanted)[0]
    answers = launcher.run(f"{WORKER}:count_devices", wanted, len(launcher.hosts))
    kinds = [kind for kind, _ in answers]
    accelerator_counts = [0 if kind == "cpu" else count for kind, count in answers]
    if len(set(kinds)) > 1 or len(set(accelerator_counts)) > 1:
        host_names = [host.name for host in launcher.hosts]
        fewest, name = min(zip(accelerator_counts, host_names, strict=True))
        raise HostError(name, f"{name} has {fewest} accelerator(s), which is fewer than the other hosts have.")
    return kinds[0], min(count for _, count in answers)


def look_at_device(kind: str, launcher: AnyLauncher) -> Device:
    """Ask a rank on the first host to describe its device of this kind."""
    return Device(*launcher.run(f"{WORKER}:describe_device", kind)[0])


def warn_of_slow_scans(config: Config, launcher: AnyLauncher) -> None:
    """Say what to install, if a model's recurrent layers would run in plain PyTorch on a card that has kernels."""
    if config.cluster.device == "cpu" or not any(part.is_recurrent for part in Shape.of(config).distinct_parts):
        return
    if remedy := launcher.run(f"{WORKER}:linear_attention_remedy", config.cluster.device)[0]:
        log.warning("The recurrent layers will run in plain PyTorch, far more slowly than planned. %s", remedy)


def find_device(wanted: str) -> Device:
    """Describe this machine's device, without importing torch if that can be avoided."""
    if wanted == "cpu" or (wanted == "auto" and os.environ.get("DS_ACCELERATOR") == "cpu"):
        return this_cpu()
    if wanted in ("auto", "cuda") and (gpus := nvidia_gpus()):
        if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
            return gpus._replace(number=min(gpus.number, len(visible.split(","))))
        return gpus
    with Launcher() as launcher:
        kind, available = count_devices(wanted, launcher)
        if not available:
            return Device(kind=kind, name=kind, memory_gib=0, number=0)
        return look_at_device(kind, launcher)


def placed(config: SomeConfig) -> SomeConfig:
    """Return the config with the nodes of the Slurm allocation that this process is in, if it is in one."""
    if trainer_of(config).is_own_launcher and config.cluster.launcher == "local":
        return config
    return config.model_copy(update={"cluster": in_its_allocation(config.cluster)})


def resolve_devices(config: Config, launcher: AnyLauncher) -> Config:
    """Fill in the kind and count of devices for Shardsmith's trainer. This gives the launcher `backend.env` too."""
    launcher.env = config.backend.env
    kind, available = count_devices(config.cluster.device, launcher)
    if not available:
        raise config.blame("cluster.device", "is not on this machine, or this PyTorch was built without it. Try auto.")
    if isinstance(launcher, JoinedLauncher):
        return _with_started_ranks(config, kind, launcher)
    config.check_nodes_can_be_reached(", or run this under torchrun")
    per_node = config.cluster.devices_per_node or _default_devices_per_node(config, kind, available)
    if kind != "cpu" and per_node > available:
        raise config.blame("cluster.devices_per_node", f"is more than the {available} {kind} device(s) here. Lower it.")
    return config.updated(cluster={"device": kind, "devices_per_node": per_node})


def _with_started_ranks(config: Config, kind: str, launcher: JoinedLauncher) -> Config:
    """Describe the cluster by the ranks that another launcher, such as torchrun, has already started."""
    cluster = config.cluster
    num_ranks = launcher.place.num_ranks
    if cluster.devices_per_node is not None and config.num_devices != num_ranks:
        problem = f"on {cluster.nodes} node(s) is not the {num_ranks} ranks that were started. Change or remove it."
        raise config.blame("cluster.devices_per_node", problem)
    per_node = cluster.devices_per_node or launcher.place.local_ranks
    if num_ranks % per_node:
        raise InputError(f"The {num_ranks} ranks that were started are not dealt evenly to their machines.")
    return config.updated(
        cluster={"device": kind, "nodes": num_ranks // per_node, "devices_per_node": per_node, "launcher": "local"}
    )


def devices_for_another_trainer(config: SomeConfig, launcher: AnyLauncher) -> tuple[SomeConfig, Device]:
    """Return the config with its kind and count of devices, and the device, for a trainer that runs as a program."""
    cluster = config.cluster
    if cluster.launcher == "local":
        device = find_device(cluster.device)
    else:
        device = Device(*launcher.run(f"{__name__}:find_device", cluster.device)[0])
    per_node = cluster.devices_per_node or _default_devices_per_node(config, device.kind, device.number) or 1
    if device.kind != "cpu" and not trainer_of(config).is_own_launcher and per_node > device.number:
        problem = f"is more than the {device.number} {device.kind} device(s) here."
        raise config.blame("cluster.devices_per_node", problem)
    return config.updated(cluster={"device": device.kind, "devices_per_node": per_node}), device


def device_to_rehearse_on(config: AnyConfig, launcher: AnyLauncher) -> Device:
    """Describe the local device on which a rehearsal runs. This gives the launcher `backend.env` too."""
    launcher.env = config.backend.env
    kind, available = count_devices(config.cluster.device, launcher)
    if not available:
        problem = "is not on this machine. Rehearse where one is, or pass cluster.device=cpu."
        raise config.blame("cluster.device", problem)
    return look_at_device(kind, launcher)


def _default_devices_per_node(config: AnyConfig, kind: str, available: int) -> int:
    """Choose `cluster.devices_per_node`: all accelerators, unless the user's own layout needs fewer."""
    if kind == "cpu":
        return _default_cpu_processes(config, cores=available)
    # `tune.chosen` lists the layout keys that Shardsmith filled in. Such a `dp` is not the user's wish.
    if config.layout.dp is None or "dp" in config.tune.chosen:
        return available
    needed = max(1, Layout.of(config).num_devices // config.cluster.nodes)
    return min(needed, available)


def _default_cpu_processes(config: AnyConfig, cores: int) -> int:
    """Choose the processes on each node of a CPU job: the most, up to a small limit, that share its batch evenly."""
    layout = Layout.of(config)
    nodes = config.cluster.nodes
    if config.layout.dp is not None:
        return max(1, layout.num_devices // nodes)
    num_micro_batches = max(1, config.train.global_batch // layout.micro_batch)
    # `dp` is open here, so `layout.num_devices` is the size of one replica. A total is the ranks of the whole job.
    totals = [dp * layout.num_devices for dp in divisors(num_micro_batches)]
    counts = [total // nodes for total in totals if total % nodes == 0] or [1]
    limit = min(cores, _MAX_DEFAULT_CPU_PROCESSES)
    return max((count for count in counts if count <= limit), default=min(counts))


def with_device_count(config: Config, hardware: Hardware) -> Config:
    """Fill in the count of devices from a hardware profile, for a cluster that is not at hand."""
    cluster = config.cluster
    if cluster.devices_per_node is not None:
        return config
    if hardware.device == "cpu":
        return config.updated(cluster={"devices_per_node": _default_cpu_processes(config, hardware.cores or 1)})
    per_node = hardware.devices_per_node
    nodes = cluster.nodes
    if config.layout.dp is not None:
        num_devices = Layout.of(config).num_devices
        # On a named profile, a layout that fills whole nodes decides how many there are.
        if nodes == 1 and cluster.hardware is not None and num_devices % per_node == 0:
            nodes = num_devices // per_node
        per_node = max(1, min(per_node, num_devices // nodes))
    return config.updated(cluster={"devices_per_node": per_node, "nodes": nodes})


def datasheet_flops(config: AnyConfig, device: Device) -> float | None:
    """Return the device's peak FLOP/s in the job's precision, or None if no built-in profile states it."""
    hardware = recognise(device.name)
    precision = config.train.precision
    if hardware and precision in hardware.tflops:
        return hardware.peak_flops(precision)
    return None


def peak_flops(config: Config, device: Device, launcher: AnyLauncher) -> float:
    """Return the FLOP/s of which MFU is a share: the datasheet's peak, or without one the best measured matmul."""
    if peak := datasheet_flops(config, device):
        return peak
    request = {
        "device": device.kind,
        "precision": config.train.precision,
        "local_ranks": config.cluster.devices_per_node,
    }
    return launcher.run(f"{WORKER}:measure_peak_flops", request)[0]
