"""Loads the mean of several checkpoints' weights, into any layout."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from shardsmith.checkpoint.loading import Checkpoint
from shardsmith.parallel.shards import NamedView

_SUM_BYTES = 8  # for each element: the sum and one term, in fp32
_MOST_PIECES = 8  # each reads the stored tensor again


def _pieces(view: NamedView, room_bytes: int) -> list[NamedView]:
    """Cut a view by rows, if summing it whole would take more than half of the room that all views need."""
    num_pieces = min(_MOST_PIECES, math.ceil(2 * _SUM_BYTES * view.tensor.numel() / max(room_bytes, 1)))
    pieces = []
    start = 0
    for rows in view.tensor.chunk(max(num_pieces, 1)):
        pieces.append(view._replace(region=view.region.narrow(0, start, len(rows)), tensor=rows))
        start += len(rows)
    return pieces


class Average:
    """The mean of one or more checkpoints of a model. Every rank opens it, and then fills its own views."""

    def __init__(self, root: Path, steps: Sequence[int]) -> None:
        self._checkpoints = [Checkpoint(root, step) for step in steps]

    @torch.no_grad()
    def fill(self, views: list[NamedView]) -> None:
        """Set this rank's views to the mean of the stored values, which is taken in fp32, a view at a time."""
        if len(self._checkpoints) == 1:
            self._checkpoints[0].fill(views)
            return
        for checkpoint in self._checkpoints:
            checkpoint.check_shapes(views)
        # An export's views take memory only once they are filled, so the largest sums come while there is most room.
        room_bytes = sum(view.tensor.nbytes for view in views)
        for view in sorted(views, key=lambda view: view.tensor.numel(), reverse=True):
            for piece in _pieces(view, room_bytes):
                self._read_mean(piece)
        for checkpoint in self._checkpoints:
            checkpoint.check_reads()

    def _read_mean(self, view: NamedView) -> None:
        """Set one view to the mean. The sum is taken on the CPU, and in the view itself if that is fp32 there."""
        total = view.tensor
        if total.dtype != torch.float32 or not total.is_cpu:
            total = torch.empty(total.shape, dtype=torch.float32)
        first, *others = self._checkpoints
        first.read([view._replace(tensor=total)])
        term = torch.empty_like(total)
        for checkpoint in others:
            checkpoint.read([view._replace(tensor=term)])
            total += term
        del term
        view.tensor.copy_(total.div_(len(self._checkpoints)))
