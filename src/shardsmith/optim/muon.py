"""Muon (Jordan et al., 2024) for the layers' matrices, as `torch.optim.Muon` has it, and AdamW for all else."""

import math
from itertools import groupby
from typing import TYPE_CHECKING, Self

from shardsmith.optim import ADAMW_RMS, Moment, Optimizer
from shardsmith.optim.adamw import AdamW

if TYPE_CHECKING:
    from torch import Tensor

    from shardsmith.config.settings import OptimizerSettings
    from shardsmith.optim import Keep
    from shardsmith.parallel.model import ParallelModel
    from shardsmith.parallel.orthogonalizing import Orthogonalizer
    from shardsmith.parallel.shards import Shard


class Muon(Optimizer):
    """It uses up the gradients as scratch space. Its `shards` are only those of the matrices."""

    moment_names = ("momentum",)
    own_keys = (*AdamW.own_keys, "momentum", "nesterov", "ns_steps", "adjust_lr", "matrix_lr_scale")
    orthogonalizes = True

    @classmethod
    def of(cls, model: "ParallelModel", settings: "OptimizerSettings", keep: "Keep") -> Self:
        return cls(model.shards, settings, keep, model.orthogonalizer())

    def __init__(
        self, shards: "list[Shard]", settings: "OptimizerSettings", keep: "Keep", orthogonalizer: "Orthogonalizer"
    ) -> None:
        self._orthogonalizer = orthogonalizer
        self._adamw = AdamW([shard for shard in shards if not orthogonalizer.covers(shard)], settings, keep)
        super().__init__([shard for shard in shards if orthogonalizer.covers(shard)], settings, keep)

    def state(self) -> list[Moment]:
        return super().state() + self._adamw.state()

    def set_count(self, num_updates: int) -> None:
        super().set_count(num_updates)
        self._adamw.set_count(num_updates)

    def _lr_ratio(self, rows: int, columns: int) -> float:
        """An orthogonal matrix's RMS is 1 / sqrt(its longer side)."""
        if self.settings.adjust_lr == "original":
            return self.settings.matrix_lr_scale * math.sqrt(max(1, rows / columns))
        return self.settings.matrix_lr_scale * ADAMW_RMS * math.sqrt(max(rows, columns))

    def update(self, lr: float, divisor: "Tensor", skip: "Tensor", batch_tokens: int) -> None:
        self._adamw.update(lr, divisor, skip, batch_tokens)
        settings, taken = self.settings, 1 - skip
        stride, decay = taken * -lr, 1 - taken * (lr * settings.weight_decay)
        self._make_gradients_true(divisor, skip)
        for work in self.moments.for_update(divisor, skip, "gradients"):
            pull = (1 - work.skip) * (1 - settings.momentum)
            for gradient, momentum in zip(work.gradients, *work.moments, strict=True):
                momentum.lerp_(gradient, pull)
                gradient.lerp_(momentum, settings.momentum if settings.nesterov else 1)
        self._orthogonalizer.orthogonalize_gradients(settings.ns_steps)
        for shard in self.shards:
            shard.weights.mul_(decay)
            for shape, alike in groupby(shard.pieces, lambda piece: piece.region.shape):  # all experts at once
                pieces = list(alike)
                rows = slice(pieces[0].rows.start, pieces[-1].rows.stop)
                shard.weights[rows].addcmul_(shard.gradient[rows], stride, value=self._lr_ratio(*shape))
