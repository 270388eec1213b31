"""What the tuner needs from a trainer."""

from pathlib import Path
from typing import Protocol

from shardsmith.config.layout import Layout
from shardsmith.measurement import Measurement


class Backend(Protocol):
    def measure(self, layout: Layout, folder: Path, max_seconds: float) -> Measurement:
        """Runs one trial, writing only under `folder`. A failure is a result, and leaves no process behind."""
