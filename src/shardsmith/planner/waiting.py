"""The part of a step that a rehearsal cannot measure: waiting for the links, and for the other pipeline stages.

A rehearsal runs one rank of a cluster on one device, with collectives that return at once (`training/rehearsal.py`).
"""

from dataclasses import replace

from shardsmith.config.layout import Layout
from shardsmith.planner.setting import Setting
from shardsmith.planner.step_time import StepTime

_FREE_LINKS = {"link_gb_per_second": 1e12, "network_gbps": 1e12, "link_latency_us": 0, "network_latency_us": 0}


class Waiting:
    """Predicts a rank's waiting, as the difference between its step on the real links and on infinitely fast ones."""

    def __init__(self, setting: Setting, rehearsed_on: str) -> None:
        """`rehearsed_on` is the kind of device that runs the rehearsal, as in `cluster.device`."""
        free_profile = setting.hardware.model_copy(update=_FREE_LINKS)
        self._on_real_links = StepTime(setting)
        self._on_free_links = StepTime(replace(setting, profile=free_profile))
        # Whether the rehearsal runs on the cluster's kind of device.
        self.is_on_its_device = setting.hardware.device == rehearsed_on

    def seconds(self, layout: Layout, compute_seconds: float) -> tuple[float, float]:
        """Return the communication that nothing hides, and the idle time, around a measured time of computing.

        On another kind of device than the cluster's, both keep the share of the step that they would have there.
        """
        real_parts = self._on_real_links.breakdown(layout)
        free_parts = self._on_free_links.breakdown(layout)
        predicted_idle_seconds = real_parts.pop("pipeline_idle")
        del free_parts["pipeline_idle"]
        predicted_busy_seconds = sum(real_parts.values())
        predicted_compute_seconds = sum(free_parts.values())

        communication_seconds = max(0, predicted_busy_seconds - predicted_compute_seconds)
        if not self.is_on_its_device:
            communication_seconds *= compute_seconds / predicted_compute_seconds
        busy_seconds = compute_seconds + communication_seconds
        idle_seconds = max(0, predicted_idle_seconds) * busy_seconds / predicted_busy_seconds
        return communication_seconds, idle_seconds
