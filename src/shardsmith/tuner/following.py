"""A follower's part in a search that was started on each node (`launch/nodes`)."""

from pathlib import Path
from typing import Protocol

from shardsmith.config.layout import Layout
from shardsmith.launch.nodes.launcher import NodeLauncher
from shardsmith.launch.nodes.messages import Done
from shardsmith.run_folder import TuneFolder
from shardsmith.tuner.loop import trial_folder
from shardsmith.tuner.running import Subject, TuneResult, winning_config


class SharedBackend(Protocol):
    """A back end whose trials may have ranks on nodes that each start their own."""

    def take_part(self, layout: Layout, folder: Path) -> None:
        """Run this node's ranks of a trial that the leader measures."""


def follow_search(subject: Subject, backend: SharedBackend, launcher: NodeLauncher, folder: TuneFolder) -> TuneResult:
    """Run this node's ranks of each trial that the leader orders, and return the winner for this node's own config."""
    config = subject.config
    while not isinstance(order := launcher.group.next_order(), Done):
        layout = order.layout.for_job(config)
        with launcher.together(order, config, subject.data_digest):
            backend.take_part(layout, trial_folder(folder, order.trial, order.repeat, layout))
    assert order.winner
    winner = order.winner.for_job(config)
    verdict = [f"Node 0 has chosen {winner}."]
    return TuneResult(best=winning_config(subject, winner), trials=[], verdict=verdict, folder=folder.root)
