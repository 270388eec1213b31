"""The part of a step that a rehearsal cannot measure: waiting for the links, and for the other pipeline stages."""

from dataclasses import replace

from shardsmith.config.layout import Layout
from shardsmith.planner.setting import Setting
from shardsmith.planner.step_time import StepTime

_FREE_LINKS = {"link_gb_per_second": 1e12, "network_gbps": 1e12, "link_latency_us": 0, "network_latency_us": 0}


class Waiting:
    def __init__(self, setting: Setting, rehearsed_on: str) -> None:
        self._real = StepTime(setting)
        self._alone = StepTime(replace(setting, profile=setting.hardware.model_copy(update=_FREE_LINKS)))
        self.is_on_its_device = setting.hardware.device == rehearsed_on

    def seconds(self, layout: Layout, compute_seconds: float) -> tuple[float, float]:
        """Communication that nothing hides, and idle time, around a measured time of computing.

        On another kind of device than the cluster's, they keep the share of the step that they would have there.
        """
        real, alone = self._real.breakdown(layout), self._alone.breakdown(layout)
        idle, _ = real.pop("pipeline_idle"), alone.pop("pipeline_idle")
        busy, computing = sum(real.values()), sum(alone.values())
        communication = max(0, busy - computing) * (1 if self.is_on_its_device else compute_seconds / computing)
        return communication, max(0, idle) * (compute_seconds + communication) / busy
