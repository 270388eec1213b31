"""`calibrate`."""

import logging
from datetime import date
from pathlib import Path

from shardsmith.api.resolving import look_at_device
from shardsmith.config.settings import ClusterSettings
from shardsmith.config.values import Precision
from shardsmith.dialects.native import to_yaml
from shardsmith.errors import InputError
from shardsmith.files import write_atomically
from shardsmith.launch.local import WORKER, LocalLauncher
from shardsmith.planner.calibration import fit_variant
from shardsmith.planner.hardware import Hardware
from shardsmith.planner.machine import is_remote, kept_profile, rough_profile

log = logging.getLogger(__name__)


def calibrate(cluster: ClusterSettings, output: Path | None = None) -> tuple[Hardware, Path]:
    """Measures the devices, and keeps their profile where `plan` finds it, or in `output`."""
    if is_remote(cluster):
        raise InputError(
            "calibrate would measure this machine, and not the cluster. Run it on one of the nodes with -o."
        )
    with LocalLauncher() as launcher:
        kind, available = launcher.run(f"{WORKER}:count_devices", cluster.device)[0]
        if not available or (kind != "cpu" and (cluster.devices_per_node or 0) > available):
            raise InputError(
                f"This machine has {available} {kind} device(s). Change cluster.device or devices_per_node."
            )
        device = look_at_device(kind, launcher)
        base = rough_profile(device)
        precisions: list[Precision] = ["fp32", "bf16" if "bf16" in base.tflops else "fp16"]
        # Processes share a CPU, so each count of them is another device.
        counts = [cluster.devices_per_node] if cluster.devices_per_node else [1, 2, 4] if kind == "cpu" else [available]
        variants = []
        for count in counts:
            log.info("Measuring %d x %s", count, device.name)
            ranks = launcher.run(f"{WORKER}:probe", {"device": kind, "precisions": precisions}, count)
            variants += [fit_variant(base, count, one, ranks[0][one]) for one in precisions]
    measured = {"basis": "calibrated", "variants": variants, "sources": [f"shardsmith calibrate, {date.today()}"]}
    hardware = Hardware.model_validate(base.model_dump() | measured)
    path = output or kept_profile(cluster, kind)
    write_atomically(path, to_yaml(hardware.model_dump(mode="json", exclude_none=True)))
    return hardware, path
